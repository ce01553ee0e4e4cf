"""What each weight format means, in `quantize`, `dequantize` and products, against a decoder of the tests' own."""

import json
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
import plain
import pytest
import weights
from cases import Maker
from libraries import bits, library
from made_up import MADE_UP
from oracle import BF16, E4M3, F16, F32, f64
from weights import NAMES, decode, on_host, placed, random_parts

import fusemm
from fusemm import QuantizedTensor
from fusemm._typing import FormatName
from fusemm.engine.operation import Operation, recording
from fusemm.formats.format import FORMATS, Encoding, declare
from fusemm.program.epilogue import Epilogue
from fusemm.program.quantized import as_arguments, read_quantized
from fusemm.program.steps import Problem

# `plain` multiplies infinity by zero, in a branch that it does not take.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:plain")

# Both axes end inside a block of every format but NVFP4, and the second half of N starts inside one.
SHAPE = (3, 200, 720)
VARIANTS = {
    "mxfp8": ("mxfp8", {}),
    "mxfp4 with bytes for scales": ("mxfp4", {"scale_dtype": np.uint8}),
    "nvfp4 with one tensor scale": ("nvfp4", {"tensor_scale": ()}),
    "nvfp4 by expert": ("nvfp4", {"tensor_scale": (3,)}),
    "nvfp4 by half": ("nvfp4", {"tensor_scale": (3, 2)}),
    "fp8_block": ("fp8_block", {}),
    "fp8_block with bytes for scales": ("fp8_block", {"scale_dtype": np.uint8}),
    "fp8_channel": ("fp8_channel", {"scale_dtype": BF16}),
    "int4 with a short last group": ("int4", {"group_size": 128}),
    "int4 in groups of 24": ("int4", {"group_size": 24, "zero_points": True, "scale_dtype": F16}),
    "int4 by row": ("int4", {"group_size": 720, "zero_points": True}),
}


def variant(lib, label):
    name, options = VARIANTS[label]
    parts = random_parts(name, SHAPE, **options)
    return QuantizedTensor.from_parts(name, **placed(lib, parts)), parts


def ends(lib, *totals):
    return lib.array(np.array(totals, np.int32))


def relative_error(found, wanted):
    """Of each matrix."""
    return np.linalg.norm(f64(found) - f64(wanted), axis=(-2, -1)) / np.linalg.norm(f64(wanted), axis=(-2, -1))


def test_the_type_of_a_format_name_lists_the_formats():
    assert set(get_args(FormatName)) == set(FORMATS) - {MADE_UP.name} == set(NAMES)


def test_an_encoding_survives_json():
    encoding = fusemm.quantize(np.ones((4, 64), F32), "int4", 32).encoding
    assert {Encoding(*json.loads(json.dumps(encoding)))} == {encoding}


@pytest.mark.parametrize("label", list(VARIANTS))
def test_parts_mean_what_checkpoints_mean_and_come_back_bit_for_bit(lib, label):
    q, parts = variant(lib, label)
    assert q.shape == SHAPE
    np.testing.assert_allclose(lib.numpy(fusemm.dequantize(q)), decode(q.format, **parts), rtol=2e-7)
    again = on_host(lib, q.parts())
    assert again.keys() == parts.keys()
    for name, part in parts.items():
        part = np.asarray(part)
        np.testing.assert_array_equal(bits(again[name]), bits(part), strict=True)
        assert again[name].dtype == part.dtype


def words(word, count):
    return np.full(count, word, "<u4").view(np.uint8)


def fp4_bytes(count):
    return np.tile(np.array([0x21, 0xF7], np.uint8), count)


