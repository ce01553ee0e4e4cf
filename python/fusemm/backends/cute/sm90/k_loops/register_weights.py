"""The K-loop with swapped operands: the weights are the MMA's rows, and reach it through registers.

A tile can then have as few as 16 tokens, and quantised weights are decoded on their way, so that memory is read at
their own size. The accumulator comes out transposed, and is turned in shared memory before the usual epilogue. The
products and their order are those of `Overlapped`, and so are the result's bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Protocol

from cutlass import Int32

from .....formats.dtypes import FP4, HALF
from .....formula.record import RUN
from ...core.arguments import TileArgs
from ...core.constants import LINE_BYTES, MMA_ROWS, PIECE_BYTES, STEP, STRIP
from ...core.kernel import TensorMaps
from ...core.scheduler import Tile
from ...epilogue.driver import Fetch
from ...epilogue.fragments import CELLS, Fragment, from_accumulator, lane_row
from ...epilogue.plan import LOADS_IN_FLIGHT, Staging
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, loop, select, shared_base
from ...operands import decoders
from ...operands.atom_scales import AtomLoader, AtomReader
from ...operands.block_scales import block_scales
from ...operands.decoders import PAIR_PLACES
from ...operands.dequantizer import Dequantizer
from ...operands.descriptors import MMAS_PER_LINE, descriptor, descriptor_step
from ...operands.loaders import Issue, Loader, read_strip
from ...operands.passes import stages_per_pass
from ...operands.shared_memory import SharedMemory, StageLayout
from ...spec import AddendSpec, GemmSpec, TileShape
from .. import wgmma
from ..config import Config
from .addends import between_addends
from .early_scales import CellsByWeight
from .protocol import CONSUMER_THREADS, Consumer, Mover, StageCopy, Strips, live_mmas
from .transposing import transposed

_TABLE_BARRIER = 4
_MOST_ACCUMULATORS = 128
_FINE_GRAINS = {32: 16, 128: 32}  # By a tile's tokens. One of 64 measured slower with a finer grain.


class Reader(Protocol):
    """Brings one tile's weights from the stages into a warp's registers."""

    def open(self, index: Scalar, number: Scalar) -> None:
        """Turns to stage `index`, which is the tile's stage `number`."""

    def prefetch(self, step: int, groups_ahead: int) -> None:
        """May start what that later step will read. The assembler moves no read across a warpgroup's MMA."""

    def read(self, step: int) -> list[list[Scalar]]:
        """Each MMA's four registers, at that step into the stage's depth."""


def cells_by_weight(accumulators: list[list[Var]], row_of: Callable[[int, int], Scalar]) -> CellsByWeight:
    """A thread has two rows of each MMA. `row_of(mma, lower)` is their place among the tile's weights."""
    for (mma, accumulator), lower in product(enumerate(accumulators), range(2)):
        yield row_of(mma, lower), [cell for number, cell in enumerate(accumulator) if (number >> 1) & 1 == lower]


