"""Instructions from registers to registers. The approximate ones, such as `ex2`, are as exact as NumPy here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from .machine import RANK_SHIFT, WITHIN_BLOCK, Handler, Warp
from .parsing import Instruction
from .registers import F64, LANES, PRED, TYPES, U8, U32, U64, UNSIGNED, WARP

Vector = np.ndarray
Function = Callable[..., Vector]

_WITHOUT_EFFECT = {"rn", "approx", "full", "lo", "sync"}  # Modifiers that ask for what NumPy does anyway.


def _select(x: Vector, y: Vector, condition: Vector) -> Vector:
    return np.where(condition, x, y)


def _widened(x: Vector) -> Vector:
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _high_product(x: Vector, y: Vector) -> Vector:
    return (x.astype(object) * y.astype(object) >> 8 * x.itemsize).astype(x.dtype)


def _divide(x: Vector, y: Vector) -> Vector:
    """Integers round towards zero."""
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _rounded_once(function: Function) -> Function:
    return lambda *values: function(*(x.astype(F64) for x in values)).astype(values[0].dtype)


def _flushed(x: Vector) -> Vector:
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x)


def _flushing(function: Function) -> Function:
    return lambda x: _flushed(function(_flushed(x)))


def _larger_magnitude(x: Vector, y: Vector) -> Vector:
    magnitude = np.maximum(abs(x), abs(y))
    return np.where((np.signbit(x) ^ np.signbit(y)) & ~np.isnan(magnitude), -magnitude, magnitude)


def _shift(direction: Function) -> Function:
    """NumPy, like PTX, shifts everything out once the count reaches the width."""
    return lambda x, count: direction(x, np.minimum(count, 64).astype(x.dtype))


def _joined(low: Vector, high: Vector) -> Vector:
    return high.astype(U64) << 32 | low


def _bit_mask(position: Vector, length: Vector, dtype: np.dtype = U32) -> Vector:
    return ~(~dtype.type(0) << length.astype(dtype)) << position.astype(dtype)


def _extract_bits(x: Vector, position: Vector, length: Vector) -> Vector:
    width = 8 * x.itemsize
    end = np.minimum(position + length, width)
    return x << (width - end).astype(x.dtype) >> (width - end + position).astype(x.dtype)


def _insert_bits(field: Vector, x: Vector, position: Vector, length: Vector) -> Vector:
    mask = _bit_mask(position, length, x.dtype)
    return x & ~mask | field << position.astype(x.dtype) & mask


def _leading_zeros(x: Vector) -> Vector:
    return np.array([8 * x.itemsize - value.bit_length() for value in x.tolist()], U32)


def _reversed_bits(x: Vector) -> Vector:
    return np.array([int(f"{value:0{8 * x.itemsize}b}"[::-1], 2) for value in x.tolist()], x.dtype)


def _truth_table(x: Vector, y: Vector, z: Vector, table: Vector) -> Vector:
    result = np.zeros_like(x)
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
    return result


def _permute_bytes(low: Vector, high: Vector, selectors: Vector) -> Vector:
    """Three bits of each nibble choose a byte. The fourth asks for its sign, eight times over."""
    nibbles = selectors[:, None] >> np.array([0, 4, 8, 12], U32)
    chosen = (_joined(low, high)[:, None] >> 8 * (nibbles & 7)).astype(U8)
    return np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen).view(U32).ravel()


def _dot_bytes(x: Vector, y: Vector, addend: Vector) -> Vector:
    return (x.view(U8).astype(U32) * y.view(U8)).reshape(WARP, 4).sum(1, U32) + addend


def _unordered(x: Vector, y: Vector) -> Vector:
    return (x != x) | (y != y)


def _shuffle(source_lane: Function, whole_warp: int) -> Function:
    """A lane whose source lies outside the warp keeps its own value."""

    def shuffle(x: Vector, lane: Vector, limits: Vector, members: Vector) -> Vector:
        if limits[0] != whole_warp:
            raise NotImplementedError("the interpreter has no shfl within a part of a warp")
        source = source_lane(lane & (WARP - 1))
        return x[np.where((source >= 0) & (source < WARP), source, LANES)]

    return shuffle


def _over_warp(reduction: Callable[[Vector], Any]) -> Function:
    return lambda x, members: np.full(WARP, reduction(x)).astype(x.dtype)


_multiply_add = _rounded_once(lambda x, y, z: x * y + z)
_exp2 = _rounded_once(np.exp2)

# By opcode, less its type.
_FUNCTIONS: dict[str, Function] = {
    "mov": lambda x: x,
    "cvta.param": lambda x: x,
    "cvta.shared": lambda x: x,
    "cvta.to.global": lambda x: x,
    "cvta.to.shared::cluster": lambda x: x,
    "mapa.shared::cluster": lambda address, rank: address & WITHIN_BLOCK | (rank + 1) << RANK_SHIFT,
    "selp": _select,
    # Numbers.
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mul.hi": _high_product,
    "mul.wide": lambda x, y: _widened(x) * y,
    "mad": lambda x, y, z: x * y + z,
    "mad.wide": lambda x, y, z: _widened(x) * y + z.astype(_widened(x).dtype),
    "fma": _multiply_add,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.relu": lambda x, y: np.maximum(np.minimum(x, y), 0),
    "max.relu": lambda x, y: np.maximum(np.maximum(x, y), 0),
    "max.NaN.xorsign.abs": _larger_magnitude,
    "ex2": _exp2,
    "ex2.ftz": _flushing(_exp2),
    "rcp": np.reciprocal,
    "rcp.ftz": _flushing(np.reciprocal),
    "lg2": _rounded_once(np.log2),
    "sqrt": np.sqrt,
    "rsqrt": _rounded_once(lambda x: x**-0.5),
    "tanh": _rounded_once(np.tanh),
    # Bits.
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "lop3": _truth_table,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "shf.l.wrap": lambda low, high, count: (_joined(low, high) << (count & 31) >> 32).astype(U32),
    "shf.r.wrap": lambda low, high, count: (_joined(low, high) >> (count & 31)).astype(U32),
    "bmsk.clamp": _bit_mask,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "popc": lambda x: np.bitwise_count(x).astype(U32),
    "clz": _leading_zeros,
    "brev": _reversed_bits,
    "prmt": _permute_bytes,
    "dp4a.u32": _dot_bytes,
    # Comparisons. With NaN, only those that end in "u" hold.
    "setp.eq": np.equal,
    "setp.ne": lambda x, y: (x < y) | (x > y),
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.ge": np.greater_equal,
    "setp.equ": lambda x, y: (x == y) | _unordered(x, y),
    "setp.neu": np.not_equal,
    "setp.ltu": lambda x, y: ~(x >= y),
    "setp.leu": lambda x, y: ~(x > y),
    "setp.gtu": lambda x, y: ~(x <= y),
    "setp.geu": lambda x, y: ~(x < y),
    "setp.nan": _unordered,
    "setp.num": lambda x, y: ~_unordered(x, y),
    # Across a whole warp.
    "shfl.idx": _shuffle(lambda lane: lane, WARP - 1),
    "shfl.bfly": _shuffle(lambda distance: LANES ^ distance, WARP - 1),
    "shfl.up": _shuffle(lambda distance: LANES - distance, 0),
    "redux.add": _over_warp(np.sum),
    "redux.min": _over_warp(np.min),
    "redux.max": _over_warp(np.max),
    "match.any": lambda x, members: np.packbits(x[:, None] == x, axis=1, bitorder="little").view(U32).ravel(),
    "vote.ballot": lambda condition, members: np.packbits(condition, bitorder="little").view(U32).repeat(WARP),
}

# The sources that are not of the instruction's own type, by their position.
_OTHER_TYPES: dict[str, dict[int, np.dtype]] = {
    "selp": {2: PRED},
    "mad.wide": {2: U64},
    "shl": {1: U32},
    "shr": {1: U32},
    "bfe": {1: U32, 2: U32},
    "bfi": {2: U32, 3: U32},
    "vote.ballot": {0: PRED},
}
_MOST_SOURCES = 4
_ROUNDINGS: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def handler(opcode: str) -> Handler | None:
    *words, type_name = (word for word in opcode.split(".") if word not in _WITHOUT_EFFECT)
    name = ".".join(words)
    element = TYPES.get(type_name.removesuffix("x2"))
    if element is None or not words:
        return None
    function = _conversion(words[1:-1], words[-1]) if words[0] == "cvt" else _FUNCTIONS.get(name)
    if function is None:
        return None
    if type_name.endswith("x2"):
        return _lane_by_lane(partial(_on_pairs, function, element), [UNSIGNED[2 * element.itemsize]] * _MOST_SOURCES)
    others = _OTHER_TYPES.get(name, {})
    return _lane_by_lane(function, [others.get(position, element) for position in range(_MOST_SOURCES)])


def _lane_by_lane(function: Function, source_types: list[np.dtype]) -> Handler:
    def run(warp: Warp, instruction: Instruction, lanes: Vector) -> None:
        registers = warp.registers
        result = function(*map(registers.read, instruction.operands[1:], source_types))
        registers.write(instruction.operands[0], result, lanes)

    return run


def _on_pairs(function: Function, element: np.dtype, *words: Vector) -> Vector:
    """For types such as `bf16x2`, which have two numbers in a register."""
    results = function(*(word.view(element) for word in words))
    return results.view(UNSIGNED[2 * results.itemsize])


def _conversion(modifiers: list[str], type_name: str) -> Function | None:
    """`cvt` to that type. With two sources, the first becomes the upper half of the result."""
    dtype = TYPES.get(type_name.removesuffix("x2"))
    if dtype is None or not set(modifiers) <= {"satfinite", *_ROUNDINGS}:
        return None

    def convert(*sources: Vector) -> Vector:
        x = np.stack(sources[::-1], axis=1).ravel() if len(sources) == 2 else sources[0]
        for modifier in modifiers:
            x = _prepared(x, modifier, dtype)
        x = x.astype(dtype)
        return x.view(UNSIGNED[2 * dtype.itemsize]) if len(sources) == 2 else x

    return convert


def _prepared(x: Vector, modifier: str, dtype: np.dtype) -> Vector:
    """Floats as a modifier of `cvt` leaves them, before they are cast."""
    if modifier == "satfinite":
        largest = float(ml_dtypes.finfo(dtype).max)
        return np.clip(x, -largest, largest)
    whole = _ROUNDINGS[modifier](x.astype(F64))
    return whole if dtype.kind == "f" else np.clip(np.nan_to_num(whole), np.iinfo(dtype).min, np.iinfo(dtype).max)


def move(warp: Warp, instruction: Instruction, lanes: Vector) -> None:
    """`mov` of bits, which can also split a register or join several. The lowest part comes first."""
    registers = warp.registers
    target, source = instruction.operands
    whole = TYPES[instruction.opcode.removeprefix("mov.")]
    if isinstance(target, tuple):
        parts = registers.read(source, whole).view(UNSIGNED[whole.itemsize // len(target)])
        registers.write_many(target, parts.reshape(WARP, -1).T, lanes)
    elif isinstance(source, tuple):
        parts = registers.read_many(source, UNSIGNED[whole.itemsize // len(source)])
        registers.write(target, parts.T.ravel().view(whole), lanes)
    else:
        registers.write(target, registers.read(source, whole), lanes)


def elect(warp: Warp, instruction: Instruction, lanes: Vector) -> None:
    leader = lanes.argmax()
    number, is_leader = instruction.operands[0].split("|")
    warp.registers.write(number, np.full(WARP, leader, U32), lanes)
    warp.registers.write(is_leader, leader == LANES, lanes)
