"""Converts between the arrays that a `QuantizedTensor` stores, those of a checkpoint, and those of the fusions.

Stored arrays are row-major, with the experts first. A checkpoint's differ only in that their scales never lie in atoms.
The fusions take the same memory, but with the experts last wherever the library has strides.
"""

from numbers import Real
from typing import Any

from .._typing import Array
from . import arrays
from .dtypes import F32, U8
from .format import FORMATS, Encoding, Format, Part, Shape, format_named, stored_group_size
from .layouts import ATOM_BLOCKS, ATOM_ROWS, ATOM_SHAPE, ATOM_VIEW, ATOM_VIEW_INVERSE, atom_counts

Arrays = dict[str, Array]

_ATOM_LINES, _ATOM_BANDS, _ = ATOM_SHAPE
# Swaps (band of 32 rows, line, atom across) with (atom across, line, band), in either direction.
_ATOM_SHUFFLE = (0, 1, 4, 3, 2, 5)


def from_checkpoint(format_name: str, given: dict[str, Any], group_size: int | None) -> tuple[Encoding, Arrays]:
    """Checks a checkpoint's parts, and returns what to store. Parts that are None are absent."""
    format = format_named(format_name)
    stored = _plain_arrays(given)
    values = stored["values"]
    if values.ndim not in (2, 3):
        raise ValueError(f"values shape mismatch: must be (N, K) or (experts, N, K), got {tuple(values.shape)}")
    shape = Encoding(format.name).shape_of(values.shape)
    if format.has_group_size and group_size is None:
        group_size = _implied_group_size(shape[-1], tuple(stored["scales"].shape))
    encoding = Encoding(format.name, stored_group_size(format, group_size, shape[-1]))

    tensor_scale = stored.get("tensor_scale")
    if tensor_scale is not None and len(shape) == 3 and _is_for_all_experts(tensor_scale, shape[0]):
        # Slicing, scanning and sharding over experts need every array to have that axis.
        stored["tensor_scale"] = arrays.repeat(tensor_scale, shape[0])
        encoding = Encoding(encoding.format, encoding.group_size, shares_tensor_scale=True)

    wanted = encoding.parts(shape)
    wanted["scales"] = Part(format.scale.dtypes, (encoding.grid(shape),))
    for name, array in stored.items():
        if name not in wanted:
            raise ValueError(f"{name} must be None for {format.name!r}, which has none")
        _check_part(name, array, wanted[name], f"{format.name!r} of shape {shape}")
    if format.scale.in_atoms:
        stored["scales"] = _into_atoms(stored["scales"])
    return encoding, stored


def to_checkpoint(encoding: Encoding, stored: Arrays) -> dict[str, Any]:
    """The keyword arguments that make this tensor again."""
    format = FORMATS[encoding.format]
    values = stored["values"]
    shape = encoding.shape_of(values.shape)
    parts = {name: arrays.contiguous(array) for name, array in stored.items()}
    if format.scale.in_atoms:
        parts["scales"] = _out_of_atoms(parts["scales"], encoding.grid(shape))
    if encoding.shares_tensor_scale and len(shape) == 3 and shape[0] > 0:
        parts["tensor_scale"] = parts["tensor_scale"][0, ...]
    if encoding.norm_const != 1:  # Then it has no tensor scale of its own.
        parts["tensor_scale"] = arrays.full(values, (), 1 / encoding.norm_const)
    if encoding.group_size is not None and shape[-1] % encoding.group_size:
        parts["group_size"] = arrays.host_integer(values, encoding.group_size)
    return parts


def _plain_arrays(given: dict[str, Any]) -> Arrays:
    """The parts that are present, row-major, once they are known to share a library and a device."""
    values = given["values"]
    plain = {}
    for name, array in given.items():
        if array is None and name not in ("values", "scales"):
            continue
        if name == "tensor_scale" and isinstance(array, Real):
            array = arrays.full(values, (), float(array))
        library = arrays.library_of(array)
        if library is None:
            raise ValueError(f"{name} must be a NumPy, torch or JAX array, got {type(array).__name__}")
        if library != arrays.library_of(values):
            raise ValueError(f"{name} is a {library} array, but values is a {arrays.library_of(values)} array")
        device = arrays.device_of(array)
        wanted = arrays.device_of(values)
        if device is not None and wanted is not None and device != wanted:
            raise ValueError(f"{name} must be on {wanted}, as values is, but is on {device}")
        plain[name] = arrays.contiguous(arrays.packed_as_bytes(array))
    return plain


def _implied_group_size(depth: int, scale_shape: Shape) -> int | None:
    if depth == 0 or len(scale_shape) < 2:  # Any size will do, or the shape is about to be refused.
        return None
    groups = scale_shape[-1]
    if groups == 0 or depth % groups:
        raise ValueError(
            f"scales shape mismatch: {groups} groups do not divide K = {depth}, got {scale_shape}. "
            "Pass group_size if the last group is short"
        )
    return depth // groups


