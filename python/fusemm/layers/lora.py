"""LoRA adapters as inputs of a layer. `projection.py` multiplies by them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._typing import Array
from .layer import PAIR_TYPES, Input, Result, Results, Role, Shapes


class Names(NamedTuple):
    """Of one adapter's arrays."""

    adapter: str  # As the user spells it, such as "lora_up" or "lora_up[1]".
    side: int | None = None  # 0 or 1, if it is for gate or up alone.

    @property
    def a(self) -> str:
        """The matrix that narrows the tokens to the rank."""
        return f"{self.adapter}.A"

    @property
    def b(self) -> str:
        """The matrix that widens them again."""
        return f"{self.adapter}.B"

    @property
    def narrowed(self) -> str:
        """`lora_scale * tokens @ A.T`, which the forward pass keeps for B's gradient."""
        return f"{self.adapter}.narrowed"


def possible(argument: str) -> list[Names]:
    """The adapters that an argument may hold: one for the whole weight, or one for either half."""
    return [Names(argument), Names(f"{argument}[0]", 0), Names(f"{argument}[1]", 1)]


def inputs(argument: str, weight: Input) -> Iterator[Input]:
    """Declares the arrays of an argument that adapts this weight."""
    experts, width, depth = weight.axes.split()
    for names in possible(argument):
        if names.side is None or weight.may_be_pair:
            yield Input(names.a, Role.ADAPTER, f"{experts} R {depth}")
            yield Input(names.b, Role.ADAPTER, f"{experts} {width} R", is_half=names.side is not None)


def results(shapes: Shapes, rows: int, *arguments: str) -> Results:
    """What the adapters add to the arrays that a forward pass saves."""
    given = [names for argument in arguments for names in possible(argument) if names.a in shapes]
    return {names.narrowed: Result((rows, shapes[names.a][-2])) for names in given}


def adapter_arrays(argument: str, given: Any, weight: Any) -> dict[str, Array]:
    """The matrices of a user's argument, by their declared names."""
    if not _is_two(given):
        raise ValueError(f"{argument} must be the pair (A, B), got {type(given).__name__}")
    whole, *halves = possible(argument)
    if not any(isinstance(member, PAIR_TYPES) for member in given):
        return _matrices(whole, given)
    if not isinstance(weight, PAIR_TYPES):
        raise ValueError(f"{argument} may be two pairs (A, B) only if its weight is the pair (gate, up)")
    arrays = {}
    for names, member in zip(halves, given, strict=True):
        if member is not None:
            arrays.update(_matrices(names, member))
    return arrays


def _is_two(given: Any) -> bool:
    return isinstance(given, PAIR_TYPES) and len(given) == 2


def _matrices(names: Names, given: Any) -> dict[str, Array]:
    if not _is_two(given) or any(getattr(matrix, "ndim", 0) not in (2, 3) for matrix in given):
        raise ValueError(f"{names.adapter} must be the pair (A, B) of matrices, or of one matrix for each expert")
    return {names.a: given[0], names.b: given[1]}
