"""Reads and writes views in host memory, by address."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...formats import codec
from ...formats.dtypes import BITS
from ...formats.layouts import STRIDED, Position
from ...program.steps import View


class Rows(NamedTuple):
    """Some consecutive rows of one group, which itself spans `group_start` to `group_end`."""

    start: int
    stop: int
    group: int
    group_start: int
    group_end: int

    @classmethod
    def all_of(cls, view: View, group: int = 0) -> "Rows":
        """Every row of one of the view's matrices."""
        return cls(0, view.shape[0], group, 0, view.shape[0])

    @property
    def height(self) -> int:
        """How many there are."""
        return self.stop - self.start


class Memory:
    """The buffers of one call. Wherever `columns` are asked for, they ascend, and None is all of them."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def flat(self, buffer: str, dtype: str | np.dtype, count: int) -> np.ndarray:
        """The start of a buffer, as a vector that can be written to."""
        return _vector(self._addresses[buffer], np.dtype(dtype), count)

    def array(self, buffer: str, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        """A buffer as an array that can be written to. Strides count elements, and none is negative."""
        return _array(self._addresses[buffer], np.dtype(dtype), shape, strides)

    def codes(self, view: View, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        """The stored bits of these elements."""
        columns = np.arange(view.shape[1]) if columns is None else columns
        if not rows.height or not len(columns):
            return np.zeros((rows.height, len(columns)), codec.storage(view.dtype))
        if _is_plain(view):
            matrix, chosen = self._plain(view, rows, columns)
            return matrix[:, chosen]
        memory, offsets = self._locate(view, rows, columns)
        if BITS[view.dtype] != 4:
            return memory[offsets]
        shifts = (offsets & 1) * 4
        return ((memory[offsets >> 1] >> shifts) & 0xF).astype(np.uint8)

    def read(self, view: View, rows: Rows, columns: np.ndarray | None = None) -> np.ndarray:
        """These elements in float32."""
        return codec.decode(self.codes(view, rows, columns), view.dtype)

    def write(self, view: View, rows: Rows, columns: np.ndarray | None, values: np.ndarray) -> None:
        """Stores these elements. Of those that share a stored number, the first is the one written."""
        columns = np.arange(view.shape[1]) if columns is None else columns
        if not rows.height or not len(columns):
            return
        codes = codec.encode(values, view.dtype)
        if _is_plain(view):
            matrix, chosen = self._plain(view, rows, columns)
            matrix[:, chosen] = codes
            return
        memory, offsets = self._locate(view, rows, columns)
        if BITS[view.dtype] == 4:
            _write_nibbles(memory, offsets, codes)
            return
        block_rows, block_columns = view.layout.block
        memory[offsets[::block_rows, ::block_columns]] = codes[::block_rows, ::block_columns]

    def _address(self, view: View, group: int) -> int:
        if view.indirect:
            return int(self.flat(view.buffer, "uint64", group + 1)[group])
        return self._addresses[view.buffer]

    def _plain(self, view: View, rows: Rows, columns: np.ndarray) -> tuple[np.ndarray, slice | np.ndarray]:
        """The rows as a NumPy view, which needs no array of offsets, and the index that picks the columns from it."""
        down, across, between = view.strides
        unit = codec.storage(view.dtype)
        width = int(columns[-1]) + 1
        address = self._address(view, rows.group) + (rows.start * down + rows.group * between) * unit.itemsize
        matrix = _array(address, unit, (rows.height, width), (down, across))
        return matrix, slice(None) if width == len(columns) else columns

    def _locate(self, view: View, rows: Rows, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The view's memory, and the offset in it of each element."""
        at = Position(
            row=np.arange(rows.start, rows.stop)[:, None],
            column=columns[None, :],
            group=rows.group,
            group_start=rows.group_start,
            group_rows=rows.group_end - rows.group_start,
        )
        offsets = np.broadcast_to(view.layout.offset(at, view.strides), (rows.height, len(columns)))
        first = min(int(offsets.min()), 0)  # Strides may be negative.
        last = int(offsets.max())
        unit = codec.storage(view.dtype)
        elements_per_unit = 2 if BITS[view.dtype] == 4 else 1
        address = self._address(view, rows.group) + first * unit.itemsize
        return _vector(address, unit, (last - first) // elements_per_unit + 1), offsets - first


def _is_plain(view: View) -> bool:
    return view.layout == STRIDED and BITS[view.dtype] != 4 and min(view.strides[:2]) >= 0


def _write_nibbles(memory: np.ndarray, offsets: np.ndarray, codes: np.ndarray) -> None:
    """The low ones and then the high ones, so that no byte is written twice in one assignment."""
    for half, shift, kept in ((0, 0, 0xF0), (1, 4, 0x0F)):
        chosen = (offsets & 1) == half
        places = offsets[chosen] >> 1
        memory[places] = (memory[places] & kept) | (codes[chosen] << shift)


def _vector(address: int, dtype: np.dtype, count: int) -> np.ndarray:
    if count <= 0:
        return np.empty(0, dtype)
    buffer = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(buffer), dtype)


def _array(address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = _vector(address, dtype, last + 1 if all(shape) else 0)
    return np.lib.stride_tricks.as_strided(memory, shape, [stride * dtype.itemsize for stride in strides])
