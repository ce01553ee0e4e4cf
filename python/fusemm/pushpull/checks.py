"""Checks the arguments of push and pull against their grid."""

from collections.abc import Sequence
from typing import Any

from .._typing import Array
from ..formats.dtypes import F32, F64, dtype_name
from ..program.call import shape_mismatch
from ..tensor_adapter import adapter_for
from . import splines
from .splines import Options

Shape = tuple[int, ...]

_MAX_DIMS = 3
_MAX_EXTENT = 2**29  # So that a boundary's period, twice as long, fits 32 bits with room to spare.
_BOUND_NAMES = {
    splines.ZERO: ("zero", "zeros"),
    splines.REPLICATE: ("replicate", "nearest", "border", "repeat"),
    splines.DCT1: ("dct1", "mirror"),
    splines.DCT2: ("dct2", "reflect"),
    splines.DST1: ("dst1", "antimirror"),
    splines.DST2: ("dst2", "antireflect"),
    splines.DFT: ("dft", "wrap", "circular", "circulant"),
    splines.NO_CHECK: ("nocheck",),
}
_BOUNDS_BY_NAME = {name: code for code, names in _BOUND_NAMES.items() for name in names}


def _bound_code(bound: str | int) -> int:
    code = _BOUNDS_BY_NAME.get(bound.lower()) if isinstance(bound, str) else bound
    if code is None or code not in range(len(_BOUND_NAMES)):
        raise ValueError(f"bound must be 0 to 7 or one of {', '.join(_BOUNDS_BY_NAME)}; got {bound!r}")
    return int(code)


def _choice(name: str, value: int, allowed: Sequence[int]) -> int:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}")
    return int(value)


def _dtype_or_type(array: Any) -> Any:
    return getattr(array, "dtype", type(array))


class Sampling:
    """A grid and the options of one call, which decide what shape its other arrays must have."""

    def __init__(self, grid: Array, spline: int, bound: str | int, extrapolate: int, absolute: bool = False) -> None:
        adapter = adapter_for(grid)
        if not adapter or dtype_name(grid.dtype) not in (F32, F64):
            raise ValueError(f"grid must be an array of float32 or float64, got {_dtype_or_type(grid)}")
        adapter.check("grid", grid)
        self._adapter = adapter
        self.grid = grid
        self.arrays = [grid]  # Those that were checked so far.
        self.points: Shape = tuple(grid.shape[:-1])
        self.dims: int = grid.shape[-1] if len(grid.shape) else 0
        if not 1 <= self.dims <= min(_MAX_DIMS, len(self.points)):
            raise ValueError(
                f"grid shape mismatch: must be (*batch, *P, D), with D of 1 to 3 axes in P; got {tuple(grid.shape)}"
            )
        self.batch = self.points[: -self.dims]
        self.options = Options(
            spline=_choice("spline", spline, range(8)),
            bound=_bound_code(bound),
            extrapolate=_choice("extrapolate", extrapolate, (1, 0, -1)),
            abs=bool(absolute),
            dims=self.dims,
        )

    def check(self, name: str, array: Array, shape: Sequence[int | None]) -> None:
        """The array must be of the grid's library and dtype, and of this shape, in which None is any extent."""
        if adapter_for(array) is not self._adapter or array.dtype != self.grid.dtype:
            raise ValueError(f"{name} dtype mismatch: must be an array like grid, got {_dtype_or_type(array)}")
        self._adapter.check(name, array)
        if mismatch := shape_mismatch(tuple(array.shape), shape):
            raise ValueError(f"{name} {mismatch}")
        self.arrays.append(array)

    def check_samples(self, name: str, array: Array) -> int:
        """Returns the number of channels."""
        self.check(name, array, (*self.points, None))
        return array.shape[-1]

    def check_field(self, name: str, array: Array, channels: int | None = None) -> int:
        """Returns the number of channels."""
        self.check(name, array, (*self.batch, *[None] * self.dims, channels))
        self._check_extents(name, tuple(array.shape[len(self.batch) : -1]))
        return array.shape[-1]

    def field_shape(self, shape: int | Sequence[int], channels: int) -> Shape:
        """The whole shape of a field, from its spatial one."""
        extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self._check_extents("shape", extents)
        return (*self.batch, *map(int, extents), channels)

    def _check_extents(self, name: str, extents: Shape) -> None:
        in_range = all(hasattr(extent, "__index__") and 0 < extent < _MAX_EXTENT for extent in extents)
        if len(extents) != self.dims or not in_range:
            raise ValueError(f"{name} must have {self.dims} spatial extents, from 1 to 2^29; got {extents}")
