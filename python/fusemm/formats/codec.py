"""Conversions between float32 and the stored bits of each dtype, in NumPy."""

import numpy as np

from .dtypes import BITS, E5M3, E8M0, F32, FP4, LARGEST, U4

_MANTISSA_BITS = 23  # Of float32.
_E5M3_DROPPED_BITS = _MANTISSA_BITS - 3
_E5M3_RESCALE = np.float32(2.0**112)  # Between its exponent bias, 15, and float32's.
_E8M0_SMALLEST = np.float32(2.0**-127)
_E8M0_LARGEST_CODE = 0xFE
_NAN_SCALE = 0xFF
_U4_LARGEST = 15


def storage(dtype: str) -> np.dtype:
    """The unsigned type of one code. Codes of 4 bits take a byte each until they are packed."""
    return np.dtype(f"uint{max(BITS[dtype], 8)}")


def decode(codes: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers that the codes stand for, in a new float32 array."""
    if dtype == E5M3:
        values = (codes.astype(np.uint32) << _E5M3_DROPPED_BITS).view(np.float32) * _E5M3_RESCALE
        return np.where(codes == _NAN_SCALE, np.float32("nan"), values)
    if dtype == U4:
        return codes.astype(F32)
    return codes.view(dtype).astype(F32)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds to nearest even, saturating below 16 bits. E8M0 rounds up, so that scaled values never overflow."""
    values = np.asarray(values, F32)
    if dtype == E8M0:
        return _with_nan(_encode_e8m0(values), values)
    if dtype == E5M3:
        return _with_nan(_encode_e5m3(values), values)
    if dtype == U4:
        return np.clip(np.rint(np.nan_to_num(values)), 0, _U4_LARGEST).astype(np.uint8)
    if dtype == FP4:
        values = np.where(np.isnan(values), np.float32(LARGEST[FP4]), values)  # FP4 has no NaN.
    if dtype in LARGEST:
        values = np.clip(values, -LARGEST[dtype], LARGEST[dtype])
    return values.astype(dtype).view(storage(dtype))


def _encode_e8m0(values: np.ndarray) -> np.ndarray:
    # Adding this carries into the exponent, unless the value is a power of two.
    full_mantissa = (1 << _MANTISSA_BITS) - 1
    exponent = (np.abs(values).view(np.uint32) + full_mantissa) >> _MANTISSA_BITS
    return np.where(values <= _E8M0_SMALLEST, 0, np.minimum(exponent, _E8M0_LARGEST_CODE))


def _encode_e5m3(values: np.ndarray) -> np.ndarray:
    bits = (np.clip(np.abs(values), 0, LARGEST[E5M3]) / _E5M3_RESCALE).view(np.uint32)
    just_under_half = (1 << (_E5M3_DROPPED_BITS - 1)) - 1
    last_kept_bit = (bits >> _E5M3_DROPPED_BITS) & 1  # Breaks a tie towards an even code.
    return (bits + just_under_half + last_kept_bit) >> _E5M3_DROPPED_BITS


def _with_nan(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), _NAN_SCALE, codes).astype(np.uint8)
