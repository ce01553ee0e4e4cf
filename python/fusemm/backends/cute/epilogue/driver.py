"""Runs a formula over a tile. It is handed a way to fetch the accumulator, and knows no mainloop.

Each warp works alone, subtile by subtile, in shared memory of its own. Its loads start before the mainloop and stay a
few subtiles ahead.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cutlass import Float32, Int32

from ....formats.layouts import COLUMNS, ROWS
from ....formula.record import RUN, Part, Sink
from ..core.arguments import TileArgs
from ..core.barriers import BARRIER_BYTES
from ..core.constants import STRIP
from ..core.scheduler import Tile
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, branches, least, loop, ptx, quotient, remainder, select, when
from . import fragments
from .fp8_results import Fp8Results
from .fragments import COLUMN_STEPS, ROW_STEPS, Fragment, lane_column, lane_row
from .loads import CopiedLoads, Loaded, TmaLoads
from .plan import EXCHANGE_BYTES, EpiloguePlan, Staging
from .tensor_io import Subtile, TensorIO, subtile_box

Fetch = Callable[[int, int, int], Fragment]  # (MMA, run, side) of the accumulator.


class _Results(NamedTuple):
    """What a subtile has yet to store."""

    subtile: Subtile
    words: dict[Sink, list[Scalar]]  # Of the sinks that go through shared memory.
    unstaged: dict[Sink, Fragment]


class _SubtileOperations(fragments.Arithmetic):
    """The instructions of a formula that depend on where the subtile is."""

    def __init__(
        self,
        driver: "EpilogueDriver",
        tensors: Mapping[str, TensorIO],
        subtile: Subtile,
        loaded: Mapping[tuple[str, Part], Fragment],
        accumulator: Callable[[int], Fragment],
    ) -> None:
        super().__init__(driver.exchange, driver.warp)
        self._args = driver.args
        self._tensors = tensors
        self._subtile = subtile
        self._loaded = loaded
        self.accumulator = accumulator
        self._mixes_rows = driver.plan.mixes_rows

    def scalar(self, name: str) -> Fragment:
        return fragments.uniform(self._args.scalar[name])

    def load(self, detail: tuple[str, Part]) -> Fragment:
        if detail in self._loaded:
            return self._loaded[detail]
        return self._tensors[detail[0]].load_elements(detail[1], self._subtile)

    def live(self, part: Part) -> Fragment:
        subtile = self._subtile
        columns = Int32(self._args.problem.columns)
        first = part.column(subtile.column, columns) + lane_column()
        limit = part.limit(columns if part.pairing == "single" else 2 * columns)
        rows = fragments.build((2, 1), lambda r, c: subtile.row + lane_row() + ROW_STEPS[r] < subtile.tile.row_end)
        inside = fragments.build((1, 8), lambda r, c: first + COLUMN_STEPS[c] < limit)
        return self.both(rows, inside) if self._mixes_rows else inside

    def row_in_group(self) -> Fragment:
        first = self._subtile.row - self._subtile.tile.group_start + lane_row()
        return fragments.build((2, 1), lambda r, c: Float32(first + ROW_STEPS[r]))

    def column_phase(self, period: int) -> Fragment:
        run = self._subtile.column >> 5
        return fragments.uniform(Float32(run - quotient(run, period) * period))


class EpilogueDriver:
    """For one warp. `shared` holds all warps' store slots, then their load slots, exchanges and barriers."""

    def __init__(
        self,
        plan: EpiloguePlan,
        staging: Staging,
        args: TileArgs,
        shared: Scalar,
        warp: Scalar,
        warps: int,
        tile_columns: int,
    ) -> None:
        self.plan = plan
        self.staging = staging
        self.args = args
        self.warp = warp
        self.tile_columns = tile_columns
        self.store_memory = shared
        self.exchange = shared + warps * staging.warp_bytes(plan)
        load_slots = self.exchange - (warps - warp) * staging.loads * plan.load_bytes
        self.loads = CopiedLoads(plan, load_slots, staging.loads) if plan.staged_loads else None
        if plan.staged_loads and all(("load", name) in args.maps for name, _ in plan.staged_loads):
            exchange_bytes = warps * EXCHANGE_BYTES if plan.exchanges else 0
            arrivals = self.exchange + exchange_bytes + warp * staging.loads * BARRIER_BYTES
            self.loads = TmaLoads(plan, load_slots, staging.loads, arrivals, args)
        self.uses_tma = any(("store", sink.tensor) in args.maps for sink in plan.staged_stores)

    def begin(self, tile: Tile, mma_rows: Sequence[Scalar], strip_row: Scalar) -> Callable[[Fetch], None]:
        """Starts the tile's loads. The warp's strips lie `strip_row` below `mma_rows`. Returns the rest of the work."""
        return _TileEpilogue(self, tile, mma_rows, strip_row).finish

    def slots_of(self, warp: Scalar) -> Scalar:
        """A mainloop that lends the memory sets `store_memory` for each tile."""
        return self.store_memory + warp * self.staging.store_bytes(self.plan)

    def await_slots(self, wanted: Scalar = True) -> None:
        """Until this warp's stores have left them."""
        if self.uses_tma:
            ptx(isa.guarded("cp.async.bulk.wait_group.read 0;", 0), wanted)

    def close(self) -> None:
        if self.uses_tma:
            ptx("cp.async.bulk.wait_group 0;")


