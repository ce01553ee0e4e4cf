"""Runs a call's program as a GPU would: lowered to launches, with each kernel compiled to PTX."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from fusemm.backends.cute import compiler, tuned
from fusemm.backends.cute.core import kernel as kernels
from fusemm.backends.cute.core.arguments import rebuild
from fusemm.backends.cute.core.launch import Launch
from fusemm.backends.cute.isa.dsl import ptx
from fusemm.backends.cute.isa.tma import Box
from fusemm.backends.cute.lowering import Lowering, always
from fusemm.backends.host import evaluator
from fusemm.backends.host.memory import Memory
from fusemm.engine import overlap, runners
from fusemm.formats.dtypes import byte_size
from fusemm.formats.layouts import ATOM_BYTES, Atoms, Position, round_up
from fusemm.program.steps import Custom, Program
from fusemm.runtime import cache
from fusemm.runtime.targets import HOPPER, PORTABLE, Target

from . import machine, scheduler, tma
from .memory import UNWRITTEN, GlobalMemory, host_bytes
from .parsing import Code, parse

_SM_COUNT = 4  # So few that even a small product gives a block several tiles.
TARGETS = {
    arch: Target(arch, _SM_COUNT, mainloop)
    for arch, mainloop in {"sm_80": PORTABLE, "sm_89": PORTABLE, "sm_90a": HOPPER}.items()
}


@contextmanager
def interpreting(target: Target) -> Iterator[list[Any]]:
    """Calls on NumPy arrays and torch's CPU tensors run that target's kernels. Yields a list of those that ran."""
    launched: list[Any] = []
    host_call = runners.HostRunner.__call__
    evaluate = evaluator.run

    def call(runner: runners.HostRunner, arguments: runners.Arguments, stream: int | None) -> dict[str, Any]:
        if evaluator.run is not evaluate:  # `tools.bounds` or a test has replaced it, to work out a reference.
            return host_call(runner, arguments, stream)
        return _run_program(runner, arguments, target, launched)

    with mock.patch.object(runners.HostRunner, "__call__", call):
        yield launched


def _run_program(
    runner: runners.HostRunner, arguments: runners.Arguments, target: Target, launched: list[Any]
) -> dict[str, Any]:
    program, adapter = runner.program, runner.adapter
    if any(isinstance(step, Custom) for step in program.steps):
        raise NotImplementedError("the interpreter cannot run a kernel that launches itself")
    lowering = Lowering(program.steps, target, prefer=always(tuned.forced[-1] if tuned.forced else None))

    arrays = {name: arguments[name] for name in program.given}
    arrays |= {name: allocate() for name, allocate in runner._allocators.items()}
    scratch = {name: np.empty(size, np.uint8) for name, size in lowering.scratch.items()}
    addresses = {name: adapter.address(array) for name, array in arrays.items()}
    addresses |= {name: array.ctypes.data for name, array in scratch.items()}
    extents = {name: overlap._extent(adapter.describe(array)) for name, array in arrays.items()}
    extents |= {name: range(array.size) for name, array in scratch.items()}
    spans = {name: range(at + extents[name].start, at + extents[name].stop) for name, at in addresses.items()}
    for name in [*program.allocations, *scratch]:
        host_bytes(spans[name])[:] = UNWRITTEN
    memory = GlobalMemory([*spans.items(), *_pointed_at(program, addresses)])

    for launch in lowering.launches:
        launched.append(launch.kernel)
        try:
            scheduler.run(_prepared(launch, target.arch, addresses, arguments, memory))
        except Exception as error:
            error.add_note(f"of {launch.kernel!r}")
            raise
    if written := runners._written(program):
        adapter.mark_written([arrays[name] for name in written])
    return {name: arrays[name] for name in program.outputs}


def _pointed_at(program: Program, addresses: Mapping[str, int]) -> Iterator[tuple[str, range]]:
    """The arrays that a call names only by their addresses, one for each group."""
    for view in program.indirect_views():
        rows, columns, groups = view.shape
        if not (rows and columns):
            continue
        last = Position(row=rows - 1, column=columns - 1, group=0, group_start=0, group_rows=rows)
        size = byte_size(view.dtype, view.layout.offset(last, view.strides) + 1)
        if isinstance(view.layout, Atoms):
            size = round_up(size, ATOM_BYTES)
        for group, address in enumerate(Memory(addresses).flat(view.buffer, "uint64", groups).tolist()):
            if address:
                yield f"{view.buffer}[{group}]", range(address, address + size)


def _prepared(
    launch: Launch, arch: str, addresses: Mapping[str, int], arguments: runners.Arguments, memory: GlobalMemory
) -> machine.Launch:
    """Does the work of a kernel's host code."""
    values = {name: addresses[buffer] for name, buffer in launch.buffers.items()} | launch.sizes
    for name, value in launch.scalars.items():
        values[f"scalar.{name}"] = int(np.float32(arguments[name] if value is None else value).view(np.uint32))
    with mock.patch.object(Box, "map", _tensor_map):
        geometry, maps = launch.kernel.prepare(rebuild(launch.kernel.Args, values))
    description = f"PTX of {launch.signature!r} for {arch}, with every parameter"
    code = _parsed(cache.fetch(description, partial(_compile, launch, arch)))
    if len(code.map_parameters) != len(maps):
        raise NotImplementedError("the interpreter cannot tell which tensor maps the compiler has dropped")
    sizes = (int(geometry.blocks), geometry.threads, geometry.shared_bytes, geometry.cluster)
    return machine.Launch(code, list(values.values()), list(maps.values()), memory, *sizes)


def _tensor_map(box: Box, address: Any, extents: Sequence[Any], strides: Sequence[Any]) -> machine.TensorMap:
    """Stands in for `Box.map`. The numbers are Python's or the DSL's."""
    tensor = machine.TensorMap(
        int(address), box.element.width // 8, list(map(int, extents)), list(map(int, strides)), box.shape
    )
    tma.check(tensor)
    return tensor


@lru_cache(64)
def _parsed(text: bytes) -> Code:
    return parse(text.decode())


def _compile(launch: Launch, arch: str) -> bytes:
    """The compiler drops unused parameters and renumbers the rest, so a comment in the kernel uses each one."""
    trace = kernels._Body.__call__

    def trace_with_every_parameter(body: kernels._Body, values: Any) -> None:
        for value in values[: len(body._names)]:
            ptx("// $0", value)
        trace(body, values)

    with (
        compiler.TRACING,
        mock.patch.object(kernels._Body, "__call__", trace_with_every_parameter),
        tempfile.TemporaryDirectory() as folder,
    ):
        compiler.build_object(launch, arch, f"--keep-ptx --dump-dir {folder}")
        (path,) = Path(folder).glob("*.ptx")
        return path.read_bytes()
