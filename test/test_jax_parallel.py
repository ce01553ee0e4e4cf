"""Expert parallelism in JAX: the values of one device, and the bytes that it sends."""

import math
import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from oracle import BF16, F32
from processes import python
from sharded import adapter, assert_same, collectives, mesh_of, quick_compiles, with_gradients  # noqa: F401

import fusemm
from fusemm.backends.xla import programs
from fusemm.engine.operation import recording
from fusemm.jax import exchange

pytestmark = pytest.mark.usefixtures("quick_compiles")
P = jax.P
EXPERTS = 8
PER_TOKEN = ("x", "expert_ids", "expert_weights")


def case(tokens, dtype=F32, hidden=16, top_k=3):
    arrays, _ = plain.inputs("moe", dtype, (tokens,), hidden, 8, experts=EXPERTS, top_k=top_k, bias=True)
    return arrays


def spread(mesh, check_vma=True, **options):
    """The layer with experts along the mesh's last axis, and tokens along all."""
    axis = mesh.axis_names[-1]

    def layer(**arrays):
        specs = {name: P(mesh.axis_names) if name in PER_TOKEN else P(axis) for name in arrays}
        return jax.shard_map(
            lambda shards: fusemm.jax.expert_parallel_moe(**shards, **options, axis_name=axis),
            mesh=mesh,
            in_specs=(specs,),
            out_specs=specs["x"],
            check_vma=check_vma,
        )(arrays)

    return layer


def on_one_device(arrays, device="cpu", **options):
    return with_gradients(partial(fusemm.moe, **options))(jax.device_put(arrays, jax.devices(device)[0]))


