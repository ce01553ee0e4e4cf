"""Runs a program on mutable arrays. All that can be settled beforehand is, since the rest is paid on every call."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from ..backends.host import evaluator
from ..formats.dtypes import U8
from ..formats.layouts import round_up
from ..tensor_adapter.protocol import Device, TensorAdapter
from .program import Program


class Runner(Protocol):
    program: Program

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]: ...


class _Allocating:
    def __init__(self, program: Program, adapter: TensorAdapter, device: Device) -> None:
        self.program, self.adapter, self.device = program, adapter, device
        self._allocators = [
            (name, adapter.allocator(buffer.dtype, buffer.shape, buffer.strides, device))
            for name, buffer in program.allocations.items()
        ]

    def _arrays(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {name: arguments[name] for name in self.program.given}
        for name, allocate in self._allocators:
            arrays[name] = allocate()
        return arrays


class HostRunner(_Allocating):
    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        arrays = self._arrays(arguments)
        evaluator.run(self.program, {name: self.adapter.address(array) for name, array in arrays.items()}, arguments)
        return {name: arrays[name] for name in self.program.outputs}


class DeviceRunner(_Allocating):
    def __init__(self, program: Program, adapter: TensorAdapter, device: Device, idle_clusters: int) -> None:
        from ..runtime.compiler import lower_for_device

        super().__init__(program, adapter, device)
        self.lowering = lower_for_device(program, device.index or 0, idle_clusters)
        self._scratch_offsets, size = {}, 0
        for name, byte_count in self.lowering.scratch.items():
            self._scratch_offsets[name], size = size, size + round_up(byte_count, 1024)
        self._allocate_scratch = adapter.allocator(U8, (size,), (1,), device) if size else None

    @cached_property
    def _launches(self) -> list[tuple[Callable[..., None], tuple[str, ...], tuple[int, ...], tuple[Any, ...]]]:
        from ..runtime.compiler import function

        return [
            (function(launch, self.lowering.target.arch), (*launch.buffers.values(),), (*launch.sizes.values(),),
             (*launch.scalars.items(),))
            for launch in self.lowering.launches
        ]

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        adapter, launches = self.adapter, self._launches
        given = () if stream is None else [arguments[name] for name in self.program.given]
        with adapter.scope(self.device, stream, given):
            if stream is None:
                stream = adapter.current_stream(self.device)
            arrays, address_of = self._arrays(arguments), adapter.address
            addresses = {name: address_of(array) for name, array in arrays.items()}
            if self._allocate_scratch:
                scratch = self._allocate_scratch()
                base = address_of(scratch)
                for name, offset in self._scratch_offsets.items():
                    addresses[name] = base + offset
            for launch, buffers, sizes, scalars in launches:
                numbers = [float(arguments[name]) if value is None else value for name, value in scalars] if scalars else ()
                launch(stream, *map(addresses.__getitem__, buffers), *sizes, *numbers)
        return {name: arrays[name] for name in self.program.outputs}
