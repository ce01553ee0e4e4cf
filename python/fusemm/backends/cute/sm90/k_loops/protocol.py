"""What the shell asks of a K-loop, and what it gives one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from ...core.arguments import TileArgs
from ...core.barriers import BorrowedStage, Stages
from ...core.constants import CONSUMER_WARPS, PIECE_BYTES
from ...core.kernel import TensorMaps
from ...core.scheduler import Tile
from ...epilogue.driver import EpilogueDriver, Fetch
from ...isa import instructions as isa
from ...isa.dsl import Scalar, branches
from ...operands.loaders import CopyLoader, Issue, Loader, PackedLoader, TmaLoader
from ...operands.passes import MakeLoader, Pass, make_passes
from ...operands.shared_memory import SharedMemory
from ...operands.turned import TurnedLoader
from ...spec import GemmSpec, OperandSpec, TileShape
from ..config import Config

PRODUCER_THREADS = 128
CONSUMER_THREADS = CONSUMER_WARPS * isa.WARP
TURN_BARRIER = 8  # And the next. Lower numbers are the epilogue's and the producer's.


class Mover(Enum):
    TMA = auto()
    THREADS = auto()  # All of the producer's, by `cp.async`.
    FIRST_WARP = auto()  # The producer's, by plain stores from its elected lane.


class StageCopy(NamedTuple):
    """Copies that fill a part of each stage."""

    start: Issue
    offset: int  # Of the first stage's part, in shared memory.
    between_stages: int
    tma_bytes: Scalar
    mover: Mover
    depth: int = 0  # How far into the stage's depth this part starts.

    @classmethod
    def of(cls, loader: Loader, start: Issue, between_stages: int) -> "StageCopy":
        return cls(
            start, loader.offset, between_stages, loader.tma_bytes, Mover.TMA if loader.tma_bytes else Mover.THREADS
        )


class Strips(NamedTuple):
    """A warp's share of a tile in the epilogue: one strip, `strip_row` into each of `mma_rows`."""

    tile: Tile
    mma_rows: list[Scalar]
    strip_row: Scalar


@dataclass(frozen=True)
class Consumer:
    """One warp's view of the shell."""

    args: TileArgs
    warp: Scalar  # Among the consumers.
    stages: Stages
    driver: EpilogueDriver
    borrowed: BorrowedStage | None
    takes_turns: bool
    has_turn: bool = False  # It was taken for earlier stages of this tile.

    def await_stage(self, first: Scalar, last: Scalar) -> None:
        """The turn is taken as late and passed on as early as can be, so that the tensor cores never wait for it."""
        if self.takes_turns and not self.has_turn:
            isa.sync_threads(TURN_BARRIER + (self.warp >> 2), CONSUMER_THREADS, first)
        self.stages.await_full()
        if self.takes_turns:
            isa.arrive_threads(TURN_BARRIER + 1 - (self.warp >> 2), CONSUMER_THREADS, last)


class KLoop(Protocol):
    """A frozen dataclass: its `repr` is part of the kernel's cache key."""

    @property
    def spec(self) -> GemmSpec: ...

    @property
    def config(self) -> Config: ...

    @property
    def shape(self) -> TileShape: ...

    @property
    def memory(self) -> SharedMemory: ...

    @property
    def epilogue_columns(self) -> int:
        """How many of a tile's columns one warp's epilogue covers."""

    @property
    def needs_copy_threads(self) -> bool:
        """Whether a stage needs `cp.async` as well as TMA."""

    def unsupported_reason(self) -> str | None:
        """Why it cannot run its spec in its config, if it cannot."""

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        """On the host: any descriptors besides those of the operands' values."""

    def copies(self, args: TileArgs, tile: Tile, values: Sequence[tuple[Loader, Issue]]) -> list[StageCopy]:
        """In the producer: all that fills a stage, given the copies of the operands' values."""

    def set_up(self, warp: Scalar) -> None:
        """In every consumer, before the first tile."""

    def strips(self, tile: Tile, warp: Scalar) -> Strips: ...

    def multiply(self, consumer: Consumer, tile: Tile, strips: Strips) -> Fetch:
        """Consumes the tile's stages, and returns the way to its accumulator."""


def passes_of(k_loop: KLoop) -> list[Pass]:
    def maker(operand: OperandSpec) -> MakeLoader:
        kind: type[Loader] = TmaLoader
        if operand.gather:
            kind = CopyLoader
        elif operand.is_turned:
            kind = TurnedLoader
        elif operand.piece_bytes < PIECE_BYTES:
            kind = PackedLoader
        return partial(kind, sharers=k_loop.config.cluster, threads=PRODUCER_THREADS)

    return make_passes(k_loop.spec, k_loop.shape, maker(k_loop.spec.a), maker(k_loop.spec.b))


def live_mmas(tile: Tile, mma_rows: Sequence[Scalar]) -> Iterator[int]:
    """Branches on how many MMAs start before the group's end.

    Skipping the others saves time, and power, which is what limits the clock.
    """
    if not mma_rows:
        yield 0
        return
    for last_is_live in branches(tile.row + mma_rows[-1] < tile.row_end):
        if last_is_live:
            yield len(mma_rows)
        else:
            yield from live_mmas(tile, mma_rows[:-1])
