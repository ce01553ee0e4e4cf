"""DeepSeek-V3's query projection: GEMM, RoPE on the last 64 of each head's 192 features, and MXFP8 both ways."""

from .._typing import Array, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E4M3, E8M0, U8
from ..formats.layouts import COLUMNS, ROWS, Layout, Periodic, ceil_div
from ..formula import blocks
from ..formula.values import column_phase, pair, round_to, unpair, unzip, where
from ..program.call import Call
from ..program.epilogue import Epilogue
from ..program.steps import Operand, Problem, View
from .base import Fusion, FusionAPI

HEAD, ROTARY, BLOCK = 192, 64, 32


def _operand(call: Call, name: str, dtypes: tuple[str, ...], depth: int | None, transposed: bool) -> Operand:
    stored = f"{name}_code" if call.has(f"{name}_code") else name
    values = call.matrix(stored, dtypes, (None, depth, 1), transposed=transposed)
    call.program.traits[stored] += (values.shape,)
    if values.dtype == BF16:
        call.forbid([f"{name}_scale"], "with BF16 inputs")
        return Operand(values)
    rows, depth, _ = values.shape
    scales = call.matrix(f"{name}_scale", (U8, E8M0), (rows, ceil_div(depth, BLOCK), 1), transposed=transposed)
    return Operand(values, View(scales.buffer, E8M0, values.shape, scales.strides, Layout((1, BLOCK))))


def _define(call: Call) -> None:
    x = _operand(call, "x", (E4M3,) if call.has("x_code") else (BF16, E4M3), None, False)
    tokens, depth, _ = x.values.shape
    w = _operand(call, "w", (x.values.dtype,), depth, not call.choice("w_out_in", (False, True), True))
    width, heads = w.values.shape[0], w.values.shape[0] // HEAD
    if width % HEAD:
        call.fail(w.values.buffer, f"shape mismatch: needs {HEAD} output features per head, got {width} in all")
    e = Epilogue(call, Problem("dense", tokens, width // 2, 1, depth), x, w, wide_product=True)

    def table(name: str) -> View:
        aligned = call.compact(name, (BF16,), (tokens, ROTARY)).aligned
        return View(name, BF16, (tokens, width, 1), (ROTARY, 1, 0), Periodic(period=ROTARY), aligned=aligned)

    def result(name: str, dtype: str, block: tuple[int, int]) -> View:
        shape, stored = (ceil_div(tokens, block[0]), heads, HEAD // block[1]), U8 if dtype == E8M0 else dtype
        call.allocate(name, stored, shape)
        aligned = call.compact(name, (stored,), shape).aligned
        call.output(name)
        return View(name, dtype, (tokens, width, 1), (width // block[1], 1, 0), Layout(block), aligned=aligned)

    q = round_to(e.acc, BF16)
    even, odd = unpair(unzip(q))
    rotated = pair(even, odd) * e.load(table("cos"), wide=True) + pair(-odd, even) * e.load(table("sin"), wide=True)
    y = e.masked(where(column_phase(HEAD // ROTARY) > 1.0, rotated, q))
    for name, axis, block in (("row", COLUMNS, (1, BLOCK)), ("col", ROWS, (BLOCK, 1))):
        codes, scales = blocks.quantize(y, E4M3, E8M0, axis, BLOCK)
        e.store(result(f"out_fp8_{name}", E4M3, (1, 1)), codes)
        e.store(result(f"out_scales_{name}", E8M0, block), scales)
    e.finish()


PROJ_ROPE = Fusion(_define, "out_fp8_row", "out_scales_row", "out_fp8_col", "out_scales_col")


class GemmProjRopeMxfp8Bf16InSm100(FusionAPI):
    """The projection from BF16 inputs."""

    fusion = PROJ_ROPE

    def __init__(
        self,
        sample_x: Array,
        sample_w: Array,
        sample_cos: Array,
        sample_sin: Array,
        sample_out_fp8_row: Array,
        sample_out_scales_row: Array,
        sample_out_fp8_col: Array,
        sample_out_scales_col: Array,
        w_out_in: bool = False,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        x: Array,
        w: Array,
        cos: Array,
        sin: Array,
        out_fp8_row: Array,
        out_scales_row: Array,
        out_fp8_col: Array,
        out_scales_col: Array,
        current_stream: Stream = None,
    ) -> None:
        self._execute(locals())


class GemmProjRopeMxfp8Mxfp8InSm100(FusionAPI):
    """The projection from MXFP8 inputs, whose scales are plain row-major bytes."""

    fusion = PROJ_ROPE

    def __init__(
        self,
        sample_x_code: Array,
        sample_x_scale: Array,
        sample_w_code: Array,
        sample_w_scale: Array,
        sample_cos: Array,
        sample_sin: Array,
        sample_out_fp8_row: Array,
        sample_out_scales_row: Array,
        sample_out_fp8_col: Array,
        sample_out_scales_col: Array,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        x_code: Array,
        x_scale: Array,
        w_code: Array,
        w_scale: Array,
        cos: Array,
        sin: Array,
        out_fp8_row: Array,
        out_scales_row: Array,
        out_fp8_col: Array,
        out_scales_col: Array,
        current_stream: Stream = None,
    ) -> None:
        self._execute(locals())


def gemm_proj_rope_mxfp8_wrapper_sm100(
    x: Array,
    w: Array,
    cos: Array,
    sin: Array,
    x_scale: Array = None,
    w_scale: Array = None,
    w_out_in: bool = True,
    stream: Stream = None,
) -> TupleDict:
    """Allocates the four results and computes them, from either kind of input."""
    return PROJ_ROPE.wrap(locals())


def gemm_proj_rope_mxfp8_jax_sm100(
    x: Array, w: Array, cos: Array, sin: Array, x_scale: Array = None, w_scale: Array = None
) -> tuple[Array, ...]:
    """Returns the wrapper's results as a tuple."""
    return tuple(PROJ_ROPE.wrap(locals()))
