"""Brings the float32 scales of FP8 operands into each stage: the tokens', and then the weights'.

A `cp.async` in the producer delays the MMAs, by about 7% for these few bytes. So the weights' scales pass through its
registers, and the tokens' come by TMA wherever they lie side by side.
"""

from dataclasses import dataclass

from cutlass import Int32

from .....formats.layouts import FP8_BLOCK, round_up
from .....program.steps import Operand
from ...core.arguments import TileArgs
from ...core.constants import PIECE_BYTES
from ...core.scheduler import Tile
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_float, least, quotient, select, shared_base, when
from ...operands.fp8_scales import SCALE_BYTES, scale_line, token_scales, weight_scales
from ...spec import GemmSpec, TileShape
from .protocol import Mover, StageCopy

_IN_A_PIECE = PIECE_BYTES // SCALE_BYTES

Factors = list[list[Scalar]]  # For each of a lane's tokens, one for each `weight_rows` of the tile.


def suit_tma(tokens: Operand) -> bool:
    """Whether each block of depth has a line of the tokens' scales, in whole, aligned pieces."""
    scales = tokens.scales
    assert scales
    down, across, between = scales.strides
    are_whole = across % _IN_A_PIECE == between % _IN_A_PIECE == 0
    return not tokens.gather and scales.aligned and down == 1 and are_whole


@dataclass(frozen=True)
class StagedScales:
    spec: GemmSpec
    shape: TileShape
    weight_rows: int  # That share a scale.
    by_tma: bool

    @property
    def first_weight(self) -> int:
        """TMA starts on a piece's boundary, and a group anywhere, so the tokens' scales take one piece more."""
        return self.shape.m + _IN_A_PIECE

    @property
    def weight_count(self) -> int:
        return self.shape.n // self.weight_rows if self.spec.b.scales else 0

    @property
    def bytes(self) -> int:
        return round_up((self.first_weight + self.weight_count) * SCALE_BYTES, PIECE_BYTES)

    def first_token(self, tile: Tile) -> Scalar:
        return tile.row & (_IN_A_PIECE - 1) if self.by_tma else 0

    def reader(self, offset: int, tokens: list[Scalar]) -> "ScaleReader":
        """For a lane that holds those tokens, counting among a stage's scales."""
        return ScaleReader(self, isa.settled(shared_base() + offset), tokens)

    def copies(self, args: TileArgs, tile: Tile, offset: int) -> list[StageCopy]:
        of_tokens = (
            self._tokens_by_tma(args, tile, offset) if self.by_tma else self._tokens_by_threads(args, tile, offset)
        )
        if not self.weight_count:
            return [of_tokens]
        return [of_tokens, self._weights(args, tile, offset + self.first_weight * SCALE_BYTES)]

    def _tokens_by_tma(self, args: TileArgs, tile: Tile, offset: int) -> StageCopy:
        """Rows past the group's end get whatever lies there."""
        last_row = Int32(args.problem.rows) - 1
        first = least(tile.row, last_row) & -_IN_A_PIECE
        size = least((last_row | (_IN_A_PIECE - 1)) + 1 - first, self.first_weight) * SCALE_BYTES
        line = scale_line(self.spec, args, tile, first, exists=True)

        def start(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
            isa.copy_span(shared, line.address(depth), size, barrier)

        return StageCopy(start, offset, self.bytes, size, mover=Mover.TMA)

    def _tokens_by_threads(self, args: TileArgs, tile: Tile, offset: int) -> StageCopy:
        thread = isa.thread_index()
        line = token_scales(self.spec, args, tile, thread)
        size = select(line.exists, SCALE_BYTES, 0)

        def start(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
            source = line.address(depth)
            with when(thread < self.shape.m):
                isa.copy_word_async(shared + thread * SCALE_BYTES, source, SCALE_BYTES, size)

        return StageCopy(start, offset, self.bytes, tma_bytes=0, mover=Mover.THREADS)

    def _weights(self, args: TileArgs, tile: Tile, offset: int) -> StageCopy:
        """The warp holds those of several stages, one in each lane. It reads the next lot as it stores the last."""
        lanes_a_stage = 1 << (self.weight_count - 1).bit_length()
        stages_at_once = isa.WARP // lanes_a_stage
        number = isa.lane_index() & (lanes_a_stage - 1)
        own_stage = quotient(isa.lane_index(), lanes_a_stage)
        is_used = number < self.weight_count
        line = weight_scales(self.shape, args, tile, number * self.weight_rows)

        held = Var(0)

        def read(first_depth: Scalar, is_due: Scalar) -> None:
            depth = first_depth + own_stage * FP8_BLOCK
            live = line.exists & is_used & (depth < tile.depth_end) & is_due
            held.set(isa.load(line.address(depth), live=live, otherwise=held.get()))

        def start(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
            turn = quotient(depth, FP8_BLOCK) & (stages_at_once - 1)
            scales = [isa.shuffle(held.get(), turn * lanes_a_stage + place) for place in range(self.weight_count)]
            arrives = isa.elected()  # racecheck accepts an arrival only from the lane that stored.
            for place, scale in enumerate(scales):
                isa.store_shared(shared + place * SCALE_BYTES, [scale], live=arrives)
            read(depth + FP8_BLOCK, is_due=turn == stages_at_once - 1)

        read(0, is_due=True)
        return StageCopy(start, offset, self.bytes, tma_bytes=0, mover=Mover.FIRST_WARP)


class ScaleReader:
    """Holds one stage's scales as they were read. Multiplying them at once would mean waiting for them."""

    def __init__(self, scales: StagedScales, address: Scalar, tokens: list[Scalar]) -> None:
        self._scales = scales
        self._address = address
        self._tokens = tokens
        self._of_tokens = [Var(0.0) for _ in tokens]
        self._of_weights = [Var(0.0) for _ in range(scales.weight_count)]

    def request(self, stage_index: Scalar) -> None:
        stage = self._address + stage_index * self._scales.bytes
        weights = range(self._scales.first_weight, self._scales.first_weight + len(self._of_weights))
        for cell, place in zip((*self._of_tokens, *self._of_weights), (*self._tokens, *weights), strict=True):
            cell.set(as_float(isa.load_shared(stage + place * SCALE_BYTES)[0]))

    def factors(self) -> Factors:
        if not self._of_weights:
            return [[token.get()] * (self._scales.shape.n // self._scales.weight_rows) for token in self._of_tokens]
        return [[token.get() * weight.get() for weight in self._of_weights] for token in self._of_tokens]
