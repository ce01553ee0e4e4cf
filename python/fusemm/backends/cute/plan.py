"""What a kernel is compiled from: dtypes, majors, the formula and a config. No sizes and no values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...formats.dtypes import BITS, F32, FP8
from ...formats.layouts import ATOM_BYTES, COLUMNS, ROWS, STRIDED, GroupTransposed, Layout, round_up
from ...formula.record import RUN, Formula, Pairing, Part, Sink
from ...program.steps import FusedStep, Kind

STRIP = 16  # Rows that one warp holds at a time.
ATOM = 64  # Rows of one warpgroup MMA.
LINE_BYTES = 128  # A stage holds this much of each row's depth, matching the widest swizzle.
SHARED_BYTES = 227 * 1024
CONTROL_BYTES = 1024  # Barriers and tile records.
CONSUMER_WARPS = 8
MAX_STAGES = 10
EXCHANGE_BYTES = RUN * 4
_LOAD_DEPTH = 2  # A third patch in flight gains less than the stage that it costs.
_SLOT_BYTES = 4096  # A warp's share of what four 128 x 256 stages leave.


@dataclass(frozen=True)
class Access:
    """How the epilogue reaches one tensor."""

    dtype: str
    layout: Layout
    by_row: bool
    by_column: bool
    staged: bool  # Moves through shared memory in 16-byte pieces, rather than element by element.
    indirect: bool = False
    pack_axis: int = COLUMNS  # Along which two FP4 elements share a byte.

    @classmethod
    def of(cls, step: FusedStep, name: str) -> "Access":
        if name in step.formula.sums():  # The kernel writes partial sums, which another adds up.
            return cls(F32, STRIDED, by_row=True, by_column=True, staged=False)
        uses = [(sink.tensor, sink.part) for sink in step.formula.sinks] + step.formula.details("load")
        view, halves = step.views[name], any(tensor == name and part.pairing == "halves" for tensor, part in uses)
        by_row, by_column = (stride != 0 for stride in view.strides[:2])
        whole_pieces = view.shape[1] // (1 + halves) * BITS[view.dtype] % 128 == 0
        staged = by_row and view.vectorizes(COLUMNS) and whole_pieces
        pack_axis = ROWS if isinstance(view.layout, GroupTransposed) else COLUMNS
        return cls(view.dtype, view.layout, by_row, by_column, staged, view.indirect, pack_axis)

    @property
    def panel_bytes(self) -> int:
        return round_up(STRIP * RUN * BITS[self.dtype] // 8, 1024)


@dataclass(frozen=True)
class EpiloguePlan:
    formula: Formula
    tensors: tuple[tuple[str, Access], ...]

    @classmethod
    def of(cls, step: FusedStep) -> "EpiloguePlan":
        return cls(step.formula, tuple((name, Access.of(step, name)) for name in step.formula.tensors()))

    def ever_smaller(self) -> Iterator["EpiloguePlan"]:
        """This plan, then slower ones that need less shared memory: each reads one more input element by element."""
        access = dict(self.tensors)
        yield self
        for name, _ in reversed(self.staged_loads):
            access[name] = replace(access[name], staged=False)
            yield replace(self, tensors=tuple(access.items()))

    @cached_property
    def access(self) -> dict[str, Access]:
        return dict(self.tensors)

    @cached_property
    def staged_loads(self) -> list[tuple[str, Part]]:
        return [(name, part) for name, part in self.formula.details("load") if self.access[name].staged]

    @cached_property
    def staged_stores(self) -> list[Sink]:
        return [sink for sink in self.formula.sinks if sink.kind == "store" and self.access[sink.tensor].staged]

    @cached_property
    def store_batches(self) -> list[dict[Sink, int]]:
        """A patch's staged stores in sets that fit one slot, each with its offset there."""
        batches: list[dict[Sink, int]] = []
        used = self.slot_bytes
        for sink in self.staged_stores:
            if used + self.access[sink.tensor].panel_bytes > self.slot_bytes:
                batches.append({})
                used = 0
            batches[-1][sink] = used
            used += self.access[sink.tensor].panel_bytes
        return batches

    @property
    def load_bytes(self) -> int:
        return sum(self.access[name].panel_bytes for name, _ in self.staged_loads)

    @cached_property
    def slot_bytes(self) -> int:
        return min(sum(self.access[sink.tensor].panel_bytes for sink in self.staged_stores), _SLOT_BYTES)

    @cached_property
    def length(self) -> int:
        """A rough measure of the formula's code, and of the registers that it needs."""
        costs = {"block_max": 25, "swap": 3, "divide": 10, "unzip": 3, "interleave": 3, "constant": 0, "scalar": 0}
        sums = sum(6 for sink in self.formula.sinks if sink.kind == "column_sum")
        return sums + sum(costs.get(instruction.op, 1) for instruction in self.formula.instructions)

    @property
    def heavy(self) -> bool:
        """Whether it is better run as a loop, so that it fits the instruction cache."""
        return self.length > 44

    @cached_property
    def moved_bytes(self) -> float:
        """Per row and column of the problem."""
        stored = [sink.tensor for sink in self.formula.sinks if sink.kind == "store"]
        accesses = [self.access[name] for name in stored + [name for name, _ in self.formula.details("load")]]
        return sum(BITS[access.dtype] / 8 for access in accesses if access.by_row and access.by_column)

    @cached_property
    def mixes_rows(self) -> bool:
        """Otherwise what is computed for a row past the end goes nowhere, and needs no mask."""
        neighbours = self.formula.details("block_max") + self.formula.details("swap")
        return bool(neighbours) or any(sink.kind in ("max", "column_sum") for sink in self.formula.sinks)

    @cached_property
    def exchanges(self) -> bool:
        """Whether pairs of warps must talk, as a block of rows is taller than a strip."""
        return any(axis == ROWS and size > STRIP for axis, size in self.formula.details("block_max"))


