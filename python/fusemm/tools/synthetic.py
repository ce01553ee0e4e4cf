"""Runs one product on made-up data, so that timing it needs no framework and touches none of the caller's arrays."""

import math
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
from cuda.bindings import driver

from ..backends.cute import compiler
from ..backends.cute.lowering import Lowering
from ..formats.dtypes import E4M3, E5M3, E8M0, FP4, U4, U8, byte_size
from ..formats.layouts import ATOM_ROWS, COLUMNS, ROWS, Atoms, GroupAtoms, GroupTransposed, Halves, round_up
from ..program.steps import FusedStep, View
from ..runtime.device import checked
from .timing import Run

_ALLOCATION_ALIGNMENT = 256
_NOISE_LENGTH = 2**20 + 2**9  # No power of two, so that rows of usual widths differ.


@cache
def _noise(dtype: str) -> np.ndarray:
    """Values set the power drawn, and so the clock: zeros would time another problem."""
    random = np.random.default_rng(0)
    if dtype == U8:  # Zero points.
        return random.integers(0, 16, _NOISE_LENGTH, np.uint8)
    if dtype in (FP4, U4):
        return random.integers(0, 256, _NOISE_LENGTH, np.uint8)
    values = random.standard_normal(_NOISE_LENGTH, np.float32)
    if dtype in (E8M0, E5M3):  # These have no sign.
        values = abs(values)
    return values.astype(E4M3 if dtype == E5M3 else dtype)


def _elements_spanned(view: View, groups: int) -> int:
    """At least that many."""
    rows, columns, count = view.shape
    layout = view.layout
    if isinstance(layout, Atoms | GroupAtoms | GroupTransposed):  # Atoms pad both axes, and each group.
        padded = (rows + ATOM_ROWS * groups) * (columns + ATOM_ROWS)
        matrices = 1 if view.indirect else count
        return padded * matrices // math.prod(layout.block)
    if isinstance(layout, Halves):
        return 2 + (count - 1) * view.strides[2]
    last = [max(extent - 1, 0) // block for extent, block in zip(view.shape, (*layout.block, 1), strict=True)]
    return 1 + sum(index * stride for index, stride in zip(last, view.strides, strict=True))


def _bytes_spanned(view: View, groups: int) -> int:
    return round_up(byte_size(view.dtype, _elements_spanned(view, groups)), _ALLOCATION_ALIGNMENT)


def views_of(step: FusedStep) -> list[View]:
    operands = [operand for operand in (step.a, step.b, step.b and step.b.second_half) if operand]
    operands += [operand for addend in step.addends for operand in (addend.a, addend.b)]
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

    def _make_arrays(self) -> None:
        groups = self.step.problem.groups
        by_size = sorted(views_of(self.step), key=lambda view: _bytes_spanned(view, groups))
        largest_views = {view.buffer: view for view in by_size}
        for name, view in largest_views.items():
            size = _bytes_spanned(view, groups)
            if view.indirect:
                first = self._allocate(size * groups, _noise(view.dtype))
                self._addresses[name] = self._upload(first + size * np.arange(groups, dtype=np.int64))
            else:
                self._addresses[name] = self._allocate(size, _noise(view.dtype))

    def _make_groups(self) -> None:
        """Uneven groups, and for a gather the sorted rows of each."""
        problem = self.step.problem
        random = np.random.default_rng(0)
        axis = COLUMNS if problem.kind == "ragged_depth" else ROWS
        length = problem.depth if axis == COLUMNS else problem.busy_rows
        shares = 0.5 + random.random(problem.groups)
        counts = random.multinomial(length, shares / shares.sum())
        if problem.ends:
            start = [0] if problem.has_start else []
            self._addresses[problem.ends] = self._upload(np.cumsum([*start, *counts], dtype=np.int32))
        for operand in (self.step.a, self.step.b):
            if operand and operand.gather:
                sources = operand.values.shape[axis]
                picks = [np.sort(random.integers(0, sources, count, np.int32)) for count in counts]
                self._addresses[operand.gather] = self._upload(np.concatenate(picks))

    def run_of(self, lowering: Lowering) -> Run:
        """The launches of a lowering of the step, on the default stream."""
        if not self._addresses:
            self._make_arrays()
            self._make_groups()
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
    start = checked(driver.cuEventCreate(0))
    end = checked(driver.cuEventCreate(0))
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
