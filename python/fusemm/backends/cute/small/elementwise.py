"""Kernels without a product: a formula on its own, a fill, the second stage of sums, and expanding an operand."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ....formats.dtypes import BITS
from ....formats.layouts import ATOM_BYTES, COLUMNS, STRIDED, Atoms, Position
from ....program.steps import Kind
from ..core.kernel import Footprint, Geometry
from ..core.scheduler import Scheduler, read_end
from ..epilogue import fragments
from ..epilogue.driver import EpilogueDriver
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_float, loop, quotient, shared_base, when
from ..plan import ATOM, STRIP, EpiloguePlan, Scales, Staging

THREADS = 256


def global_thread() -> Scalar:
    return Int64(cute.arch.block_idx()[0]) * THREADS + Int64(isa.thread_index())


class Flat:
    """A kernel of `THREADS` threads a block that needs no preparation."""

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        return Geometry(args["blocks"], THREADS), {}


@dataclass(frozen=True)
class Elementwise:
    """The epilogue driver with no mainloop: quantises, expands and copies."""

    kind: Kind
    epilogue: EpiloguePlan
    staging: Staging

    footprint = Footprint(ATOM, 128, 128)
    WARPS = ATOM // STRIP

    @classmethod
    def within(cls, kind: Kind, epilogue: EpiloguePlan, shared_bytes: int) -> "Elementwise":
        """The one that keeps most loads in flight, of those that fit."""
        kernels = (cls(kind, plan, Staging(loads, stores=1)) for plan in epilogue.ever_smaller() for loads in (4, 2))
        return next(kernel for kernel in kernels if kernel.shared_bytes <= shared_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.staging.total_bytes(self.epilogue, self.WARPS)

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        return Geometry(args["blocks"], self.WARPS * isa.WARP, self.shared_bytes), {}

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        warp = isa.warp_index()
        driver = EpilogueDriver(
            self.epilogue, self.staging, args, shared_base(), warp, self.WARPS, self.footprint.columns
        )
        scheduler = Scheduler(self.kind, *self.footprint[:2], cluster=1, walk=COLUMNS, args=args)
        for tile in scheduler.tiles():
            driver.begin(tile, [0], warp * STRIP)(lambda atom, run, side: fragments.uniform(Float32(0)))


@dataclass(frozen=True)
class FillWords(Flat):
    from_last_end: bool

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        size, word, start = args["count"] * args["unit_bytes"], Int32(args["word"]), Int64(0)
        if self.from_last_end:
            units = read_end(args, Int32(args["groups"]) - 1, 0, Int32(args["count"]))
            start = (Int64(units) * args["unit_bytes"]) & -16
        for offset in loop(start + global_thread() * 16, size & -16, args["blocks"] * (THREADS * 16)):
            isa.store_vector(args["target"] + offset, [word] * 4)
        last = (size & -16) + global_thread()
        isa.store(args["target"] + last, word >> ((Int32(last) & 3) * 8), 8, last < size)


def _add_into(address: Scalar, total: Scalar, dtype: str) -> None:
    before = convert.decode(isa.load(address, BITS[dtype]), dtype)
    isa.store(address, convert.encode(before + total, dtype), BITS[dtype])


def _sum_in_order(first: Scalar, step: Scalar, count: Scalar) -> Scalar:
    """Of `count` float32 values `step` bytes apart, with eight loads in flight."""
    total = Var(0.0)
    for start in loop(0, count, 8):
        for word in [isa.load(first + Int64(start + i) * step, live=start + i < count) for i in range(8)]:
            total.set(total.get() + as_float(word))
    return total.get()


@dataclass(frozen=True)
class SumRows(Flat):
    """Adds partials (groups, slots, rows) to one number per row and group."""

    dtype: str
    ragged: bool

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        rows, slots = args["rows"], args["slots"]
        group = global_thread() // rows
        row = global_thread() - group * rows
        end = Int64(read_end(args, Int32(args["groups"]) - 1, 0, Int32(rows))) if self.ragged else rows
        with when((row < end) & (group < (1 if self.ragged else args["groups"]))):
            total = _sum_in_order(args["partials"] + (group * slots * rows + row) * 4, rows * 4, Int32(slots))
            offset = row * args["down"] + group * args["between"]
            _add_into(args["target"] + offset * (BITS[self.dtype] // 8), total, self.dtype)


@dataclass(frozen=True)
class SumColumns(Flat):
    """Adds each group's rows of partials, one per strip, to one number per column and group."""

    dtype: str
    ragged: bool

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        width, rows = args["width"], Int32(args["rows"])
        group = global_thread() // width
        column = global_thread() - group * width
        with when(group < args["groups"]):
            start, end = Int32(0), rows
            if self.ragged:
                start = read_end(args, Int32(group) - 1, 0, rows)
                end = read_end(args, Int32(group), start, rows)
            first = (Int64(start >> 4) + group) * width + group * args["partials_between"] + column
            total = _sum_in_order(args["partials"] + first * 4, width * 4, (end - start + 15) >> 4)
            offset = column * args["across"] + group * args["between"]
            _add_into(args["target"] + offset * (BITS[self.dtype] // 8), total, self.dtype)


@dataclass(frozen=True)
class ExpandRows(Flat):
    """A block-scaled operand as 16 bits, eight elements a thread. `Elementwise` would take several trips to memory."""

    dtype: str
    scales: Scales
    wanted: str
    shuffled: bool

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        line = quotient(Int32(global_thread()), args["pieces"])
        group, column = quotient(line, args["rows"]), (Int32(global_thread()) - line * Int32(args["pieces"])) * 8
        at = Position(*map(Int64, (line - group * Int32(args["rows"]), column, group, 0, 0)))
        with when(group < Int32(args["groups"])):
            bits, strides = BITS[self.dtype], (args["scales.down"], ATOM_BYTES, args["scales.between"])
            code = isa.load(args["scales"] + Atoms((1, self.scales.block)).offset(at, strides), 8)
            source = args["values"] + (STRIDED.offset(at, (args["down"], 1, args["between"])) * bits >> 3)
            if self.shuffled:
                codes = [(word >> (column & 8) * 2) & 0xFFFF for word in isa.load_vector(source & -16)]
            else:
                words = [isa.load(source + 4 * word) for word in range(bits // 4)]
                codes = [(word >> shift) & (4**bits - 1) for word in words for shift in range(0, 32, 2 * bits)]
            scale, pairs = convert.decode(code, self.scales.dtype), (convert.decode_pair(x, self.dtype) for x in codes)
            results = [convert.encode_pair(low * scale, high * scale, self.wanted) for low, high in pairs]
            isa.store_vector(args["target"] + global_thread() * 16, results)
