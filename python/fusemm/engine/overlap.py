"""Refuses an output that shares memory with another of a call's arrays."""

from collections.abc import Container, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..formats.dtypes import FP4
from ..tensor_adapter.protocol import ArrayInfo
from .runners import DeviceRunner, HostRunner, Runner

_extents: WeakKeyDictionary[Runner, dict[str, range]] = WeakKeyDictionary()


def _extent(array: ArrayInfo) -> range:
    """The bytes from an array's lowest element to its highest, counted from its address."""
    if not all(array.shape):
        return range(0)
    size = 1 if array.dtype == FP4 else np.dtype(array.dtype).itemsize
    reaches = [(length - 1) * stride * size for length, stride in zip(array.shape, array.strides, strict=True)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size)


def check_separate(runner: Runner, arguments: Mapping[str, Any], output: str, exempt: Container[str] = ()) -> None:
    """Addresses are no part of a key, so this is for every call. Other runners than these two write into a copy."""
    if not isinstance(runner, HostRunner | DeviceRunner) or output not in runner.program.given:
        return
    adapter = runner.adapter
    if runner not in _extents:
        _extents[runner] = {name: _extent(adapter.describe(arguments[name])) for name in runner.program.given}
    extents = _extents[runner]
    own = extents[output]
    own_address = adapter.address(arguments[output])
    for name, extent in extents.items():
        distance = adapter.address(arguments[name]) - own_address
        overlaps = max(own.start, extent.start + distance) < min(own.stop, extent.stop + distance)
        if overlaps and name != output and name not in exempt:
            raise ValueError(f"{output} must not overlap {name}")
