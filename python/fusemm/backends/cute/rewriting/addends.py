"""Moves small products, such as LoRA's, into the K-loop of the product that they are added to.

The sum is then rounded in another order. So whether they move depends on dtypes and the formula, and never on sizes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ....formats.dtypes import HALF
from ....formula.record import Part
from ....formula.values import Node
from ....program.steps import Addend, FusedStep, Step
from .formulas import rewritten


def with_addends_merged(steps: Iterable[Step]) -> Iterator[Step]:
    pending: list[FusedStep] = []
    for step in steps:
        if not isinstance(step, FusedStep):
            yield step
        elif step.is_addend:
            pending.append(step)
        else:
            merged = _merged(step, pending) if pending else None
            yield from [merged] if merged else [*pending, step]
            pending = []


def _merged(step: FusedStep, addends: Sequence[FusedStep]) -> FusedStep | None:
    """None unless each is added straight to the accumulator. A scale that applies there first must not reach them."""
    if not (step.a and step.problem.depth) or not all(map(_can_join, addends)):
        return None
    numbers = {view: number for number, addend in enumerate(addends) for view in addend.views.values()}
    sides: dict[int, int | None] = {}

    def without_addend(node: Node) -> Node:
        if node.op != "add" or [term.op for term in node.inputs] != ["accumulator", "load"]:
            return node
        accumulator, load = node.inputs
        assert isinstance(load.detail, tuple) and isinstance(accumulator.detail, int)
        name, part = load.detail
        if step.views[name] not in numbers:
            return node
        is_one_side = step.pairing != "single" and part == Part()
        sides[numbers[step.views[name]]] = accumulator.detail if is_one_side else None
        return accumulator

    formula = rewritten(step.formula, without_addend)
    if any(step.views[name] in numbers for name in formula.tensors()):
        return None
    joined = [Addend(addend.a, addend.b, sides[n]) for n, addend in enumerate(addends) if addend.a and addend.b]
    return replace(step, formula=formula, addends=tuple(joined))


def _can_join(addend: FusedStep) -> bool:
    return addend.a is not None and addend.a.values.dtype in HALF and addend.problem.depth > 0
