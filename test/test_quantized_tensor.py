"""`QuantizedTensor` as a weight: built, sliced, copied, saved, and passed through torch's and JAX's transformations."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from cases import Maker
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from libraries import bits, library
from oracle import BF16, E4M3, F32
from processes import python
from torch.utils import _pytree
from weights import NAMES, decode, placed, random_parts

import fusemm
from fusemm import QuantizedTensor

DATA = Path(__file__).with_name("data")  # Version 0.1.0 wrote these: {label: (tensor, its dequantised values)}.
SHAPE = (4, 48, 96)
OPTIONS = {"nvfp4": {"tensor_scale": ()}, "int4": {"group_size": 64, "zero_points": True, "tensor_scale": (4, 2)}}
every_format = pytest.mark.parametrize("name", NAMES)
two_formats = pytest.mark.parametrize("name", ["nvfp4", "int4"])  # With and without atoms, and with every part.


def weight(lib, name):
    """A stack of experts, and its values."""
    parts = random_parts(name, SHAPE, **OPTIONS.get(name, {}))
    return QuantizedTensor.from_parts(name, **placed(lib, parts)), decode(name, **parts)


def check(lib, q, wanted):
    assert q.shape == wanted.shape
    np.testing.assert_allclose(lib.numpy(fusemm.dequantize(q)), wanted, rtol=2e-7)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8_block", {"values": np.ones((4, 48, 96), F32)}, "values dtype mismatch: must be float8_e4m3fn"),
        ("fp8_block", {"values": np.ones(96, E4M3)}, "values shape mismatch"),
        ("fp8_block", {"values": [[1]]}, "values must be a NumPy, torch or JAX array"),
        ("fp8_block", {"scales": None}, "scales must be a NumPy, torch or JAX array"),
        ("fp8_block", {"scales": np.ones((4, 48, 1), F32)}, r"scales shape mismatch: expected \(4, 1, 1\)"),
        ("fp8_block", {"scales": np.ones((4, 1, 1))}, "scales dtype mismatch"),
        ("fp8_block", {"scales": torch.ones(4, 1, 1)}, "scales is a torch array, but values is a numpy array"),
        ("fp8_block", {"zero_points": np.ones((4, 1, 1), np.uint8)}, "zero_points must be None for 'fp8_block'"),
        ("fp8_channel", {"group_size": 32}, "group_size must be None"),
        ("mxfp4", {"scales": np.ones((4, 48, 3), F32)}, "scales dtype mismatch"),
        ("nvfp4", {"scales": np.ones((4, 48, 3), E4M3)}, "scales shape mismatch"),
        ("nvfp4", {"tensor_scale": np.ones(3, F32)}, "tensor_scale shape mismatch"),
        ("nvfp4", {"tensor_scale": np.ones(4, np.int32)}, "tensor_scale dtype mismatch"),
        ("int4", {"scales": np.ones((4, 48, 5), F32)}, "scales shape mismatch: .* Pass group_size"),
        ("int4", {"group_size": 64}, r"scales shape mismatch: expected \(4, 48, 2\)"),
        ("int4", {"zero_points": np.ones((4, 48, 2), np.uint8)}, "zero_points shape mismatch"),
        ("int4", {"zero_points": np.ones((4, 48, 3), np.int32)}, "zero_points dtype mismatch"),
    ],
)
def test_from_parts_names_a_wrong_part(name, changes, message):
    with pytest.raises(ValueError, match=message):
        QuantizedTensor.from_parts(name, **random_parts(name, SHAPE) | changes)


def test_from_parts_names_a_part_on_another_device():
    parts = placed(library("torch-cpu"), random_parts("int4", SHAPE))
    with pytest.raises(ValueError, match="scales must be on cpu, as values is, but is on meta"):
        QuantizedTensor.from_parts("int4", parts["values"], parts["scales"].to("meta"))


@pytest.mark.parametrize("name", NAMES[3:])
def test_from_parts_copies_only_what_is_not_row_major(name):
    parts = random_parts(name, SHAPE, **OPTIONS.get(name, {}))
    q = QuantizedTensor.from_parts(name, **parts)
    assert all(np.shares_memory(array, parts[part]) for part, array in q.stored().items())
    assert q.nbytes == sum(parts[part].nbytes for part in q.stored())
    turned = {part: np.asfortranarray(parts[part]) for part in q.stored()}
    check(library("numpy"), QuantizedTensor.from_parts(name, **parts | turned), decode(name, **parts))


def test_a_norm_const_comes_back_as_a_tensor_scale(lib):
    q = fusemm.quantize(lib.array(Maker().normal(SHAPE, BF16)), "nvfp4", norm_const=96.0)
    check(lib, QuantizedTensor.from_parts("nvfp4", **q.parts()), lib.numpy(fusemm.dequantize(q)))


@two_formats
def test_experts_can_be_sliced(lib, name):
    q, wanted = weight(lib, name)
    for index in (slice(1, 3), slice(None, None, 2), -1):
        check(lib, q[index], wanted[index])
    check(lib, QuantizedTensor.from_parts(name, **q[-1].parts()), wanted[-1])
    for index in (4, (0, 1), None, [0, 1]):
        with pytest.raises(IndexError):
            q[index]
    with pytest.raises(IndexError, match="only a stack"):
        q[0][0]


@pytest.mark.parametrize("shape", [(48, 96), (1, 48, 96), SHAPE])
def test_the_constructor_takes_the_fusions_arrays(lib, shape):
    q = fusemm.quantize(lib.array(Maker().normal(shape, BF16)), "nvfp4")
    wanted = lib.numpy(fusemm.dequantize(q))
    check(lib, QuantizedTensor(q.data, q.scales, q.format, q.shape), wanted)
    check(library("numpy"), QuantizedTensor(lib.numpy(q.data), lib.numpy(q.scales), q.format, q.shape), wanted)
    check(lib, dataclasses.replace(q, norm_const=2.0), wanted / 2)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "int4"])
def test_copies_and_pickles(lib, name):
    q, wanted = weight(lib, name)
    for each in (copy.deepcopy(q), pickle.loads(pickle.dumps(q, 4)), pickle.loads(pickle.dumps(q, 5))):
        check(lib, each, wanted)
        np.testing.assert_array_equal(bits(lib.numpy(each.data)), bits(lib.numpy(q.data)))


@every_format
def test_torch_saves_and_loads_with_its_defaults(where, name):
    lib = library(f"torch-{where}")
    q, wanted = weight(lib, name)
    file = io.BytesIO()
    on_cpu = q.to("cpu")
    torch.save({"w": on_cpu, "the same memory": on_cpu.data}, file)
    file.seek(0)
    check(lib, torch.load(file)["w"].to(where), wanted)


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_loaded_weight_runs_in_linear(name):
    w = torch.ones(2, 32, 64).bfloat16() * torch.tensor([0.75, 3]).bfloat16()[:, None, None]
    file = io.BytesIO()
    torch.save(fusemm.quantize(w, name), file)
    file.seek(0)
    y = fusemm.linear(torch.ones(2, 64).bfloat16(), torch.load(file), group_ends=torch.tensor([1, 2]))
    assert y.tolist() == [[48] * 32, [192] * 32]


@every_format
def test_parts_go_through_safetensors(tmp_path, name):
    lib = library("torch-cpu")
    q, wanted = weight(lib, name)
    safetensors.torch.save_file(q[1:].parts(), tmp_path / "w.safetensors")
    check(lib, QuantizedTensor.from_parts(name, **safetensors.torch.load_file(tmp_path / "w.safetensors")), wanted[1:])


def test_files_of_the_first_version_open():
    saved = [*torch.load(DATA / "quantized_version_1.pt").values()]
    saved += pickle.loads((DATA / "quantized_version_1.pickle").read_bytes()).values()
    assert len(saved) == 8
    for q, wanted in saved:
        np.testing.assert_array_equal(fusemm.dequantize(q), wanted)
    q, wanted = saved[4]
    c = fusemm.gemm_amax_wrapper_sm100(q.data, q.data, q.scales, q.scales)["c_tensor"]
    np.testing.assert_allclose(c.transpose(2, 0, 1), wanted @ wanted.mT, rtol=1e-5)


def test_a_file_of_a_later_version_is_refused():
    q, _ = weight(library("numpy"), "int4")
    with pytest.raises(ValueError, match=r"version 3 .* upgrade fusemm"):
        q.__setstate__(q.__getstate__() | {"version": 3})


def test_importing_fusemm_is_all_that_loading_and_jit_need():
    """The frameworks come after fusemm here, and before it in this process."""
    script = f"""if True:
        import fusemm, torch
        q, _ = torch.load({str(DATA / "quantized_version_1.pt")!r})["mxfp4"]
        assert q.shape == (6, 32)
        import jax
        assert len(jax.tree.leaves(q)) == 2
    """
    python("-c", script)


def test_to_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match=r"device must be a torch\.device"):
        weight(library("torch-cpu"), "int4")[0].to(torch.bfloat16)
    with pytest.raises(ValueError, match="only torch and JAX arrays can be moved"):
        weight(library("numpy"), "int4")[0].to("cuda")


@two_formats
def test_it_is_a_torch_pytree(name):
    lib = library("torch-cpu")
    q, wanted = weight(lib, name)
    check(lib, _pytree.tree_map(lambda array: array[1:3].clone(), q), wanted[1:3])


@two_formats
def test_torch_compiles_its_methods_in_one_graph(name):
    lib = library("torch-cpu")
    q, wanted = weight(lib, name)
    x = lib.array(Maker().normal((5, 96), F32))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(x, q):
        rebuilt = QuantizedTensor.from_parts(name, **q[1:].to("cpu").parts())
        return fusemm.linear(x, rebuilt[1]), rebuilt

    y, rebuilt = layer(x, q)
    np.testing.assert_allclose(y, x.numpy() @ wanted[2].T, atol=1e-4)
    check(lib, rebuilt, wanted[1:])


def test_quantize_and_dequantize_compile_in_one_graph():
    def round_trips(w):
        return [fusemm.dequantize(fusemm.quantize(w, name)) for name in NAMES]

    w = torch.from_numpy(Maker().normal((2, 48, 160), F32))
    compiled = torch.compile(round_trips, fullgraph=True, backend="aot_eager")
    for found, wanted in zip(compiled(w), round_trips(w), strict=True):
        assert torch.equal(found, wanted)


@pytest.mark.gpu
@two_formats
def test_a_cuda_graph_quantises_and_multiplies(name):
    lib = library("torch-cuda")
    x, w = (lib.array(Maker(seed).normal(shape, BF16)) for seed, shape in enumerate([(5, 256), (64, 256)]))

    def layer():
        return fusemm.linear(x, fusemm.quantize(w, name))

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer()
    w *= 0.003
    graph.replay()
    assert torch.equal(y, layer())


@two_formats
def test_jax_transformations_see_the_experts_axis(where, name):
    lib = library(f"jax-{where}")
    q, wanted = weight(lib, name)
    check(lib, jax.jit(lambda q: q)(q), wanted)
    check(lib, jax.jit(lambda q, index: q[index])(q, 2), wanted[2])
    check(lib, jax.tree.map(lambda *arrays: jnp.stack(arrays), q[3], q[0]), wanted[[3, 0]])
    assert jax.eval_shape(lambda q: q[:2], q).shape == (2, 48, 96)
    np.testing.assert_allclose(jax.vmap(fusemm.dequantize)(q), wanted, rtol=2e-7)

    def total(x):
        def step(total, expert):
            return total + fusemm.linear(x, expert).astype(jnp.float32).sum(), None

        return jax.lax.scan(step, jnp.float32(0), q)[0]

    gradient = np.asarray(jax.jit(jax.grad(total))(lib.array(np.ones((2, 96), BF16))), F32)
    assert np.linalg.norm(gradient[0] - wanted.sum((0, 1))) < 2e-2 * np.linalg.norm(wanted.sum((0, 1)))


@two_formats
def test_jax_quantises_under_vmap(name):
    lib = library("jax-cpu")
    w = lib.array(Maker().normal(SHAPE, BF16))
    check(lib, jax.vmap(lambda w: fusemm.quantize(w, name))(w), lib.numpy(fusemm.dequantize(fusemm.quantize(w, name))))


@two_formats
def test_jax_shards_the_experts(name):
    lib = library("jax-cpu")
    q, wanted = weight(library("numpy"), name)
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("experts",))
    by_expert = PartitionSpec("experts")
    shardings = jax.tree.map(lambda _: NamedSharding(mesh, by_expert), q)
    assert name in repr(shardings)
    sharded = jax.device_put(q, shardings)
    assert {array.addressable_shards[0].data.shape[0] for array in jax.tree.leaves(sharded)} == {1}
    each_its_own = jax.shard_map(fusemm.dequantize, mesh=mesh, in_specs=by_expert, out_specs=by_expert)
    np.testing.assert_allclose(jax.jit(each_its_own)(sharded), wanted, rtol=2e-7)
    check(lib, sharded.to("cpu"), wanted)
