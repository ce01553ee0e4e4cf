"""Splits the depth of a product that has too few tiles to fill the GPU.

Each slice of the depth becomes one matrix of a batch, so that every K-loop can run it as it is. A second step adds
their float32 products, always in the same order, and then runs the formula.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from ....formats.dtypes import F32
from ....formats.layouts import ATOM_BLOCKS, COLUMNS, FP8_BLOCK, Atoms, Layout, Plane, Position, ceil_div
from ....formula.record import Formula, Part
from ....formula.values import Node
from ....program.steps import FusedStep, Operand, Step, View
from .formulas import rewritten

_TILE = 128  # Rows and columns of the smallest tile that wastes no time on loads.
_MOST_SLICES = 8
_LEAST_DEPTH = 512  # Of a slice. A shorter one spends most of its time filling its pipeline.
_LEAST_SAVED_DEPTH = 1024  # A tile takes about as long over this as the second step's launch does.

NewScratch = Callable[[str, int], str]


def with_depths_split(
    steps: Iterable[Step], count_for: Callable[[FusedStep], int], new_scratch: NewScratch
) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, FusedStep) and (count := count_for(step)) > 1:
            yield from _split(step, count, new_scratch)
        else:
            yield step


def slice_count(step: FusedStep, sm_count: int) -> int:
    """The most equal slices that still all run at once."""
    problem = step.problem
    if step.batch_invariant or step.is_addend or problem.kind != "dense" or problem.groups != 1 or problem.is_empty:
        return 1
    views = [view for operand in (step.a, step.b) for view in _views(operand)]
    if not all(map(_can_slice, views)):
        return 1
    multiple = math.lcm(FP8_BLOCK, *map(_depth_multiple, views))
    tiles = ceil_div(problem.rows, _TILE) * ceil_div(step.product_columns, _TILE)
    for count in range(min(sm_count // tiles, _MOST_SLICES), 1, -1):
        depth, left_over = divmod(problem.depth, count)
        is_worth_it = depth >= _LEAST_DEPTH and problem.depth - depth >= _LEAST_SAVED_DEPTH
        # Two halves of a tall product gain no more than adding them up costs.
        is_worth_it &= count > 2 or problem.rows <= _TILE
        if is_worth_it and not left_over and depth % multiple == 0:
            return count
    return 1


def _views(operand: Operand | None) -> list[View]:
    return [*operand.parts.values(), *_views(operand.second_half)] if operand else []


def _can_slice(view: View) -> bool:
    return type(view.layout) in (Layout, Atoms) or view.strides[COLUMNS] == 0


def _depth_multiple(view: View) -> int:
    return view.layout.block[COLUMNS] * (ATOM_BLOCKS if isinstance(view.layout, Atoms) else 1)


def _sliced(operand: Operand | None, count: int) -> Operand | None:
    if operand is None:
        return None

    def as_batch(view: View) -> View:
        rows, depth, _ = view.shape
        first, second = (view.layout.offset(Position(0, at, 0, 0, 0), view.strides) for at in (0, depth // count))
        return replace(view, shape=(rows, depth // count, count), strides=(*view.strides[:2], second - first))

    parts: dict[str, Any] = {name: as_batch(view) for name, view in operand.parts.items()}
    return replace(operand, **parts, second_half=_sliced(operand.second_half, count))


def _split(step: FusedStep, count: int, new_scratch: NewScratch) -> tuple[FusedStep, FusedStep]:
    problem = step.problem
    width = step.product_columns
    buffer = new_scratch(F32, count * problem.rows * width)
    products = View(buffer, F32, (problem.rows, width, count), (width, 1, problem.rows * width))
    parts = [Part()] if step.pairing == "single" else [Part(step.pairing, side) for side in range(2)]
    multiplying = replace(
        step,
        problem=problem._replace(groups=count, depth=problem.depth // count),
        formula=Formula.record(("store", "t0", part, Node("accumulator", (), part.side)) for part in parts),
        views={"t0": products},
        scalars={},
        a=_sliced(step.a, count),
        b=_sliced(step.b, count),
    )

    one_slice = replace(products, shape=(problem.rows, width, 1))
    planes = {f"slice{index}": replace(one_slice, layout=Plane(index=index)) for index in range(count)}

    def as_sum(node: Node) -> Node:
        if node.op != "accumulator":
            return node
        assert isinstance(node.detail, int)
        loads = [Node("load", (), (name, parts[node.detail])) for name in planes]
        return reduce(lambda total, term: Node("add", (total, term)), loads)

    formula = rewritten(step.formula, as_sum)
    views = {**step.views, **planes}
    return multiplying, replace(step, problem=problem._replace(depth=0), formula=formula, views=views, a=None, b=None)
