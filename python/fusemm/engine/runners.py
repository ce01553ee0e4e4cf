"""Runs a program on mutable arrays. All that can be settled beforehand is, since the rest is paid on every call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import call, itemgetter
from typing import Any, Protocol

from ..backends.host import evaluator
from ..formats.dtypes import U8
from ..program.steps import Program
from ..tensor_adapter.protocol import Device, TensorAdapter


class Runner(Protocol):
    program: Program

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]: ...


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """`itemgetter`, but always giving a tuple."""
    return itemgetter(*keys) if len(keys) > 1 else lambda source: tuple(source[key] for key in keys)


class _Allocating:
    def __init__(self, program: Program, adapter: TensorAdapter, device: Device) -> None:
        self.program, self.adapter, self.device = program, adapter, device
        self._names = [*program.given, *program.allocations]
        self._given, self._outputs = (
            _picker(program.given),
            [(name, self._names.index(name)) for name in program.outputs],
        )
        self._allocators = [
            adapter.allocator(b.dtype, b.shape, b.strides, device) for b in program.allocations.values()
        ]


class HostRunner(_Allocating):
    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        arrays = [*self._given(arguments), *map(call, self._allocators)]
        evaluator.run(self.program, dict(zip(self._names, map(self.adapter.address, arrays), strict=True)), arguments)
        return {name: arrays[index] for name, index in self._outputs}


class DeviceRunner(_Allocating):
    def __init__(self, program: Program, adapter: TensorAdapter, device: Device, idle_clusters: int) -> None:
        from ..backends.cute.compiler import lower_for_device

        super().__init__(program, adapter, device)
        self.lowering = lower_for_device(program, device.index or 0, idle_clusters)
        self._names += self.lowering.scratch
        self._allocators += [adapter.allocator(U8, (size,), (1,), device) for size in self.lowering.scratch.values()]
        self._ready_stream, self._address = adapter.ready_stream(device), adapter.address

    @cached_property
    def _launches(self) -> list[tuple[Callable[..., None], Any, tuple[int, ...], tuple[Any, ...]]]:
        from ..backends.cute.compiler import function

        return [
            (
                function(launch, self.lowering.target.arch),
                _picker([*map(self._names.index, launch.buffers.values())]),
                (*launch.sizes.values(),),
                (*launch.scalars.items(),),
            )
            for launch in self.lowering.launches
        ]

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        ready = self._ready_stream()
        if ready is not None and (stream is None or stream == ready):
            return self._run(arguments, ready)
        with self.adapter.scope(self.device, stream, self._given(arguments)):
            return self._run(arguments, self.adapter.current_stream(self.device) if stream is None else stream)

    def _run(self, arguments: Mapping[str, Any], stream: int) -> dict[str, Any]:
        launches, arrays = self._launches, [*self._given(arguments), *map(call, self._allocators)]
        addresses = [*map(self._address, arrays)]
        for launch, buffers, sizes, scalars in launches:
            numbers = [float(arguments[name]) if value is None else value for name, value in scalars] if scalars else ()
            launch(stream, *buffers(addresses), *sizes, *numbers)
        return {name: arrays[index] for name, index in self._outputs}
