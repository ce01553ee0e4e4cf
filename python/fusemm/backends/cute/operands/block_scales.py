"""Weights' scales and zero points in any layout, which the lanes that decode fetch from global memory themselves.

They are few, and seldom aligned as TMA needs. The four lanes that share a row each fetch a quarter of a stage's
numbers, one stage ahead, and pass them round by shuffles.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from ....formats.dtypes import BF16, BITS, E4M3, E8M0, F16
from ....formats.layouts import Position, ceil_div
from ..core.arguments import BlockArgs, OperandArgs, TileArgs
from ..core.constants import STEP
from ..core.scheduler import Tile
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, least, select
from ..spec import Blocks, GemmSpec, TileShape
from .decoders import Decoder

_LANES = 4  # That share a row.
_PREFETCHED_STAGES = 4
_ONES = {BF16: 0x3F803F80, F16: 0x3C003C00}


class _Place(NamedTuple):
    """Where a warp's weights lie in their operand."""

    operand: OperandArgs
    rows: dict[int, Scalar]  # By how far each lies below the lane's first.
    group: Scalar
    depth: Scalar


def _either(is_second: Scalar, first: Any, second: Any) -> Any:
    return None if first is None else select(is_second, second, first)


def _either_blocks(is_second: Scalar, first: BlockArgs | None, second: BlockArgs | None) -> BlockArgs | None:
    if first is None or second is None:
        return None
    return BlockArgs(
        *(_either(is_second, *pair) for pair in zip(vars(first).values(), vars(second).values(), strict=True))
    )


