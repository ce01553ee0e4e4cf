"""Moves small products, such as LoRA's, into the K-loop of the product that they are added to.

The sum is then rounded in another order. So whether they move depends on dtypes and the formula, and never on sizes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ....formats.dtypes import HALF
from ....formats.layouts import ROWS
from ....formula.record import Part
from ....formula.values import Node
from ....program.steps import Addend, EarlyScale, FusedStep, Step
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
    """None unless each is added to the accumulator, with nothing between but the scales of its columns."""
    if not (step.a and step.problem.depth) or not all(map(_can_join, addends)):
        return None
    numbers = {view: number for number, addend in enumerate(addends) for view in addend.views.values()}
    sides: dict[int, int | None] = {}
    early_scales: list[EarlyScale] = []

    def without_addend(node: Node) -> Node:
        if node.op != "add" or node.inputs[1].op != "load":
            return node
        name, part = _loaded(node.inputs[1])
        accumulator, scales = _unscaled(node.inputs[0], step)
        if accumulator.op != "accumulator" or step.views[name] not in numbers:
            return node
        side = accumulator.detail
        assert isinstance(side, int)
        is_one_side = step.pairing != "single" and part == Part()
        sides[numbers[step.views[name]]] = side if is_one_side else None
        early_scales.extend(EarlyScale(side, *scale) for scale in scales)
        return accumulator

    formula = rewritten(step.formula, without_addend)
    if any(step.views[name] in numbers for name in formula.tensors()):
        return None
    joined = [Addend(addend.a, addend.b, sides[n]) for n, addend in enumerate(addends) if addend.a and addend.b]
    return replace(step, formula=formula, addends=tuple(joined), early_scales=tuple(early_scales))


def _loaded(load: Node) -> tuple[str, Part]:
    assert isinstance(load.detail, tuple)
    return load.detail


def _unscaled(node: Node, step: FusedStep) -> tuple[Node, list[tuple[str, Part]]]:
    """The node without those of its factors that are loaded and are the same in every row, and those factors."""
    scales = []
    while node.op == "multiply" and node.inputs[1].op == "load":
        name, part = _loaded(node.inputs[1])
        if step.views[name].strides[ROWS]:
            break
        scales.append((name, part))
        node = node.inputs[0]
    return node, scales


def _can_join(addend: FusedStep) -> bool:
    return addend.a is not None and addend.a.values.dtype in HALF and addend.problem.depth > 0
