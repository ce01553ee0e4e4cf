"""A recorded formula: plain hashable data that keys the compile cache and that each back end interprets."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .values import Node

RUN = 32  # Gate and up alternate in runs of this many columns, and kernels walk a tile run by run.

Pairing = Literal["single", "runs", "halves"]


class Part(NamedTuple):
    """Which columns of a tensor belong to the problem's column j: all, or one side of a tensor twice as wide."""

    pairing: Pairing = "single"
    side: int = 0

    def column(self, j: Any, columns: Any) -> Any:
        """The tensor's column for the problem's column `j`, of `columns` in all."""
        if self.pairing == "runs":
            return j + (j & -RUN) + RUN * self.side
        return j + columns if self.side else j

    def limit(self, width: Any) -> Any:
        """The first column past this part, in a tensor of that width."""
        return width >> 1 if self == ("halves", 0) else width


class Instruction(NamedTuple):
    """An operation on the results of the earlier instructions with those numbers."""

    op: str
    inputs: tuple[int, ...]
    detail: Hashable


class Listing:
    """Turns nodes into instructions, each after its inputs, and each distinct computation once."""

    def __init__(self) -> None:
        self._numbers: dict[Instruction, int] = {}
        self._seen: dict[Node, int] = {}

    def number(self, node: Node) -> int:
        """That of the node's instruction, which is added if it is new."""
        if node not in self._seen:
            instruction = Instruction(node.op, tuple(map(self.number, node.inputs)), node.detail)
            self._seen[node] = self._numbers.setdefault(instruction, len(self._numbers))
        return self._seen[node]

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """All so far."""
        return tuple(self._numbers)


class Sink(NamedTuple):
    """What happens to a result.

    `store` overwrites. `row_sum` and `column_sum` add to a vector in a fixed order, and `max` raises a number.
    The two FP8 kinds go together, and only a GPU lowering makes them, from a store and the `QuantizeRows` after it.
    """

    kind: Literal["store", "row_sum", "column_sum", "max", "fp8_values", "fp8_scales"]
    tensor: str
    part: Part
    source: int
    through: str | None = None  # For the FP8 kinds: the dtype that the result is rounded to first.


@dataclass(frozen=True)
class Formula:
    """Instructions in the order in which they run, and the sinks of their results."""

    instructions: tuple[Instruction, ...]
    sinks: tuple[Sink, ...]

    @classmethod
    def record(cls, results: Iterable[tuple[Any, str, Part, Node]]) -> "Formula":
        """Keeps only what the results depend on, each distinct computation once."""
        listing = Listing()
        sinks = tuple(Sink(kind, tensor, part, listing.number(node)) for kind, tensor, part, node in results)
        return cls(listing.instructions, sinks)

    def details(self, op: str) -> list[Any]:
        """The detail of each instruction of that name."""
        return [instruction.detail for instruction in self.instructions if instruction.op == op]

    def tensors(self) -> list[str]:
        """The names of the tensors that are read or written, each once."""
        names = [name for name, _ in self.details("load")] + [sink.tensor for sink in self.sinks]
        return list(dict.fromkeys(names))

    def sums(self) -> dict[str, Sink]:
        """The sinks that add to a vector, by its name."""
        return {sink.tensor: sink for sink in self.sinks if sink.kind in ("row_sum", "column_sum")}

    def evaluate(self, operations: Any) -> Iterator[tuple[Sink, Any]]:
        """Runs each instruction as the method of `operations` that has its name, no earlier than a sink needs it."""
        values: list[Any] = []
        for sink in self.sinks:
            for op, inputs, detail in self.instructions[len(values) : sink.source + 1]:
                extra = () if detail is None else (detail,)
                values.append(getattr(operations, op)(*(values[index] for index in inputs), *extra))
            yield sink, values[sink.source]
