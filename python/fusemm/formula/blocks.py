"""Formulas that quantise, dequantise and rotate blocks of neighbouring elements.

Those that look at neighbours need an input that is zero outside the problem.
"""

from ..formats.dtypes import E4M3, E5M2, E8M0, FLOAT32_MAX, FP4, LARGEST, U4
from .values import Operand, Value, block_max, clamp, index_bit, maximum, minimum, round_to, swap, where

HADAMARD_SIZE = 16
# What a block's largest magnitude is scaled to. For E5M2 cuDNN frontend leaves headroom; for wide types it is 1.
_TARGETS = {E4M3: 448.0, E5M2: 128.0, FP4: 6.0, U4: 7.0}
_SMALLEST_NORMAL = 2.0**-126  # Of float32. XLA flushes anything smaller to zero.
_E4M3_STEP = 2.0**-9  # Its smallest numbers are the multiples of this.
# A scale may fall this far short of the ideal one. The largest value, cut from 7 to FP4's 6, is then only rounded.
_LEAST_SCALE_RATIO = 6 / 7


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

    The fusions take no tensor scale, and get `scale * tensor_scale` rounded to E4M3. So the values must suit that
    *bare* scale too, wherever there is one. Blocks are of three kinds:

    - E4M3 holds the scale well. The block is exactly what `quantize` makes of it.
    - The scale is among E4M3's smallest, which lie far apart. The values are rounded for a bare scale, and the stored
      one is then fitted to them, within what still rounds to the bare one.
    - E4M3 cannot hold the scale. Only the stored one counts.
    """
    ideal = block_max(abs(y), axis, size) * (1.0 / _TARGETS[dtype])
    has_bare_scale = (ideal > 0.5 * _E4M3_STEP) & (ideal <= LARGEST[E4M3])
    is_coarse = has_bare_scale & (ideal <= 2.5 * _E4M3_STEP)
    rounded_up = ideal * _LEAST_SCALE_RATIO + 0.5 * _E4M3_STEP
    bare = round_to(where(is_coarse, rounded_up, ideal), E4M3)

    inverse = 1.0 / tensor_scale
    nan_unless_finite = ideal - ideal  # E4M3 would saturate, and pass infinity off as a number.
    scale = round_to(where(has_bare_scale, bare, ideal) * inverse + nan_unless_finite, E4M3)
    scaled = y * inverse
    values = round_to(scaled * minimum(1.0 / scale, FLOAT32_MAX), dtype)

    squares = maximum(_block_sum(values * values, axis, size), _SMALLEST_NORMAL)  # Or a block of zeros would be NaN.
    least_squares = _block_sum(values * scaled, axis, size) / squares
    leeway = where(is_coarse, 0.25 * _E4M3_STEP, 0.0) * inverse
    return values, clamp(least_squares, scale - leeway, scale + leeway)


def _block_sum(x: Value, axis: int, size: int) -> Value:
    """At every element of each block, of at most 16."""
    distance = 1
    while distance < size:
        x = x + swap(x, axis, distance)
        distance *= 2
    return x


def scale_for(largest: Value, dtype: str) -> Value:
    """The scale of a block with this largest magnitude, before it is rounded to its own dtype."""
    return largest / _TARGETS.get(dtype, 1.0)


def scaled_down(y: Value, scale: Value) -> Value:
    """`y` in units of its block's scale, as that was stored. A block of zeros has a scale of zero."""
    return y / where(scale <= 0.0, 1.0, scale)


def with_zero_point(value: Value, zero_point: int) -> Value:
    """The code to store. Signed types have no zero point, and keep their -0."""
    return value + zero_point if zero_point else value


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
