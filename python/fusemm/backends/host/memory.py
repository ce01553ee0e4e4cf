"""Reads and writes views in host memory, by address."""

import ctypes
from collections.abc import Mapping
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


class Memory:
    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def flat(self, buffer: str, dtype: str | np.dtype, count: int) -> np.ndarray:
        return _array(self._addresses[buffer], np.dtype(dtype), count)

    def address(self, view: View, group: int) -> int:
        return (
            int(self.flat(view.buffer, "uint64", group + 1)[group]) if view.indirect else self._addresses[view.buffer]
        )

    def _locate(self, view: View, rows: Rows, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The view's memory, and the offset in it of each element."""
        at = Position(
            np.arange(rows.start, rows.stop)[:, None],
            columns[None, :],
            rows.group,
            rows.group_start,
            rows.group_end - rows.group_start,
        )
        offsets = view.layout.offset(at, view.strides)
        offsets = np.broadcast_to(offsets, (rows.stop - rows.start, len(columns)))
        first, unit = min(int(offsets.min(initial=0)), 0), codec.storage(view.dtype)  # Strides may be negative.
        count = (int(offsets.max(initial=-1)) - first) // (2 if BITS[view.dtype] == 4 else 1) + 1
        return _array(self.address(view, rows.group) + first * unit.itemsize, unit, count), offsets - first

    def _strided(self, view: View, rows: Rows, width: int) -> np.ndarray | None:
        """Plain layouts need no array of offsets."""
        down, across, between = view.strides
        if view.layout != STRIDED or BITS[view.dtype] == 4 or min(down, across) < 0:
            return None
        unit, height = codec.storage(view.dtype), rows.stop - rows.start
        address = self.address(view, rows.group) + (rows.start * down + rows.group * between) * unit.itemsize
        memory = _array(address, unit, (height - 1) * down + (width - 1) * across + 1)
        return np.lib.stride_tricks.as_strided(memory, (height, width), (down * unit.itemsize, across * unit.itemsize))

    def codes(self, view: View, rows: Rows, columns: np.ndarray) -> np.ndarray:
        if rows.start == rows.stop or not len(columns):
            return np.zeros((rows.stop - rows.start, len(columns)), codec.storage(view.dtype))
        if (codes := self._strided(view, rows, int(columns[-1]) + 1)) is not None:
            return codes if codes.shape[1] == len(columns) else codes[:, columns]
        memory, offsets = self._locate(view, rows, columns)
        return (
            (memory[offsets >> 1] >> (offsets & 1) * 4 & 15).astype("uint8")
            if BITS[view.dtype] == 4
            else memory[offsets]
        )

    def read(self, view: View, rows: Rows, columns: np.ndarray) -> np.ndarray:
        return codec.decode(self.codes(view, rows, columns), view.dtype)

    def write(self, view: View, rows: Rows, columns: np.ndarray, values: np.ndarray) -> None:
        if rows.start == rows.stop or not len(columns):
            return
        codes = codec.encode(values, view.dtype)
        if (target := self._strided(view, rows, int(columns[-1]) + 1)) is not None:
            target[:, slice(None) if target.shape[1] == len(columns) else columns] = codes
            return
        memory, offsets = self._locate(view, rows, columns)
        if BITS[view.dtype] != 4:
            leaders = tuple(slice(None, None, size) for size in view.layout.block)
            memory[offsets[leaders]] = codes[leaders]
            return
        for nibble in (0, 1):
            chosen = offsets & 1 == nibble
            places = offsets[chosen] >> 1
            memory[places] = memory[places] & (0xF0 >> 4 * nibble) | codes[chosen] << 4 * nibble


def _array(address: int, dtype: np.dtype, count: int) -> np.ndarray:
    if count <= 0:
        return np.empty(0, dtype)
    return np.frombuffer(memoryview((ctypes.c_byte * (count * dtype.itemsize)).from_address(address)), dtype)
