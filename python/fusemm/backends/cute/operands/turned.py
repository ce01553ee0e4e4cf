"""Quantised weights that are multiplied transposed, as an input's gradient needs: their lines run across the depth.

A stage holds a line for each step of depth. A transposing `ldmatrix` gives a lane 16 bits from each of two adjacent
lines: several of the tile's rows, at two depths. So a warp takes a run of 32 rows, in another order than its two MMAs
number them: see `row_in_run`. The two weights of a pair come from different lines, and have different scales.
"""

from functools import partial

from cutlass import Int32, Int64

from ....formats.dtypes import BITS, FP4, U4
from ....formats.layouts import Position
from ....formula.record import RUN
from ..core.arguments import BlockArgs, TileArgs
from ..core.constants import LINE_BYTES, PIECE_BYTES, STEP, STRIP
from ..core.kernel import TensorMaps
from ..core.scheduler import Tile
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, least, select
from ..isa.tma import Box
from ..spec import PANEL, Blocks, GemmSpec
from .decoders import INTEGER_OFFSETS, Decoder, as_offset_integers, from_fp4_fields
from .dequantizer import Dequantizer, Form
from .loaders import PANEL_BYTES, Issue, Loader, Sharing

_BOX = Box("load", 8, LINE_BYTES, PANEL)


def row_in_run(bits: int, eighth: Scalar, mma: int, lower: Scalar) -> Scalar:
    """The weights' row that an MMA takes as its row `eighth`, or if `lower` as the one 8 further down."""
    if bits == 4:
        return 4 * eighth + 2 * mma + lower
    return STRIP * mma + 2 * eighth + lower


