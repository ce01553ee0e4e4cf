"""Reads the arrays of a quantised tensor from a call, as an `Operand`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..formats.dtypes import E8M0, U8, WIDE
from ..formats.format import FORMATS, PART_NAMES, Block, Encoding, Part, Shape
from ..formats.layouts import ROWS, Halves, Layout
from .call import MAX_EXTENT, UNUSED_STRIDE, Call, scale_view
from .steps import Operand, Triple, View


def argument_names(name: str) -> dict[str, str]:
    """What each part of the tensor `name` is called among a call's arguments. The values take the name itself."""
    return {part: name if part == "values" else f"{name}_{part}" for part in PART_NAMES}


def as_arguments(name: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor's stored arrays under those names."""
    return {name if part == "values" else f"{name}_{part}": array for part, array in stored.items()}


def quantized_shape(call: Call, name: str, encoding: Encoding) -> Shape:
    """`(N, K)` or `(E, N, K)`."""
    stored_shape = call.array(name).shape
    if len(stored_shape) not in (2, 3):
        call.fail(name, f"shape mismatch: must be (N, K) or (experts, N, K), got values of shape {stored_shape}")
    shape = encoding.shape_of(stored_shape)
    if max(shape) >= MAX_EXTENT:
        call.fail(name, f"shape mismatch: no axis may reach 2^30, got {shape}")
    return shape


def stack_view(call: Call, name: str) -> View:
    """A weight that is yet to be quantised, of any strides."""
    info = call.array(name, WIDE)
    if len(info.shape) not in (2, 3):
        call.fail(name, f"must be (rows, K) or (experts, rows, K); got shape {info.shape}")
    if max(info.shape) >= MAX_EXTENT:
        call.fail(name, f"shape mismatch: no axis may reach 2^30, got {info.shape}")
    call.use(name)
    groups, rows, depth = (1, *info.shape)[-3:]
    between, down, across = (0, *info.strides)[-3:]
    return View(name, info.dtype, (rows, depth, groups), (down, across, between), aligned=info.aligned)


def read_quantized(call: Call, name: str, encoding: Encoding) -> Operand:
    """The tensor as (N, K, experts). Dividing by `encoding.norm_const` is left to the caller."""
    format = FORMATS[encoding.format]
    names = argument_names(name)
    shape = quantized_shape(call, name, encoding)
    wanted = encoding.parts(shape)
    for part, argument in names.items():
        if part not in wanted:
            call.forbid([argument], f"for {format.name!r}")
        elif wanted[part].required or call.has(argument):
            _check(call, argument, wanted[part])

    values = _values_view(call, name, encoding)
    if format.scale.in_atoms:
        scales = _atoms_view(call, names["scales"], encoding, values.shape)
    else:
        scales = block_view(call, names["scales"], encoding.block, values.shape)
    if scales.dtype == U8:
        scales = replace(scales, dtype=E8M0)

    operand = Operand(values, scales)
    if call.has(names["zero_points"]):
        operand = replace(operand, zero_points=block_view(call, names["zero_points"], encoding.block, values.shape))
    elif format.zero_point:
        operand = replace(operand, zero_point=format.zero_point)
    if call.has(names["tensor_scale"]):
        tensor_scale = _tensor_scale_view(call, names["tensor_scale"], values.shape, stacked=len(shape) == 3)
        operand = replace(operand, tensor_scale=tensor_scale)
    return operand


def block_view(call: Call, name: str, block: Block, shape: Triple) -> View:
    """A plain array of one number a block, seen at every element. Along a whole axis, its stride is 0."""
    info = call.array(name)
    between, down, across = (0, *info.strides)[-3:]
    block_rows, block_columns = block
    # An axis of one element may have any stride, but 0 would claim that the format has one block there.
    down = 0 if block_rows is None else _stride(down, info.shape[-2], 1)
    across = 0 if block_columns is None else _stride(across, info.shape[-1], 1)
    layout = Layout((block_rows or 1, block_columns or 1))
    return View(name, info.dtype, shape, (down, across, _stride(between, shape[2], 0)), layout, aligned=info.aligned)


def _check(call: Call, name: str, wanted: Part) -> None:
    info = call.array(name, wanted.dtypes)
    if info.shape not in wanted.shapes:
        call.fail(name, f"shape mismatch: expected {' or '.join(map(str, wanted.shapes))}, got {info.shape}")
    if min(info.strides, default=0) < 0:
        call.fail(name, f"stride mismatch: must not be negative, got strides {info.strides}")
    call.use(name)


def _stride(stride: int, extent: int, unused: int) -> int:
    return stride if extent > 1 else unused


def _values_view(call: Call, name: str, encoding: Encoding) -> View:
    format = FORMATS[encoding.format]
    info = call.array(name)
    groups, rows, depth = (1, *encoding.shape_of(info.shape))[-3:]
    between, down, across = (0, *info.strides)[-3:]
    across = _stride(across, info.shape[-1], 1) if all(info.shape) else 1
    packing = format.values_per_element
    if packing > 1 and across != 1:
        call.fail(name, f"stride mismatch: its packed axis must be contiguous, got strides {info.strides}")
    strides = (_stride(down * packing, rows, UNUSED_STRIDE), across, _stride(between * packing, groups, 0))
    return View(name, format.values, (rows, depth, groups), strides, aligned=info.aligned)


def _atoms_view(call: Call, name: str, encoding: Encoding, shape: Triple) -> View:
    info = call.compact(name, FORMATS[encoding.format].scale.dtypes)
    block_size = encoding.block[1]
    assert block_size
    return replace(scale_view(name, info.dtype, shape, block_size), aligned=info.aligned)


def _tensor_scale_view(call: Call, name: str, shape: Triple, stacked: bool) -> View:
    info = call.array(name)
    rows, _, groups = shape
    between = _stride(info.strides[0], groups, 0) if stacked else 0
    per_expert = info.shape[1:] if stacked else info.shape
    if per_expert != (2,):
        return View(name, info.dtype, shape, (0, 0, between), aligned=False)
    call.compact(name, (info.dtype,))
    return View(name, info.dtype, shape, (rows // 2, 0, between), Halves(axis=ROWS), aligned=False)
