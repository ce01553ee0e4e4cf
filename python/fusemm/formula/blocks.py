"""Formulas over blocks of neighbouring elements. Their input must be zero outside the problem."""

from ..formats.dtypes import E4M3, E5M2, FLOAT32_MAX, FP4
from .values import Operand, Value, block_max, index_bit, minimum, round_to, swap, where

HADAMARD_SIZE = 16
# What a block's largest magnitude is scaled to. For E5M2 cuDNN frontend leaves headroom; for wide types it is 1.
_TARGETS = {E4M3: 448.0, E5M2: 128.0, FP4: 6.0}


def quantize(y: Value, dtype: str, scale_dtype: str, axis: int, size: int, norm: Operand = 1.0) -> tuple[Value, Value]:
    """The values to store as `dtype`, and their scales: `y` is about `value * scale / norm`."""
    scale = round_to(block_max(abs(y), axis, size) * (1.0 / _TARGETS.get(dtype, 1.0)) * norm, scale_dtype)
    return y * minimum(norm / scale, FLOAT32_MAX), scale


def hadamard(x: Value, axis: int) -> Value:
    """The orthonormal Sylvester transform of each 16 elements."""
    for bit in (1, 2, 4, 8):
        x = swap(x, axis, bit) + x * where(index_bit(axis, bit), -1.0, 1.0)
    return x * 0.25
