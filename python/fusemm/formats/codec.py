"""Conversions between float32 and the stored bits of each dtype, in NumPy."""

import numpy as np

from .dtypes import BITS, E5M3, E8M0, F32, FP4, LARGEST, U4

_E5M3_RESCALE = np.float32(2.0**112)  # Between its exponent bias, 15, and float32's.
_NAN_SCALE = 0xFF


def storage(dtype: str) -> np.dtype:
    """The unsigned type of one code. FP4 codes take a byte each until they are packed."""
    return np.dtype(f"uint{max(BITS[dtype], 8)}")


def decode(codes: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == E5M3:
        values = (codes.astype(np.uint32) << 20).view(np.float32) * _E5M3_RESCALE
        return np.where(codes == _NAN_SCALE, np.float32("nan"), values)
    if dtype == U4:
        return codes.astype(F32)
    return codes.view(dtype).astype(F32)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds to nearest even, saturating below 16 bits. E8M0 rounds up, so that scaled values never overflow."""
    values = np.asarray(values, F32)
    if dtype == E8M0:
        exponent = np.minimum((np.abs(values).view(np.uint32) + 0x7FFFFF) >> 23, 254)
        return _with_nan(np.where(values <= np.float32(2.0**-127), 0, exponent), values)
    if dtype == E5M3:
        bits = (np.clip(np.abs(values), 0, LARGEST[dtype]) / _E5M3_RESCALE).view(np.uint32)
        return _with_nan((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, values)
    if dtype == U4:
        return np.clip(np.rint(np.nan_to_num(values)), 0, 15).astype(np.uint8)
    if dtype == FP4:
        values = np.where(np.isnan(values), np.float32(LARGEST[FP4]), values)  # FP4 has no NaN.
    if dtype in LARGEST:
        values = np.clip(values, -LARGEST[dtype], LARGEST[dtype])
    return values.astype(dtype).view(storage(dtype))


def _with_nan(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), _NAN_SCALE, codes).astype(np.uint8)
