"""Runs a program on mutable arrays. All that can be settled beforehand is, since the rest is paid on every call."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Protocol

from ..backends.host import evaluator
from ..formats.dtypes import U8, byte_size
from ..program.steps import Program
from ..tensor_adapter.protocol import Device, TensorAdapter

Arguments = Mapping[str, Any]

_FEW_BYTES = 2**22  # A call that needs less allocates it all at once, which saves the host a microsecond.


class Runner(Protocol):
    """Runs one program on arguments like those that it was declared for, and returns its outputs by name."""

    program: Program

    def __call__(self, arguments: Arguments, stream: int | None) -> dict[str, Any]: ...


def _allocators(program: Program, adapter: TensorAdapter, device: Device) -> dict[str, Callable[[], Any]]:
    return {
        name: adapter.allocator(buffer.dtype, buffer.shape, buffer.strides, device)
        for name, buffer in program.allocations.items()
    }


def _written(program: Program) -> list[str]:
    """The caller's own arrays among the outputs."""
    return [name for name in program.outputs if name not in program.allocations]


class HostRunner:
    """Interprets the program in NumPy."""

    def __init__(self, program: Program, adapter: TensorAdapter, device: Device) -> None:
        self.program = program
        self.adapter = adapter
        self.device = device
        self._allocators = _allocators(program, adapter, device)

    def __call__(self, arguments: Arguments, stream: int | None) -> dict[str, Any]:
        arrays = {name: arguments[name] for name in self.program.given}
        arrays |= {name: allocate() for name, allocate in self._allocators.items()}
        addresses = {name: self.adapter.address(array) for name, array in arrays.items()}
        evaluator.run(self.program, addresses, arguments)
        if written := _written(self.program):
            self.adapter.mark_written([arrays[name] for name in written])
        return {name: arrays[name] for name in self.program.outputs}


class DeviceRunner:
    """Launches the program's kernels on a GPU. `following` gives the programs that are likely to run after it."""

    def __init__(
        self,
        program: Program,
        adapter: TensorAdapter,
        device: Device,
        idle_clusters: int,
        following: Callable[[], Iterable[Program]] = tuple,
    ) -> None:
        from ..backends.cute.compiler import lower_for_device

        self.program = program
        self.adapter = adapter
        self.device = device
        self.gpu = device.index or 0
        self._lower = lambda program: lower_for_device(program, self.gpu, idle_clusters)
        self.lowering = self._lower(program)
        self._following = following
        self._ready_stream = adapter.ready_stream(device)

    def __call__(self, arguments: Arguments, stream: int | None) -> dict[str, Any]:
        ready = self._ready_stream()
        if ready is not None and (stream is None or stream == ready):
            return self._run(arguments, ready)
        with self.adapter.scope(self.device, stream, [arguments[name] for name in self.program.given]):
            return self._run(arguments, self.adapter.current_stream(self.device) if stream is None else stream)

    def _later_launches(self) -> list[Any]:
        return [launch for program in self._following() for launch in self._lower(program).launches]

    def _allocated_bytes(self) -> int:
        buffers = self.program.allocations.values()
        return sum(byte_size(x.dtype, math.prod(x.shape)) for x in buffers) + sum(self.lowering.scratch.values())

    @cached_property
    def _run(self) -> Callable[[Arguments, int], dict[str, Any]]:
        """Compiles the kernels, and writes the calls out as source: loops and lists would cost a tenth of a call.

        A buffer lives from the first launch that names it to the last, which keeps the peak of memory low. With one
        array given, a temporary and a result, it amounts to:

            def run(arguments, stream):
                array0 = arguments['x']
                address0 = address_of(array0)
                array1 = allocate1()
                address1 = address_of(array1)
                launch0(stream, address0, address1, 64, 32, float(arguments['alpha']))
                array2 = allocate2()
                address2 = address_of(array2)
                launch1(stream, address1, address2, 64)
                del array1
                return {'y': array2}
        """
        from ..backends.cute.compiler import functions

        launches = self.lowering.launches
        kernels = functions(launches, self.lowering.target.arch, self._later_launches)

        allocators = _allocators(self.program, self.adapter, self.device)
        for name, size in self.lowering.scratch.items():
            allocators[name] = self.adapter.allocator(U8, (size,), (1,), self.device)
        numbers = {name: number for number, name in enumerate([*self.program.given, *allocators])}
        last_uses = {name: index for index, launch in enumerate(launches) for name in launch.buffers.values()}
        scope: dict[str, Any] = {"address_of": self.adapter.address, "mark_written": self.adapter.mark_written}
        lines: list[str] = []

        def define(expressions: Mapping[str, str]) -> None:
            lines.extend(f"array{numbers[name]} = {expression}" for name, expression in expressions.items())
            lines.extend(f"address{numbers[name]} = address_of(array{numbers[name]})" for name in expressions)

        def allocate(names: Iterable[str]) -> None:
            new = [name for name in dict.fromkeys(names) if name in allocators]
            scope.update({f"allocate{numbers[name]}": allocators.pop(name) for name in new})
            define({name: f"allocate{numbers[name]}()" for name in new})

        spent = self.program.spent
        define({name: f"arguments[{name!r}]" for name in self.program.given if name not in spent})
        define({name: f"arguments.pop({name!r})" for name in spent})
        if self._allocated_bytes() < _FEW_BYTES:
            allocate(last_uses)
        temporaries = [name for name in (*allocators, *spent) if name not in self.program.outputs]

        for index, launch in enumerate(launches):
            allocate(launch.buffers.values())
            scope[f"launch{index}"] = kernels[index]
            passed = ["stream", *(f"address{numbers[name]}" for name in launch.buffers.values())]
            passed += [str(int(size)) for size in launch.sizes.values()]
            for position, (name, value) in enumerate(launch.scalars.items()):
                scope[f"scalar{index}_{position}"] = value
                passed.append(f"float(arguments[{name!r}])" if value is None else f"scalar{index}_{position}")
            lines.append(f"launch{index}({', '.join(passed)})")
            # Allocators free in stream order, so the launch may still be waiting.
            lines += [f"del array{numbers[name]}" for name in temporaries if last_uses.get(name) == index]
        allocate(self.program.outputs)  # Empty ones, which no launch names.

        if written := [f"array{numbers[name]}" for name in _written(self.program)]:
            lines.append(f"mark_written([{', '.join(written)}])")
        outputs = [f"{name!r}: array{numbers[name]}" for name in self.program.outputs]
        lines.append(f"return {{{', '.join(outputs)}}}")
        exec("def run(arguments, stream):\n    " + "\n    ".join(lines), scope)
        return scope["run"]
