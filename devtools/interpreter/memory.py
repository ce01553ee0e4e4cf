"""Shared and global memory. Every access is checked for its bounds and its alignment.

An access is a vector of addresses and a size. Its data has one row of `size` bytes for each address.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

SHARED_START = 1024  # As on Hopper, which keeps the first KiB for itself.
UNWRITTEN = 0xFF  # Fills new memory. Most float types read it as NaN.
_WIDEST_ACCESS = 16


class Fault(Exception):
    """A kernel did what no kernel may."""


class Buffer:
    """The addresses of `span`. Its array of bytes begins at the address `origin`."""

    def __init__(self, name: str, span: range, data: np.ndarray, origin: int) -> None:
        self.name = name
        self.span = span
        self._data = data
        self._origin = origin

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return self._data.reshape(-1, size).take(self._rows(addresses, size), axis=0)

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        self._data.reshape(-1, size)[self._rows(addresses, size)] = data

    def _rows(self, addresses: np.ndarray, size: int) -> np.ndarray:
        if len(addresses):
            first = addresses.min() - self.span.start
            end = addresses.max() + size - self.span.start
            if first < 0 or end > len(self.span):
                raise Fault(f"out of bounds: bytes {first} to {end} of {self.name}, which has {len(self.span)}")
            if np.bitwise_or.reduce(addresses) % size:
                raise Fault(f"misaligned access of {size} bytes to {self.name}")
        return (addresses - self._origin) // size


def shared_memory(size: int) -> Buffer:
    data = np.full(size + -size % _WIDEST_ACCESS, UNWRITTEN, np.uint8)
    return Buffer("shared memory", range(SHARED_START, SHARED_START + size), data, SHARED_START)


def host_bytes(span: range) -> np.ndarray:
    """This process's memory at these addresses."""
    return np.frombuffer(memoryview((ctypes.c_ubyte * len(span)).from_address(span.start)), np.uint8)


def _host_buffer(name: str, span: range) -> Buffer:
    origin = span.start - span.start % _WIDEST_ACCESS
    end = span.stop + -span.stop % _WIDEST_ACCESS
    return Buffer(name, span, host_bytes(range(origin, end)), origin)


class GlobalMemory:
    """The arrays of one call, at their addresses in this process. Those that overlap count as one."""

    def __init__(self, spans: Iterable[tuple[str, range]]) -> None:
        self._buffers: list[Buffer] = []
        for name, span in sorted(spans, key=lambda named: named[1].start):
            if self._buffers and span.start < self._buffers[-1].span.stop:
                last = self._buffers.pop()
                name, span = last.name, range(last.span.start, max(last.span.stop, span.stop))
            if span:
                self._buffers.append(_host_buffer(name, span))
        self._borders = [buffer.span.start for buffer in self._buffers[1:]]

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        data = np.empty((len(addresses), size), np.uint8)
        for buffer, chosen in self._by_buffer(addresses):
            data[chosen] = buffer.read(addresses[chosen], size)
        return data

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        for buffer, chosen in self._by_buffer(addresses):
            buffer.write(addresses[chosen], data[chosen])

    def _by_buffer(self, addresses: np.ndarray) -> Iterator[tuple[Buffer, Any]]:
        """An address belongs to the last buffer that starts at or before it."""
        if not len(addresses):
            return
        first = bisect_right(self._borders, int(addresses.min()))
        if first == bisect_right(self._borders, int(addresses.max())):
            yield self._buffers[first], slice(None)
            return
        owners = np.searchsorted(self._borders, addresses, "right")
        for owner in np.unique(owners):
            yield self._buffers[owner], owners == owner


def swizzled(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    """Where TMA and the tensor cores find these addresses of shared memory, in rows of this length."""
    return addresses ^ ((addresses >> 3) & (row_bytes - 16)) if row_bytes in (32, 64, 128) else addresses
