"""Conversions between float32 registers and stored bits. `formats.codec` is the same on the host."""

from typing import Any

from cutlass import Float32, Int32

from ...formats.dtypes import BF16, BITS, E4M3, E5M2, E5M3, E8M0, F16, F32, FP4, LARGEST
from .dsl import Scalar, as_bits, as_float, least, ptx, select

_PAIR_TYPES = {BF16: "bf16x2", F16: "f16x2", E4M3: "e4m3x2", E5M2: "e5m2x2"}
# Types without instructions: (mantissa bits, exponent bias). Rescaled, their fields line up with float32's.
_SOFTWARE = {FP4: (1, 1), E5M3: (3, 15)}
_NAN_SCALE = 0xFF


def absolute(x: Scalar) -> Scalar:
    return ptx("abs.f32 $0, $1;", x, out=Float32, pure=True)


def encode(x: Scalar, dtype: str) -> Scalar:
    if dtype == F32:
        return as_bits(x)
    if dtype in _PAIR_TYPES:
        return encode_pair(x, Float32(0), dtype)
    if dtype == E8M0:
        code = select(x <= 2.0**-127, 0, least((as_bits(absolute(x)) + 0x7FFFFF) >> 23, 254))
    else:
        mantissa, bias = _SOFTWARE[dtype]
        dropped = 23 - mantissa
        bits = as_bits(least(absolute(x), LARGEST[dtype]) * 2.0 ** (bias - 127))
        code = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    if dtype == FP4:
        return code | ((as_bits(x) >> 28) & 8)
    return select(absolute(x) >= 0.0, code, _NAN_SCALE)


def decode(code: Scalar, dtype: str) -> Scalar:
    if dtype == F32:
        return as_float(code)
    if dtype in _PAIR_TYPES:
        return decode_pair(code, dtype)[0]
    if dtype == E8M0:
        value = select(code == 0, 2.0**-127, as_float(code << 23))
    else:
        mantissa, bias = _SOFTWARE[dtype]
        bits = ((code & 7) << 22) | ((code & 8) << 28) if dtype == FP4 else code << (23 - mantissa)
        value = as_float(bits) * 2.0 ** (127 - bias)
    return value if dtype == FP4 else select(code == _NAN_SCALE, float("nan"), value)


def encode_pair(low: Scalar, high: Scalar, dtype: str) -> Scalar:
    """Two adjacent elements of at most 16 bits, in the low bits of one register."""
    if dtype not in _PAIR_TYPES:
        return encode(low, dtype) | (encode(high, dtype) << BITS[dtype])
    if BITS[dtype] == 16:
        text = f"cvt.rn.{_PAIR_TYPES[dtype]}.f32 $0, $2, $1;"
    else:
        text = f"{{ .reg .b16 t; cvt.rn.satfinite.{_PAIR_TYPES[dtype]}.f32 t, $2, $1; cvt.u32.u16 $0, t; }}"
    return ptx(text, low, high, out=Int32, pure=True)


def decode_pair(codes: Scalar, dtype: str) -> Any:
    if dtype == BF16:
        return as_float(codes << 16), as_float(codes & -0x10000)
    if dtype not in _PAIR_TYPES:
        return decode(codes & ((1 << BITS[dtype]) - 1), dtype), decode(codes >> BITS[dtype], dtype)
    if dtype != F16:
        text = f"{{ .reg .b16 t; cvt.u16.u32 t, $1; cvt.rn.f16x2.{_PAIR_TYPES[dtype]} $0, t; }}"
        codes = ptx(text, codes, out=Int32, pure=True)
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return ptx(text, codes, out=(Float32, Float32), pure=True)
