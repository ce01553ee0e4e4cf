"""Refuses an output that shares memory with another of the call's arrays."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..engine.runners import DeviceRunner, HostRunner, Runner
from ..formats.dtypes import FP4
from ..program.call import Call
from ..tensor_adapter.protocol import ArrayInfo
from .base import Fusion


def _extent(array: ArrayInfo) -> range:
    """The bytes from an array's lowest element to its highest, counted from its address."""
    if not all(array.shape):
        return range(0)
    size = 1 if array.dtype == FP4 else np.dtype(array.dtype).itemsize
    reaches = [(length - 1) * stride * size for length, stride in zip(array.shape, array.strides, strict=True)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size)


class FusionWithSeparateOutput(Fusion):
    """A fusion whose `output`, if it is given, may overlap no other array. Addresses are checked on every call."""

    def __init__(self, define: Callable[[Call], None], *keys: str, output: str) -> None:
        super().__init__(define, *keys)
        self._output = output
        self._extents: WeakKeyDictionary[Runner, dict[str, range]] = WeakKeyDictionary()

    def runner(self, arguments: Mapping[str, Any], allocating: bool, heed_watchers: bool = True) -> Runner:
        """What runs a call with these arguments. The other runners write into a copy, which overlaps nothing."""
        runner = super().runner(arguments, allocating, heed_watchers)
        if self._output in runner.program.given and isinstance(runner, HostRunner | DeviceRunner):
            self._check_addresses(runner, arguments)
        return runner

    def _check_addresses(self, runner: HostRunner | DeviceRunner, arguments: Mapping[str, Any]) -> None:
        adapter = runner.adapter
        if runner not in self._extents:
            self._extents[runner] = {name: _extent(adapter.describe(arguments[name])) for name in runner.program.given}
        extents = self._extents[runner]
        own = extents[self._output]
        own_address = adapter.address(arguments[self._output])
        for name, extent in extents.items():
            distance = adapter.address(arguments[name]) - own_address
            if name != self._output and max(own.start, extent.start + distance) < min(own.stop, extent.stop + distance):
                raise ValueError(f"{self._output} must not overlap {name}")
