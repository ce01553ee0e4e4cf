"""Runs the operations of `point` through `fusemm.kernel`: a thread for each point, or NumPy over all of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cutlass import Constexpr

from ..backends.cute.isa import dsl
from ..formats.layouts import round_up
from ..raw.api import kernel
from . import point
from .backends import BLOCK, AllPoints, Block, Thread
from .splines import DST1, DST2, Options


def geometry(points: Sequence[int], options: Options) -> dict[str, Any]:
    """A volume's points are dealt in whole bricks, whose nodes overlap most. Any others are dealt in order."""
    if options.dims == 3 and all(map(int.__ge__, points[::-1], BLOCK)):
        counts = (points[-1], round_up(points[-2], BLOCK[1]), math.prod(points[:-3]) * round_up(points[-3], BLOCK[2]))
        if max(counts[1:]) < 2**17:
            return {"thread_count": (round_up(counts[0], BLOCK[0]), *counts[1:]), "group_size": BLOCK}
    return {"thread_count": math.prod(points)}


def _unravel(index: Any, extents: Sequence[Any]) -> list[Any]:
    q = []
    for extent in extents[:0:-1]:
        outer = dsl.quotient(index, extent)
        q.append(index - outer * extent)
        index = outer
    return [index, *reversed(q)]


def _on_thread(operation: Callable[..., None], thread: Any, *arguments: Any) -> None:
    *points, _ = (grid := arguments[-2]).shape
    if not isinstance(thread, tuple):
        return operation(Thread(grid.element_type), (*_unravel(thread, points),), *arguments)
    q = [*_unravel(thread[2], [*points[:-3], (points[-3] + (BLOCK[2] - 1)) & -BLOCK[2]]), thread[1], thread[0]]
    options = arguments[-1]
    if operation in (point.pull, point.grad) and options.spline >= 2 and options.bound not in (DST1, DST2):
        # Threads past an edge repeat the last point, which is harmless as nothing is added to.
        return operation(Block(grid.element_type), (*map(dsl.least, q, [n - 1 for n in points]),), *arguments)
    with dsl.when((q[-3] < points[-3]) & (q[-2] < points[-2]) & (q[-1] < points[-1])):
        return operation(Thread(grid.element_type), (*q,), *arguments)


def _on_host(operation: Callable[..., None]) -> Callable[..., None]:
    return lambda *arguments: operation(AllPoints(), tuple(np.indices(arguments[-2].shape[:-1])), *arguments)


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
