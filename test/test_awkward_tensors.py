"""Every entry point, given a tensor that is more than an address: it reads the values, or names the argument."""

import random
import re
from functools import partial

import awkward
import cases
import numpy as np
import plain
import pytest
import torch
from libraries import bits, library
from oracle import BF16
from test_catalogue import live_bits
from test_raw_kernels import X, square
from torch.utils._pytree import tree_flatten, tree_unflatten

import fusemm

SMALL = {"tokens": (9,), "hidden": 32, "inner": 32}


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    with awkward.process_group():
        yield


class Entry:
    """A function of named tensors. `run` gives the bits of its results, on copies of which some may be replaced."""

    def __init__(self, lib, function, arrays, written=()):
        self.lib = lib
        self.function = function
        self.tensors = {name: lib.array(x) for name, x in arrays.items()}
        self.written = written

    def arguments(self):
        return {name: awkward.copy(x) for name, x in self.tensors.items()}

    def numpy(self, tensor):
        tensor = vars(tensor).get("inner", getattr(tensor, "elem", tensor))  # Out of a wrapper.
        return self.lib.numpy(tensor.as_subclass(torch.Tensor).resolve_neg())

    def run(self, arguments):
        found = self.function(**arguments)
        results = [arguments[name] for name in self.written] or (found if isinstance(found, tuple) else [found])
        return [bits(self.numpy(x)) for x in results]


class Wrapper(Entry):
    def __init__(self, lib, label):
        fusion, self.case = cases.build(label)
        converted, self.targets = lib.arguments(fusion, self.case)
        options = {name: x for name, x in converted.items() if not torch.is_tensor(x)}
        super().__init__(lib, partial(getattr(fusemm, f"{fusion}_wrapper_sm100"), **options), {})
        self.tensors = {name: x for name, x in converted.items() if name not in options}

    def run(self, arguments):
        found = self.function(**arguments)
        return live_bits({key: x if x is None else self.numpy(x) for key, x in found.items()}, self.case)


def layer(name, lib, **settings):
    return Entry(lib, getattr(fusemm, name), plain.inputs(name, **SMALL | settings)[0])


def swiglu_class(lib):
    arrays = cases.dense("gemm_swiglu", "bf16")[1]
    ab12, c, *_ = fusemm.gemm_swiglu_wrapper_sm100(**arrays)
    arrays |= {"ab12_tensor": 0 * ab12, "c_tensor": 0 * c}
    fusion = fusemm.GemmSwigluSm100(*map(lib.array, arrays.values()))
    fusion.compile()
    return Entry(lib, fusion.execute, arrays, written=("ab12_tensor", "c_tensor"))


def users_fusion(lib):
    fusion = fusemm.epilogue(lambda acc: 2 * acc)
    return Entry(lib, lambda **given: fusion(**given)["d"], cases.dense("gemm", "bf16", m=8, n=64, k=32)[1])


def quantised_parts(lib, use):
    q = fusemm.quantize(lib.array(cases.Maker().normal((32, 64), BF16)), "mxfp8")

    def function(**named):
        stored = dict(zip(q.stored(), named.values(), strict=True))
        return use(fusemm.QuantizedTensor.from_stored(q.encoding, stored))

    name = "q" if use is fusemm.dequantize else "w"
    return Entry(lib, function, dict(zip((name, f"{name}_scales"), map(lib.numpy, q.stored().values()), strict=True)))


def sampling(name, lib, **options):
    make = cases.Maker()
    arrays = {"inp": make.normal((6, 2)), "grid": make.rng.permutation(6).astype(np.float32)[:, None]}
    arrays["out"] = make.normal((6, 2))
    return Entry(lib, partial(getattr(fusemm.pushpull, name), spline=0, **options), arrays, written=("out",))


def grouped_mm(lib):
    make = cases.Maker()
    arrays = {"a": make.normal((9, 32), BF16), "b": make.normal((2, 32, 16), BF16), "offs": np.array([4, 9])}
    return Entry(lib, fusemm.torch.grouped_mm, arrays)


def adapted(lib):
    """Its arguments have the names that the messages give them."""
    make = cases.Maker()
    arrays = plain.inputs("mlp", **SMALL)[0]
    shapes = {"lora_up[1].A": (4, 32), "lora_up[1].B": (32, 4), "lora_down.A": (4, 32), "lora_down.B": (32, 4)}
    w_up, w_down = lib.array(arrays["w_up"]).chunk(2), lib.array(arrays["w_down"])

    def function(**given):
        matrices = [given[name] for name in shapes]
        return fusemm.mlp(lib.array(arrays["x"]), w_up, w_down, lora_up=(None, matrices[:2]), lora_down=matrices[2:])

    return Entry(lib, function, {name: make.normal(shape) for name, shape in shapes.items()})


def with_out(lib, tokens):
    arrays = plain.inputs("linear", **SMALL | {"tokens": tokens})[0]
    return Entry(lib, fusemm.linear, arrays | {"out": np.ones_like(arrays["x"])}, written=("out",))


