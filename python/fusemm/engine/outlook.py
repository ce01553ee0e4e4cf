"""What one call says about those to come, so that their kernels can be compiled before they are needed."""

from collections.abc import Mapping
from typing import Any

from ..program.steps import Program
from ..tensor_adapter.protocol import ArrayInfo, TensorAdapter

Described = Mapping[str, Any]  # A call's arguments as its definition sees them.


def tracked(arrays: Mapping[str, Any]) -> frozenset[str]:
    """The names of those that are known to require a gradient."""
    return frozenset(name for name, array in arrays.items() if getattr(array, "requires_grad", False))


class Outlook:
    """That of an operation with no backward pass.

    Args:
        per_token: The arguments that have a row for each token. The first is always given.
    """

    def __init__(self, per_token: tuple[str, ...] = ()) -> None:
        self.per_token = per_token

    def following(
        self, described: Described, program: Program, adapter: TensorAdapter, tracked: frozenset[str]
    ) -> list[Program]:
        """The programs that are likely to run after this one. A wrong guess costs only time."""
        return []

    def tokens(self, described: Described) -> int:
        """How many the call has."""
        return described[self.per_token[0]].shape[0]

    def with_tokens(self, described: Described, count: int) -> Described:
        """The same call on that many tokens."""
        return {name: _with_rows(x, count) if name in self.per_token else x for name, x in described.items()}


def _with_rows(info: ArrayInfo, count: int) -> ArrayInfo:
    rows, columns = info.shape
    strides = info.strides if rows > 1 else (columns, 1)  # A single row's stride may be anything.
    return info._replace(shape=(count, columns), strides=strides)
