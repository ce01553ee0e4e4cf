"""What `precision="fp8"` adds before a projection: quantised tokens, and weight scales that the K-loop can read."""

from dataclasses import replace

from ..formats.dtypes import E4M3, F32
from ..formats.layouts import FP8_BLOCK, Layout, ceil_div, round_up
from ..program.call import Call
from ..program.epilogue import Epilogue
from ..program.steps import Operand, Problem, QuantizeRows, View

WEIGHT_FORMATS = ("fp8_block", "fp8_channel")  # Those whose values the FP8 tensor cores take as they are.
_ROW_ALIGNMENT = 16


def quantized_tokens(call: Call, tokens: Operand) -> Operand:
    """The tokens in E4M3, with a scale for each row and block of depth. Each is rounded once, before any gather."""
    source = tokens.values
    rows, depth, _ = source.shape
    row_stride = round_up(depth, _ROW_ALIGNMENT)
    blocks = ceil_div(depth, FP8_BLOCK)
    values = View(f"{source.buffer}.fp8", E4M3, source.shape, (row_stride, 1, 0))
    call.temporary(values.buffer, E4M3, (rows, row_stride))

    # A stage reads one scale of each token. Those of adjacent tokens are best adjacent, unless a gather parts them.
    strides = (blocks, 1, 0) if tokens.gather else (1, max(rows, 1), 0)
    scales = View(f"{source.buffer}.fp8_scales", F32, source.shape, strides, Layout((1, FP8_BLOCK)))
    call.temporary(scales.buffer, F32, (rows * blocks,))

    is_temporary = source.buffer in call.program.allocations
    call.program.steps.append(QuantizeRows(source, values, scales, source_is_spare=is_temporary))
    return Operand(values, scales, gather=tokens.gather)


def with_float32_scales(call: Call, weight: Operand) -> Operand:
    """Checkpoints also store block scales in 16 bits, or as exponents."""
    scales = weight.scales
    if scales is None or scales.dtype == F32 or scales.layout.block != (FP8_BLOCK, FP8_BLOCK):
        return weight
    rows, depth, groups = scales.shape
    grid = (ceil_div(rows, FP8_BLOCK), ceil_div(depth, FP8_BLOCK), groups)
    widened = View(f"{scales.buffer}.float32", F32, grid, (grid[1], 1, grid[0] * grid[1]))
    call.temporary(widened.buffer, F32, (groups, *grid[:2]))
    e = Epilogue(call, Problem("dense", *grid))
    e.store(widened, e.load(replace(scales, shape=grid, layout=Layout())))
    e.finish()
    return replace(weight, scales=replace(widened, shape=scales.shape, layout=scales.layout))
