"""Conversions between float32 registers and stored bits. `formats.codec` is the same on the host."""

from typing import Any

from cutlass import Float32, Int32

from ....formats.dtypes import BF16, BITS, E4M3, E5M2, E5M3, E8M0, F16, F32, FP4, LARGEST, U4, U8
from . import instructions as isa
from .dsl import Scalar, as_bits, as_float, greatest, instruction, least, ptx, select

HALF_PAIRS = {BF16: "bf16x2", F16: "f16x2"}
_FP8_PAIRS = {E4M3: "e4m3x2", E5M2: "e5m2x2"}
# For types without instructions: mantissa bits, exponent bias, and the bits that are not the sign. Once rescaled, their
# fields line up with float32's.
_FIELDS = {FP4: (1, 1, 3), E5M3: (3, 15, 8), E4M3: (3, 7, 7), E5M2: (2, 15, 7)}
_NAN_SCALE = 0xFF
_NEGATIVE_ZEROS = 0x80008000 - 2**32  # In either 16-bit type.
pick_bytes = instruction("prmt.b32", Int32)
_nearest_integer = instruction("cvt.rni.s32.f32", Int32)  # NaN gives zero.

multiply_add = instruction("fma.rn.f32", Float32)
reciprocal = instruction("rcp.rn.f32", Float32)
larger = instruction("max.NaN.f32", Float32)  # NaN if either is, as is the next.
smaller = instruction("min.NaN.f32", Float32)


def _instruction_type(dtype: str) -> str | None:
    return HALF_PAIRS.get(dtype) or (None if isa.BASELINE.get() else _FP8_PAIRS.get(dtype))


def absolute(x: Scalar) -> Scalar:
    return ptx("abs.f32 $0, $1;", x, out=Float32, pure=True)


def magnitude_bits(x: Scalar) -> Scalar:
    """As integers, magnitudes keep their order, and NaN lies above them all."""
    return as_bits(x) & 0x7FFFFFFF


def encode(x: Scalar, dtype: str) -> Scalar:
    if dtype == F32:
        return as_bits(x)
    if dtype == U4:
        return greatest(least(_nearest_integer(x), 15), 0)
    if _instruction_type(dtype):
        return encode_pair(x, Float32(0), dtype)
    is_number = x == x  # The assembler takes `abs(x) >= 0` to hold for NaN too.
    if dtype == E8M0:
        code = select(x <= 2.0**-127, 0, least((as_bits(absolute(x)) + 0x7FFFFF) >> 23, 254))
        return select(is_number, code, _NAN_SCALE)
    mantissa, bias, width = _FIELDS[dtype]
    dropped = 23 - mantissa
    bits = as_bits(least(absolute(x), LARGEST[dtype]) * 2.0 ** (bias - 127))
    code = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    if width < BITS[dtype]:
        code = code | ((as_bits(x) >> (31 - width)) & (1 << width))
    return code if dtype == FP4 else select(is_number, code, 2**width - 1)


def decode(code: Scalar, dtype: str) -> Scalar:
    if dtype == F32:
        return as_float(code)
    if dtype in (U4, U8):
        return Float32(code)
    if _instruction_type(dtype):
        return decode_pair(code, dtype)[0]
    if dtype == E5M2:  # The upper byte of a float16.
        return decode(code << 8, F16)
    if dtype == E8M0:
        return select(code == _NAN_SCALE, float("nan"), select(code == 0, 2.0**-127, as_float(code << 23)))
    mantissa, bias, width = _FIELDS[dtype]
    magnitude = code & (2**width - 1)
    value = as_float((magnitude << (23 - mantissa)) | ((code >> width) << 31)) * 2.0 ** (127 - bias)
    return value if dtype == FP4 else select(magnitude == 2**width - 1, float("nan"), value)


def encode_pair(low: Scalar, high: Scalar, dtype: str) -> Scalar:
    """Two adjacent elements of at most 16 bits, in the low bits of one register."""
    if not _instruction_type(dtype):
        return encode(low, dtype) | (encode(high, dtype) << BITS[dtype])
    if BITS[dtype] == 16:
        text = f"cvt.rn.{_instruction_type(dtype)}.f32 $0, $2, $1;"
    else:
        text = f"{{ .reg .b16 t; cvt.rn.satfinite.{_instruction_type(dtype)}.f32 t, $2, $1; cvt.u32.u16 $0, t; }}"
    return ptx(text, low, high, out=Int32, pure=True)


def decode_pair(codes: Scalar, dtype: str, half: int = 0) -> Any:
    """Of a word of FP8, either `half`."""
    if dtype == BF16:
        return as_float(codes << 16), as_float(codes & -0x10000)
    if not _instruction_type(dtype):
        codes = codes >> 16 * half
        return decode(codes & ((1 << BITS[dtype]) - 1), dtype), decode(codes >> BITS[dtype], dtype)
    if dtype != F16:
        text = f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.{_instruction_type(dtype)} $0, h{half}; }}"
        codes = ptx(text, codes, out=Int32, pure=True)
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return ptx(text, codes, out=(Float32, Float32), pure=True)


def decode_words(words: list[Scalar], dtype: str, count: int) -> list[Scalar]:
    """`count` wide numbers, from registers that hold one each or two each."""
    if len(words) == count:
        return [decode(word, dtype) for word in words]
    return [value for word in words for value in decode_pair(word, dtype)]


def recode_pair(codes: Scalar, dtype: str, wanted: str, half: int = 0) -> Scalar:
    if dtype == wanted:
        return codes
    low, high = decode_pair(codes, dtype, half)
    return encode_pair(low, high, wanted)


def multiply_add_pairs(a: Scalar, b: Scalar, c: Scalar, dtype: str) -> Scalar:
    """`a * b + c` on words of two 16-bit numbers, rounded once."""
    return instruction(f"fma.rn.{HALF_PAIRS[dtype]}", Int32)(a, b, c)


def multiply_pairs(a: Scalar, b: Scalar, dtype: str) -> Scalar:
    if isa.BASELINE.get():  # SM80 has no plain product of bf16.
        return multiply_add_pairs(a, b, _NEGATIVE_ZEROS, dtype)
    return instruction(f"mul.{HALF_PAIRS[dtype]}", Int32)(a, b)
