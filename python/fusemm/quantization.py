"""`quantize` and `dequantize`, for any declared format, on the host and on the GPU."""

from dataclasses import replace
from numbers import Real

from ._typing import Array, FormatName
from .engine.operation import Operation
from .formats import arrays
from .formats.dtypes import F32
from .formats.format import FORMATS, Encoding, format_named, stored_group_size
from .formats.layouts import COLUMNS
from .formats.tensor import QuantizedTensor
from .formula import blocks
from .program.call import Call, padded_depth
from .program.epilogue import Epilogue
from .program.quantized import argument_names, as_arguments, quantized_shape, read_quantized, stack_view
from .program.steps import BlockMax, Operand, Problem, Triple, View

__all__ = ["QuantizedTensor", "dequantize", "quantize"]

_NAMES = argument_names("q")


def _encoding(call: Call) -> Encoding:
    """Without `norm_const`, which is an argument of its own so that its value shapes no program."""
    return Encoding(call.choice("format", list(FORMATS)), call.get("group_size"))


def _elementwise(call: Call, shape: Triple) -> Epilogue:
    return Epilogue(call, Problem("dense", *shape))


def _row_major(name: str, dtype: str, shape: Triple) -> View:
    rows, columns, _ = shape
    return View(name, dtype, shape, (columns, 1, rows * columns))


def _block_maxima(call: Call, name: str, source: View, block: tuple[int, int], grid: Triple) -> View:
    rows, columns, groups = grid
    call.temporary(name, F32, (groups, rows, columns))
    target = _row_major(name, F32, grid)
    call.program.steps.append(BlockMax(source, (max(block[0], 1), max(block[1], 1)), target))
    return target


def _read_input(call: Call, encoding: Encoding) -> View:
    x = stack_view(call, "x")
    if x.shape[COLUMNS] % FORMATS[encoding.format].values_per_element:
        call.fail("x", f"must be a matrix or a stack with K even, for FP4 and INT4; got shape {call.array('x').shape}")
    return x


def _allocate_result(call: Call, encoding: Encoding) -> Operand:
    format = FORMATS[encoding.format]
    parts = encoding.parts(call.array("x").shape)
    dtypes = {"values": format.stored_dtype, "scales": format.scale.dtype}
    if call.flag("with_tensor_scale"):
        dtypes["tensor_scale"] = F32
    for part, dtype in dtypes.items():
        has_padding = part == "scales" and format.scale.in_atoms
        call.allocate(_NAMES[part], dtype, parts[part].shapes[0], fill=0 if has_padding else None)
        call.output(_NAMES[part])
    return read_quantized(call, "q", encoding)


def _choose_tensor_scales(call: Call, x: View, result: Operand) -> None:
    assert result.tensor_scale
    rows, depth, groups = x.shape
    # In two steps, so that a GPU has a row for each of its warps to read, and not a whole expert.
    of_rows = _block_maxima(call, "row_maxima", x, (1, depth), (rows, 1, groups))
    of_experts = _block_maxima(call, "expert_maxima", of_rows.transposed(), (1, rows), (1, 1, groups))
    e = _elementwise(call, of_experts.shape)
    target = _row_major(result.tensor_scale.buffer, F32, of_experts.shape)
    e.store(target, blocks.tensor_scale_for(e.load(of_experts), result.values.dtype))
    e.finish()


def _quantize_into_atoms(call: Call, x: View, result: Operand) -> None:
    """These blocks are small enough for one pass to find their scales and apply them."""
    assert result.scales
    rows, depth, groups = x.shape
    block_size = result.scales.layout.block[COLUMNS]
    dtype = result.values.dtype
    if result.tensor_scale:
        _choose_tensor_scales(call, x, result)
    e = _elementwise(call, x.shape)
    values = e.masked(e.load(x))
    if result.tensor_scale:
        tensor_scale = e.load(result.tensor_scale)
        codes, scales = blocks.quantize_with_tensor_scale(values, dtype, COLUMNS, block_size, tensor_scale)
    else:
        norm_const = e.scalar("norm_const", 1.0, positive=True)
        codes, scales = blocks.quantize(values, dtype, result.scales.dtype, COLUMNS, block_size, norm_const)
    e.store(result.values, blocks.with_zero_point(codes, result.zero_point))
    e.store(replace(result.scales, shape=(rows, padded_depth(depth, block_size), groups)), scales)
    e.finish()