COUNTING = [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5]
# As the formats' own libraries pack them: format, a row of values, its scale, the other parts, and the row's start.
PACKED = {
    "E4M3": ("fp8_channel", np.array([0x38, 0xC4, 0x7E], np.uint8).view(E4M3), BF16.type(0.5), {}, [0.5, -1.5, 224]),
    "gpt-oss": ("mxfp4", fp4_bytes(8), np.uint8(126), {}, [0.25, 0.5, 3, -3]),
    "ModelOpt": ("nvfp4", fp4_bytes(4), np.uint8(0x40).view(E4M3), {"tensor_scale": 4.0}, [4, 8, 48, -48]),
    "compressed-tensors NVFP4": ("nvfp4", fp4_bytes(4), E4M3.type(2), {"tensor_scale": 1 / 4}, [0.25, 0.5, 3, -3]),
    "compressed-tensors INT4": ("int4", words(0x76543210, 4), BF16.type(0.5), {}, COUNTING),
    "GPTQ": ("int4", words(0x76543210, 4), BF16.type(0.5), {"zero_points": np.array([[7 + 1]], np.uint8)}, COUNTING),
}


@pytest.mark.parametrize("label", list(PACKED))
def test_known_bytes_give_known_values(lib, label):
    name, row, scale, others, wanted = PACKED[label]
    parts = {"values": row[None], "scales": np.full((1, 1), scale), **others}
    q = QuantizedTensor.from_parts(name, **placed(lib, parts))
    assert lib.numpy(fusemm.dequantize(q))[0, : len(wanted)].tolist() == wanted


def test_zero_points_run_along_the_rows(lib):
    parts = {
        "values": np.full((8, 16), 0x77, np.uint8),
        "scales": np.full((8, 1), 0.5, BF16),
        "zero_points": np.arange(8, dtype=np.uint8)[:, None],
    }
    found = lib.numpy(fusemm.dequantize(QuantizedTensor.from_parts("int4", **placed(lib, parts))))
    assert found[:, 0].tolist() == [3.5, 3, 2.5, 2, 1.5, 1, 0.5, 0]


@pytest.mark.parametrize(
    ("name", "group_size"), [("fp8_block", None), ("fp8_channel", None), ("int4", None), ("int4", 24), ("int4", 720)]
)
def test_quantize_scales_each_block_by_its_largest_magnitude(lib, name, group_size):
    sizes = np.array([1, 1e-30, 1e30])[:, None, None] * 2.0 ** (np.arange(720) // 100)
    x = (Maker().normal(SHAPE) * sizes).astype(BF16)
    x[0, :128, 128:256] = 0
    x[0, 150] = 0
    q = fusemm.quantize(lib.array(x), name, group_size)
    parts = on_host(lib, q.parts())
    block_rows, block_depth = weights.block_of(name, 720, group_size or 128)
    largest = np.maximum.reduceat(abs(x.astype(F32)), np.arange(0, 200, block_rows), 1)
    largest = np.maximum.reduceat(largest, np.arange(0, 720, block_depth), 2)
    scales = (largest / F32.type(7 if name == "int4" else 448)).astype(weights.SCALE_DTYPES[name])
    np.testing.assert_array_equal(parts["scales"], scales, strict=True)

    each = scales.astype(F32).repeat(block_rows, 1).repeat(block_depth, 2)[:, :200, :720]
    scaled = x.astype(F32) / np.where(each == 0, 1, each)
    rounded = np.rint(scaled + 8) - 8 if name == "int4" else scaled.astype(E4M3)
    np.testing.assert_array_equal(decode(name, **parts), f64(rounded) * each)
    assert q.nbytes == parts["values"].nbytes + parts["scales"].nbytes


@pytest.mark.parametrize(("name", "value"), [*product(NAMES, [np.nan]), *product(NAMES[2:], [np.inf])])
def test_a_value_that_is_no_number_spoils_its_block_and_no_other(lib, name, value):
    x = Maker().normal(SHAPE, BF16)
    x[1, 130, 300] = value
    block_rows, block_depth = weights.block_of(name, 720, 128)
    spoiled = np.zeros(SHAPE, bool)
    spoiled[1] = (np.arange(200)[:, None] // block_rows == 130 // block_rows) & (
        np.arange(720) // block_depth == 300 // block_depth
    )
    found = lib.numpy(fusemm.dequantize(fusemm.quantize(lib.array(x), name)))
    np.testing.assert_array_equal(~np.isfinite(found), spoiled)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(0, 8, 64), (2, 0, 64), (2, 8, 0)])