class _TileEpilogue:
    """One warp's work on one tile."""

    def __init__(self, driver: EpilogueDriver, tile: Tile, mma_rows: Sequence[Scalar], strip_row: Scalar) -> None:
        self.driver = driver
        self.plan = driver.plan
        self.tile = tile
        self.mma_rows = mma_rows
        self.tensors = {name: TensorIO(name, access, driver.args, tile) for name, access in self.plan.tensors}
        self.runs = driver.tile_columns // RUN
        self.strip_row = strip_row
        self.per_row = [self._load_per_row(mma) for mma in range(len(mma_rows))]
        self._prefetch_columns()
        if self.plan.fp8_sinks:
            values, scales = self.plan.fp8_sinks
            assert values.through
            self.fp8_results = Fp8Results(self.tensors[values.tensor], self.tensors[scales.tensor], values.through)
        for number in range(driver.staging.loads):
            self._request(number)

    def _load_per_row(self, mma: int) -> Loaded:
        """Inputs that are the same in every column are read once a strip, before the mainloop."""
        loads = [
            (name, part) for name, part in self.plan.formula.details("load") if not self.plan.access[name].by_column
        ]
        return {
            (name, part): self.tensors[name].load_elements(part, self._subtile(mma * self.runs)) for name, part in loads
        }

    def _prefetch_columns(self) -> None:
        """Inputs such as a bias are read run by run, and each run would otherwise wait for a trip to L2 or further."""
        for name, part in self.plan.formula.details("load"):
            access = self.plan.access[name]
            if access.by_column and not access.by_row:
                first = Subtile(self.tile, self.tile.row, self.tile.column)
                self.tensors[name].prefetch_runs(part, first, self.runs)

    def _subtile(self, number: Scalar) -> Subtile:
        """Subtiles are numbered along each strip in turn. Those past the last have no rows."""
        row = self.tile.row_end
        run = number
        for mma in reversed(range(len(self.mma_rows))):
            inside = number < (mma + 1) * self.runs
            row = select(inside, self.tile.row + self.mma_rows[mma] + self.strip_row, row)
            run = select(inside, number - mma * self.runs, run)
        return Subtile(self.tile, row, self.tile.column + run * RUN)

    def _load_per_column(self) -> dict[tuple[str, Part], list[Scalar]]:
        """For each run, one number in each lane. All are read at once, since a load cannot pass a run's stores."""
        loads = [(name, part) for name, part in self.plan.formula.details("load") if self.tensors[name].is_one_row]
        runs = [Subtile(self.tile, self.tile.row, self.tile.column + run * RUN) for run in range(self.runs)]
        return {(name, part): [self.tensors[name].load_lanes(part, run) for run in runs] for name, part in loads}

    def finish(self, fetch: Fetch) -> None:
        self.per_column = {} if self.driver.staging.rolled else self._load_per_column()
        self.driver.await_slots()  # They restart with each tile.
        for mma, row in enumerate(self.mma_rows):
            with when(self.tile.row + row < self.tile.row_end):
                self._run_strip(mma, fetch)

    def _fetch_at_run_time(self, fetch: Fetch, mma: int, run: Scalar, side: int) -> Fragment:
        """Registers have no run-time index, so each run is a branch that copies its own."""
        cells = fragments.each(Var, fetch(mma, 0, side))
        for candidate in range(1, self.runs):
            with when(run == candidate):
                fragments.each(Var.set, cells, fetch(mma, candidate, side))
        return fragments.each(Var.get, cells)

    def _run_strip(self, mma: int, fetch: Fetch) -> None:
        staging = self.driver.staging
        first = self._subtile(mma * self.runs)
        totals = {sink: (Var(0.0), Var(0.0)) for sink in self.plan.formula.sinks if sink.kind in ("row_sum", "max")}
        fetch_run = partial(self._fetch_at_run_time, fetch) if staging.rolled else fetch

        def evaluate(run: Scalar) -> _Results:
            subtile = first._replace(column=first.column + run * RUN)
            loaded = self.per_row[mma] | self._receive(mma * self.runs + run)
            loaded |= {key: fragments.from_lanes(runs[run]) for key, runs in self.per_column.items()}
            accumulator = partial(fetch_run, mma, run)
            return self._evaluate(
                subtile, _SubtileOperations(self.driver, self.tensors, subtile, loaded, accumulator), totals
            )

        for turn in loop(0, self.runs) if staging.rolled else range(self.runs // staging.together):
            results = [evaluate(turn * staging.together + further) for further in range(staging.together)]
            self._store(results, mma * self.runs // staging.together + turn)
        for sink, rows in totals.items():
            self._store_total(sink, first, [total.get() for total in rows])

    def _evaluate(
        self, subtile: Subtile, operations: _SubtileOperations, totals: Mapping[Sink, Sequence[Var]]
    ) -> _Results:
        """`totals` holds the running sums and maxima of a lane's two rows."""
        words = {}
        unstaged = {}
        for sink, values in self.plan.formula.evaluate(operations):
            if sink in totals:
                combine = convert.larger if sink.kind == "max" else operator.add
                for total, row in zip(totals[sink], fragments.full(values), strict=True):
                    total.set(combine(total.get(), fragments.fold(row, combine)))
            elif sink.kind == "column_sum":
                unstaged[sink] = fragments.reduce_blocks(values, operator.add, ROWS, STRIP)
            elif sink in self.plan.staged_stores:
                words[sink] = self.tensors[sink.tensor].encode_panel(values)
                if self.driver.staging.rolled:  # Packed at once, it takes fewer registers while the rest is worked out.
                    words[sink] = ptx("", update=words[sink])
            elif sink.kind != "fp8_scales":
                unstaged[sink] = values
        return _Results(subtile, words, unstaged)

    def _store(self, results: Sequence[_Results], turn: Scalar) -> None:
        batches = self.plan.store_batches
        for index, batch in enumerate(batches):
            self._store_batch(results, turn * len(batches) + index, batch)
        for subtile, _, unstaged in results:  # Last, or the batches' fence would wait for them to reach memory.
            for sink, values in unstaged.items():
                if sink.kind == "column_sum":
                    self._store_column_sums(sink, subtile, values)
                elif sink.kind == "fp8_values":
                    self.fp8_results.add(subtile, values)
                else:
                    self.tensors[sink.tensor].store_elements(sink.part, subtile, values)

    def _request(self, number: Scalar) -> None:
        if self.driver.loads:
            subtile = self._subtile(number)
            exists = number < len(self.mma_rows) * self.runs
            has_rows = subtile.row - self.strip_row < self.tile.row_end
            self.driver.loads.request(self.tensors, number, subtile, has_rows & exists)

    def _receive(self, number: Scalar) -> Loaded:
        if not self.driver.loads:
            return {}
        loaded = self.driver.loads.receive(self.tensors, number)
        self._request(number + self.driver.loads.depth)
        return loaded

    def _store_batch(self, results: Sequence[_Results], number: Scalar, batch: Mapping[Sink, int]) -> None:
        """Adjacent subtiles share each panel, and take a slot each."""
        driver = self.driver
        runs = len(results)
        first = results[0].subtile
        in_flight = driver.staging.stores // runs
        slot = driver.slots_of(driver.warp) + remainder(number, in_flight) * runs * self.plan.slot_bytes
        panels = {sink: slot + runs * offset for sink, offset in batch.items()}
        # TMA clips at a tensor's edge only, so a subtile that crosses a group's or a half's edge is stored by hand.
        whole = (first.row + STRIP <= self.tile.row_end) & (
            first.column + runs * RUN <= Int32(driver.args.problem.columns)
        )
        for by_tma in branches(whole) if driver.uses_tma else [False]:
            if driver.uses_tma:  # Inside the branch, or the compiler would wait first and compute afterwards.
                ptx(f"cp.async.bulk.wait_group.read {in_flight - 1};")
            isa.sync_warp()
            for sink, panel in panels.items():
                self.tensors[sink.tensor].write_panel(panel, [result.words[sink] for result in results])
            if by_tma:
                ptx("fence.proxy.async.shared::cta;")
            isa.sync_warp()
            for sink, panel in panels.items():
                if by_tma and ("store", sink.tensor) in driver.args.maps:
                    self._store_by_tma(sink, first, panel)
                else:
                    self.tensors[sink.tensor].flush_panel(sink.part, first, panel, runs)
        if driver.uses_tma:
            ptx("cp.async.bulk.commit_group;")

    def _store_by_tma(self, sink: Sink, subtile: Subtile, panel: Scalar) -> None:
        args = self.driver.args
        tensor = self.tensors[sink.tensor]
        group = least(self.tile.group, Int32(args.tensors[sink.tensor].groups) - 1)
        with when(isa.elected()):
            corner = (tensor.first_column(sink.part, subtile), subtile.row, group)
            box = subtile_box("store", tensor.bits, self.driver.staging.together)
            box.copy(args.maps["store", sink.tensor], corner, panel)

    def _store_total(self, sink: Sink, subtile: Subtile, rows: list[Scalar]) -> None:
        tensor = self.tensors[sink.tensor]
        if sink.kind == "max":
            isa.raise_maximum(tensor.address(0, sink.part.side), convert.larger(*rows))
            return
        # One partial per column of tiles; `small.sums.SumRows` adds them in order.
        slot = quotient(subtile.column, self.driver.tile_columns)
        total = fragments.PerBlock(fragments.across_lanes(rows, operator.add, COLUMNS), COLUMNS, RUN)
        row = subtile.row + total.corner[ROWS]
        column = total.corner[COLUMNS]
        isa.store(tensor.address(row, slot), as_bits(total.value), live=(row < self.tile.row_end) & (column == 0))

    def _store_column_sums(self, sink: Sink, subtile: Subtile, sums: fragments.PerBlock) -> None:
        """One row of partials per strip, for `small.sums.SumColumns`. Each group's start one further on."""
        tensor = self.tensors[sink.tensor]
        part = sink.part
        slot = (subtile.row >> 4) + self.tile.group
        column = tensor.first_column(part, subtile) + sums.corner[COLUMNS]
        live = (subtile.row < self.tile.row_end) & (column < part.limit(tensor.width))
        isa.store(tensor.address(slot, column), as_bits(sums.value), live=live)