@dataclass(frozen=True)
class Staging:
    """How many runs of loads, and batches of stores, each warp keeps in flight."""

    loads: int
    stores: int
    rolled: bool = True  # Runs are a loop, so that a long formula fits the instruction cache.
    least_store_bytes: int = 0  # Of a warp's slots, for a mainloop that uses them between tiles.
    in_stage: bool = False  # The store slots lie in a stage that the mainloop lends.

    def store_bytes(self, epilogue: EpiloguePlan) -> int:
        return max(self.stores * epilogue.slot_bytes, self.least_store_bytes)

    def warp_bytes(self, epilogue: EpiloguePlan) -> int:
        """Of the epilogue's own memory."""
        return self.loads * epilogue.load_bytes + (0 if self.in_stage else self.store_bytes(epilogue))

    def total_bytes(self, epilogue: EpiloguePlan, warps: int) -> int:
        barriers = 8 * self.loads * bool(epilogue.staged_loads)
        return warps * (self.warp_bytes(epilogue) + EXCHANGE_BYTES * epilogue.exchanges + barriers)


class Scales(NamedTuple):
    dtype: str
    block: int


@dataclass(frozen=True)
class Source:
    """How the mainloop reads one operand."""

    dtype: str
    depth_major: bool
    indirect: bool = False
    gather: bool = False
    scales: Scales | None = None  # Applied in the mainloop.
    shuffled: bool = False  # Each 16 of depth hold their even pairs first, to meet FP8 weights read as whole words.


@dataclass(frozen=True)
class Config:
    """Choices that change speed and never the result."""

    tile_m: int
    tile_n: int
    pingpong: bool  # Each warpgroup takes every other tile; otherwise the two share each tile.
    cluster: int = 2
    walk: int = ROWS  # The axis along which a cluster's two tiles usually lie.
    swapped: bool = False  # The weights are the MMA's rows; `tile_m` still counts tokens.
    stages: int = MAX_STAGES  # At most.
    lends: bool = False  # A stage to each epilogue, for a tile whose stages leave no room to store through.

    @property
    def name(self) -> str:
        return f"{self.tile_m}x{self.tile_n}{'p' * self.pingpong}{'s' * self.swapped}"

    @property
    def atoms(self) -> int:
        """MMAs that a warpgroup stacks to cover its rows."""
        return self.tile_m // (ATOM if self.pingpong else 2 * ATOM)

    @property
    def accumulators(self) -> int:
        """Registers of each thread."""
        return self.atoms * self.tile_n // 2

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * LINE_BYTES


