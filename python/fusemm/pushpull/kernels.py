"""Runs the operations of `point` through `fusemm.kernel`: a thread for each point, or NumPy over all of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cutlass import Constexpr, Int32, cute

from ..backends.cute import compat, dsl
from ..raw.api import kernel
from . import point


class _Thread:
    """Computes in the tensors' own dtype."""

    where, variable = staticmethod(dsl.select), dsl.Var

    def __init__(self, real: Any) -> None:
        self.real, self.integer = real, Int32

    def floor(self, x: Any) -> Any:
        toward_zero = self.real(Int32(x))
        return dsl.select(toward_zero > x, toward_zero - 1, toward_zero)

    def modulo(self, j: Any, period: Any) -> Any:
        flipped = j ^ (j >> 31)  # -1 - j if negative, whose remainder counts down from the period's end.
        rest = flipped - dsl.quotient(flipped, period) * period
        return dsl.select(j < 0, period - 1 - rest, rest)

    def range(self, count: Any) -> Any:
        return dsl.loop(0, count)

    def add_at(self, field: Any, index: Any, amount: Any, live: Any) -> None:
        with dsl.when(live):
            compat.atomic_add(field.iterator + cute.crd2idx(index, field.layout), amount)


class _Cell:
    def __init__(self, value: Any) -> None:
        self.set(value)

    def get(self) -> Any:
        return self._value

    def set(self, value: Any) -> None:
        self._value = value


class _AllPoints:
    """Computes in float64."""

    where, floor, modulo, range, variable = staticmethod(np.where), np.floor, np.mod, range, _Cell

    def real(self, x: Any) -> Any:
        return np.asarray(x, np.float64)

    def integer(self, x: Any) -> Any:
        return x.astype(np.int64)

    def add_at(self, field: Any, index: Any, amount: Any, live: Any) -> None:
        np.add.at(
            field, tuple(np.broadcast_to(i, live.shape)[live] for i in index), np.broadcast_to(amount, live.shape)[live]
        )


def _on_thread(operation: Callable[..., None], thread: Any, *arguments: Any) -> None:
    grid, q = arguments[-2], []
    for extent in grid.shape[-2:0:-1]:
        outer = dsl.quotient(thread, extent)
        q.append(thread - outer * extent)
        thread = outer
    operation(_Thread(grid.element_type), (thread, *reversed(q)), *arguments)


def _on_host(operation: Callable[..., None]) -> Callable[..., None]:
    return lambda *arguments: operation(_AllPoints(), tuple(np.indices(arguments[-2].shape[:-1])), *arguments)


@kernel(outputs=["out"], host=_on_host(point.pull))
def pull(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    _on_thread(point.pull, thread, out, inp, grid, options)


@kernel(outputs=["out"], host=_on_host(point.push))
def push(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    _on_thread(point.push, thread, out, inp, grid, options)


@kernel(outputs=["out"], host=_on_host(point.count))
def count(thread: Any, out: Any, grid: Any, options: Constexpr) -> None:
    _on_thread(point.count, thread, out, grid, options)


@kernel(outputs=["out"], host=_on_host(point.grad))
def grad(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    _on_thread(point.grad, thread, out, inp, grid, options)


def _pull_backward(
    thread: Any, grad_inp: Any, grad_grid: Any, inp: Any, grad_out: Any, grid: Any, options: Constexpr
) -> None:
    _on_thread(point.pull_backward, thread, grad_inp, grad_grid, inp, grad_out, grid, options)


def _push_backward(
    thread: Any, grad_inp: Any, grad_grid: Any, inp: Any, grad_out: Any, grid: Any, options: Constexpr
) -> None:
    _on_thread(point.push_backward, thread, grad_inp, grad_grid, inp, grad_out, grid, options)


def _count_backward(thread: Any, grad_grid: Any, grad_out: Any, grid: Any, options: Constexpr) -> None:
    _on_thread(point.count_backward, thread, grad_grid, grad_out, grid, options)


def _grad_backward(
    thread: Any, grad_inp: Any, grad_grid: Any, inp: Any, grad_out: Any, grid: Any, options: Constexpr
) -> None:
    _on_thread(point.grad_backward, thread, grad_inp, grad_grid, inp, grad_out, grid, options)


pull_backward = pull.backward(_pull_backward, host=_on_host(point.pull_backward))
push_backward = push.backward(_push_backward, host=_on_host(point.push_backward))
count_backward = count.backward(_count_backward, host=_on_host(point.count_backward))
grad_backward = grad.backward(_grad_backward, host=_on_host(point.grad_backward))
