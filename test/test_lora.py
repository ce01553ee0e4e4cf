"""Adapters inside the layers, against plain layers whose weights have them added in float64."""

from functools import partial

import numpy as np
import plain
import pytest
import torch
from cases import RAGGED, Maker
from libraries import bits, library
from oracle import BF16, F32
from test_architectures import compiled_ptx, gemm_of
from test_fp8 import weight
from test_layers import build, compare, in_torch, ours, results
from test_limits import H100, L4
from weights import decode, placed, random_parts

import fusemm
from fusemm.backends.cute.sm90.config import CONFIGS, Config
from fusemm.backends.cute.spec import Choice
from fusemm.tools.forcing import forcing
from fusemm.tools.precompile import launches_of

SCALE = 0.75


class Adapted:
    """A case of `plain`, with adapters among its arrays as "w_up.0.A" and so on.

    `ranks` has one number for each adapted weight, or two for gate and up, where None is no adapter.
    """

    def __init__(self, label, ranks, adapter_dtype=None, pair=False, **changes):
        self.layer, self.arrays, self.options = build(label, **changes)
        self.ranks = ranks
        self.pair = pair
        self.first = "w" if self.layer == "linear" else "w_up"
        make = Maker(3)
        dtype = adapter_dtype or self.arrays["x"].dtype
        for name, rank in ranks.items():
            *stack, width, depth = self._as_rows(self.arrays[name]).shape
            members = rank if isinstance(rank, tuple) else (rank,)
            for side, r in enumerate(members):
                if r is not None:
                    self.arrays[f"{name}.{side}.A"] = make.normal((*stack, r, depth), dtype, depth**-0.5)
                    self.arrays[f"{name}.{side}.B"] = make.normal((*stack, width // len(members), r), dtype, 0.25)

    def _as_rows(self, w):
        return w.swapaxes(-1, -2) if self.options.get("transposed") else w

    def _pop(self, arrays, name):
        sides = range(2 if isinstance(self.ranks[name], tuple) else 1)
        pairs = [(arrays.pop(f"{name}.{side}.A", None), arrays.pop(f"{name}.{side}.B", None)) for side in sides]
        return [None if a is None else (a, b) for a, b in pairs]

    def ours(self, **arrays):
        for name in self.ranks:
            pairs = self._pop(arrays, name)
            arrays["lora" + name[1:]] = tuple(pairs) if len(pairs) == 2 else pairs[0]
        if self.pair:
            half = arrays[self.first].shape[-2] // 2
            arrays[self.first] = arrays[self.first][..., :half, :], arrays[self.first][..., half:, :]
        return ours(self.layer, self.options)(**arrays, lora_scale=SCALE)

    def _merged(self, **arrays):
        for name in self.ranks:
            pairs = self._pop(arrays, name)
            pieces = self._as_rows(arrays[name]).chunk(len(pairs), -2)
            pieces = [w if ab is None else w + SCALE * ab[1] @ ab[0] for w, ab in zip(pieces, pairs, strict=True)]
            arrays[name] = self._as_rows(torch.cat(pieces, -2))
        return getattr(plain, self.layer)(torch, **arrays, **self.options)

    def expected(self, frozen=()):
        exact = {name: x if name in plain.INTEGERS else x.astype(float) for name, x in self.arrays.items()}
        return in_torch(self._merged, {name: torch.from_numpy(x) for name, x in exact.items()}, frozen)


BOTH = {"w_up": 16, "w_down": 8}
CASES = {
    "linear": partial(Adapted, "linear", {"w": 16}),
    "linear-odd": partial(Adapted, "linear-bias-odd", {"w": 3}, F32),
    "linear-transposed": partial(Adapted, "linear-grouped", {"w": 72}),
    "linear-two-for-a-pair": partial(Adapted, "linear", {"w": (8, 24)}, pair=True),
    "linear-float32": partial(Adapted, "linear-float32", {"w": 4}),
    "mlp-up-alone": partial(Adapted, "mlp", {"w_up": (None, 16)}, F32, pair=True),
    "mlp-one-for-a-pair": partial(Adapted, "mlp", BOTH, pair=True),
    "mlp-blocks32": partial(Adapted, "mlp-blocks32", BOTH),
    "moe": partial(Adapted, "moe", BOTH),
    "moe-two-for-a-pair": partial(Adapted, "moe", {"w_up": (16, 16), "w_down": 16}, pair=True),
    "moe-pairs": partial(Adapted, "moe-gpt_oss", BOTH, F32, activation="swiglu"),
    "moe-float16": partial(Adapted, "moe-decode", BOTH),
}


@pytest.mark.parametrize("label", CASES)
def test_values_and_gradients(label, where):
    case = CASES[label]()
    found = results(library(f"torch-{where}"), case.ours, case.arrays)
    compare(found, case.expected(), case.arrays["x"].dtype)
    assert all(found[name].dtype == x.dtype for name, x in case.arrays.items() if name in found)


def test_values_and_gradients_in_jax(where):
    case = CASES["moe-two-for-a-pair"]()
    compare(results(library(f"jax-{where}"), case.ours, case.arrays), case.expected(), BF16)


def on_frozen(lib, format_name, **options):
    """A MoE case, its layer with quantised weights, and the other arrays."""
    case = Adapted("moe", {"w_up": 16, "w_down": 16}, hidden=256, inner=128, tokens=(100,))
    frozen = {}
    for name in ("w_up", "w_down"):
        frozen[name], case.arrays[name] = weight(lib, format_name, case.arrays[name].shape)
        case.arrays[f"{name}.0.B"] *= case.arrays[name].std() * 16
    case.arrays["x"] /= case.arrays["w_up"].std() * 16
    return case, partial(case.ours, **frozen, **options), {n: x for n, x in case.arrays.items() if n not in frozen}


@pytest.mark.parametrize(
    ("format_name", "precision"),
    [("mxfp4", None), ("nvfp4", None), ("int4", None), ("fp8_channel", None), ("fp8_block", "fp8"), ("mxfp4", "fp8")],
)
def test_a_frozen_quantised_base(where, format_name, precision):
    """As in https://github.com/unslothai/unsloth-zoo/issues/606, the adapters must get gradients."""
    lib = library(f"torch-{where}")
    case, layer, arrays = on_frozen(lib, format_name, precision=precision)
    found = results(lib, layer, arrays)
    wanted = case.expected(frozen=("w_up", "w_down"))
    assert set(found) == set(wanted)
    for name in wanted:
        plain.assert_close(name, found[name], wanted[name], 0.08 if precision else 0.02)


def test_it_compiles_in_one_graph(where):
    case = CASES["mlp-up-alone"]()
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    compare(results(library(f"torch-{where}"), compiled, case.arrays), case.expected(), BF16)


def adapter_step(case, layer=None, arrays=None):
    tensors = {name: library("torch-cpu").array(x) for name, x in (arrays or case.arrays).items()}
    return partial(in_torch, layer or case.ours, tensors, frozen=("w_up", "w_down"))


def with_addends(launches):
    return [launch for launch in launches if gemm_of(launch) and gemm_of(launch).spec.addends]


def test_on_hopper_adapters_ride_in_the_k_loops(tmp_path):
    """Two projections, forward and backward. No launch stores or loads an adapter's product."""
    launches = launches_of(adapter_step(CASES["moe-two-for-a-pair"]()), H100, [CONFIGS[0]])
    assert not any("product" in buffer for launch in launches for buffer in launch.buffers.values())
    assert {len(launch.kernel.spec.addends) for launch in with_addends(launches)} == {1, 2}
    compiled_ptx(with_addends(launches)[0], H100, tmp_path)


@pytest.mark.parametrize(("format_name", "precision", "config"), [("mxfp4", None, -1), ("fp8_block", "fp8", 7)])
def test_the_quantised_k_loops_take_them_too(format_name, precision, config, tmp_path):
    step = adapter_step(*on_frozen(library("torch-cpu"), format_name, precision=precision))
    launches = with_addends(launches_of(step, H100, [CONFIGS[config]]))
    first = next(launch for launch in launches if launch.kernel.config == CONFIGS[config])
    assert "f32.bf16.bf16" in compiled_ptx(first, H100, tmp_path)


@pytest.mark.parametrize(("format_name", "parts"), [("fp8_channel", {}), ("nvfp4", {"tensor_scale": (4,)})])
def test_scales_that_would_wait_for_the_epilogue_let_them_in(format_name, parts):
    q, _ = weight(library("numpy"), format_name, (4, 256, 128), **parts)
    adapter = ones(4, 16, 128), ones(4, 256, 16)
    call = partial(fusemm.linear, ones(600, 128), q, group_ends=np.int32([9, 99, 300, 600]), lora=adapter)
    (launch,) = with_addends(launches_of(call, H100))
    assert launch.kernel.spec.early_scales
    assert not with_addends(launches_of(call, L4))


def scaled_weight(lib, format_name, shape, **options):
    """With zeros among the scales that are constant along the depth."""
    parts = random_parts(format_name, shape, **options)
    parts["tensor_scale" if "tensor_scale" in parts else "scales"].reshape(-1)[::3] = 0
    return fusemm.QuantizedTensor.from_parts(format_name, **placed(lib, parts)), decode(format_name, **parts)


GROUPS = len(RAGGED)
SCALED = {
    "tensor": ("nvfp4", {"tensor_scale": (GROUPS,)}, {}),
    "halves": ("nvfp4", {"tensor_scale": (GROUPS, 2)}, {"activation": "swiglu"}),
    "channel": ("fp8_channel", {}, {}),
    "channel-halves": ("fp8_channel", {}, {"activation": "swiglu"}),
    "channel-pairs": ("fp8_channel", {}, {"activation": "swiglu", "gate_layout": "pairs"}),
    "both-in-fp8": ("nvfp4", {"tensor_scale": (GROUPS,)}, {"activation": "swiglu", "precision": "fp8"}),
}


@pytest.mark.parametrize("config", [None, Config(128, 256, pingpong=False)], ids=["usual", "unswapped"])
@pytest.mark.parametrize("label", SCALED)
def test_the_weights_scales_do_not_reach_an_adapter(where, label, config):
    format_name, parts, options = SCALED[label]
    lib = library(f"torch-{where}")
    q, w = scaled_weight(lib, format_name, (GROUPS, 320, 256), **parts)
    make = Maker(5)
    x = make.normal((sum(RAGGED), 256), BF16, 0.25)
    a = make.normal((GROUPS, 24, 256), BF16, 1 / 16)
    b = make.normal((GROUPS, 320, 24), BF16, 0.5)
    ends = np.cumsum(RAGGED, dtype=np.int32)
    layer = partial(fusemm.linear, w=q, group_ends=lib.array(ends), lora=(lib.array(a), lib.array(b)), **options)
    with forcing(Choice(config)):
        found = results(lib, layer, {"x": x})
    merged = torch.from_numpy(w + b.astype(float) @ a.astype(float))
    plain_options = {name: value for name, value in options.items() if name != "precision"}
    plain_layer = partial(plain.linear, torch, w=merged, group_ends=torch.from_numpy(ends), **plain_options)
    for name, wanted in in_torch(plain_layer, {"x": torch.from_numpy(x.astype(float))}).items():
        plain.assert_close(name, found[name], wanted, 0.08 if "precision" in options else 0.02)


def test_an_adapter_for_one_of_a_scaled_pair(where):
    lib = library(f"torch-{where}")
    (gate, w_gate), (up, w_up) = (scaled_weight(lib, "fp8_channel", (160, 256), seed=seed) for seed in range(2))
    make = Maker(5)
    x, a, b = (make.normal(shape, BF16, 0.25) for shape in ((70, 256), (16, 256), (160, 16)))
    found = fusemm.linear(lib.array(x), (gate, up), activation="swiglu", lora=(None, (lib.array(a), lib.array(b))))
    merged = np.concatenate([w_gate, w_up + b.astype(float) @ a.astype(float)])
    wanted = plain.linear(torch, torch.from_numpy(x.astype(float)), torch.from_numpy(merged), activation="swiglu")
    plain.assert_close("y", lib.numpy(found), wanted.numpy(), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.name)
@pytest.mark.parametrize("format_name", [None, "mxfp4", "fp8_channel"])
def test_a_token_gets_the_same_bits_from_every_tile(format_name, config):
    lib = library("torch-cuda")
    case = CASES["moe-two-for-a-pair"]()
    _, layer, arrays = on_frozen(lib, format_name) if format_name else (case, case.ours, case.arrays)
    tensors = {name: lib.array(x) for name, x in arrays.items()}
    usual = bits(lib.numpy(layer(**tensors)))
    with forcing(Choice(config)):
        np.testing.assert_array_equal(bits(lib.numpy(layer(**tensors))), usual)


def ones(*shape):
    return np.ones(shape, BF16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lora": ones(4, 8)}, r"lora must be the pair \(A, B\)"),
        ({"lora": (ones(4, 8), None)}, r"lora must be the pair \(A, B\)"),
        ({"lora": (ones(4, 9), ones(6, 4))}, r"lora.A shape mismatch: expected \(\*, 8\)"),
        ({"lora": (ones(4, 8), ones(4, 6))}, r"lora.B shape mismatch: expected \(6, 4\)"),
        ({"lora": (ones(4, 8), np.ones((6, 4), "int32"))}, "lora.B dtype mismatch"),
        ({"lora": ((ones(4, 8), ones(3, 4)), None)}, "lora may be two pairs"),
        ({"lora": (ones(4, 8), ones(6, 4)), "lora_scale": float("nan")}, "lora_scale must be a finite"),
    ],
)
def test_wrong_adapters_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fusemm.linear(ones(2, 8), ones(6, 8), **arguments)


@pytest.mark.parametrize(("rows", "rank"), [(0, 4), (3, 0)])
def test_no_rows_or_no_rank(lib, rows, rank):
    x, w, a, b = map(lib.array, (ones(rows, 8), ones(6, 8), ones(rank, 8), ones(6, rank)))
    np.testing.assert_array_equal(lib.numpy(fusemm.linear(x, w, lora=(a, b))), 8 * ones(rows, 6))


TURNED = [
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("mxfp8", {}),
    ("fp8_block", {}),
    ("fp8_channel", {}),
    ("int4", {"group_size": 32, "zero_points": True}),
    ("int4", {"group_size": 48, "scale_dtype": F32}),
]


@pytest.mark.parametrize(("format_name", "options"), TURNED)
def test_the_input_gradient_decodes_the_weights_on_the_way(where, format_name, options):
    """With B at zero, the gradient has the bits of the call without adapters, which expands the weights."""
    lib = library(f"torch-{where}")
    q, _ = weight(lib, format_name, (len(RAGGED), 200, 288), **options)
    ends = lib.array(np.cumsum(RAGGED, dtype=np.int32))
    adapter = lib.array(ones(len(RAGGED), 8, 288)), lib.array(0 * ones(len(RAGGED), 200, 8))
    x = {"x": ones(sum(RAGGED), 288)}
    found, wanted = (results(lib, partial(fusemm.linear, w=q, group_ends=ends, lora=ab), x) for ab in (adapter, None))
    assert found["x"].any()
    np.testing.assert_array_equal(found["x"], wanted["x"])


@pytest.mark.parametrize("target", [H100, L4])
@pytest.mark.parametrize("format_name", ["mxfp4", "nvfp4", "int4", "fp8_block"])
def test_a_step_expands_no_weight(format_name, target, tmp_path):
    step = adapter_step(*on_frozen(library("torch-cpu"), format_name))
    launches = launches_of(step, target)
    assert not any("ExpandRows" in repr(launch.kernel) for launch in launches)
    turned = [launch for launch in launches if "Turned" in repr(launch.kernel)]
    assert len(turned) == 2
    if format_name == "mxfp4":
        assert ".trans" in compiled_ptx(turned[-1], target, tmp_path)