def test_empty_weights(mutable, name, shape):
    q = fusemm.quantize(mutable.array(np.zeros(shape, BF16)), name)
    again = QuantizedTensor.from_parts(name, **q.parts())
    assert tuple(fusemm.dequantize(q).shape) == tuple(fusemm.dequantize(again).shape) == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "int8"}, "format must be one of 'mxfp8'"),
        ({"format": "mxfp4", "group_size": 32}, "group_size must be None for 'mxfp4'"),
        ({"format": "int4", "group_size": 0}, "group_size must be a positive integer"),
        ({"format": "int4", "group_size": 32.0}, "group_size must be a positive integer"),
        ({"format": "fp8_block", "norm_const": 2.0}, "norm_const must be None"),
        ({"format": "nvfp4", "norm_const": 0.0}, "norm_const must be finite and positive"),
        ({"format": "nvfp4", "norm_const": np.ones(1)}, "norm_const must be a Python number"),
        ({"format": "int4", "x": np.ones((4, 33), F32)}, "x must be .* K even"),
        ({"format": "int4", "x": [1.0]}, "x must be an array"),
        ({"format": "int4", "x": np.ones((4, 32))}, "x dtype mismatch"),
    ],
)
def test_quantize_names_a_wrong_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        fusemm.quantize(**{"x": np.ones((4, 64), F32)} | arguments)


def test_nvfp4_is_about_as_accurate_at_any_size(lib):
    """The error is 0.095 for weights of size one."""
    sizes = np.array([1, 0.02, 0.01, 0.004, 0.002, 1e-30, 3000, 1e30])
    x = (Maker().normal((len(sizes), 64, 256)) * sizes[:, None, None]).astype(BF16)
    q = fusemm.quantize(lib.array(x), "nvfp4")
    parts = on_host(lib, q.parts())
    assert (relative_error(decode("nvfp4", **parts), x) < 0.11).all()
    np.testing.assert_array_equal(lib.numpy(fusemm.dequantize(q)), decode("nvfp4", **parts))
    assert (np.frexp(parts["tensor_scale"])[0] == 0.5).all()
    assert q.norm_const == 1


def test_nvfp4_gives_the_fusions_the_bits_of_no_tensor_scale_where_those_are_good(lib):
    sizes = np.array([0.06, 1, 400])
    x = (Maker().normal((3, 64, 256)) * sizes[:, None, None]).astype(BF16)
    x[:, 0] = 0
    default, unscaled = (fusemm.quantize(lib.array(x), "nvfp4", norm_const=value) for value in (None, 1.0))
    stored_bytes = default.nbytes
    for name in ("data", "scales"):
        found, wanted = (lib.numpy(getattr(q, name)) for q in (default, unscaled))
        np.testing.assert_array_equal(bits(found), bits(wanted), strict=True)
    assert default.scales is default.scales  # Callers keep its address.
    assert stored_bytes == unscaled.nbytes + 3 * 4


def test_nvfp4_gives_the_fusions_no_worse_than_no_tensor_scale_at_any_size(lib):
    sizes = np.array([0.03, 0.02, 0.01, 0.007, 0.005, 0.003, 0.001])
    x = (Maker().normal((len(sizes), 64, 256)) * sizes[:, None, None]).astype(BF16)
    q = fusemm.quantize(lib.array(x), "nvfp4")
    folded = fusemm.dequantize(QuantizedTensor(q.data, q.scales, q.format, q.shape))
    unscaled = fusemm.dequantize(fusemm.quantize(lib.array(x), "nvfp4", norm_const=1.0))
    assert (relative_error(lib.numpy(folded), x) <= 1.005 * relative_error(lib.numpy(unscaled), x)).all()


@pytest.mark.parametrize("name", NAMES[:3])
def test_writing_into_data_and_scales_changes_the_weight(mutable, name):
    q, other = (fusemm.quantize(mutable.array(Maker(i).normal((3, 64, 256), BF16, 40**i)), name) for i in (0, 1))
    as_bytes = np.uint8 if mutable.name == "numpy" else mutable.torch.uint8
    q.data.view(as_bytes)[...] = other.data.view(as_bytes)
    q.scales.view(as_bytes)[...] = other.scales.view(as_bytes)
    np.testing.assert_array_equal(*(mutable.numpy(fusemm.dequantize(each)) for each in (q, other)))


