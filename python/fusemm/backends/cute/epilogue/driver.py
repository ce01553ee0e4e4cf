"""Runs a formula over a tile. It is handed a way to fetch the accumulator, and knows no mainloop.

Each warp works alone, patch by patch, in shared memory of its own. Its loads start before the mainloop and stay a few
patches ahead.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32

from ....formats.layouts import COLUMNS, ROWS
from ....formula.record import RUN, Part, Sink
from ..core.scheduler import Tile
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, branches, least, loop, ptx, quotient, remainder, select, when
from ..plan import EXCHANGE_BYTES, STRIP, EpiloguePlan, Staging
from . import fragments
from .fragments import COLUMN_STEPS, ROW_STEPS, Fragment, lane_column, lane_row
from .loads import CopiedLoads, TmaLoads
from .tensor_io import Patch, TensorIO, patch_box

Fetch = Callable[[int, int, int], Fragment]  # (atom, run, side) of the accumulator.


class _PatchOperations(fragments.Arithmetic):
    """The instructions of a formula that depend on where the patch is."""

    def __init__(
        self,
        driver: "EpilogueDriver",
        tensors: Mapping[str, TensorIO],
        patch: Patch,
        loaded: Mapping[tuple[str, Part], Fragment],
        accumulator: Callable[[int], Fragment],
    ) -> None:
        super().__init__(driver.exchange, driver.warp)
        self._args, self._tensors, self._patch, self._loaded = driver.args, tensors, patch, loaded
        self.accumulator, self._mixes_rows = accumulator, driver.plan.mixes_rows

    def scalar(self, name: str) -> Fragment:
        return fragments.uniform(self._args[f"scalar.{name}"])

    def load(self, detail: tuple[str, Part]) -> Fragment:
        if detail in self._loaded:
            return self._loaded[detail]
        return self._tensors[detail[0]].load_elements(detail[1], self._patch)

    def live(self, part: Part) -> Fragment:
        patch, columns = self._patch, Int32(self._args["columns"])
        first = part.column(patch.column, columns) + lane_column()
        limit = part.limit(columns if part.pairing == "single" else 2 * columns)
        rows = fragments.build((2, 1), lambda r, c: patch.row + lane_row() + ROW_STEPS[r] < patch.tile.row_end)
        inside = fragments.build((1, 8), lambda r, c: first + COLUMN_STEPS[c] < limit)
        return self.both(rows, inside) if self._mixes_rows else inside

    def row_in_group(self) -> Fragment:
        first = self._patch.row - self._patch.tile.group_start + lane_row()
        return fragments.build((2, 1), lambda r, c: Float32(first + ROW_STEPS[r]))

    def column_phase(self, period: int) -> Fragment:
        run = self._patch.column >> 5
        return fragments.uniform(Float32(run - quotient(run, period) * period))


class EpilogueDriver:
    def __init__(
        self,
        plan: EpiloguePlan,
        staging: Staging,
        args: Mapping[str, Any],
        shared: Scalar,
        warp: Scalar,
        warps: int,
        tile_columns: int,
    ) -> None:
        self.plan, self.staging, self.args, self.warp, self.tile_columns = plan, staging, args, warp, tile_columns
        self.store_memory, self.exchange = shared, shared + warps * staging.warp_bytes(plan)
        load_slots = self.exchange - (warps - warp) * staging.loads * plan.load_bytes
        self.loads = CopiedLoads(plan, load_slots, staging.loads) if plan.staged_loads else None
        if plan.staged_loads and all(f"{name}.load" in args for name, _ in plan.staged_loads):
            arrivals = self.exchange + warps * EXCHANGE_BYTES * plan.exchanges + warp * staging.loads * 8
            self.loads = TmaLoads(plan, load_slots, staging.loads, arrivals, args)
        self.uses_tma = any(f"{sink.tensor}.store" in args for sink in plan.staged_stores)

    def begin(self, tile: Tile, atom_rows: Sequence[Scalar], strip_row: Scalar) -> Callable[[Fetch], None]:
        """Starts the tile's loads. The warp's strips lie `strip_row` into each atom. Returns the rest of the work."""
        return _TileEpilogue(self, tile, atom_rows, strip_row).finish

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
    def __init__(self, driver: EpilogueDriver, tile: Tile, atom_rows: Sequence[Scalar], strip_row: Scalar) -> None:
        self.driver, self.plan, self.tile, self.atom_rows = driver, driver.plan, tile, atom_rows
        self.tensors = {name: TensorIO(name, access, driver.args, tile) for name, access in self.plan.tensors}
        self.runs, self.strip_row = driver.tile_columns // RUN, strip_row
        early = [
            (name, part) for name, part in self.plan.formula.details("load") if not self.plan.access[name].by_column
        ]
        self.per_row = [
            {
                (name, part): self.tensors[name].load_elements(part, self._patch(atom * self.runs))
                for name, part in early
            }
            for atom in range(len(atom_rows))
        ]
        for number in range(driver.staging.loads):
            self._request(number)

    def _patch(self, number: Scalar) -> Patch:
        """Patches are numbered along each strip in turn. Those past the last have no rows."""
        row, run = self.tile.row_end, number
        for atom in reversed(range(len(self.atom_rows))):
            inside = number < (atom + 1) * self.runs
            row = select(inside, self.tile.row + self.atom_rows[atom] + self.strip_row, row)
            run = select(inside, number - atom * self.runs, run)
        return Patch(self.tile, row, self.tile.column + run * RUN)

    def finish(self, fetch: Fetch) -> None:
        self.driver.await_slots()  # They restart with each tile.
        for atom, row in enumerate(self.atom_rows):
            with when(self.tile.row + row < self.tile.row_end):
                self._run_strip(atom, fetch)

    def _fetch_at_run_time(self, fetch: Fetch, atom: int, run: Scalar, side: int) -> Fragment:
        """Registers have no run-time index, so each run is a branch that copies its own."""
        cells = fragments.each(Var, fetch(atom, 0, side))
        for candidate in range(1, self.runs):
            with when(run == candidate):
                fragments.each(Var.set, cells, fetch(atom, candidate, side))
        return fragments.each(Var.get, cells)

    def _run_strip(self, atom: int, fetch: Fetch) -> None:
        rolled, first = self.driver.staging.rolled, self._patch(atom * self.runs)
        totals = {sink: (Var(0.0), Var(0.0)) for sink in self.plan.formula.sinks if sink.kind in ("row_sum", "max")}
        for run in loop(0, self.runs) if rolled else range(self.runs):
            number, patch = atom * self.runs + run, first._replace(column=first.column + run * RUN)
            accumulator = partial(self._fetch_at_run_time, fetch, atom, run) if rolled else partial(fetch, atom, run)
            loaded, batches = self.per_row[atom] | self._receive(number), self.plan.store_batches
            operations = _PatchOperations(self.driver, self.tensors, patch, loaded, accumulator)
            words, unstaged = {}, {}
            for sink, values in self.plan.formula.evaluate(operations):
                if sink in totals:
                    combine = fragments.larger if sink.kind == "max" else operator.add
                    for total, row in zip(totals[sink], fragments.full(values), strict=True):
                        total.set(combine(total.get(), fragments.fold(row, combine)))
                elif sink.kind == "column_sum":
                    unstaged[sink] = fragments.reduce_blocks(values, operator.add, ROWS, STRIP)
                elif sink in self.plan.staged_stores:
                    words[sink] = self.tensors[sink.tensor].encode_panel(values)
                    if rolled:  # Packed here and now, it takes fewer registers while the rest is worked out.
                        words[sink] = ptx("", update=words[sink])
                else:
                    unstaged[sink] = values
            for index, batch in enumerate(batches):
                self._store_batch(patch, number * len(batches) + index, batch, words)
            for sink, values in unstaged.items():  # Last, or the batches' fence would wait for them to reach memory.
                if sink.kind == "column_sum":
                    self._store_column_sums(sink, patch, values)
                else:
                    self.tensors[sink.tensor].store_elements(sink.part, patch, values)
        for sink, rows in totals.items():
            self._store_total(sink, first, [total.get() for total in rows])

    def _request(self, number: Scalar) -> None:
        if self.driver.loads:
            patch, exists = self._patch(number), number < len(self.atom_rows) * self.runs
            self.driver.loads.request(
                self.tensors, number, patch, (patch.row - self.strip_row < self.tile.row_end) & exists
            )

    def _receive(self, number: Scalar) -> dict[tuple[str, Part], Fragment]:
        if not self.driver.loads:
            return {}
        loaded = self.driver.loads.receive(self.tensors, number)
        self._request(number + self.driver.loads.depth)
        return loaded

    def _store_batch(
        self, patch: Patch, number: Scalar, batch: Mapping[Sink, int], words: Mapping[Sink, list[Scalar]]
    ) -> None:
        driver, slots = self.driver, self.driver.staging.stores
        slot = driver.slots_of(driver.warp) + remainder(number, slots) * self.plan.slot_bytes
        # TMA clips at a tensor's edge only, so a patch that crosses a group's or a half's edge is stored by hand.
        whole = (patch.row + STRIP <= self.tile.row_end) & (patch.column + RUN <= Int32(driver.args["columns"]))
        for by_tma in branches(whole) if driver.uses_tma else [False]:
            if driver.uses_tma:  # Inside the branch, or the compiler would wait first and compute afterwards.
                ptx(f"cp.async.bulk.wait_group.read {slots - 1};")
            isa.sync_warp()
            for sink, offset in batch.items():
                self.tensors[sink.tensor].write_panel(slot + offset, words[sink])
            if by_tma:
                ptx("fence.proxy.async.shared::cta;")
            isa.sync_warp()
            for sink, offset in batch.items():
                if by_tma and f"{sink.tensor}.store" in driver.args:
                    self._store_by_tma(sink, patch, slot + offset)
                else:
                    self.tensors[sink.tensor].flush_panel(sink.part, patch, slot + offset)
        if driver.uses_tma:
            ptx("cp.async.bulk.commit_group;")

    def _store_by_tma(self, sink: Sink, patch: Patch, panel: Scalar) -> None:
        args, tensor = self.driver.args, self.tensors[sink.tensor]
        group = least(self.tile.group, Int32(args[f"{sink.tensor}.groups"]) - 1)
        with when(isa.elected()):
            corner = (tensor.first_column(sink.part, patch), patch.row, group)
            patch_box("store", tensor.bits).copy(args[f"{sink.tensor}.store"], corner, panel)

    def _store_total(self, sink: Sink, patch: Patch, rows: list[Scalar]) -> None:
        tensor = self.tensors[sink.tensor]
        if sink.kind == "max":
            isa.raise_maximum(tensor.address(0, sink.part.side), fragments.larger(*rows))
            return
        # One partial per column of tiles; `small_kernels.SumRows` adds them in order.
        slot = quotient(patch.column, self.driver.tile_columns)
        total = fragments.PerBlock(fragments.across_lanes(rows, operator.add, COLUMNS), COLUMNS, RUN)
        row, column = patch.row + total.corner[ROWS], total.corner[COLUMNS]
        isa.store(tensor.address(row, slot), as_bits(total.value), live=(row < self.tile.row_end) & (column == 0))

    def _store_column_sums(self, sink: Sink, patch: Patch, sums: fragments.PerBlock) -> None:
        """One row of partials per strip, for `small_kernels.SumColumns`. Each group's start one further on."""
        tensor, part, slot = self.tensors[sink.tensor], sink.part, (patch.row >> 4) + self.tile.group
        column = tensor.first_column(part, patch) + sums.corner[COLUMNS]
        live = (patch.row < self.tile.row_end) & (column < part.limit(tensor.width))
        isa.store(tensor.address(slot, column), as_bits(sums.value), live=live)
