"""Edits a recorded formula."""

from collections.abc import Callable

from ....formula.record import Formula
from ....formula.values import Node


def rewritten(formula: Formula, substitute: Callable[[Node], Node]) -> Formula:
    """`substitute` sees each instruction, with its inputs already substituted, and returns what takes its place."""
    nodes: list[Node] = []
    for op, inputs, detail in formula.instructions:
        nodes.append(substitute(Node(op, tuple(nodes[index] for index in inputs), detail)))
    return Formula.record((sink.kind, sink.tensor, sink.part, nodes[sink.source]) for sink in formula.sinks)
