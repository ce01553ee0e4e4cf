"""What the router's kernels share: reading a token's row, scoring it, and ordering floats as integers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from .....formats.dtypes import BITS
from .....program.steps import View
from ...core.arguments import Address, Size
from ...isa import convert
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_bits, as_float, greatest, instruction, loop, ptx, registers, select, when
from ...isa.instructions import WARP
from ..flat import THREADS

Score = Callable[[Scalar], Scalar]  # Of one logit.

NOTHING = -(2**31)  # The key of what cannot be chosen. It lies below that of any float.
HIGHEST = 2**31 - 1  # The key of NaN, and an index past any expert's.

larger = instruction("max.f32", Float32)  # It passes over NaN, which still reaches the softmax's sum.
divide = instruction("div.full.f32", Float32)
# These keep subnormal numbers, since flushing small scores to zero would make ties of them.
_exp2 = instruction("ex2.approx.f32", Float32)
_reciprocal = instruction("rcp.approx.f32", Float32)


@dataclass(frozen=True)
class MatrixArgs:
    address: Address
    row_stride: Size
    column_stride: Size

    @classmethod
    def of(cls, view: View) -> "MatrixArgs":
        return cls(view.buffer, *view.strides[:2])


class Row:
    """One row of a matrix in global memory."""

    def __init__(self, matrix: MatrixArgs, dtype: str, index: Scalar = 0) -> None:
        self._dtype = dtype
        self._bytes = BITS[dtype] // 8
        self._start = matrix.address + index * matrix.row_stride * self._bytes
        self._step = matrix.column_stride * self._bytes

    def code(self, column: Scalar, live: Scalar = True) -> Scalar:
        return isa.load(self._start + Int64(column) * self._step, BITS[self._dtype], live)

    def value(self, column: Scalar) -> Scalar:
        return convert.decode(self.code(column), self._dtype)

    def values(self, first: Scalar, count: int, live: Scalar, at_once: int) -> list[Scalar]:
        """`count` of them from column `first` on, of which `live` are read. The others are zeros.

        With `at_once` above 1 the row is contiguous, and it, `first` and `live` are aligned to that many elements.
        """
        if at_once == 1:
            codes = [self.code(first + index, index < live) for index in range(count)]
            return [convert.decode(code, self._dtype) for code in codes]
        words = []
        start = self._start + Int64(first) * self._bytes
        for index in range(0, count, at_once):
            words += _load_words(start + index * self._bytes, at_once * self._bytes // 4, index < live)
        if len(words) == count:
            return [convert.decode(word, self._dtype) for word in words]
        return [value for word in words for value in convert.decode_pair(word, self._dtype)]


def _load_words(address: Scalar, count: int, live: Scalar) -> list[Scalar]:
    if count == 1:
        return [isa.load(address, 32, live)]
    text = f"ld.global.v{count}.b32 {registers(0, count)}, [${count}];"
    return ptx(isa.guarded(text, count + 1), address, live, update=[Int32(0)] * count)


def own_token(tokens: Size) -> Iterator[Scalar]:
    """The warp's token, if it has one."""
    token = Int64(cute.arch.block_idx()[0]) * (THREADS // WARP) + Int64(isa.warp_index())
    isa.await_earlier_kernels()
    with when(token < tokens):
        yield token


def across_lanes(start: Scalar, stop: Scalar) -> Iterator[Scalar]:
    """A run-time `range` whose indices are dealt to the lanes in turn."""
    return loop(start + isa.lane_index(), stop, WARP)


def _flip_negative(bits: Scalar) -> Scalar:
    """Makes the bits of floats order as signed integers. It is its own inverse."""
    return bits ^ ((bits >> 31) & HIGHEST)


def key_of(value: Scalar) -> Scalar:
    is_number = value == value  # The assembler takes `abs(value) >= 0` to hold for NaN too.
    return select(is_number, _flip_negative(as_bits(value)), HIGHEST)


def value_of(key: Scalar) -> Scalar:
    return as_float(_flip_negative(key))


def warp_max(value: Scalar) -> Scalar:
    return value_of(isa.warp_reduce("max", key_of(value)))


def warp_sum(value: Scalar) -> Scalar:
    """Every lane gets the same bits."""
    for distance in (16, 8, 4, 2, 1):
        value = value + isa.shuffle(value, distance, "bfly")
    return value


def sum_over(count: Scalar, term: Callable[[Scalar], Scalar]) -> Scalar:
    """The sum of `term(index)` over `range(count)`, in every lane."""
    total = Var(0.0)
    for index in across_lanes(0, count):
        total.set(total.get() + term(index))
    return warp_sum(total.get())


def divisor(total: Scalar) -> Scalar:
    """Of weights that are normalised. Scores that are all zero stay so."""
    return select(total == 0.0, 1.0, total)


def exp(x: Scalar) -> Scalar:
    return _exp2(x * math.log2(math.e))


def sigmoid(logit: Scalar) -> Scalar:
    power = ptx("ex2.approx.ftz.f32 $0, $1;", logit * -math.log2(math.e), out=Float32, pure=True)
    return _reciprocal(power + 1.0)


def softmax(largest: Scalar, total: Scalar) -> Score:
    """Of a row with this largest logit, and this sum of `exp(logit - largest)`."""
    inverse = _reciprocal(total)
    return lambda logit: exp(logit - largest) * inverse


def score_from_memory(name: str, logits: Row, experts: Scalar) -> Score:
    """For a row of any length."""
    if name == "sigmoid":
        return sigmoid
    own = Var(NOTHING)
    for expert in across_lanes(0, experts):
        own.set(greatest(own.get(), key_of(logits.value(expert))))
    largest = value_of(isa.warp_reduce("max", own.get()))
    return softmax(largest, sum_over(experts, lambda expert: exp(logits.value(expert) - largest)))
