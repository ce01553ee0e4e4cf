"""What a layer declares, so that one piece of code can hand any of them to torch or to JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine.operation import Operation
from ..formats.format import Encoding
from .activation import NEUTRAL, Constants

Shapes = Mapping[str, Any]  # Each given array's shape. Under torch.compile the extents are symbolic.


class Packing(NamedTuple):
    """How a quantised weight is to be read."""

    weight: str
    encoding: Encoding
    shape: tuple[int, ...]


class Options(NamedTuple):
    activation: str = ""
    constants: Constants = NEUTRAL
    gate_layout: str = "halves"
    transposed: bool = False  # Weights are (K, N).
    out_dtype: str = ""
    has_start: bool = False  # `group_ends` begins with the first group's start.
    idle_sms: int = 0
    packings: tuple[Packing, ...] = ()

    def weight_sizes(self, shapes: Shapes, name: str) -> tuple[Any, Any]:
        """(N, K)."""
        for packing in self.packings:
            if packing.weight == name:
                return packing.shape[-2], packing.shape[-1]
        rows, columns = shapes[name][-2:]
        return (columns, rows) if self.transposed else (rows, columns)


# A result's shape, and its dtype: a name, or None for that of the first input.
Results = dict[str, tuple[tuple[Any, ...], str | None]]


@dataclass(frozen=True, eq=False)
class Layer:
    """`forward` makes "y", and with `save` what `backward` needs. `backward` takes "grad" and makes "grad.<input>"."""

    name: str
    inputs: tuple[str, ...]
    differentiable: tuple[str, ...]
    results: Callable[[Shapes, Options, bool], Results]
    forward: Operation
    backward: Operation

    def run_forward(self, arrays: Mapping[str, Any], options: Options, save: bool) -> dict[str, Any]:
        return self.forward({**arrays, "options": options, "save": save})

    def run_backward(self, arrays: Mapping[str, Any], options: Options, wanted: tuple[str, ...]) -> dict[str, Any]:
        """`arrays` holds the inputs, what was saved, and "grad". A given "grad.<weight>" is added to."""
        return self.backward({**arrays, "options": options, "wanted": wanted})


def is_column_major(strides: Any) -> bool:
    """A weight's gradient takes the weight's own major."""
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1
