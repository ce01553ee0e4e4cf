"""The formula vocabulary in NumPy, on a block of rows padded to whole runs."""

from collections.abc import Mapping

import numpy as np

from ...formats import codec
from ...formats.dtypes import F32
from ...formats.layouts import COLUMNS, ROWS, round_up
from ...formula.record import RUN, Part
from ...program.steps import FusedStep
from .memory import Memory, Rows


class Operations:
    """Each instruction of a formula is the method of its name; `formula.values` says what they mean.

    Values are float32 arrays that broadcast to `shape`.
    """

    add = np.add
    subtract = np.subtract
    multiply = np.multiply
    divide = np.divide
    maximum = np.maximum
    minimum = np.minimum
    absolute = np.absolute
    exp = np.exp
    reciprocal = np.reciprocal
    less = np.less
    less_equal = np.less_equal
    both = np.logical_and
    where = staticmethod(np.where)

    def __init__(
        self, step: FusedStep, memory: Memory, scalars: Mapping[str, float], rows: Rows, product: np.ndarray | None
    ) -> None:
        self.step = step
        self.memory = memory
        self.scalars = scalars
        self.rows = rows
        self.product = product
        self.height = rows.height
        self.shape = (round_up(self.height, RUN), round_up(step.reach, RUN))

    def columns(self, part: Part, width: int) -> np.ndarray:
        """Those of a tensor of this width that the part covers. They always correspond to our leading columns."""
        columns = part.column(np.arange(self.shape[COLUMNS]), self.step.problem.columns)
        return columns[columns < part.limit(width)]

    def _padded(self, values: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
        block = np.zeros(shape or self.shape, values.dtype)
        block[: values.shape[ROWS], : values.shape[COLUMNS]] = values
        return block

    def _full(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def _index(self, axis: int) -> np.ndarray:
        indices = np.arange(self.shape[axis])
        return indices[:, None] if axis == ROWS else indices[None, :]

    def constant(self, value: float) -> np.float32:
        """A number in the formula itself."""
        return np.float32(value)

    def scalar(self, name: str) -> np.float32:
        """A number of the step, or else of this call."""
        value = self.step.scalars[name]
        return np.float32(self.scalars[name] if value is None else value)

    def accumulator(self, side: int) -> np.ndarray:
        """The product, or one side of a wide one."""
        assert self.product is not None
        columns = self.columns(Part(self.step.pairing, side), self.product.shape[COLUMNS])
        return self._padded(self.product[:, columns])

    def load(self, detail: tuple[str, Part]) -> np.ndarray:
        """A tensor's elements, and zeros outside it. An axis that it repeats along has one element."""
        name, part = detail
        view = self.step.views[name]
        height, width = self.shape
        rows = self.rows
        columns = self.columns(part, view.shape[COLUMNS])
        if view.strides[ROWS] == 0:
            height = 1
            rows = rows._replace(stop=rows.start + 1)
        if view.strides[COLUMNS] == 0:
            width = 1
            columns = np.array([0])
        return self._padded(self.memory.read(view, rows, columns), (height, width))

    def live(self, part: Part) -> np.ndarray:
        """Whether an element lies inside the problem."""
        columns = self.step.problem.columns
        inside = self.columns(part, columns if part.pairing == "single" else 2 * columns)
        return self._padded(np.ones((self.height, len(inside)), bool))

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        """The logistic function."""
        return 1 / (1 + np.exp(-x))

    def round_to(self, x: np.ndarray, dtype: str) -> np.ndarray:
        """What storing and reading back gives."""
        return codec.decode(codec.encode(self._full(x), dtype), dtype)

    def block_max(self, x: np.ndarray, detail: tuple[int, int]) -> np.ndarray:
        """Each block's maximum, at all of its elements."""
        axis, size = detail
        height, width = self.shape
        blocks = self._full(x).reshape((-1, size, width) if axis == ROWS else (height, -1, size))
        return blocks.max(axis + 1).repeat(size, axis)

    def swap(self, x: np.ndarray, detail: tuple[int, int]) -> np.ndarray:
        """The element at `index ^ distance`."""
        axis, distance = detail
        return self._full(x).take(np.arange(self.shape[axis]) ^ distance, axis)

    def index_bit(self, detail: tuple[int, int]) -> np.ndarray:
        """Whether the index has this bit set."""
        axis, bit = detail
        return (self._index(axis) & bit) != 0

    def row_in_group(self) -> np.ndarray:
        """Counted from the group's first row."""
        return (self._index(ROWS) + self.rows.start - self.rows.group_start).astype(F32)

    def column_phase(self, period: int) -> np.ndarray:
        """The number of a column's run, modulo `period`."""
        return (self._index(COLUMNS) // RUN % period).astype(F32)

    def unzip(self, first: np.ndarray, last: np.ndarray, side: int) -> np.ndarray:
        """The even or the odd columns of each pair of runs."""
        runs = [self._full(x).reshape(self.shape[ROWS], -1, RUN) for x in (first, last)]
        return np.concatenate(runs, axis=2)[:, :, side::2].reshape(self.shape)

    def interleave(self, even: np.ndarray, odd: np.ndarray, half: int) -> np.ndarray:
        """The first or the last run of each pair that `unzip` took apart."""
        woven = np.stack([self._full(even), self._full(odd)], axis=2)
        return woven.reshape(self.shape[ROWS], -1, 2, RUN)[:, :, half].reshape(self.shape)
