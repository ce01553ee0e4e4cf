"""DeepSeek-V3's query projection: GEMM, RoPE on the last 64 of each head's 192 features, and MXFP8 both ways."""

from .._typing import Array, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E4M3, E8M0, U8
from ..formats.layouts import COLUMNS, ROWS, Layout, Periodic, ceil_div
from ..formula import blocks
from ..formula.values import Value, column_phase, pair, round_to, unpair, unzip, where
from ..program.call import Call
from ..program.epilogue import Epilogue
from ..program.steps import Operand, Problem, View
from .base import Fusion, FusionAPI
from .precision import in_precision

HEAD = 192  # Features of a head.
ROTARY = 64  # Its last features, which are rotated.
BLOCK = 32  # Elements that share a scale.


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


def _angle_table(e: Epilogue, name: str) -> Value:
    """`cos` or `sin`, repeated across the product."""
    tokens, width, _ = e.shape(wide=True)
    aligned = e.call.compact(name, (BF16,), (tokens, ROTARY)).aligned
    view = View(name, BF16, (tokens, width, 1), (ROTARY, 1, 0), Periodic(period=ROTARY), aligned=aligned)
    return e.load(view, wide=True)


def _result(e: Epilogue, name: str, dtype: str, block: tuple[int, int]) -> View:
    """A row-major result with one element for each block of (tokens, features)."""
    tokens, width, _ = e.shape(wide=True)
    block_tokens, block_features = block
    shape = (ceil_div(tokens, block_tokens), width // HEAD, HEAD // block_features)
    stored = U8 if dtype == E8M0 else dtype
    e.call.allocate(name, stored, shape)
    aligned = e.call.compact(name, (stored,), shape).aligned
    e.call.output(name)
    return View(name, dtype, (tokens, width, 1), (width // block_features, 1, 0), Layout(block), aligned=aligned)


def _define(call: Call) -> None:
    x = _operand(call, "x", (E4M3,) if call.has("x_code") else (BF16, E4M3), depth=None, transposed=False)
    tokens, depth, _ = x.values.shape
    w_out_in = call.choice("w_out_in", (False, True), True)
    w = _operand(call, "w", (x.values.dtype,), depth, transposed=not w_out_in)
    width = w.values.shape[0]
    if width % HEAD:
        call.fail(w.values.buffer, f"shape mismatch: needs {HEAD} output features per head, got {width} in all")
    # The product is read as a wide one, so that its two parts are the two halves of each 64 features.
    e = Epilogue(call, Problem("dense", tokens, width // 2, 1, depth), *in_precision(call, x, w), wide_product=True)
    query = round_to(e.acc, BF16)
    even, odd = unpair(unzip(query))
    rotated = pair(even, odd) * _angle_table(e, "cos") + pair(-odd, even) * _angle_table(e, "sin")
    is_rotary = column_phase(HEAD // ROTARY) > 1.0  # The last third of a head.
    y = e.masked(where(is_rotary, rotated, query))
    for name, axis, block in (("row", COLUMNS, (1, BLOCK)), ("col", ROWS, (BLOCK, 1))):
        codes, scales = blocks.quantize(y, E4M3, E8M0, axis, BLOCK)
        e.store(_result(e, f"out_fp8_{name}", E4M3, (1, 1)), codes)
        e.store(_result(e, f"out_scales_{name}", E8M0, block), scales)
    e.finish()


PROJ_ROPE = Fusion(_define, "out_fp8_row", "out_scales_row", "out_fp8_col", "out_scales_col")


class GemmProjRopeMxfp8Bf16InSm100(FusionAPI):
    """`x @ w` from BF16 inputs, with RoPE on each head's last 64 features, as MXFP8 in both directions.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_proj_rope_mxfp8_wrapper_sm100`
    describes them, and allocates the results itself.
    """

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
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


class GemmProjRopeMxfp8Mxfp8InSm100(FusionAPI):
    """`x @ w.T` from MXFP8 inputs, with RoPE on each head's last 64 features, as MXFP8 in both directions.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_proj_rope_mxfp8_wrapper_sm100`
    describes them, and allocates the results itself.
    """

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
        *,
        precision: Precision | None = None,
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
        """Enqueues the work on arrays that are like the samples."""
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
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """`x @ w.T`, with RoPE on the last 64 of each head's 192 features, as MXFP8 in both directions.

    `x` is `(T, K)` and `w` `(192 H, K)`, or `(K, 192 H)` without `w_out_in`. Both are BF16, or E4M3 with row-major
    uint8 scales. `cos` and `sin` are `(T, 64)`.

    Returns:
        out_fp8_row, out_scales_row: `(T, H, 192)` in blocks of 32 features, and their scales, `(T, H, 6)`.
        out_fp8_col, out_scales_col: The same in blocks of 32 tokens, and their scales, `(T / 32, H, 192)`.
    """
    return PROJ_ROPE.wrap(locals())


def gemm_proj_rope_mxfp8_jax_sm100(
    x: Array,
    w: Array,
    cos: Array,
    sin: Array,
    x_scale: Array = None,
    w_scale: Array = None,
    *,
    precision: Precision | None = None,
) -> tuple[Array, ...]:
    """`gemm_proj_rope_mxfp8_wrapper_sm100` with cuDNN frontend's JAX signature. Returns its results as a tuple."""
    return tuple(PROJ_ROPE.wrap(locals()))