@pytest.mark.parametrize("label", list(VARIANTS))
def test_linear_reads_every_variant(lib, label):
    q, parts = variant(lib, label)
    x = Maker().normal((20, 720), BF16, 0.2)
    found = fusemm.linear(lib.array(x), q, activation="swiglu", group_ends=ends(lib, 7, 7, 20))
    wanted = plain.linear(np, f64(x), decode(q.format, **parts), activation="swiglu", group_ends=[7, 7, 20])
    plain.assert_close("y", lib.numpy(found), wanted, 1e-2)


@pytest.mark.parametrize("gate_layout", ["pairs", "blocks32"])
def test_scales_that_wait_for_the_epilogue_follow_the_gate_layout(gate_layout):
    parts = random_parts("fp8_channel", (192, 64), tensor_scale=(2,))
    x = Maker().normal((5, 64), F32)
    options = {"activation": "swiglu", "gate_layout": gate_layout}
    found = fusemm.linear(x, QuantizedTensor.from_parts("fp8_channel", **parts), **options)
    plain.assert_close("y", found, plain.linear(np, f64(x), decode("fp8_channel", **parts), **options), 1e-5)


@pytest.mark.parametrize("label", ["nvfp4 by half", "fp8_block", "fp8_channel", "int4 in groups of 24"])
def test_the_inputs_gradient_contracts_across_the_scales(where, label):
    lib = library(f"torch-{where}")
    q, parts = variant(lib, label)
    x = lib.array(np.zeros((20, 720), BF16)).requires_grad_()
    grad = Maker().normal((20, 200), BF16)
    fusemm.linear(x, q, group_ends=ends(lib, 7, 7, 20)).backward(lib.array(grad))
    wanted = plain.linear(np, f64(grad), decode(q.format, **parts), group_ends=[7, 7, 20], transposed=True)
    plain.assert_close("grad", lib.numpy(x.grad), wanted, 1e-2)


def test_fp8_blocks_stay_128_wide_and_never_span_two_experts(lib):
    scales = np.array([[1, 2], [4, 8]], F32) * np.array([1, 2.0**-24], F32)[:, None, None]
    w = scales.repeat(128, 1).repeat(128, 2)[:, :200, :160].astype(BF16)
    stored = QuantizedTensor.from_parts("fp8_block", lib.array(np.ones(w.shape, E4M3)), lib.array(scales))
    wanted = np.array([192.0] * 128 + [768.0] * 72) * np.array([[1], [2.0**-24]])
    for q in (stored, fusemm.quantize(lib.array(w), "fp8_block")):
        found = fusemm.linear(lib.array(np.ones((2, 160), BF16)), q, group_ends=ends(lib, 1, 2), out_dtype="float32")
        np.testing.assert_allclose(lib.numpy(found), wanted, rtol=1e-5)


def test_int4_zero_points_differ_by_expert_and_group(lib):
    parts = {
        "values": np.full((2, 32, 32), 0xF1, np.uint8),
        "scales": np.tile(np.array([0.5, 2], F32), (2, 32, 1)),
        "zero_points": np.tile(np.array([[[0, 15]], [[8, 3]]], np.uint8), (1, 32, 1)),
    }
    q = QuantizedTensor.from_parts("int4", **placed(lib, parts))
    x = np.tile(np.array([1, 0], BF16), (2, 32))  # Meets only the codes of 1: sixteen in each group.
    found = fusemm.linear(lib.array(x), q, group_ends=ends(lib, 1, 2), out_dtype="float32")
    np.testing.assert_array_equal(lib.numpy(found), np.repeat([[-440], [-120]], 32, 1))


