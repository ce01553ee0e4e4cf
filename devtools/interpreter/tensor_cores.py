"""`mma.sync` and `wgmma`. A warp multiplies 16 rows by 32 bytes of depth, in float64, and rounds the sum once."""

import re
from functools import cache, lru_cache

import numpy as np

from .machine import Warp
from .memory import swizzled
from .parsing import Instruction
from .registers import F32, F64, PRED, TYPES, U8, U32, U64, WARP

_ROWS = 16
_DEPTH_BYTES = 32
_TF32_BITS = 0xFFFFE000
_LINE_BYTES = 128  # Of an operand in shared memory, where eight lines make one period of the swizzle.
_SWIZZLE_OF_128_BYTES = 1


@cache
def _operand_types(opcode: str) -> tuple[str, ...]:
    return tuple(re.findall(r"tf32|b?f16|e\dm\d", opcode))


def _numbers(data: np.ndarray, type_name: str) -> np.ndarray:
    """Rows of bytes as rows of numbers."""
    if type_name == "tf32":
        return (data.view(U32) & _TF32_BITS).view(F32).astype(F64)
    return data.view(TYPES[type_name]).astype(F64)


def _from_registers(warp: Warp, names: tuple[str, ...], type_name: str) -> np.ndarray:
    """A register holds 8 rows of 16 bytes. The first half of the registers has the first half of the depth."""
    first, second = warp.registers.read_many(names, U32).view(U8).reshape(2, -1, _DEPTH_BYTES // 2)
    return _numbers(np.hstack([first, second]), type_name)


@lru_cache(1024)
def _pieces(descriptor: int, first: int, count: int, is_transposed: bool) -> np.ndarray:
    """The addresses of an operand's pieces of 16 bytes. Each runs along the depth, or if transposed along 8 rows."""
    if descriptor >> 62 != _SWIZZLE_OF_128_BYTES:
        raise NotImplementedError("the interpreter has no wgmma without the swizzle of 128 bytes")
    start, leading_bytes, stride_bytes = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    if is_transposed:  # Only for 16-bit types, so a line has 64 rows.
        depth, row = np.ogrid[: _DEPTH_BYTES // 2, first : first + count : 8]
        offsets = row // 64 * leading_bytes + row % 64 * 2 + depth // 8 * stride_bytes + depth % 8 * _LINE_BYTES
    else:
        row, byte = np.ogrid[first : first + count, :_DEPTH_BYTES:16]
        offsets = row // 8 * stride_bytes + row % 8 * _LINE_BYTES + byte
    return swizzled(start + offsets.ravel(), _LINE_BYTES)


def _from_shared(warp: Warp, descriptor: str, rows: range, type_name: str, is_transposed: bool) -> np.ndarray:
    addresses = _pieces(warp.registers.number(descriptor, U64), rows.start, len(rows), is_transposed)
    numbers = _numbers(warp.block.shared.read(addresses, 16), type_name)
    return numbers.reshape(-1, len(rows)).T if is_transposed else numbers.reshape(len(rows), -1)


def _in_accumulator_order(product: np.ndarray) -> np.ndarray:
    """One row for each register. Four cover 8 columns, of which a lane has two, in two rows that are 8 apart."""
    parts = product.reshape(2, 8, -1, 4, 2)  # Upper or lower half, row, eight of columns, pair in it, column in that.
    return parts.transpose(2, 0, 4, 1, 3).reshape(-1, WARP)


def multiply_in_warp(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    results, a, b, addends = instruction.operands
    a_type, b_type = _operand_types(instruction.opcode)
    product = _from_registers(warp, a, a_type) @ _from_registers(warp, b, b_type).T
    sums = _in_accumulator_order(product) + warp.registers.read_many(addends, F32)
    warp.registers.write_many(results, sums.astype(F32), lanes)


def multiply_in_warpgroup(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    """Each of the four warps does its own rows, at once and without the others."""
    results, a, b, accumulates, a_sign, b_sign, *transposed = instruction.operands
    a_type, b_type = _operand_types(instruction.opcode)
    # The last flag is B's. A has none when it is in registers, and only 16-bit types have any.
    a_flag, b_flag = ["0", "0", *transposed][-2:]
    if isinstance(a, tuple):
        left = _from_registers(warp, a, a_type)
    else:
        first = warp.index % 4 * _ROWS
        left = _from_shared(warp, a, range(first, first + _ROWS), a_type, a_flag == "1")
    right = _from_shared(warp, b, range(2 * len(results)), b_type, b_flag == "1")
    sums = _in_accumulator_order(int(a_sign) * int(b_sign) * left @ right.T)
    if warp.registers.number(accumulates, PRED):
        sums += warp.registers.read_many(results, F32)
    warp.registers.write_many(results, sums.astype(F32), lanes)
