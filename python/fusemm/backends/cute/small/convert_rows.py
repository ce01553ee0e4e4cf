"""Converts a quantised operand to E4M3. A warp takes each row, and reads it twice: the second time from the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from cutlass import Int32, Int64

from ....formats.dtypes import E4M3, F32
from ....formats.layouts import COLUMNS, FP8_BLOCK, Position, ceil_div
from ....program.steps import ConvertRows
from ..core.arguments import BlockArgs, Size, StackArgs
from ..core.launch import Launch
from ..isa import convert, fp8_blocks
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, as_float, greatest, loop, select, when
from ..isa.instructions import WARP
from ..operands.copies import OperandPlan, is_decodable
from ..spec import Blocks, OperandSpec
from .expand import load_number, split_into_pairs
from .flat import Flat, blocks_for, global_thread

_PIECE = 8  # Elements that share a scale and fill whole words, in an operand that a decoder could read.
_IN_FLIGHT = 4  # Pieces that each lane loads before it uses the first.
_INFINITY_BITS = 0x7F800000
# 448 is 1.75 * 2^8. Adding this to a float's bits carries into the exponent exactly if the significand is above 1.75.
_CARRY_ABOVE_LARGEST = 0x1FFFFF
_LARGEST_EXPONENT = 8


@dataclass(frozen=True)
class ConvertArgs:
    source: StackArgs
    source_scales: BlockArgs | None
    zero_points: BlockArgs | None
    values: StackArgs
    scales: StackArgs
    scales_in_row: Size
    blocks: Size


@dataclass(frozen=True)
class ConvertToFp8(Flat):
    source: OperandSpec
    piece: int  # `_PIECE`, or 1 for any other operand.

    Args = ConvertArgs

    def run(self, args: ConvertArgs) -> None:
        isa.await_earlier_kernels()
        line = global_thread() >> 5
        group = line // args.source.rows
        row = line - group * args.source.rows
        with when(group < args.source.groups):
            largest = Var(0)
            for _, values in self._pieces(args, row, group):
                largest.set(reduce(greatest, map(convert.magnitude_bits, values), largest.get()))
            scale, inverse = _scale_and_inverse(isa.warp_reduce("max", largest.get()))
            for block in loop(isa.lane_index(), args.scales_in_row, WARP):
                isa.store(args.scales.place(row, Int64(block), group, F32), as_bits(scale))
            for column, values in self._pieces(args, row, group):
                address = args.values.place(row, column, group, E4M3)
                live = column < args.source.columns
                if self.piece == 1:
                    isa.store(address, convert.encode(values[0] * inverse, E4M3), 8, live)
                else:
                    isa.store_vector(address, fp8_blocks.encode_words(values, inverse), live)

    def _pieces(self, args: ConvertArgs, row: Scalar, group: Scalar) -> Iterator[tuple[Scalar, list[Scalar]]]:
        """Loops at run time over this lane's pieces: the first column of each, and its numbers. Past the end, zeros."""
        spec = self.source
        apart = WARP * self.piece
        for start in loop(0, args.source.columns, _IN_FLIGHT * apart):
            columns = [Int64(start + turn * apart + isa.lane_index() * self.piece) for turn in range(_IN_FLIGHT)]
            loaded = []
            for column in columns:
                at = Position(row, column, group, 0, 0)
                live = column < args.source.columns
                scale = self._number(spec.scales, args.source_scales, at, live)
                zero_point = self._number(spec.zero_points, args.zero_points, at, live)
                loaded.append((live, scale, zero_point, self._codes(args.source, at, live)))
            for column, (live, scale, zero_point, codes) in zip(columns, loaded, strict=True):
                values = self._decoded(codes)
                if spec.zero_points:
                    values = [value - convert.decode(zero_point, spec.zero_points.dtype) for value in values]
                elif spec.zero_point:
                    values = [value - float(spec.zero_point) for value in values]
                factor = select(live, convert.decode(scale, spec.scales.dtype) if spec.scales else 1.0, 0.0)
                yield column, [value * factor for value in values]

    def _base(self, address: Scalar, group: Scalar) -> Scalar:
        return isa.load_pointer(address, group) if self.source.indirect else address

    def _number(self, blocks: Blocks | None, args: BlockArgs | None, at: Position, live: Scalar) -> Scalar:
        in_group = replace(args, address=self._base(args.address, at.group)) if args else None
        return load_number(blocks, in_group, at, live)

    def _codes(self, source: StackArgs, at: Position, live: Scalar) -> list[Scalar]:
        """A piece's words, or one element's code."""
        bits = self.source.bits
        first_bit = source.offset(at.row, at.column, at.group) * bits
        address = self._base(source.address, at.group) + (first_bit >> 3)
        if self.piece == 1:
            return [(isa.load(address, 8, live) >> Int32(first_bit & 7)) & (2**bits - 1)]
        return [isa.load(address + 4 * word, live=live) for word in range(self.piece * bits // 32)]

    def _decoded(self, codes: list[Scalar]) -> list[Scalar]:
        dtype = self.source.dtype
        if self.piece == 1:
            return [convert.decode(codes[0], dtype)]
        pairs = split_into_pairs(codes, self.source.bits)
        return [value for pair in pairs for value in convert.decode_pair(pair, dtype)]


def _scale_and_inverse(largest_bits: Scalar) -> tuple[Scalar, Scalar]:
    is_finite = largest_bits < _INFINITY_BITS
    exponent = greatest(((largest_bits + _CARRY_ABOVE_LARGEST) >> 23) - _LARGEST_EXPONENT, 1)
    scale, inverse = (select(is_finite, as_float(field << 23), float("nan")) for field in (exponent, 254 - exponent))
    return scale, inverse


def launch_convert(step: ConvertRows) -> Launch:
    source = replace(step.source, tensor_scale=None, gather=None)
    rows, depth, groups = source.values.shape
    args = ConvertArgs(
        source=StackArgs.of(source.values),
        source_scales=BlockArgs.of(source.scales),
        zero_points=BlockArgs.of(source.zero_points),
        values=StackArgs.of(step.values),
        scales=StackArgs.of(step.scales),
        scales_in_row=ceil_div(depth, FP8_BLOCK) if step.scales.strides[COLUMNS] else 1,
        blocks=blocks_for(rows * groups * WARP),
    )
    piece = _PIECE if is_decodable(source) and depth % _PIECE == 0 else 1
    return Launch(ConvertToFp8(OperandPlan.packed(source).spec, piece), args, {step.values.buffer, step.scales.buffer})