@pytest.mark.parametrize(
    ("name", "scale", "tensor_scale"), [("fp8_block", 2.0**20, 2.0**-24), ("fp8_channel", 2.0**-30, 2.0**26)]
)
def test_fp16_tokens_meet_no_factor_outside_their_range(lib, name, scale, tensor_scale):
    scales = np.full((1, 1) if name == "fp8_block" else (64, 1), scale, F32)
    parts = {"values": np.full((64, 64), 2, E4M3), "scales": scales, "tensor_scale": tensor_scale}
    found = fusemm.linear(lib.array(np.ones((2, 64), F16)), QuantizedTensor.from_parts(name, **placed(lib, parts)))
    np.testing.assert_array_equal(lib.numpy(found), np.full((2, 64), 8))


@pytest.mark.parametrize(
    ("label", "left_on_the_weight"),
    [
        ("fp8_channel", {"values"}),
        ("int4 by row", {"values", "zero_points"}),
        ("nvfp4 by half", {"values", "scales"}),
        ("fp8_block", {"values", "scales"}),
    ],
)
def test_only_scales_that_vary_along_the_depth_stay_on_the_weight(label, left_on_the_weight):
    name, options = VARIANTS[label]
    q = QuantizedTensor.from_parts(name, **random_parts(name, SHAPE, **options))
    with recording() as programs:
        fusemm.linear(np.ones((3, 720), BF16), q, group_ends=np.array([1, 2, 3], np.int32))
    weight = programs[0].steps[-1].b
    assert set(weight.parts) == left_on_the_weight
    assert not {200, 720} & {size for view in weight.parts.values() for size in view.layout.block}


@Operation
def gate_times_up(call):
    """`(x @ gate.T) * (x @ up.T)` for three quantised tensors."""
    x, gate, up = (read_quantized(call, name, call.get(f"{name}.encoding")) for name in ("x", "gate", "up"))
    problem = Problem("dense", x.values.shape[0], gate.values.shape[0], depth=x.values.shape[1])
    e = Epilogue(call, problem, x, replace(gate, second_half=up), wide_product=True, gate_layout="halves")
    call.rank = 2
    first, second = e.split(e.acc)
    e.store(e.output_view("y", "float32"), first * second)
    e.finish()


@pytest.mark.parametrize("name", ["fp8_channel", "fp8_block"])
def test_both_operands_and_both_halves_keep_scales_of_their_own(name):
    tensors = {
        "x": ("fp8_channel", random_parts("fp8_channel", (9, 160), tensor_scale=(), seed=1)),
        "gate": (name, random_parts(name, (200, 160), tensor_scale=(), seed=2)),
        "up": (name, random_parts(name, (200, 160), tensor_scale=(), seed=3)),
    }
    arguments = {}
    for key, (format_name, parts) in tensors.items():
        q = QuantizedTensor.from_parts(format_name, **parts)
        arguments |= as_arguments(key, q.stored()) | {f"{key}.encoding": q.encoding}
    x, gate, up = (decode(format_name, **parts) for format_name, parts in tensors.values())
    plain.assert_close("y", gate_times_up(arguments)["y"], (x @ gate.T) * (x @ up.T), 1e-6)


def test_one_declaration_makes_a_format(lib):
    w = (Maker().normal(SHAPE) * 2.0 ** (np.arange(200)[:, None] // 16 - 8)).astype(BF16)
    q = fusemm.quantize(lib.array(w), MADE_UP.name)
    parts = on_host(lib, q.parts())
    assert parts["scales"].shape == (3, 13, 12)
    exact = decode(MADE_UP.name, **parts)
    assert (relative_error(exact, w) < 0.06).all()  # Two bits of mantissa.
    np.testing.assert_array_equal(lib.numpy(fusemm.dequantize(q)), exact)
    x = Maker(1).normal((20, 720), BF16)
    found = fusemm.linear(lib.array(x), q, group_ends=ends(lib, 7, 7, 20))
    plain.assert_close("y", lib.numpy(found), plain.linear(np, f64(x), exact, group_ends=[7, 7, 20]), 1e-2)


def test_a_name_cannot_be_declared_twice():
    with pytest.raises(ValueError, match="'mxfp8' is already declared"):
        declare(replace(MADE_UP, name="mxfp8"))