@dataclass(frozen=True)
class RegisterWeights:
    """A stage holds panels of tokens, 64 deep, and then a line for each row of weights."""

    spec: GemmSpec
    config: Config
    stages_atoms: bool = False  # TMA brings the scales. Otherwise the decoding lanes fetch them.

    @property
    def line_bytes(self) -> int:
        """Of the weights. A whole line of narrow ones beside many tokens would leave too few stages."""
        bits = self.spec.b.bits
        return LINE_BYTES // 2 if bits < 16 and self.config.tile_m >= 16 * bits else LINE_BYTES

    @property
    def shape(self) -> TileShape:
        return TileShape(
            self.config.tile_m, self.config.tile_n, self.line_bytes * 8 // self.spec.b.bits, self.spec.pairing
        )

    @property
    def panels(self) -> int:
        return self.shape.depth // self.spec.a.line_depth

    @property
    def panel_bytes(self) -> int:
        return self.shape.m * LINE_BYTES

    @property
    def weight_mmas(self) -> int:
        """How many a warpgroup stacks to cover its weights."""
        return self.shape.n // (2 * MMA_ROWS)

    @property
    def _token_grain(self) -> int:
        """A tile multiplies only as many of these as its group fills. Each choice is another copy of the loop."""
        return _FINE_GRAINS.get(self.shape.m, MMA_ROWS) if self.spec.kind == "ragged_rows" else MMA_ROWS

    @property
    def _steps_in_a_group(self) -> int:
        """Their weights are all in registers at once, and so are the codes of the next group's."""
        accumulated = self.weight_mmas * self.shape.m
        most_accumulated = MMA_ROWS if self.spec.b.bits == 8 else 2 * MMA_ROWS
        return 1 if accumulated > most_accumulated else min(self.shape.depth // STEP // 2, 4)

    @property
    def atom_loader(self) -> AtomLoader | None:
        return (
            AtomLoader(self.spec.b.scales, self.shape, self.spec.b.indirect)
            if self.stages_atoms and self.spec.b.scales
            else None
        )

    @property
    def table_bytes(self) -> int:
        return decoders.TABLE_BYTES if self.spec.b.dtype == FP4 else 0

    @cached_property
    def memory(self) -> SharedMemory:
        layout = StageLayout(
            operand_bytes=self.panels * self.panel_bytes + self.shape.n * self.line_bytes,
            scale_bytes=self.atom_loader.stage_bytes if self.atom_loader else 0,
            table_bytes=self.table_bytes,
        )
        # A loop over just two runs costs more than it saves.
        rolled = self.spec.epilogue.heavy and self.epilogue_columns > 2 * RUN
        transposing_bytes = min(self.shape.m, MMA_ROWS) * STRIP * 4
        staging = Staging(LOADS_IN_FLIGHT, stores=1, rolled=rolled, least_store_bytes=transposing_bytes)
        return SharedMemory(layout, self.spec.epilogue, staging, self.config.stages)

    @property
    def epilogue_columns(self) -> int:
        return self.shape.columns // 2

    @property
    def needs_copy_threads(self) -> bool:
        return self.spec.gathers or self.spec.b.piece_bytes < PIECE_BYTES

    def unsupported_reason(self) -> str | None:
        spec = self.spec
        if spec.kind == "ragged_depth" or spec.two_planes or spec.a.dtype not in HALF or not spec.a.depth_major:
            return "only rows of 16-bit tokens can be swapped"
        if spec.epilogue.fp8_sinks:
            return "a warp holds too few columns to quantise them"
        if self.shape.m < 2 * STRIP and spec.epilogue.exchanges:
            return "a block of scales is taller than the tile"
        if self.config.pingpong or not 0 < self.weight_mmas * self.shape.m // 2 <= _MOST_ACCUMULATORS:
            return "the warpgroups must share a tile, whose accumulator fits in registers"
        if self.memory.stages < 3:
            return "fewer than three stages fit in shared memory"
        return self.shape.unsupported_reason(*spec.weights)

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        return self.atom_loader.tensor_maps(args) if self.atom_loader else {}

    def copies(self, args: TileArgs, tile: Tile, values: Sequence[tuple[Loader, Issue]]) -> list[StageCopy]:
        layout = self.memory.layout
        (tokens, start_tokens), *weights = values
        copies = [StageCopy.of(loader, start, layout.operand_bytes) for loader, start in weights]
        of_tokens = StageCopy.of(tokens, start_tokens, layout.operand_bytes)
        for panel in range(self.panels):
            copies.append(of_tokens._replace(offset=panel * self.panel_bytes, depth=panel * self.spec.a.line_depth))
        if self.atom_loader:
            start_scales = self.atom_loader.begin(args, tile)
            size = layout.scale_bytes
            copies.append(StageCopy(start_scales, self.memory.scales_offset, size, size, Mover.TMA))
        return copies

    def set_up(self, warp: Scalar) -> None:
        if self.memory.layout.table_bytes:
            decoders.fill_table(shared_base() + self.memory.table_offset, warp * isa.WARP + isa.lane_index())
            isa.sync_threads(_TABLE_BARRIER, CONSUMER_THREADS)

    def strips(self, tile: Tile, warp: Scalar) -> Strips:
        strip = warp & 3
        column = (warp >> 2) * self.epilogue_columns
        mma_rows: list[Scalar] = list(range(0, self.shape.m, MMA_ROWS))
        strip_row = strip * STRIP
        if self.shape.m < MMA_ROWS:  # Warps without a strip get rows past the end, and skip them unless others wait.
            beyond = select(strip_row < self.shape.m, 0, tile.row_end - tile.row)
            if self.spec.epilogue.exchanges:
                strip_row = strip_row + beyond
            else:
                mma_rows = [beyond]
        return Strips(tile._replace(column=tile.column + column), mma_rows, strip_row)

    def multiply(self, consumer: Consumer, tile: Tile, strips: Strips) -> Fetch:
        shape = self.shape
        paired = shape.pairing != "single"
        # An MMA's 64 rows are two runs of the accumulator: adjacent ones, or the two sides of a pair.
        strip = consumer.warp & 3
        first_run = (consumer.warp >> 2) * self.epilogue_columns >> 5
        own_run = shape.accumulator_run(first_run, strip >> 1) if paired else first_run + (strip >> 1)
        own_row = own_run * RUN + (strip & 1) * STRIP
        runs_apart = 1 if paired else 2
        offsets = [RUN * shape.accumulator_run(mma * runs_apart, 0) for mma in range(self.weight_mmas)]
        accumulators = [[Var(0.0) for _ in range(shape.m // 2)] for _ in offsets]
        reader = _WeightReader(self, consumer.args, tile, own_row, offsets)
        for live in live_mmas(tile, range(0, shape.m, self._token_grain)):
            used = [cells[: live * self._token_grain // 2] for cells in accumulators] if live else []
            add = partial(self._add_stage, consumer, [own_row + offset for offset in offsets], used)
            cells = cells_by_weight(used, lambda mma, lower: own_row + offsets[mma] + lane_row() + 8 * lower)
            with between_addends(self, consumer, tile, add if live else None, cells):
                self._accumulate(consumer, tile, used, reader)
        turned = transposed(accumulators, shape.m, consumer)

        def fetch(mma: int, run: int, side: int) -> Fragment:
            weight_mma, half = (run, side) if paired else divmod(run, 2)
            first = (2 * mma + half) * CELLS
            return from_accumulator(turned[weight_mma][first : first + CELLS])

        return fetch

    def _add_stage(
        self, consumer: Consumer, rows: list[Scalar], totals: list[list[Var]], spec: AddendSpec, steps: Scalar
    ) -> None:
        stage = shared_base() + consumer.stages.index.get() * self.memory.layout.operand_bytes
        tokens = isa.settled(descriptor(stage, spec.a))
        weights = stage + self.panels * self.panel_bytes
        for step in loop(0, steps):
            strips = [read_strip(weights, spec.b, row, step, 8, self.line_bytes) for row in rows]
            wgmma.multiply_registers(totals, spec.a, [strips], [tokens + step * descriptor_step(spec.a)])
            wgmma.wait(0, totals)

    def _accumulate(self, consumer: Consumer, tile: Tile, totals: list[list[Var]], reader: Reader) -> None:
        """One group of MMAs runs while the next one's weights are decoded into other registers."""
        stages = consumer.stages
        tokens = isa.settled(descriptor(shared_base(), self.spec.a))
        previous = Var(Int32(0))
        steps = self.shape.depth // STEP
        group = self._steps_in_a_group
        for number in loop(0, stages_per_pass(self.shape, tile)):
            index = stages.index.get()
            stages.await_full()
            reader.open(index, number)
            for first in range(0, steps, group) if totals else ():
                taken = range(first, first + group)
                stage_units = self.memory.layout.operand_bytes >> 4
                starts = [tokens + index * stage_units + self._token_place(step) for step in taken]
                strips = [reader.read(step) for step in taken]
                for step in range(first + group, steps):
                    reader.prefetch(step, groups_ahead=(step - first) // group)
                wgmma.multiply_registers(totals, self.spec.a, strips, starts)
                wgmma.wait(1)
                if first == 0:
                    isa.sync_warp()  # One lane releases what all have read.
                    stages.release(previous.get(), number > 0)
            if not totals:
                stages.release(index)
            previous.set(index)
            stages.advance()
        if totals:
            wgmma.wait(0, totals)
            isa.sync_warp()
            stages.release(previous.get())

    def _token_place(self, step: int) -> int:
        """From a stage's start, in a descriptor's units."""
        panel, step_in_panel = divmod(step, MMAS_PER_LINE)
        return (panel * self.panel_bytes >> 4) + step_in_panel * descriptor_step(self.spec.a)


class _WeightReader:
    """For one tile, and a warp whose strips of weights start at `row` plus each of `offsets`."""

    def __init__(
        self, k_loop: RegisterWeights, args: TileArgs, tile: Tile, row: Scalar, offsets: Sequence[int]
    ) -> None:
        self._k_loop = k_loop
        self._row = row
        self._offsets = offsets
        self._base = isa.settled(shared_base())
        # Through a shuffle, or what follows from it would be kept between tiles, spilled, and reloaded in each stage.
        lane = isa.shuffle(isa.lane_index(), isa.lane_index())
        if k_loop.spec.b.bits == 16:
            return
        self._decoder = self._make_decoder(lane)
        held = [offset + lower for offset in offsets for lower in (0, 8)]
        self._scales: AtomReader | Dequantizer
        if k_loop.atom_loader:
            self._scales = AtomReader(k_loop.atom_loader, args, tile, self._decoder, held, k_loop.spec.a.dtype)
        else:
            self._scales = block_scales(k_loop.spec, k_loop.shape, args, tile, self._decoder, held)

    def _make_decoder(self, lane: Scalar) -> decoders.Decoder:
        k_loop = self._k_loop
        if k_loop.spec.b.dtype != FP4:
            return decoders.make_decoder(k_loop.spec.b, k_loop.spec.a, k_loop.line_bytes, self._row, lane)
        decoder = decoders.TableFp4Decoder(FP4, k_loop.line_bytes, self._row, lane)
        decoder.use_table(self._base + k_loop.memory.table_offset, lane, spares_memory=k_loop.shape.m > MMA_ROWS)
        return decoder

    def open(self, index: Scalar, number: Scalar) -> None:
        k_loop = self._k_loop
        memory = k_loop.memory
        self._stage = self._base + index * memory.layout.operand_bytes + k_loop.panels * k_loop.panel_bytes
        if k_loop.spec.b.bits == 16:
            return
        self._decoder.open(self._stage)
        if isinstance(self._scales, AtomReader):
            self._scales.turn_to(self._base + memory.scales_offset + index * memory.layout.scale_bytes, number)
        else:
            self._scales.turn_to(number)

    def prefetch(self, step: int, groups_ahead: int) -> None:
        if self._k_loop.spec.b.bits == 16 or groups_ahead > self._decoder.dependent_reads:
            return
        for offset, (lower, further) in product(self._offsets, PAIR_PLACES):
            self._decoder.prefetch(offset + lower, step, further, is_next=groups_ahead == 1)
            if isinstance(self._scales, AtomReader):
                self._scales.prefetch(offset + lower, step)

    def read(self, step: int) -> list[list[Scalar]]:
        weights = self._k_loop.spec.b
        if weights.bits == 16:
            return [read_strip(self._stage, weights, self._row + offset, step, 8) for offset in self._offsets]
        return [
            [self._scales.weights(offset + lower, step, further) for lower, further in PAIR_PLACES]
            for offset in self._offsets
        ]