@dataclass(frozen=True)
class GemmPlan:
    kind: Kind
    a: Source
    b: Source
    pairing: Pairing
    epilogue: EpiloguePlan
    config: Config
    split: bool = False  # Each operand is the sum of a high and a low plane; all products but low x low are taken.

    @property
    def tile_columns(self) -> int:
        """Of the problem, which is half as wide as the accumulator when columns pair up."""
        return self.config.tile_n // (1 if self.pairing == "single" else 2)

    @property
    def tile_depth(self) -> int:
        return LINE_BYTES * 8 // BITS[self.a.dtype]

    @property
    def promotes(self) -> bool:
        """FP8 MMAs accumulate with too few bits, so each stage's sum is added to a second accumulator."""
        return self.a.dtype in FP8

    @property
    def copies(self) -> bool:
        """Whether a stage needs `cp.async` as well as TMA."""
        return self.a.gather or self.b.gather

    def first_b_row(self, column: Any) -> Any:
        return column * 2 if self.pairing == "runs" else column

    def accumulator_run(self, run: int, side: int) -> int:
        """Where in a tile's accumulator one side of the problem's run lies, counting in runs."""
        return {"single": run, "runs": 2 * run + side, "halves": side * self.config.tile_n // 64 + run}[self.pairing]

    # The rest lays out shared memory for the mainloops that load by TMA: stages, the epilogue's, then barriers.

    @property
    def scale_atoms(self) -> tuple[int, int]:
        """In a stage: across A and B together, and in depth."""
        return (
            (1 + self.config.tile_n // 128, self.tile_depth // (4 * self.a.scales.block)) if self.a.scales else (0, 0)
        )

    @property
    def scale_bytes(self) -> int:
        return self.scale_atoms[0] * self.scale_atoms[1] * ATOM_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.config.stage_bytes + round_up(self.scale_bytes, 1024)

    @property
    def bytes_per_stage(self) -> int:
        """With whatever else each stage needs."""
        return self.stage_bytes

    @cached_property
    def stages(self) -> int:
        return min(self._spare_bytes(self._staging(1)) // self.bytes_per_stage, self.config.stages)

    def _staging(self, stores: int) -> Staging:
        """A loop keeps the whole accumulator alive to its end, for which the largest leave no room."""
        rolled = self.epilogue.heavy and self.config.accumulators <= 128
        return Staging(_LOAD_DEPTH, stores, rolled, in_stage=self.config.lends)

    @property
    def staging(self) -> Staging:
        """Whatever the stages leave lets more stores drain behind the next tile's MMAs."""
        if self.config.lends:
            return self._staging(self.stage_bytes // (CONSUMER_WARPS * (self.epilogue.slot_bytes or _SLOT_BYTES)))
        options = map(self._staging, (4, 3, 2, 1))
        return next(s for s in options if self._spare_bytes(s) >= self.stages * self.bytes_per_stage)

    @property
    def epilogue_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def control_offset(self) -> int:
        return self.epilogue_offset + self.staging.total_bytes(self.epilogue, CONSUMER_WARPS)

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + CONTROL_BYTES

    def _spare_bytes(self, staging: Staging) -> int:
        return SHARED_BYTES - CONTROL_BYTES - staging.total_bytes(self.epilogue, CONSUMER_WARPS)

    def layout_objection(self) -> str | None:
        if self.tile_columns % RUN or self.config.tile_n > 256:
            return "the tile is not made of whole runs"
        if not self.b.depth_major and self.config.tile_n // (2 if self.pairing == "halves" else 1) % 64:
            return "an N-major operand comes in panels of 64 columns"
        return None

    def objection(self) -> str | None:
        """Why Hopper's mainloop cannot run this plan, if it cannot."""
        config = self.config
        if config.atoms < 1 or config.tile_m % ATOM:
            return "the tile is not made of whole MMAs"
        if config.lends and config.pingpong:
            return "only warpgroups that share a tile can borrow a stage"
        # Where columns pair up there are half as many runs, so a longer formula can be unrolled.
        unrolls = not self.epilogue.heavy or (self.pairing != "single" and self.epilogue.length <= 110)
        if config.accumulators * (1 + self.promotes) > (192 if unrolls else 128):
            return "the accumulator does not fit in registers"
        if self.stages - config.lends < 3:
            return "fewer than three stages are left in shared memory"
        return self.layout_objection()