def _is_for_all_experts(tensor_scale: Array, experts: int) -> bool:
    return tensor_scale.ndim == 0 or (tuple(tensor_scale.shape) == (1,) and experts != 1)


def _check_part(name: str, array: Array, wanted: Part, owner: str) -> None:
    dtype = arrays.dtype_of(array)
    if dtype not in wanted.dtypes:
        raise ValueError(f"{name} dtype mismatch: must be {' or '.join(wanted.dtypes)} for {owner}, got {dtype}")
    if tuple(array.shape) not in wanted.shapes:
        expected = " or ".join(str(shape) for shape in wanted.shapes)
        raise ValueError(f"{name} shape mismatch: expected {expected} for {owner}, got {tuple(array.shape)}")


def _into_atoms(scales: Array) -> Array:
    *stack, rows, blocks = scales.shape
    experts = stack[0] if stack else 1
    down, across = atom_counts(rows, blocks, block=1)
    codes = arrays.pad_matrices(arrays.reinterpret(scales, U8), down * ATOM_ROWS, across * ATOM_BLOCKS)
    codes = codes.reshape(experts, down, _ATOM_BANDS, _ATOM_LINES, across, ATOM_BLOCKS)
    codes = arrays.contiguous(arrays.permute(codes, _ATOM_SHUFFLE))
    return arrays.reinterpret(codes.reshape(*stack, down, across, *ATOM_SHAPE), arrays.dtype_of(scales))


def _out_of_atoms(atoms: Array, grid: Shape) -> Array:
    *stack, rows, blocks = grid
    experts = stack[0] if stack else 1
    down, across = atom_counts(rows, blocks, block=1)
    codes = arrays.reinterpret(atoms, U8).reshape(experts, down, across, *ATOM_SHAPE)
    codes = arrays.permute(codes, _ATOM_SHUFFLE).reshape(*stack, down * ATOM_ROWS, across * ATOM_BLOCKS)
    return arrays.reinterpret(arrays.contiguous(codes[..., :rows, :blocks]), arrays.dtype_of(atoms))


def folded_scales(stored: Arrays) -> Array:
    """Scales in atoms, each times its expert's tensor scale."""
    scales = stored["scales"]
    factors = stored["tensor_scale"][..., None, None, None, None, None]
    return arrays.cast(arrays.cast(scales, F32) * factors, arrays.dtype_of(scales))


def was_written(folded: Array, stored: Arrays) -> bool:
    """Whether a NumPy or torch result of `folded_scales` was changed in place. It never waits for a device."""
    if arrays.is_torch(folded):
        return not arrays.is_traced(folded) and folded._version > 0
    return folded.tobytes() != folded_scales(stored).tobytes()


def values_for_fusions(values: Array, format: Format) -> Array:
    """`(N, K, E)`. JAX has no strides, and so keeps a matrix or a stack of several as it is."""
    values = arrays.reinterpret(values, format.values)
    if arrays.library_of(values) == "jax" and (values.ndim == 2 or values.shape[0] != 1):
        return values
    return arrays.permute(values if values.ndim == 3 else values[None], (1, 2, 0))


def scales_for_fusions(atoms: Array) -> Array:
    """The atom view, or in JAX the contiguous form."""
    if atoms.ndim < len(ATOM_VIEW):
        atoms = atoms[None]
    return atoms if arrays.library_of(atoms) == "jax" else arrays.permute(atoms, ATOM_VIEW)


def from_fusions(encoding: Encoding, data: Array, scales: Array, shape: Shape) -> Arrays:
    """What to store for arrays in any of the fusions' spellings. They are views, where the library has views."""
    if len(shape) not in (2, 3):
        raise ValueError(f"shape must be (N, K) or (experts, N, K), got {shape}")
    stack_shape = shape if len(shape) == 3 else (1, *shape)
    wanted = encoding.parts(stack_shape)
    values = arrays.packed_as_bytes(data)
    if values.ndim == 2:
        values = values[None]
    elif values.ndim == 3 and not _has_experts_first(values, wanted["values"]):
        values = arrays.permute(values, (2, 0, 1))
    if scales.ndim == len(ATOM_VIEW) and not _is_contiguous_form(scales, wanted["scales"]):
        scales = arrays.permute(scales, ATOM_VIEW_INVERSE)
    owner = f"{encoding.format!r} of shape {shape}, with the experts put first"
    _check_part("data", values, wanted["values"], owner)
    _check_part("scales", scales, wanted["scales"], owner)
    if len(shape) == 2:
        return {"values": values[0], "scales": scales[0]}
    return {"values": values, "scales": scales}


def _has_experts_first(values: Array, wanted: Part) -> bool:
    """JAX's spelling, which NumPy arrays also have after `jax.device_get`. For a cube, the library decides."""
    first, second, third = values.shape
    if (first, second, third) not in wanted.shapes:
        return False
    return arrays.library_of(values) == "jax" or (third, first, second) not in wanted.shapes


def _is_contiguous_form(scales: Array, wanted: Part) -> bool:
    """No shape is that of both forms: one has 32 on its fourth axis, and the other 4."""
    return tuple(scales.shape) in wanted.shapes
