"""The formula vocabulary in NumPy, on a block of rows padded to whole runs."""

from collections.abc import Mapping

import numpy as np

from ...formats import codec
from ...formats.dtypes import F32
from ...formats.layouts import ROWS, round_up
from ...formula.record import RUN, Part
from ...program.steps import FusedStep
from .memory import Memory, Rows


class Operations:
    add, subtract, multiply, divide = np.add, np.subtract, np.multiply, np.divide
    maximum, minimum, absolute, exp, reciprocal = np.maximum, np.minimum, np.absolute, np.exp, np.reciprocal
    less, less_equal, both = np.less, np.less_equal, np.logical_and
    where = staticmethod(np.where)

    def __init__(
        self, step: FusedStep, memory: Memory, scalars: Mapping[str, float], rows: Rows, product: np.ndarray | None
    ) -> None:
        self.step, self.memory, self.scalars, self.rows, self.product = step, memory, scalars, rows, product
        self.height = rows.stop - rows.start
        self.shape = (round_up(self.height, RUN), round_up(step.reach, RUN))

    def columns(self, part: Part, width: int) -> np.ndarray:
        """Those of a tensor of this width that the part covers. They always correspond to our leading columns."""
        columns = part.column(np.arange(self.shape[1]), self.step.problem.columns)
        return columns[columns < part.limit(width)]

    def _padded(self, values: np.ndarray) -> np.ndarray:
        block = np.zeros(self.shape, values.dtype)
        block[: values.shape[0], : values.shape[1]] = values
        return block

    def _full(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def _index(self, axis: int) -> np.ndarray:
        return np.expand_dims(np.arange(self.shape[axis]), 1 - axis)

    def constant(self, value: float) -> np.float32:
        return np.float32(value)

    def scalar(self, name: str) -> np.float32:
        value = self.step.scalars[name]
        return np.float32(self.scalars[name] if value is None else value)

    def accumulator(self, side: int) -> np.ndarray:
        assert self.product is not None
        return self._padded(self.product[:, self.columns(Part(self.step.pairing, side), self.product.shape[1])])

    def load(self, detail: tuple[str, Part]) -> np.ndarray:
        view = self.step.views[detail[0]]
        by_row, by_column = view.strides[0] != 0, view.strides[1] != 0
        rows = self.rows if by_row else self.rows._replace(stop=self.rows.start + 1)
        values = self.memory.read(view, rows, self.columns(detail[1], view.shape[1]) if by_column else np.arange(1))
        padding = [
            (0, (n - had) * varies)
            for n, had, varies in zip(self.shape, values.shape, (by_row, by_column), strict=True)
        ]
        return np.pad(values, padding)

    def live(self, part: Part) -> np.ndarray:
        width = self.step.problem.columns * (1 if part.pairing == "single" else 2)
        return self._padded(np.ones((self.height, len(self.columns(part, width))), bool))

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    def round_to(self, x: np.ndarray, dtype: str) -> np.ndarray:
        return codec.decode(codec.encode(self._full(x), dtype), dtype)

    def block_max(self, x: np.ndarray, detail: tuple[int, int]) -> np.ndarray:
        axis, size = detail
        shape = (-1, size, self.shape[1]) if axis == ROWS else (self.shape[0], -1, size)
        return self._full(x).reshape(shape).max(axis + 1).repeat(size, axis)

    def swap(self, x: np.ndarray, detail: tuple[int, int]) -> np.ndarray:
        axis, distance = detail
        return self._full(x).take(np.arange(self.shape[axis]) ^ distance, axis)

    def index_bit(self, detail: tuple[int, int]) -> np.ndarray:
        return self._index(detail[0]) & detail[1] != 0

    def row_in_group(self) -> np.ndarray:
        return (self._index(ROWS) + self.rows.start - self.rows.group_start).astype(F32)

    def column_phase(self, period: int) -> np.ndarray:
        return (self._index(1) // RUN % period).astype(F32)

    def unzip(self, first: np.ndarray, last: np.ndarray, side: int) -> np.ndarray:
        runs = [self._full(x).reshape(self.shape[0], -1, RUN) for x in (first, last)]
        return np.concatenate(runs, axis=2)[:, :, side::2].reshape(self.shape)

    def interleave(self, even: np.ndarray, odd: np.ndarray, half: int) -> np.ndarray:
        woven = np.stack([self._full(even), self._full(odd)], axis=2)
        return woven.reshape(self.shape[0], -1, 2, RUN)[:, :, half].reshape(self.shape)
