"""Block-scaled tensors: `quantize` and `dequantize`, on the host and on the GPU."""

from dataclasses import dataclass, replace
from typing import Any

from .engine.operation import Operation
from .formats.dtypes import E4M3, E8M0, F32, FP4, WIDE
from .formats.layouts import COLUMNS
from .formula import blocks
from .program.call import Call, padded_depth
from .program.epilogue import Epilogue
from .program.steps import Operand, Problem, View

# Format: the dtypes of values and of scales, and the values per scale.
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Stands for `data * scales / norm_const`. The two arrays are laid out as the fusions take them."""

    data: Any
    scales: Any
    format: str
    shape: tuple[int, ...]
    norm_const: float = 1.0

    @property
    def block_size(self) -> int:
        """The fusions' `sf_vec_size`."""
        return FORMATS[self.format][2]


def read_quantized(call: Call, data: str, scales: str, format_name: str, shape: tuple[int, ...]) -> Operand:
    dtype, scale_dtype, block = FORMATS[format_name]
    values = call.matrix(data, [dtype], (shape[-2], shape[-1], shape[0] if len(shape) == 3 else 1))
    return Operand(values, call.scales(scales, [scale_dtype], scale_dtype, values.shape, block))


@Operation
def _quantize(call: Call) -> None:
    dtype, scale_dtype, block = FORMATS[call.choice("format", list(FORMATS))]
    x = call.array("x", WIDE)
    if len(x.shape) not in (2, 3) or (dtype == FP4 and x.shape[-1] % 2):
        call.fail("x", f"must be (rows, K) or (experts, rows, K), with K even for FP4; got shape {x.shape}")
    call.use("x")
    (groups, rows, depth), (between, down, across) = (1, *x.shape)[-3:], (0, *x.strides)[-3:]
    call.rank = len(x.shape) if call.functional else 3
    call.allocate_matrix("data", dtype, (rows, depth, groups))
    call.allocate_scales("scales", scale_dtype, (rows, depth, groups), block)
    result = read_quantized(call, "data", "scales", call.get("format"), x.shape)
    assert result.scales
    e = Epilogue(call, Problem("dense", rows, depth, groups))
    values = e.masked(e.load(View("x", x.dtype, (rows, depth, groups), (down, across, between), aligned=x.aligned)))
    codes, scales = blocks.quantize(
        values, dtype, scale_dtype, COLUMNS, block, e.scalar("norm_const", 1.0, positive=True)
    )
    e.store(result.values, codes)
    e.store(replace(result.scales, shape=(rows, padded_depth(depth, block), groups)), scales)
    e.finish()
    call.program.outputs += ["data", "scales"]


@Operation
def _dequantize(call: Call) -> None:
    shape = call.get("shape")
    source = read_quantized(call, "q.data", "q.scales", call.choice("format", list(FORMATS)), shape)
    assert source.scales
    rows, depth, _ = source.values.shape
    call.allocate("result", F32, shape)
    call.output("result")
    e = Epilogue(call, Problem("dense", *source.values.shape))
    value = e.load(source.values) * e.load(source.scales) / e.scalar("norm_const", 1.0, positive=True)
    e.store(View("result", F32, source.values.shape, (depth, 1, rows * depth)), value)
    e.finish()


def quantize(x: Any, format: str, *, norm_const: float = 1.0) -> QuantizedTensor:
    """Quantises `(rows, K)` or `(experts, rows, K)` in blocks along K, to "mxfp8", "mxfp4" or "nvfp4".

    NVFP4's scales have little range, so give it `norm_const = 2688 / max|x|` unless `x` is of order one. A fusion's
    `alpha` must then divide by it; the layers and `dequantize` do so themselves.
    """
    result = _quantize({"x": x, "format": format, "norm_const": norm_const})
    return QuantizedTensor(result["data"], result["scales"], format, tuple(x.shape), float(norm_const))


def dequantize(q: QuantizedTensor) -> Any:
    """A float32 array shaped like the one that was quantised."""
    if not isinstance(q, QuantizedTensor):
        raise ValueError(f"q must come from fusemm.quantize, got {type(q).__name__}")
    arguments = {
        "q.data": q.data,
        "q.scales": q.scales,
        "format": q.format,
        "shape": q.shape,
        "norm_const": q.norm_const,
    }
    return _dequantize(arguments)["result"]