class TurnedLoader(Loader):
    """Brings the tile's rows by TMA, in panels of one line's length."""

    @property
    def tma_bytes(self) -> int:
        return self.extent * PANEL * self.spec.bits // 8

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        operand = self._operand(args)
        extents = [self._stored(operand.rows), args.problem.depth, operand.groups]
        strides = [self._stored(operand.line_stride), self._stored(operand.group_stride)]
        return {self: _BOX.map(operand.address & -16, extents, strides)}

    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        batch = self._batch(args, tile)

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for panel in range(self.tma_bytes // PANEL_BYTES):
                corner = (self._stored(first) + panel * LINE_BYTES, depth, batch)
                _BOX.copy(args.maps[self], corner, stage + panel * PANEL_BYTES, barrier)

        return issue


class TurnedCopyLoader(Loader):
    """The same by `cp.async`, for a tile whose rows fill at most one line."""

    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        operand = self._operand(args)
        line_bytes = self.extent * self.spec.bits // 8
        threads_per_line = line_bytes // PIECE_BYTES
        thread = isa.thread_index()
        line = thread >> (threads_per_line.bit_length() - 1)
        byte = self._stored(first) + (thread & (threads_per_line - 1)) * PIECE_BYTES
        start = operand.address + Int64(self._batch(args, tile)) * self._stored(operand.group_stride) + Int64(byte)
        depth_end = select(byte < Int32(self._stored(operand.rows)), tile.depth_end, 0)
        place = isa.swizzled(thread * PIECE_BYTES, line_bytes)

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for further in range(0, PANEL, self.threads // threads_per_line):
                own = depth + line + further
                source = start + Int64(own) * self._stored(operand.line_stride)
                isa.copy_async(stage + place + further * line_bytes, source, own < depth_end)

        return issue


class TurnedDecoder(Decoder):
    """For a warp whose run starts at `row` of the tile. `below` counts the rows of its two MMAs in turn."""

    def __init__(self, dtype: str, token_dtype: str, row: Scalar, lane: Scalar, line_bytes: int = LINE_BYTES) -> None:
        byte = row * BITS[dtype] >> 3
        super().__init__(dtype, line_bytes, byte, lane)
        self.prefers_floats = BITS[dtype] == 8
        if dtype == U4:
            self.pair_dtype = token_dtype
            self.offset, _ = INTEGER_OFFSETS[token_dtype]

    def _place(self, row: Scalar, lane: Scalar) -> tuple[Scalar, Scalar]:
        panel = row >> (self.line_bytes.bit_length() - 1)
        return panel * PANEL + lane, row & (self.line_bytes - 1)

    def _word(self, piece: int, step: int, further: int) -> Scalar:
        two_steps, odd_step = divmod(step, 2)
        address = self._piece_address(two_steps * 2 * STEP, piece)
        return self.once((piece, two_steps), isa.load_matrices, address, True)[2 * odd_step + further]

    def pair(self, below: int, step: int, further: int) -> Scalar:
        """Of 4-bit codes."""
        byte, upper = divmod(below // 8, 2)
        word = self._word(0, step, further) >> 8 * byte
        if self.dtype != FP4:
            return as_offset_integers(word >> 4 * upper, self.pair_dtype)
        # One multiplication makes two copies of each nibble: at the top of its half, and six bits further down.
        return from_fp4_fields((word & (0x000F000F << 4 * upper)) * (0x1040 >> 4 * upper))

    def floats(self, below: int, step: int, further: int) -> tuple[Scalar, Scalar]:
        if BITS[self.dtype] == 4:
            return super().floats(below, step, further)
        mma, lower = divmod(below // 8, 2)
        codes = convert.pick_bytes(self._word(mma, step, further), 0, 0x4431 if lower else 0x4420)
        return convert.decode_pair(codes, self.dtype)


class _TurnedNumbers:
    """Each lane fetches the numbers of two adjacent lines, one stage ahead, and they go round by shuffles.

    A run has one block of rows or two. With two, each half of the warp fetches one block's, in two turns.
    """

    def __init__(
        self, blocks: Blocks, args: BlockArgs, form: Form, tile: Tile, row: Scalar, last_row: Scalar, halves: int
    ) -> None:
        self._blocks = blocks
        self._args = args
        self._form = form
        self._depth = tile.depth_end
        self._lanes = isa.WARP // halves  # That fetch for one block.
        self._size = BITS[blocks.dtype] // 8
        self._own_block = isa.lane_index() & -self._lanes  # As its first row in the run, and as its first lane.
        in_group = self._offset(least(row + self._own_block, last_row), 0)
        self._base = args.address + (Int64(tile.group) * args.group_stride + Int64(in_group)) * self._size
        self._ahead = [[Var(0), Var(0)] for _ in range(halves)]
        self._request(Int32(0))

    def _offset(self, row: Scalar, depth: Scalar) -> Scalar:
        down, across, _ = self._args.strides
        return self._blocks.layout.offset(Position(row, depth, 0, 0, 0), (Int32(down), Int32(across), 0))

    def _request(self, stage_number: Scalar) -> None:
        """Numbers past the depth may hold NaN, and read as code 0."""
        first = stage_number * PANEL + 2 * (isa.lane_index() & (self._lanes - 1))
        for turn, codes in enumerate(self._ahead):
            for odd, code in enumerate(codes):
                depth = first + 2 * turn * self._lanes + odd
                address = self._base + Int64(self._offset(0, depth)) * self._size
                code.set(isa.load(address, BITS[self._blocks.dtype], live=depth < self._depth))

    def _prepared(self, codes: list[Var]) -> list[Scalar]:
        low, high = (self._form.adjust(convert.decode(code.get(), self._blocks.dtype)) for code in codes)
        return [convert.encode_pair(low, high, self._form.pair_dtype)] if self._form.pair_dtype else [low, high]

    def turn_to(self, stage_number: Scalar) -> None:
        self._held = [self._prepared(codes) for codes in self._ahead]
        self._passed: dict[tuple[int, int], list[Scalar]] = {}
        self._request(stage_number + 1)

    def get(self, below: int, step: int, further: int) -> list[Scalar]:
        if (step, further) not in self._passed:
            turn, first_holder = divmod((step * STEP + further * STEP // 2) // 2, self._lanes)
            holder = self._own_block + first_holder + (isa.lane_index() & 3)
            self._passed[step, further] = [isa.shuffle(register, holder) for register in self._held[turn]]
        return self._passed[step, further]


def turned_scales(
    spec: GemmSpec, args: TileArgs, tile: Tile, decoder: Decoder, row: Scalar, block_rows: int
) -> Dequantizer:
    """For one tile, and a warp whose run starts at that row of it. `block_rows` of the run share their numbers."""
    operand = args.operands[1]
    place = {"tile": tile, "row": tile.column + row, "last_row": Int32(operand.rows) - 1}
    return Dequantizer(spec, operand, decoder, partial(_TurnedNumbers, **place, halves=RUN // block_rows))