def with_fp8_copy(lib):
    x, w = map(lib.array, plain.inputs("linear", **SMALL)[0].values())
    copy = fusemm.fp8_copy(w)
    names = ["w.fp8", "w.fp8_scales", "w.fp8_transposed", "w.fp8_transposed_scales"]
    leaves, structure = tree_flatten(copy)

    def function(**given):
        return fusemm.linear(x, w, precision="fp8", fp8_copies={"w": tree_unflatten(given.values(), structure)})

    return Entry(lib, function, dict(zip(names, map(lib.numpy, leaves), strict=True)))


def router(lib):
    arrays = {"logits": cases.Maker().normal((2, 3, 16), BF16), "bias": cases.Maker(1).normal((16,))}
    return Entry(lib, partial(fusemm.route, top_k=3, groups=4, top_groups=2), arrays)


def balancing(lib):
    arrays = {"logits": cases.Maker().normal((3, 4)), "expert_ids": np.array([[0, 1], [3, 1], [2, 0]])}
    return Entry(lib, fusemm.torch.load_balancing_loss, arrays | {"mask": np.array([1, 1, 0])})


ENTRIES = {
    "linear": partial(layer, "linear", sizes=(4, 5), bias=True),
    "mlp": partial(layer, "mlp", tokens=(3, 3)),
    "moe": partial(layer, "moe", tokens=(3, 3), bias=True),
    "adapters": adapted,
    "out": partial(with_out, tokens=(9,)),
    "out_with_leading_axes": partial(with_out, tokens=(3, 3)),
    "fp8_copy": lambda lib: Entry(
        lib, lambda w: (*tree_flatten(fusemm.fp8_copy(w))[0],), {"w": cases.Maker().normal((32, 64), BF16)}
    ),
    "fp8_copies": with_fp8_copy,
    "route": router,
    "load_balancing_loss": balancing,
    "grouped_mm": grouped_mm,
    "class": swiglu_class,
    "epilogue": users_fusion,
    "quantize": lambda lib: Entry(
        lib, lambda x: (*fusemm.quantize(x, "mxfp8").stored().values(),), {"x": cases.Maker().normal((32, 64), BF16)}
    ),
    "dequantize": partial(quantised_parts, use=fusemm.dequantize),
    "quantised_weight": lambda lib: quantised_parts(
        lib, partial(fusemm.linear, lib.array(cases.Maker().normal((4, 64), BF16)))
    ),
    "kernel": lambda lib: Entry(lib, partial(square, scale=0.5, thread_count=X.shape), {"y": 0 * X, "x": X}, ("y",)),
    "pull": partial(sampling, "pull"),
    "push": partial(sampling, "push", shape=(6,)),
}
WRAPPERS = {cases.build(label)[0]: label for label in reversed(cases.CASES)}
ENTRIES |= {fusion: partial(Wrapper, label=label) for fusion, label in WRAPPERS.items()}


@pytest.mark.parametrize("name", ENTRIES)
def test_an_awkward_tensor_is_read_or_refused_by_name(where, name):
    entry, rng = ENTRIES[name](library(f"torch-{where}")), random.Random(name)
    wanted = entry.run(entry.arguments())  # So that every later call is a warm one.
    names = list(entry.tensors)

    for argument in names:
        for make, cause in awkward.UNREADABLE.values():
            arguments = entry.arguments()
            arguments[argument] = make(arguments[argument])
            named = rf"^{re.escape(argument)} (.*{cause}|dtype mismatch|must be an array of)"
            with pytest.raises(ValueError, match=named):
                entry.function(**arguments)
            assert all(torch.equal(arguments[key], entry.tensors[key]) for key in entry.written if key != argument)

    for kind in rng.sample(list(awkward.READABLE), 1 if name in WRAPPERS else len(awkward.READABLE)):
        arguments = entry.arguments()
        for argument in rng.sample(names, rng.randint(1, len(names))):
            arguments[argument] = awkward.READABLE[kind](arguments[argument])
        np.testing.assert_equal(entry.run(arguments), wanted, err_msg=kind)


@pytest.mark.parametrize("name", ["linear", "adapters", "out", "fp8_copy", "route", "class", "kernel", "quantize"])
def test_a_zero_tensor_reads_as_zeros_and_cannot_be_written(where, name):
    entry = ENTRIES[name](library(f"torch-{where}"))
    for argument, tensor in entry.tensors.items():
        arguments = entry.arguments() | {argument: awkward.zero(tensor)}
        if argument in entry.written:
            with pytest.raises(ValueError, match=f"{argument} is a ZeroTensor"):
                entry.run(arguments)
        else:
            wanted = entry.run(entry.arguments() | {argument: awkward.copy(tensor).zero_()})
            np.testing.assert_equal(entry.run(arguments), wanted)


