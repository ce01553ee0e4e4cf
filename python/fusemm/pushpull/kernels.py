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
from .backends import BRICK_LINES, BRICK_PLANES, BRICK_WIDTH, AllPoints, Block, Thread
from .splines import DST1, DST2, Options

_MAX_BRICK_THREADS = 2**17  # Along y and z, where a launch has at most 65535 blocks.


def geometry(points: Sequence[int], options: Options) -> dict[str, Any]:
    """A volume's points are dealt in whole bricks, whose nodes overlap most. Any others are dealt in order."""
    if options.dims == 3:
        *batch, planes, lines, width = points
        x = round_up(width, BRICK_WIDTH)
        y = round_up(lines, BRICK_LINES)
        z = math.prod(batch) * round_up(planes, BRICK_PLANES)
        fills_a_brick = width >= BRICK_WIDTH and lines >= BRICK_LINES and planes >= BRICK_PLANES
        if fills_a_brick and max(y, z) < _MAX_BRICK_THREADS:
            return {"thread_count": (x, y, z), "group_size": (BRICK_WIDTH, BRICK_LINES, BRICK_PLANES)}
    return {"thread_count": math.prod(points)}


def _unravel(number: Any, extents: Sequence[Any]) -> tuple[Any, ...]:
    """The index of that element of a row-major array."""
    inner = []
    for extent in reversed(extents[1:]):
        outer = dsl.quotient(number, extent)
        inner.append(number - outer * extent)
        number = outer
    return (number, *reversed(inner))


def _on_thread(operation: Callable[..., None], thread: Any, *arguments: Any) -> None:
    """Finds the thread's point, and runs the operation on it. The grid and the options are the last arguments."""
    grid, options = arguments[-2:]
    points = grid.shape[:-1]
    if not isinstance(thread, tuple):
        operation(Thread(grid.element_type), _unravel(thread, points), *arguments)
        return
    *batch, planes, lines, width = points
    x, y, z = thread
    padded_planes = (planes + (BRICK_PLANES - 1)) & -BRICK_PLANES
    index = (*_unravel(z, [*batch, padded_planes]), y, x)
    only_reads = operation in (point.pull, point.grad)
    if only_reads and options.spline >= 2 and options.bound not in (DST1, DST2):
        block = Block(grid.element_type)
        # Threads past an edge repeat the last point, which is harmless as nothing is added to.
        last_point = [extent - 1 for extent in points]
        operation(block, tuple(map(dsl.least, index, last_point)), *arguments)
        return
    with dsl.when((index[-3] < planes) & (y < lines) & (x < width)):
        operation(Thread(grid.element_type), index, *arguments)


def _on_host(operation: Callable[..., None]) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        grid = arguments[-2]
        operation(AllPoints(), tuple(np.indices(grid.shape[:-1])), *arguments)

    return run


@kernel(outputs=["out"], host=_on_host(point.pull))
def pull(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    """`point.pull` on one thread."""
    _on_thread(point.pull, thread, out, inp, grid, options)


@kernel(outputs=["out"], host=_on_host(point.push))
def push(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    """`point.push` on one thread."""
    _on_thread(point.push, thread, out, inp, grid, options)


@kernel(outputs=["out"], host=_on_host(point.count))
def count(thread: Any, out: Any, grid: Any, options: Constexpr) -> None:
    """`point.count` on one thread."""
    _on_thread(point.count, thread, out, grid, options)


@kernel(outputs=["out"], host=_on_host(point.grad))
def grad(thread: Any, out: Any, inp: Any, grid: Any, options: Constexpr) -> None:
    """`point.grad` on one thread."""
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