def _quantize_in_passes(call: Call, x: View, result: Operand, encoding: Encoding) -> None:
    """For blocks of any size: their maxima, then their scales, then the values."""
    assert result.scales
    rows, depth, groups = x.shape
    block_rows, block_depth = encoding.block
    down, across = encoding.grid((rows, depth))
    largest = _block_maxima(call, "maxima", x, (block_rows or rows, block_depth or depth), (down, across, groups))

    e = _elementwise(call, largest.shape)
    stored_scales = _row_major(result.scales.buffer, result.scales.dtype, largest.shape)
    e.store(stored_scales, blocks.scale_for(e.load(largest), result.values.dtype))
    e.finish()

    e = _elementwise(call, x.shape)
    codes = blocks.scaled_down(e.load(x), e.load(result.scales))
    e.store(result.values, blocks.with_zero_point(codes, result.zero_point))
    e.finish()


@Operation
def _quantize(call: Call) -> None:
    encoding = _encoding(call)
    x = _read_input(call, encoding)
    result = _allocate_result(call, encoding)
    if FORMATS[encoding.format].scale.in_atoms:
        _quantize_into_atoms(call, x, result)
    else:
        _quantize_in_passes(call, x, result, encoding)


@Operation
def _dequantize(call: Call) -> None:
    encoding = _encoding(call)
    source = read_quantized(call, "q", encoding)
    call.allocate("result", F32, quantized_shape(call, "q", encoding))
    call.output("result")
    e = _elementwise(call, source.values.shape)
    codes = e.load(source.values)
    zero_point = e.load(source.zero_points) if source.zero_points else source.zero_point
    scales = [e.load(view) for view in (source.scales, source.tensor_scale) if view]
    value = blocks.decode(codes, zero_point, *scales) / e.scalar("norm_const", 1.0, positive=True)
    e.store(_row_major("result", F32, source.values.shape), value)
    e.finish()


def quantize(
    x: Array, format: FormatName, group_size: int | None = None, *, norm_const: float | None = None
) -> QuantizedTensor:
    """Rounds an array to a narrow format, on its own device. The result is frozen: no gradient reaches `x`.

    Args:
        x: `(N, K)` or `(E, N, K)`, in bf16, fp16 or float32. K must be even for the 4-bit formats.
        format: "mxfp8", "mxfp4", "nvfp4", "fp8_block", "fp8_channel" or "int4".
        group_size: For "int4", how many values along K share a scale. The default is 128.
        norm_const: For the MX formats and NVFP4, a factor that `x` is multiplied by first. The layers and `dequantize`
            divide by it, and a fusion's `alpha` must. Without one, NVFP4 chooses a tensor scale for each expert.

    Raises:
        ValueError: Naming the argument that is wrong, or that the format has no use for.

    Example:
        >>> import fusemm, numpy
        >>> q = fusemm.quantize(numpy.ones((64, 256), "float32"), "int4", group_size=32)
        >>> q.shape, q.nbytes
        ((64, 256), 9216)
    """
    declared = format_named(format)
    if norm_const is not None:
        if not declared.scale.in_atoms:
            raise ValueError(f"norm_const must be None for {format!r}, whose scales need none; got {norm_const!r}")
        if not isinstance(norm_const, Real):
            raise ValueError(f"norm_const must be a Python number, got {norm_const!r}")
    shape = None if getattr(x, "is_nested", False) else getattr(x, "shape", None)  # What has none is refused below.
    encoding = Encoding(
        format,
        stored_group_size(declared, group_size, shape[-1] if shape else 0),
        1.0 if norm_const is None else float(norm_const),
        folds_tensor_scale=declared.needs_tensor_scale and norm_const is None,
    )
    results = _quantize(
        {
            "x": x.detach() if arrays.is_torch(x) and x.requires_grad else x,
            "format": format,
            "group_size": encoding.group_size,
            "norm_const": encoding.norm_const,
            "with_tensor_scale": encoding.folds_tensor_scale,
        }
    )
    stored = {part: results[name] for part, name in _NAMES.items() if name in results}
    return QuantizedTensor.from_stored(encoding, stored)


def dequantize(q: QuantizedTensor) -> Array:
    """The numbers that `q` stands for, as a float32 array of its shape, library and device."""
    if not isinstance(q, QuantizedTensor):
        raise ValueError(f"q must come from fusemm.quantize or QuantizedTensor.from_parts, got {type(q).__name__}")
    settings = {"format": q.format, "group_size": q.encoding.group_size, "norm_const": q.norm_const}
    return _dequantize({**as_arguments("q", q.stored()), **settings})["result"]