def reroutings(arrays):
    """Even, all to the first device, and with a device that has nothing to send."""
    ids = arrays["expert_ids"]
    for rerouted in (ids, ids % 2, np.where(np.arange(len(ids))[:, None] >= len(ids) // 2, ids, -1)):
        yield arrays | {"expert_ids": rerouted}


@pytest.mark.parametrize(
    ("device", "sizes", "options"),
    [
        ("cpu", {"experts": 2}, {"check_vma": False, "chunks": 3}),
        ("cpu", {"experts": 4}, {"check_vma": False, "chunks": 1, "capacity_factor": 0.01}),
        ("cpu", {"data": 2, "experts": 2}, {"capacity_factor": 0.01}),
        pytest.param("cuda", {"experts": 1}, {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"experts": 1}, {"capacity_factor": 0.01}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_shards_match_one_device(device, sizes, options):
    run = jax.jit(with_gradients(spread(mesh_of(device=device, **sizes), **options)))
    for arrays in reroutings(case(160)):
        assert_same(run(arrays), on_one_device(arrays, device))


def test_adapters_on_a_quantised_pair_are_trained_in_every_round():
    arrays = case(80, hidden=32)
    gate, up = (fusemm.quantize(half, "int4") for half in np.split(arrays["w_up"], 2, axis=1))
    for_up, for_down = adapter(EXPERTS, 8, 32), adapter(EXPERTS, 32, 8)
    arrays |= {
        "w_up": (gate, up),
        "lora_up": (for_up, for_up),
        "lora_down": for_down,
        "expert_ids": arrays["expert_ids"] % 2,
    }
    layer = spread(mesh_of(experts=2), lora_scale=0.5, chunks=1, capacity_factor=0.01)
    assert_same(jax.jit(with_gradients(layer))(arrays), on_one_device(arrays, lora_scale=0.5))


def test_frozen_experts_get_no_gradient_in_any_round():
    arrays = case(80)
    layer = spread(mesh_of(experts=2), chunks=1, capacity_factor=0.01)
    with recording() as seen:
        jax.eval_shape(jax.grad(lambda x: layer(**arrays | {"x": x}).sum()), arrays["x"])
    assert {name for program in seen for name in program.outputs if name.startswith("grad")} == {"grad.x"}


def test_no_tokens_leading_axes_and_an_axis_of_vmap():
    arrays = case(24)
    empty = arrays | {name: arrays[name][:0] for name in PER_TOKEN}
    assert jax.eval_shape(spread(mesh_of(experts=2)), **empty).shape == (0, 16)
    halves = {name: x.reshape(2, *(3, 4) if name in PER_TOKEN else (4,), *x.shape[1:]) for name, x in arrays.items()}
    found = jax.jit(jax.vmap(partial(fusemm.jax.expert_parallel_moe, axis_name="e"), axis_name="e"))(**halves)
    assert found.shape == (2, 3, 4, 16)
    plain.assert_close("y", found.reshape(24, 16), fusemm.moe(**arrays), 1e-4)


@pytest.fixture
def ragged(monkeypatch):
    """Takes the path of a GPU, with a ragged all-to-all made of what a CPU has. Lists the bytes that leave a device."""
    sent = []

    def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
        here = jax.lax.axis_index(axis_name)
        theirs = jax.lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
        rows = jnp.arange(len(output))
        for operand_there, sources, sizes, targets in zip(*theirs, strict=True):
            is_written = (rows >= targets[here]) & (rows < targets[here] + sizes[here])
            output = jnp.where(is_written[:, None], operand_there[rows - targets[here] + sources[here]], output)

        def record(rows, agreed):
            sent.append(int(rows) * operand.shape[1] * operand.dtype.itemsize if agreed else math.nan)

        jax.debug.callback(record, send_sizes.sum() - send_sizes[here], (theirs[2][:, here] == recv_sizes).all())
        return output

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    monkeypatch.setattr(exchange, "_swap", exchange._swap_filled_slots)
    return sent


def journeys(ids, devices):
    """How many times a token has an expert on a device other than its own."""
    homes = np.arange(len(ids)) // (len(ids) // devices)
    return sum(
        len(set(row // (EXPERTS // devices)) & set(range(devices)) - {home})
        for row, home in zip(ids, homes, strict=True)
    )


def test_a_token_goes_to_a_device_once(ragged):
    arrays = case(48, BF16, hidden=32, top_k=4)
    found = jax.jit(with_gradients(spread(mesh_of(experts=4), chunks=1)))(arrays)
    assert_same(found, on_one_device(arrays), 1e-2)
    jax.effects_barrier()
    row, ids, weights = 2 * 32, 4 * 4, 2 * 4
    forward = row + ids + weights + row
    backward = row + row + weights
    assert sum(ragged) == journeys(arrays["expert_ids"], 4) * (forward + backward)


def test_tokens_travel_in_fp8_and_give_the_same_bits(ragged):
    arrays = case(16, BF16, hidden=200, top_k=1)
    arrays |= {name: fusemm.quantize(arrays[name], "fp8_block") for name in ("w_up", "w_down")}
    found = jax.jit(spread(mesh_of(experts=2), precision="fp8"))(**arrays)
    np.testing.assert_array_equal(found, fusemm.moe(**arrays, precision="fp8"))
    jax.effects_barrier()
    values, scales, choice, result = 200, 2 * 4, 4 + 2, 2 * 200
    assert sum(ragged) == journeys(arrays["expert_ids"], 2) * (values + scales + choice + result)


def test_the_gradient_passes_through_fp8():
    arrays = case(16, hidden=128)
    arrays |= {name: fusemm.quantize(arrays[name], "fp8_channel") for name in ("w_up", "w_down")}
    found = jax.jit(with_gradients(spread(mesh_of(experts=2), precision="fp8", chunks=1)))(arrays)
    assert_same(found, on_one_device(arrays, precision="fp8"))


@pytest.mark.parametrize(("capacity_factor", "rows"), [(1.5, 4 * 200), (math.inf, 4 * 512)])
def test_buffers_hold_a_chunk_of_what_even_routing_fills(capacity_factor, rows):
    """With one choice among four devices, 256 of 1024 tokens go to each. Sixteen slots are spare."""
    layer = spread(mesh_of(experts=4), capacity_factor=capacity_factor)
    compiled = jax.jit(layer).lower(**case(4 * 1024, top_k=1)).compile()
    sent = collectives(compiled)
    assert "all-gather" not in {collective.kind for collective in sent}
    assert max(collective.nbytes for collective in sent) == rows // 4 * 16 * 4  # XLA lists each device's part.
    assert (" while(" in compiled.as_text()) == math.isfinite(capacity_factor)


def test_a_gpu_gets_the_ragged_all_to_all(monkeypatch):
    monkeypatch.setattr(programs, "_first_gpu", lambda: SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(programs, "lower_for_device", lambda *_: SimpleNamespace(launches=[], scratch={}))
    traced = jax.jit(with_gradients(spread(mesh_of(experts=4)))).trace(case(28, hidden=24))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "@ragged_all_to_all" in text
    assert re.findall(r"stablehlo\.all_(?:to_all|gather).*: \((.*?)\)", text) == ["tensor<4xi32>"]  # The counts.


def test_a_policy_that_keeps_the_received_tokens_does_not_send_them_again():
    layer, arrays = spread(mesh_of(experts=2), chunks=1), case(8)

    def exchanges(*names):
        remat = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*names))
        return str(jax.make_jaxpr(with_gradients(remat))(arrays)).count("ragged_all_to_all[")

    assert exchanges() == 7 + 3
    assert exchanges("fusemm_received_tokens", "fusemm_small_residuals") == 7


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({"chunks": 0}, {}, "chunks"),
        ({"capacity_factor": math.nan}, {}, "capacity_factor"),
        ({"precision": "fp4"}, {}, "precision"),
        ({}, {"expert_ids": np.zeros((8, 3), F32)}, "expert_ids"),
        ({}, {"expert_weights": np.zeros((8, 2), F32)}, "expert_weights"),
    ],
)
def test_a_wrong_argument_is_named(options, changes, cause):
    with pytest.raises(ValueError, match=f"^{cause}"):
        jax.eval_shape(spread(mesh_of(experts=2), **options), **case(8) | changes)


def test_data_parallel_weights_get_their_gradients_summed():
    arrays, _ = plain.inputs("mlp", F32, (40,), hidden=16, inner=8)
    by_rows = jax.shard_map(fusemm.mlp, mesh=mesh_of(data=4), in_specs=(P("data"), P(), P()), out_specs=P("data"))
    found = jax.jit(with_gradients(lambda x, w_up, w_down: by_rows(x, w_up, w_down)))(arrays)
    assert_same(found, with_gradients(fusemm.mlp)(jax.device_put(arrays, jax.devices("cpu")[0])))


def test_the_host_back_end_needs_no_spare_thread_of_xlas():
    script = """if True:
        import faulthandler, jax, jax.numpy as jnp, fusemm
        faulthandler.dump_traceback_later(120, exit=True)
        x, w = jnp.ones((600, 512)), jnp.ones((256, 512))
        print(sum(int(jax.jit(fusemm.linear)(x + 1, w)[0, 0]) for _ in range(20)))"""
    printed = python("-c", script, PJRT_NPROC="1", JAX_NUM_CPU_DEVICES="1", JAX_PLATFORMS="cpu")
    assert str(20 * 2 * 512) in printed.split()
