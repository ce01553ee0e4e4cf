"""Formulas that quantise, dequantise and rotate blocks of neighbouring elements.

Those that look at neighbours need an input that is zero outside the problem.
"""

from ..formats.dtypes import E4M3, E5M2, E8M0, FLOAT32_MAX, FP4, LARGEST, U4
from .values import Operand, Value, block_max, index_bit, maximum, minimum, round_to, swap, where

HADAMARD_SIZE = 16
# What a block's largest magnitude is scaled to. For E5M2 cuDNN frontend leaves headroom; for wide types it is 1.
_TARGETS = {E4M3: 448.0, E5M2: 128.0, FP4: 6.0, U4: 7.0}
_SMALLEST_NORMAL = 2.0**-126  # Of float32. XLA flushes anything smaller to zero.
# E4M3's smallest numbers are multiples of 2^-9. A scale of 2.5 such steps or more is rounded by at most a sixth.
_SMALLEST_FINE_SCALE = 2.5 * 2.0**-9


def quantize(y: Value, dtype: str, scale_dtype: str, axis: int, size: int, norm: Operand = 1.0) -> tuple[Value, Value]:
    """The values to store as `dtype`, and their scales: `y` is about `value * scale / norm`."""
    scale = round_to(block_max(abs(y), axis, size) * (1.0 / _TARGETS.get(dtype, 1.0)) * norm, scale_dtype)
    return y * minimum(norm / scale, FLOAT32_MAX), scale


def tensor_scale_for(largest: Value, dtype: str) -> Value:
    """The power of two that puts the E4M3 scales of a tensor of this largest magnitude at the top of their range."""
    least = round_to(largest / (_TARGETS[dtype] * LARGEST[E4M3]), E8M0)
    # `quantize_with_tensor_scale` may round a small scale up by more than the top of the range has room for.
    with_room = where(least < 1.0, least * 2.0, least)
    usable = (largest > 0.0) & (largest <= FLOAT32_MAX)
    return where(usable, maximum(with_room, _SMALLEST_NORMAL), 1.0)


def quantize_with_tensor_scale(y: Value, dtype: str, axis: int, size: int, tensor_scale: Value) -> tuple[Value, Value]:
    """Values and E4M3 scales such that `y` is about `value * scale * tensor_scale`, for a power of two.

    The fusions take no tensor scale, and get `scale * tensor_scale` in E4M3. So wherever E4M3 holds a block's scale
    well by itself, that rounding is the one used: the product is then exact, and the block is as `quantize` makes it.
    """
    ideal = block_max(abs(y), axis, size) * (1.0 / _TARGETS[dtype])
    fits_alone = (ideal > _SMALLEST_FINE_SCALE) & (ideal <= LARGEST[E4M3])
    chosen = where(fits_alone, round_to(ideal, E4M3), ideal)
    inverse = 1.0 / tensor_scale
    nan_unless_finite = ideal - ideal  # E4M3 would saturate, and pass infinity off as a number.
    scale = round_to(chosen * inverse + nan_unless_finite, E4M3)
    return y * inverse * minimum(1.0 / scale, FLOAT32_MAX), scale


def scale_for(largest: Value, dtype: str) -> Value:
    """The scale of a block with this largest magnitude, before it is rounded to its own dtype."""
    return largest / _TARGETS.get(dtype, 1.0)


def encode(y: Value, scale: Value, zero_point: Operand = 0.0) -> Value:
    """The value to store, given its block's scale as that was stored. A block of zeros has a scale of zero."""
    return y / where(scale <= 0.0, 1.0, scale) + zero_point


def decode(value: Value, zero_point: Operand, *scales: Value) -> Value:
    """The number that a stored value stands for."""
    if isinstance(zero_point, Value) or zero_point:
        value = value - zero_point
    for scale in scales:
        value = value * scale
    return value


def hadamard(x: Value, axis: int) -> Value:
    """The orthonormal Sylvester transform of each 16 elements."""
    for bit in (1, 2, 4, 8):
        x = swap(x, axis, bit) + x * where(index_bit(axis, bit), -1.0, 1.0)
    return x * 0.25
