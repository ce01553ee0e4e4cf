"""Lets a fusion's results cross `jax.jit`. `QuantizedTensor` registers itself, in `formats`."""

from collections.abc import Iterable
from typing import Any

import jax

from ...api_base import TupleDict


def _flatten(result: TupleDict) -> tuple[list[Any], tuple[str, ...]]:
    return list(result.values()), tuple(result.keys())


def _unflatten(keys: tuple[str, ...], values: Iterable[Any]) -> TupleDict:
    return TupleDict(zip(keys, values, strict=True))


jax.tree_util.register_pytree_node(TupleDict, _flatten, _unflatten)