@pytest.mark.parametrize("name", ["linear", "adapters", "fp8_copies", "route", "class", "kernel"])
def test_a_stray_meta_tensor_or_a_subclass_that_declines_is_named(where, name):
    entry = ENTRIES[name](library(f"torch-{where}"))
    argument, tensor = list(entry.tensors.items())[1]
    with pytest.raises(ValueError, match=f"{re.escape(argument)} must be .* is on meta"):
        entry.run(entry.arguments() | {argument: tensor.to("meta")})
    with pytest.raises(TypeError, match=f"{re.escape(argument)} is a Sealed"):
        entry.run(entry.arguments() | {argument: awkward.Sealed(tensor)})


def test_a_warm_call_sees_what_changed_in_a_tensor_of_the_same_shape(where):
    room = torch.randn(33 * 32, generator=torch.Generator().manual_seed(0)).to(where, torch.bfloat16)
    x = room[:1024].view(32, 32)
    for w in (x, x.clone(), x.T, room[1:1025].view(32, 32), room[32:].view(32, 32), x):
        plain.assert_close("y", fusemm.linear(x, w).cpu().double(), (x.double() @ w.double().T).cpu(), 1e-2)
    w = torch.ones_like(room)[32:].view(32, 32)
    w.untyped_storage().resize_(w.nbytes)  # Enough for its elements, but not at its offset.
    with pytest.raises(ValueError, match=r"w needs \d+ bytes"):
        fusemm.linear(x, w)


@pytest.mark.parametrize("module", [partial(fusemm.torch.GatedMLP, 8, 8), partial(fusemm.torch.MoE, 8, 8, 4, 2)])
def test_the_modules_have_the_same_gate(where, module):
    block, x = module(device=where), torch.linspace(-1, 1, 16, device=where).view(2, 8)
    for make in awkward.READABLE.values():
        assert torch.equal(block(make(x)), block(x))
    for kind, (make, cause) in awkward.UNREADABLE.items():
        if kind != "dtensor":  # The router's `Linear` has the first word on that.
            with pytest.raises(ValueError, match=f"^x .*{cause}"):
                block(make(x))


@pytest.mark.parametrize("name", ["x", "w"])
def test_autocast_does_not_read_freed_storage(where, name):
    tensors = {"x": torch.ones(4, 32, device=where), "w": torch.ones(16, 32, device=where)}
    tensors[name] = awkward.resized(tensors[name], 0)
    with torch.autocast(where, torch.bfloat16), pytest.raises(ValueError, match=f"{name} needs"):
        fusemm.linear(**tensors)


def test_the_backward_pass_has_the_same_gate(where):
    arrays = plain.inputs("linear", **SMALL)[0]
    x, w = (library(f"torch-{where}").array(array).requires_grad_() for array in arrays.values())
    y = fusemm.linear(x, w)
    grad = y.detach().cos()
    wanted = torch.autograd.grad(y, (x, w), grad, retain_graph=True)
    for make in awkward.READABLE.values():
        found = torch.autograd.grad(y, (x, w), make(grad), retain_graph=True)
        assert all(map(torch.equal, found, wanted))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, awkward.Boxed):
        assert all(map(torch.equal, torch.autograd.grad(fusemm.linear(x, w), (x, w), grad), wanted))

    with pytest.raises(ValueError, match="grad needs"):
        torch.autograd.grad(y, x, awkward.resized(grad, 0), retain_graph=True)
    with pytest.raises(ValueError, match="grad is batched by is_grads_batched"):
        torch.autograd.grad(y, x, grad[None], retain_graph=True, is_grads_batched=True)
    w.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="w needs"):
        torch.autograd.grad(y, x, grad)


def test_a_buffer_for_gradients_has_the_same_gate(where):
    x = torch.ones(4, 32, dtype=torch.bfloat16, device=where)
    w = x.new_ones(16, 32, requires_grad=True)
    for make in awkward.READABLE.values():
        buffer = make(torch.ones(16, 32, device=where))
        fusemm.linear(x, w, accumulate_grads={"w": buffer}).sum().backward()
        assert (buffer == 5).all() and w.grad is None
    unusable = [make for make, _ in awkward.UNREADABLE.values()] + [awkward.zero, lambda x: x[:1].expand_as(x)]
    for make in unusable:
        with pytest.raises(ValueError, match=re.escape("accumulate_grads['w']")):
            fusemm.linear(x, w, accumulate_grads={"w": make(torch.ones(16, 32, device=where))})


def test_samples_need_no_memory_but_must_have_strides(where):
    entry = swiglu_class(library(f"torch-{where}"))
    samples = list(entry.tensors.values())
    fusion = fusemm.GemmSwigluSm100(awkward.resized(samples[0], 0), *map(awkward.Boxed, samples[1:]))
    fusion.compile()
    wanted = entry.run(entry.arguments())
    entry.function = fusion.execute
    np.testing.assert_equal(entry.run(entry.arguments()), wanted)
    with pytest.raises(ValueError, match=r"sample_a.*sparse"):
        fusemm.GemmSwigluSm100(samples[0].to_sparse(), *samples[1:]).check_support()
