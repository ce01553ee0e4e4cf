"""Gives wide products a sorted copy of the tokens that they would gather.

TMA cannot gather. On Hopper the copies that can are dearer, and cannot serve both blocks of a cluster, which costs a
weight gradient about a tenth of its time, and other products less. Making the copy costs the same however wide the
products are. The bits do not change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....formats.dtypes import HALF
from ....formats.layouts import COLUMNS, ROWS
from ....program.steps import FusedStep, Operand, Spread, Step, View
from ..core.order import rows_per_group

_LEAST_WIDTH = 256  # Of one product. A narrower one is bound by reading the tokens, which are fewer than the rows.
# Of all its products together, whose gathers then cost as much as writing every row. Training has a weight gradient.
_WIDTH_IN_TRAINING = 1300
_WIDTH_OTHERWISE = 4000
_LEAST_ROWS = 256  # In a group. With fewer, products are bound by reading the weights, and a gather costs nothing.


class _Gathered(NamedTuple):
    """What a product gathers. Products for which this is the same share a copy."""

    tokens: View  # A row for each.
    places: str
    rows: int


class _Use(NamedTuple):
    gathered: _Gathered
    side: str  # "a" or "b".
    width: int  # Of the other operand.
    is_weight_gradient: bool


def _use_of(step: Step) -> _Use | None:
    """If the step could gain from a copy."""
    if not (isinstance(step, FusedStep) and step.a and step.b) or step.problem.is_empty:
        return None
    problem = step.problem
    side, operand = ("a", step.a) if step.a.gather else ("b", step.b)
    if not operand.places or not {step.a.values.dtype, step.b.values.dtype} <= set(HALF):
        return None
    is_weight_gradient = problem.kind == "ragged_depth"
    if is_weight_gradient:
        gathered = _Gathered(operand.values.transposed(), operand.places, problem.depth)
        width = problem.columns if side == "a" else problem.rows
        rows_in_group = problem.depth / problem.groups
    else:
        gathered = _Gathered(operand.values, operand.places, problem.rows)
        width = step.product_columns
        rows_in_group = rows_per_group(problem)
    tokens = gathered.tokens
    is_compact = tokens.vectorizes(COLUMNS) and tokens.strides[ROWS] == tokens.shape[COLUMNS]
    could_gain = is_compact and width >= _LEAST_WIDTH and rows_in_group >= _LEAST_ROWS
    return _Use(gathered, side, width, is_weight_gradient) if could_gain else None


def _pays(gathered: _Gathered, uses: Sequence[_Use | None]) -> bool:
    own = [use for use in uses if use and use.gathered == gathered]
    worth_a_write = _WIDTH_IN_TRAINING if any(use.is_weight_gradient for use in own) else _WIDTH_OTHERWISE
    reads_for_each_write = gathered.tokens.shape[ROWS] / gathered.rows
    return sum(use.width for use in own) >= worth_a_write * (1 + reads_for_each_write)


def with_sorted_copies(steps: Sequence[Step], new_scratch: Callable[[str, int], str]) -> Iterator[Step]:
    """Each copy is made just before its first use."""
    uses = [_use_of(step) for step in steps]
    copies: dict[_Gathered, View] = {}
    for step, use in zip(steps, uses, strict=True):
        if not (use and _pays(use.gathered, uses)):
            yield step
            continue
        assert isinstance(step, FusedStep)
        tokens, places, rows = use.gathered
        if use.gathered not in copies:
            columns = tokens.shape[COLUMNS]
            buffer = new_scratch(tokens.dtype, rows * columns)
            copies[use.gathered] = replace(tokens, buffer=buffer, shape=(rows, columns, 1))
            yield Spread(tokens, places, rows // tokens.shape[ROWS], copies[use.gathered])
        copy = Operand(copies[use.gathered])
        if use.is_weight_gradient:
            copy = copy.transposed()
        yield replace(step, a=copy) if use.side == "a" else replace(step, b=copy)
