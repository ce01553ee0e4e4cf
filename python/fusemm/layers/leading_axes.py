"""The layers work on matrices of tokens. This folds a user's leading axes into one, and unfolds the result's."""

import math

from .._typing import Array
from ..tensor_adapter import is_jax_array, is_torch_tensor


def is_matrix(array: Array) -> bool:
    """Whether it has nothing to fold."""
    return getattr(array, "ndim", None) == 2


def check_unless_compact(name: str, array: Array) -> None:
    """Sends a torch tensor through the gate early, unless reshaping it is sure to read nothing."""
    if not is_torch_tensor(array) or hasattr(array, "placements"):
        return
    try:
        is_compact = not array.is_nested and array.is_contiguous()
    except RuntimeError:  # Some sparse layouts will not say.
        is_compact = False
    if not is_compact:
        from ..tensor_adapter import torch_gate

        torch_gate.check(name, array)


def as_matrix(name: str, array: Array) -> Array:
    """Folds the leading axes into one."""
    if is_matrix(array) or hasattr(array, "placements"):  # A DTensor is folded shard by shard.
        return array
    if not is_torch_tensor(array) and is_jax_array(array) and array.ndim:  # So is this: any axis may be sharded.
        return array
    check_unless_compact(name, array)
    shape = getattr(array, "shape", None)
    if shape is None or len(shape) == 2 or not hasattr(array, "reshape"):
        return array  # The definition refuses it, if it is no matrix of a registered library.
    if not len(shape):
        raise ValueError(f"{name} shape mismatch: must have at least one axis")
    return array.reshape(math.prod(shape[:-1]), shape[-1])


def with_leading_axes(y: Array, x: Array, rows: Array) -> Array:
    """Undoes `rows = as_matrix(x)`."""
    return y if rows is x else y.reshape(*x.shape[:-1], y.shape[-1])


def out_as_matrix(out: Array, x: Array, rows: Array) -> Array:
    """Folds its leading axes as those of `x` were, without a copy."""
    if rows is x or not hasattr(out, "reshape"):
        return out
    check_unless_compact("out", out)
    if tuple(out.shape[:-1]) != tuple(x.shape[:-1]) or not len(out.shape):
        raise ValueError(f"out shape mismatch: expected the leading axes of x, got {tuple(out.shape)}")
    if not _is_contiguous(out):
        raise ValueError("out stride mismatch: must be contiguous")
    return as_matrix("out", out)


def _is_contiguous(array: Array) -> bool:
    if is_torch_tensor(array):
        return array.is_contiguous()
    return not hasattr(array, "flags") or array.flags.c_contiguous
