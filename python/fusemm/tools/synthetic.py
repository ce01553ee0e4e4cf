"""Runs one product on made-up data, so that timing it needs no framework and touches none of the caller's arrays."""

import math
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
from cuda.bindings import driver

from ..backends.cute import compiler
from ..backends.cute.lowering import Lowering
from ..formats.dtypes import E4M3, E5M3, E8M0, FP4, U4, U8, byte_size
from ..formats.layouts import Atoms, GroupAtoms, GroupTransposed, Halves
from ..program.steps import FusedStep, View
from ..runtime.device import checked
from .timing import Run


@cache
def _noise(dtype: str) -> np.ndarray:
    """Values set the power drawn, and so the clock: zeros would time another problem."""
    random = np.random.default_rng(0)
    count = 2**20 + 2**9
    if dtype == U8:  # Zero points.
        return random.integers(0, 16, count, np.uint8)
    if dtype in (FP4, U4):
        return random.integers(0, 256, count, np.uint8)
    values = random.standard_normal(count, np.float32)
    return (abs(values) if dtype in (E8M0, E5M3) else values).astype(E4M3 if dtype == E5M3 else dtype)


def _bytes_spanned(view: View, groups: int) -> int:
    """At least. Layouts in atoms pad both axes, and each group, to 128."""
    rows, columns, count = view.shape
    if isinstance(view.layout, Atoms | GroupAtoms | GroupTransposed):
        count = (
            (rows + 128 * groups) * (columns + 128) * (1 if view.indirect else count) // math.prod(view.layout.block)
        )
    elif isinstance(view.layout, Halves):
        count = 2 + (count - 1) * view.strides[2]
    else:
        last = (
            max(rows - 1, 0) // view.layout.block[0],
            max(columns - 1, 0) // view.layout.block[1],
            max(count - 1, 0),
        )
        count = 1 + sum(index * stride for index, stride in zip(last, view.strides, strict=True))
    return byte_size(view.dtype, count) + 255 & -256


def views_of(step: FusedStep) -> list[View]:
    operands = [operand for operand in (step.a, step.b, step.b and step.b.second_half) if operand]
    return [*step.views.values(), *(view for operand in operands for view in operand.parts.values())]


class SyntheticGemm(ExitStack):
    """Holds the GPU memory until its `with` block ends. The device must be current."""

    def __init__(self, step: FusedStep) -> None:
        super().__init__()
        self.step = step
        self._addresses = dict[str, int]()
        self._scratch = cache(lambda name, size: self._allocate(size))

    def _allocate(self, size: int, pattern: np.ndarray | None = None) -> int:
        address = int(checked(driver.cuMemAlloc(size)))
        self.callback(driver.cuMemFree, address)
        if pattern is not None:
            filled = min(pattern.nbytes, size)
            checked(driver.cuMemcpyHtoD(address, pattern.ctypes.data, filled))
            while filled < size:
                checked(driver.cuMemcpyDtoD(address + filled, address, min(filled, size - filled)))
                filled *= 2
        return address

    def _upload(self, array: np.ndarray) -> int:
        return self._allocate(array.nbytes, array)

    def _make_data(self) -> None:
        step = self.step
        problem = self.step.problem
        random = np.random.default_rng(0)
        spans = sorted(((_bytes_spanned(view, problem.groups), view) for view in views_of(step)), key=lambda x: x[0])
        for size, view in {view.buffer: (size, view) for size, view in spans}.values():
            first = self._allocate(size * (problem.groups if view.indirect else 1), _noise(view.dtype))
            table = first + size * np.arange(problem.groups, dtype=np.int64)
            self._addresses[view.buffer] = self._upload(table) if view.indirect else first
        axis = int(problem.kind == "ragged_depth")
        length = (problem.busy_rows, problem.depth)[axis]
        shares = 0.5 + random.random(problem.groups)
        counts = random.multinomial(length, shares / shares.sum())
        if problem.ends:
            self._addresses[problem.ends] = self._upload(np.cumsum([0] * problem.has_start + [*counts], dtype=np.int32))
        for x in (step.a, step.b):
            if x and x.gather:
                picks = [np.sort(random.integers(0, x.values.shape[axis], count, np.int32)) for count in counts]
                self._addresses[x.gather] = self._upload(np.concatenate(picks))

    def run_of(self, lowering: Lowering) -> Run:
        """The launches of a lowering of the step, on the default stream."""
        if not self._addresses:
            self._make_data()
        known = self._addresses | {name: self._scratch(name, size) for name, size in lowering.scratch.items()}
        calls = []
        for launch in lowering.launches:
            addresses = [known[name] for name in launch.buffers.values()]
            scalars = [1.0 if value is None else value for value in launch.scalars.values()]
            function = compiler.function(launch, lowering.target.arch)
            calls.append(partial(function, 0, *addresses, *launch.sizes.values(), *scalars))
        return lambda: [call() for call in calls]


def by_events(run: Run, count: int) -> float:
    """Mean milliseconds on the device, once the first third has settled the clock."""
    start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
    settling = max(count // 3, 1)
    for number in range(count):
        if number == settling:
            checked(driver.cuEventRecord(start, 0))
        run()
    checked(driver.cuEventRecord(end, 0))
    checked(driver.cuEventSynchronize(end))
    elapsed = checked(driver.cuEventElapsedTime(start, end))
    for event in (start, end):
        driver.cuEventDestroy(event)
    return elapsed / (count - settling)