class _Numbers:
    """One part's numbers for a lane's rows. `prepare` turns a float32 into the register that the decoder needs."""

    def __init__(
        self,
        blocks: Blocks,
        args: BlockArgs,
        place: _Place,
        spec: GemmSpec,
        shape: TileShape,
        prepare: Callable[[Scalar], Scalar],
    ) -> None:
        self._blocks = blocks
        self._args = args
        self._prepare = prepare
        self._depth = place.depth
        self._stage_depth = shape.depth
        self._size = BITS[blocks.dtype] // 8
        # No block starts inside a unit.
        self._unit = min(blocks.block & -blocks.block, shape.depth) if blocks.varies else shape.depth
        self._units = shape.depth // self._unit
        self._own_unit = isa.lane_index() & (min(self._units, _LANES) - 1)
        if spec.b.indirect:
            self._base = isa.load_pointer(args.address, place.group)
        else:
            self._base = args.address + Int64(place.group) * args.group_stride * self._size
        self._row_offsets = {below: self._offset(row, 0) for below, row in place.rows.items()}
        self._turns = ceil_div(self._units, _LANES)
        self._ahead = {(below, turn): Var(0) for below in place.rows for turn in range(self._turns)}
        self._request(Int32(0))

    def _offset(self, row: Scalar, column: Scalar) -> Scalar:
        """Those of a row and of a column add up, in every layout that comes here."""
        down, across, _ = self._args.strides
        return self._blocks.layout.offset(Position(row, column, 0, 0, 0), (Int32(down), Int32(across), 0))

    def _addresses(self, column: Scalar) -> dict[int, Scalar]:
        along = self._offset(0, column)
        return {below: self._base + Int64(row + along) * self._size for below, row in self._row_offsets.items()}

    def _request(self, stage_number: Scalar) -> None:
        """Numbers past the depth may hold NaN, and read as code 0."""
        for turn in range(self._turns):
            column = stage_number * self._stage_depth + (turn * _LANES + self._own_unit) * self._unit
            for below, address in self._addresses(column).items():
                self._ahead[below, turn].set(isa.load(address, BITS[self._blocks.dtype], live=column < self._depth))

    def turn_to(self, stage_number: Scalar) -> None:
        dtype = self._blocks.dtype
        self._held = {key: self._prepare(convert.decode(code.get(), dtype)) for key, code in self._ahead.items()}
        self._passed: dict[tuple[int, int], Scalar] = {}
        self._request(stage_number + 1)
        if self._blocks.in_atoms:  # Each stage has new ones, so one stage ahead would not cover a trip to memory.
            column = (stage_number + _PREFETCHED_STAGES) * self._stage_depth + self._own_unit * (
                self._stage_depth // _LANES
            )
            for address in self._addresses(column).values():
                isa.prefetch_to_l2(address, column < self._depth)

    def get(self, below: int, step: int, further: int) -> Scalar:
        unit = (step * STEP + further * STEP // 2) // self._unit
        turn, holder = divmod(unit, _LANES)
        if self._units == 1:
            return self._held[below, turn]
        if (below, unit) not in self._passed:
            self._passed[below, unit] = isa.shuffle(self._held[below, turn], (isa.lane_index() & -_LANES) | holder)
        return self._passed[below, unit]


class BlockScales:
    """For one tile, and a lane that holds the weights' rows that lie each of `held` below the decoder's own row.

    A weight is `(value - zero point) * scale` in float32, rounded once to the tokens' dtype. Where 16-bit arithmetic
    gives those very bits, it is used.
    """

    def __init__(
        self, spec: GemmSpec, shape: TileShape, args: TileArgs, tile: Tile, decoder: Decoder, held: Iterable[int]
    ) -> None:
        weights = spec.b
        self._spec = spec
        self._decoder = decoder
        self._in_pairs = self._can_scale_pairs()
        place = self._locate(shape, args, tile, held)
        self._scales = self._zero_points = None
        if weights.scales and place.operand.scales:
            self._scales = _Numbers(weights.scales, place.operand.scales, place, spec, shape, self._as_factor)
        if weights.zero_points and place.operand.zero_points:
            self._zero_points = _Numbers(
                weights.zero_points, place.operand.zero_points, place, spec, shape, self._as_addend
            )

    def _can_scale_pairs(self) -> bool:
        scales = self._spec.b.scales
        pair_dtype = self._decoder.pair_dtype
        if self._decoder.prefers_floats:
            return False
        if scales is None or scales.dtype == pair_dtype == self._spec.a.dtype:
            return True
        return pair_dtype == BF16 and scales.dtype in (E8M0, E4M3)  # Such a product needs no rounding.

    def _locate(self, shape: TileShape, args: TileArgs, tile: Tile, held: Iterable[int]) -> _Place:
        """All of a warp's rows lie in the same half."""
        operand = args.operands[1]
        own_row = self._decoder.own_row
        first = shape.first_b_row(tile.column) + own_row
        if shape.pairing == "halves":
            is_second = own_row >= shape.columns
            second = operand.second_half
            second_start = 0 if second else Int32(args.problem.columns)
            first = first + select(is_second, second_start - shape.columns, 0)
            if second:
                scales = _either_blocks(is_second, operand.scales, second.scales)
                zero_points = _either_blocks(is_second, operand.zero_points, second.zero_points)
                operand = replace(operand, scales=scales, zero_points=zero_points)
        rows = {below: least(first + below, Int32(operand.rows) - 1) for below in held}
        return _Place(operand, rows, tile.group, tile.depth_end)

    def _twice(self, number: Scalar) -> Scalar:
        return convert.encode_pair(number, number, self._decoder.pair_dtype)

    def _as_factor(self, scale: Scalar) -> Scalar:
        if self._in_pairs:
            return self._twice(scale)
        return scale if self._decoder.gain == 1 else scale * self._decoder.gain

    def _as_addend(self, zero_point: Scalar) -> Scalar:
        return self._twice(-float(self._decoder.offset) - zero_point)

    def turn_to(self, stage_number: Scalar) -> None:
        """Must be called for each of the tile's stages in order."""
        for numbers in (self._scales, self._zero_points):
            if numbers:
                numbers.turn_to(stage_number)

    def _centred(self, *where: int) -> Scalar:
        """The decoder's pair, less its zero point."""
        decoder = self._decoder
        pair = decoder.pair(*where)
        if not decoder.offset:
            return pair
        addend = (
            self._zero_points.get(*where) if self._zero_points else self._as_addend(Float32(self._spec.b.zero_point))
        )
        return convert.multiply_add_pairs(pair, _ONES[decoder.pair_dtype], addend, decoder.pair_dtype)

    def weights(self, below: int, step: int, further: int) -> Scalar:
        """Two weights in the tokens' dtype."""
        where = below, step, further
        decoder = self._decoder
        if self._in_pairs:
            pair = self._centred(*where)
            if self._scales:
                pair = convert.multiply_pairs(pair, self._scales.get(*where), decoder.pair_dtype)
            return convert.recode_pair(pair, decoder.pair_dtype, self._spec.a.dtype)
        low, high = (
            convert.decode_pair(self._centred(*where), decoder.pair_dtype) if decoder.offset else decoder.floats(*where)
        )
        if self._scales or decoder.gain != 1:
            factor = self._scales.get(*where) if self._scales else decoder.gain
            low, high = low * factor, high * factor
        return convert.encode_pair(low, high, self._spec.a.dtype)
