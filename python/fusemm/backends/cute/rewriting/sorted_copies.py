"""Gives wide products a sorted copy of the tokens that they would gather.

TMA cannot gather. On Hopper the copies that can are dearer, and cannot serve both blocks of a cluster, which costs a
product about a tenth of its time. Making the copy costs the same however wide the products are. The bits do not change.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....formats.dtypes import HALF
from ....formats.layouts import COLUMNS, ROWS
from ....program.steps import FusedStep, Operand, Spread, Step, View
from ..core.order import rows_per_group

_LEAST_WIDTH = 256  # Of one product. A narrower one is bound by reading the tokens, which are fewer than the rows.
_WIDTH_WORTH_A_WRITE = 1300  # Of all products together, whose gathers then cost as much as writing every row.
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


def _use_of(step: Step) -> _Use | None:
    """If the step could gain from a copy."""
    if not (isinstance(step, FusedStep) and step.a and step.b) or step.problem.is_empty:
        return None
    problem = step.problem
    side, operand = ("a", step.a) if step.a.gather else ("b", step.b)
    if not operand.places or operand.values.dtype not in HALF:
        return None
    if problem.kind == "ragged_depth":
        gathered = _Gathered(operand.values.transposed(), operand.places, problem.depth)
        width = problem.columns if side == "a" else problem.rows
        rows_in_group = problem.depth / problem.groups
    else:
        gathered = _Gathered(operand.values, operand.places, problem.rows)
        width = problem.columns * (1 if step.pairing == "single" else 2)
        rows_in_group = rows_per_group(problem)
    tokens = gathered.tokens
    is_compact = tokens.vectorizes(COLUMNS) and tokens.strides[ROWS] == tokens.shape[COLUMNS]
    could_gain = is_compact and width >= _LEAST_WIDTH and rows_in_group >= _LEAST_ROWS
    return _Use(gathered, side, width) if could_gain else None


def _pays(gathered: _Gathered, width: int) -> bool:
    """The copy also reads each token once."""
    return width >= _WIDTH_WORTH_A_WRITE * (1 + gathered.tokens.shape[ROWS] / gathered.rows)


def with_sorted_copies(steps: Sequence[Step], new_scratch: Callable[[str, int], str]) -> Iterator[Step]:
    """Each copy is made just before its first use."""
    uses = [_use_of(step) for step in steps]
    widths = Counter[_Gathered]()
    for gathered, _, width in filter(None, uses):
        widths[gathered] += width
    copies: dict[_Gathered, View] = {}
    for step, use in zip(steps, uses, strict=True):
        if not (use and _pays(use.gathered, widths[use.gathered])):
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
        if step.problem.kind == "ragged_depth":
            copy = copy.transposed()
        yield replace(step, a=copy) if use.side == "a" else replace(step, b=copy)
