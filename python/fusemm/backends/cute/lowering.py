"""Turns a program's steps into kernel launches, splitting each into what is compiled and what is passed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...engine.program import Combine, Custom, Fill, Operand, Problem, Route, Step, Tiles, View
from ...formats.dtypes import BF16, BITS, F32, HALF, byte_size
from ...formats.layouts import COLUMNS, ROWS, STRIDED, GroupTransposed, ceil_div, round_up
from ...formula.record import Formula, Part, Sink
from ...formula.values import leaf, round_to
from . import config, mainloops
from .kernel import Baseline, Kernel, SelfLaunching
from .mainloops import Gemm
from .plan import STRIP, Access, Config, EpiloguePlan, GemmPlan, Scales, Source
from .portable import PortableGemm
from .routing import CombineRows, SortChoices
from .small_kernels import THREADS, Elementwise, FillWords, SumColumns, SumRows
from .targets import PORTABLE, Target


@dataclass
class Launch:
    kernel: Kernel
    buffers: dict[str, str]  # Argument name to buffer name.
    writes: set[str]  # Of those buffers, the ones that change, or whose addresses lead to memory that does.
    sizes: dict[str, int]
    scalars: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def signature(self) -> tuple[Kernel, tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
        """All that the compiled code depends on, besides the architecture."""
        return self.kernel, tuple(self.buffers), tuple(self.sizes), tuple(f"scalar.{name}" for name in self.scalars)


class Lowering:
    """The launches of some steps, and the bytes of each scratch buffer that they add.

    `rank` takes the kernel that far down each product's list, rather than its best; that is for compiling ahead.
    """

    def __init__(self, steps: Iterable[Step], target: Target, idle_clusters: int = 0, rank: int = 0) -> None:
        self.target, self._idle_clusters, self._rank = target, idle_clusters, rank
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}
        for step in steps:
            if isinstance(step, Fill):
                self._fill(step)
            elif isinstance(step, Custom):
                buffers = {f"{name}.address": name for name in step.arrays}
                self.launches.append(Launch(step.kernel, buffers, set(step.outputs), step.sizes, step.scalars))
            elif isinstance(step, Route):
                self._route(step)
            elif isinstance(step, Combine):
                self._combine(step)
            else:
                self._tiles(step)
        for launch in self.launches:
            ours = not isinstance(launch.kernel, SelfLaunching)
            if (ours and target.mainloop == PORTABLE) or isinstance(launch.kernel, PortableGemm):
                launch.kernel = Baseline(launch.kernel)

    def _new_scratch(self, dtype: str, count: int) -> str:
        name = f"scratch.{len(self.scratch)}"
        self.scratch[name] = max(byte_size(dtype, count), 16)
        return name

    def _flat(
        self, kernel: Kernel, threads: int, buffers: Mapping[str, str | None], writes: set[str], **sizes: int
    ) -> None:
        if threads:
            given = {name: buffer for name, buffer in buffers.items() if buffer}
            self.launches.append(Launch(kernel, given, writes, sizes | {"blocks": ceil_div(threads, THREADS)}))

    def _fill(self, step: Fill) -> None:
        threads = min(ceil_div(step.count * step.unit_bytes, 16), 4 * self.target.sm_count * THREADS)
        self._flat(
            FillWords(step.ends is not None),
            threads,
            {"target": step.buffer, "ends": step.ends},
            {step.buffer},
            count=step.count,
            unit_bytes=step.unit_bytes,
            word=step.word,
            groups=step.groups,
            has_start=0,
        )

    def _route(self, step: Route) -> None:
        results = {name: getattr(step, name) for name in ("ends", "sources", "sorted_weights", "places")}
        tokens, top_k, _ = step.ids.shape
        sizes = {"choices": tokens * top_k, "top_k": top_k, "experts": step.experts}
        for name, view in (("ids", step.ids), ("weights", step.weights)):
            sizes |= {f"{name}.down": view.strides[0], f"{name}.across": view.strides[1]}
        compact = tokens == 1 or step.ids.strides[0] == top_k
        kernel = SortChoices(step.ids.dtype, step.weights.dtype, compact and (top_k == 1 or step.ids.strides[1] == 1))
        buffers = {"ids": step.ids.buffer, "weights": step.weights.buffer}
        self.launches.append(Launch(kernel, buffers | results, set(results.values()), sizes))

    def _combine(self, step: Combine) -> None:
        source, target, (rows, width, _) = step.source, step.target, step.target.shape
        vectors = source.dtype == target.dtype and width * BITS[target.dtype] % 128 == 0
        kernel = CombineRows(source.dtype, target.dtype, 128 // BITS[target.dtype] if vectors else 1)
        buffers = {"source": source.buffer, "places": step.places, "target": target.buffer}
        pieces = width // kernel.elements
        self._flat(kernel, rows * pieces, buffers, {target.buffer}, rows=rows, pieces=pieces, count=step.count)

    def _tiles(self, step: Tiles) -> None:
        problem = step.problem
        if not (problem.rows and problem.columns and problem.groups):
            return
        buffers: dict[str, str] = {}
        sizes = {"rows": problem.rows, "columns": problem.columns, "reach": step.reach, "groups": problem.groups}
        sums = {sink.tensor: sink for sink in step.formula.sinks if sink.kind in ("row_sum", "column_sum")}
        views = {name: step.views[name] for name in step.formula.tensors()}
        accesses = {name: _PARTIALS if name in sums else _access(step, name, view) for name, view in views.items()}
        epilogue = EpiloguePlan(step.formula, tuple(accesses.items()))
        kernel: Gemm | Elementwise
        if step.a and step.b:
            kernel, problem = self._gemm(step, step.a, step.b, epilogue, buffers, sizes)
            tile = kernel.footprint
            available = max(self.target.sm_count // tile.blocks - self._idle_clusters, 1)
            sizes["band"] = config.band_size(
                tile.rows if kernel.plan.config.walk == ROWS else kernel.plan.config.tile_n
            )
        else:
            kernel, tile = Elementwise(problem.kind, epilogue), Elementwise.footprint
            available, sizes["band"] = 16 * self.target.sm_count, 64
        sizes |= {"depth": problem.depth, "has_start": int(problem.has_start)}
        work = config.tile_bound(problem, step.reach, tile.rows, tile.columns, tile.tiles)
        sizes["blocks"] = tile.blocks * min(available, work)
        if problem.ends:
            buffers["ends"] = problem.ends
        for name, sink in sums.items():
            slots = round_up(step.reach, tile.columns) // tile.epilogue_columns
            views[name] = self._partials(sink, problem, views[name], slots)
        for name, view in views.items():
            buffers[f"{name}.address"] = view.buffer
            sizes |= {f"{name}.{axis}": n for axis, n in zip(("down", "across", "between"), view.strides, strict=True)}
            sizes |= {f"{name}.width": view.shape[1], f"{name}.groups": view.shape[2] if view.strides[2] else 1}
        writes = {views[sink.tensor].buffer for sink in step.formula.sinks}
        scalars = {name: step.scalars[name] for name in step.formula.details("scalar")}
        self.launches.append(Launch(kernel, buffers, writes, sizes, scalars))
        for name, sink in sums.items():
            self._add_partials(sink, problem, views[name], step.views[name])

    def _gemm(
        self,
        step: Tiles,
        a: Operand,
        b: Operand,
        epilogue: EpiloguePlan,
        buffers: dict[str, str],
        sizes: dict[str, int],
    ) -> tuple[Gemm, Problem]:
        problem = step.problem
        if not problem.depth:  # TMA has no empty tensors, so multiply a few zeros.
            zeros = View(self._new_scratch(BF16, 8), BF16, (1, 8, 1), (8, 1, 0))
            self._fill(Fill(zeros.buffer, 1, 16))
            a = b = Operand(zeros)
            problem = problem._replace(depth=8)
            if problem.kind == "ragged_depth":
                problem = problem._replace(kind="dense", ends=None)
        # TMA boxes start on 16-byte boundaries, so an axis that is cut anywhere cannot be the contiguous one.
        cut = {"a": problem.kind == "ragged_rows", "b": step.pairing == "halves" and problem.columns % 8 != 0}
        step, mainloop = replace(step, problem=problem), mainloops.mainloop_for(a, b, self.target)
        native = mainloops.has_native_scales(step, a, b, mainloop)
        dtype, split = mainloops.operand_dtype(step, a, mainloop)
        sources = []
        for name, operand in (("a", a), ("b", b)):
            planes, axis, scales = [operand.values], COLUMNS, None
            if native and operand.scales:
                scales = Scales(operand.scales.dtype, operand.scales.layout.block[COLUMNS])
                buffers[f"{name}.scales"], sizes["scale_atoms"] = (
                    operand.scales.buffer,
                    problem.depth // (4 * scales.block),
                )
            else:
                whole_pieces = mainloop == PORTABLE or operand.gather is not None  # `cp.async` has no other size.
                planes, axis = self._loadable(operand, problem, cut[name], whole_pieces, dtype, split)
            view, between = planes[0], planes[0].strides[2]
            sources.append(Source(view.dtype, axis == COLUMNS, view.indirect, operand.gather is not None, scales))
            buffers |= {f"{name}.{key}": plane.buffer for key, plane in zip(("address", "low"), planes, strict=False)}
            if operand.gather:
                buffers[f"{name}.gather"] = operand.gather
            sizes |= {f"{name}.rows": view.shape[0], f"{name}.stride": view.strides[1 - axis]}
            sizes |= {f"{name}.groups": view.shape[2] if between else 1, f"{name}.between": between or 32}

        def plan_with(candidate: Config) -> GemmPlan:
            return GemmPlan(problem.kind, sources[0], sources[1], step.pairing, epilogue, candidate, split)

        kernels = mainloops.candidates(mainloop, plan_with, step, self.target, all_of_them=self._rank > 0)
        return kernels[min(self._rank, len(kernels) - 1)], problem

    def _loadable(
        self, operand: Operand, problem: Problem, rows_are_cut: bool, whole_pieces: bool, dtype: str, split: bool
    ) -> tuple[list[View], int]:
        """The operand's planes as the mainloop can read them, copied if need be, and their contiguous axis."""
        view = operand.values
        axes = [COLUMNS] if rows_are_cut or dtype not in HALF else [COLUMNS, ROWS]
        axes = [ROWS] if problem.kind == "ragged_depth" else axes
        axis = next((axis for axis in axes if view.strides[axis] == 1), axes[0])
        fits = view.strides[1 - axis] > 0 and not (whole_pieces and view.shape[axis] * BITS[dtype] % 128)
        if dtype == view.dtype and not operand.scales and view.vectorizes(axis) and fits:
            return [view], axis
        views = {"values": view} | ({"scales": operand.scales} if operand.scales else {})
        if axis == ROWS:
            views = {name: view.transposed() for name, view in views.items()}
        rows, columns, groups = views["values"].shape
        value = leaf("load", ("values", Part())) * (leaf("load", ("scales", Part())) if operand.scales else 1)
        results = {"high": value} | ({"low": value - round_to(value, dtype)} if split else {})
        width = round_up(columns, 128 // BITS[dtype])
        for name in results:
            strides = (width, 1, rows * width if groups > 1 else 0)
            views[name] = View(self._new_scratch(dtype, groups * rows * width), dtype, (rows, width, groups), strides)
        space = Problem("dense", rows, columns, groups)
        if problem.kind == "ragged_depth" and not operand.gather:  # Its layouts may depend on the groups.
            space = problem._replace(kind="ragged_rows", rows=rows, columns=columns, depth=0)
        self._tiles(
            Tiles(space, Formula.record(("store", name, Part(), x.parts[0]) for name, x in results.items()), views)
        )
        planes = [replace(views[name], shape=(rows, columns, groups)) for name in results]
        return [plane.transposed() if axis == ROWS else plane for plane in planes], axis

    def _partials(self, sink: Sink, problem: Problem, total: View, column_tiles: int) -> View:
        ragged = problem.kind == "ragged_rows"
        if sink.kind == "row_sum":
            shape, strides = (problem.rows, column_tiles), (1, problem.rows)
        else:
            shape, strides = (ceil_div(problem.rows, STRIP) + problem.groups, total.shape[1]), (total.shape[1], 1)
        size, groups = shape[0] * shape[1], 1 if ragged else problem.groups
        return View(self._new_scratch(F32, size * groups), F32, (*shape, groups), (*strides, 0 if ragged else size))

    def _add_partials(self, sink: Sink, problem: Problem, partials: View, total: View) -> None:
        ragged = problem.kind == "ragged_rows"
        buffers = {"partials": partials.buffer, "target": total.buffer, "ends": problem.ends if ragged else None}
        sizes = {"rows": problem.rows, "groups": problem.groups, "between": total.strides[2]}
        sizes["has_start"] = int(problem.has_start)
        if sink.kind == "row_sum":
            self._flat(
                SumRows(total.dtype, ragged),
                problem.rows * partials.shape[2],
                buffers,
                {total.buffer},
                slots=partials.shape[1],
                down=total.strides[0],
                **sizes,
            )
        else:
            self._flat(
                SumColumns(total.dtype, ragged),
                total.shape[1] * problem.groups,
                buffers,
                {total.buffer},
                width=total.shape[1],
                across=total.strides[1],
                partials_between=partials.strides[2],
                **sizes,
            )


_PARTIALS = Access(F32, STRIDED, by_row=True, by_column=True, staged=False)


def _access(step: Tiles, name: str, view: View) -> Access:
    uses = [(sink.tensor, sink.part) for sink in step.formula.sinks] + step.formula.details("load")
    halves = any(tensor == name and part.pairing == "halves" for tensor, part in uses)
    by_row, by_column = (stride != 0 for stride in view.strides[:2])
    whole_pieces = view.shape[1] // (1 + halves) * BITS[view.dtype] % 128 == 0
    staged = by_row and view.vectorizes(COLUMNS) and whole_pieces
    pack_axis = ROWS if isinstance(view.layout, GroupTransposed) else COLUMNS
    return Access(view.dtype, view.layout, by_row, by_column, staged, view.indirect, pack_axis)
