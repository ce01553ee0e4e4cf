"""Turns a program's steps into kernel launches, splitting each into what is compiled and what is passed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...formats.dtypes import BF16, BITS, F32, I32, byte_size
from ...formats.layouts import COLUMNS, ceil_div, round_up
from ...formula.record import Sink
from ...program.steps import Combine, Custom, Fill, FusedStep, Operand, Problem, Route, Step, View
from ...runtime.targets import PORTABLE, Target
from .core.kernel import Baseline, Kernel, SelfLaunching
from .isa.instructions import WARP
from .mainloops import Gemm, Product
from .operands.copies import Supply
from .plan import STRIP, EpiloguePlan, Scales
from .sm80.kernel import PortableGemm
from .sm90 import cost_model as config
from .sm90.cost_model import Choice
from .small.elementwise import THREADS, Elementwise, ExpandRows, FillWords, SumColumns, SumRows
from .small.routing import CombineRows, SortChoices, SortManyChoices

Preference = Callable[[FusedStep], Choice | None]


def always(choice: Choice | None) -> Preference:
    return lambda step: choice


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

    `prefer` may name a product's choice. One that cannot run it is passed over.
    """

    def __init__(
        self, steps: Iterable[Step], target: Target, idle_clusters: int = 0, prefer: Preference | None = None
    ) -> None:
        self.target, self._idle_clusters, self._prefer = target, idle_clusters, prefer or always(None)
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
            elif isinstance(step, FusedStep):
                self._tiles(step)
            else:
                raise NotImplementedError(f"no kernel runs {type(step).__name__}")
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
        compact = compact and (top_k == 1 or step.ids.strides[1] == 1)
        kernel = SortChoices(step.ids.dtype, step.weights.dtype, compact)
        if step.experts >= SortChoices.PER_SM * self.target.sm_count:
            kernel = SortManyChoices(step.ids.dtype, step.weights.dtype, compact)
            sizes["span"] = min(ceil_div(step.experts + 1, self.target.sm_count), WARP)
        buffers = {"ids": step.ids.buffer, "weights": step.weights.buffer}
        self.launches.append(Launch(kernel, buffers | results, set(results.values()), sizes))

    def _combine(self, step: Combine) -> None:
        source, target, (rows, width, _) = step.source, step.target, step.target.shape
        vectors = source.dtype == target.dtype and width * BITS[target.dtype] % 128 == 0
        kernel = CombineRows(source.dtype, target.dtype, 128 // BITS[target.dtype] if vectors else 1)
        buffers = {"source": source.buffer, "places": step.places, "target": target.buffer}
        pieces = width // kernel.elements
        self._flat(kernel, rows * pieces, buffers, {target.buffer}, rows=rows, pieces=pieces, count=step.count)

    def _tiles(self, step: FusedStep) -> None:
        problem = step.problem
        if not (problem.rows and problem.columns and problem.groups):
            return
        buffers: dict[str, str] = {}
        if step.a and step.b:
            step = self._with_depth(step)
            problem = step.problem
        sizes = {"rows": problem.rows, "columns": problem.columns, "reach": step.reach, "groups": problem.groups}
        sizes |= {"depth": problem.depth, "has_start": int(problem.has_start)}
        if problem.ends:
            buffers["ends"] = problem.ends
        sums, views = step.formula.sums(), {name: step.views[name] for name in step.formula.tensors()}
        kernel: Gemm | Elementwise
        if step.a and step.b:
            kernel = self._gemm(step, buffers, sizes)
            tile = kernel.footprint
            available = max(self.target.clusters_at_once(tile.blocks) - self._idle_clusters, 1)
        else:
            kernel = Elementwise.within(problem.kind, EpiloguePlan.of(step), self.target.shared_bytes)
            tile = kernel.footprint
            available, sizes["band"] = 16 * self.target.sm_count, 64
        work = config.tile_bound(problem, step.reach, tile.rows, tile.columns, tile.tiles)
        sizes["blocks"] = tile.blocks * min(available, work)
        for name, sink in sums.items():
            slots = round_up(step.reach, tile.columns) // tile.epilogue_columns
            views[name] = self._partials(sink, problem, views[name], slots)
        for name, view in views.items():
            buffers[f"{name}.address"] = view.buffer
            sizes |= {f"{name}.{axis}": n for axis, n in zip(("down", "across", "between"), view.strides, strict=True)}
            sizes |= {f"{name}.width": view.shape[1], f"{name}.groups": view.shape[2] if view.strides[2] else 1}
        writes = {views[sink.tensor].buffer for sink in step.formula.sinks}
        writes |= {buffers["counter"]} if sizes.get("dynamic") else set()
        scalars = {name: step.scalars[name] for name in step.formula.details("scalar")}
        self.launches.append(Launch(kernel, buffers, writes, sizes, scalars))
        for name, sink in sums.items():
            self._add_partials(sink, problem, views[name], step.views[name])

    def _with_depth(self, step: FusedStep) -> FusedStep:
        """TMA has no empty tensors, so an empty product multiplies a few zeros."""
        if step.problem.depth:
            return step
        zeros, problem = View(self._new_scratch(BF16, 8), BF16, (1, 8, 1), (8, 1, 0)), step.problem._replace(depth=8)
        self._fill(Fill(zeros.buffer, 1, 16))
        if problem.kind == "ragged_depth":
            problem = problem._replace(kind="dense", ends=None)
        return replace(step, problem=problem, a=Operand(zeros), b=Operand(zeros))

    def _gemm(self, step: FusedStep, buffers: dict[str, str], sizes: dict[str, int]) -> Gemm:
        product, wanted = Product(step, self.target), self._prefer(step)
        kernel = product.kernel(wanted.config if wanted else None)
        plan = kernel.plan
        for name, supply in zip("ab", product.supplies(plan.config), strict=True):
            planes, scales = [supply.operand.values], supply.operand.scales
            if supply.copied:
                planes = self._copy(supply, step.problem, plan.split)
            elif scales:
                buffers[f"{name}.scales"] = scales.buffer
                sizes |= {f"{name}.scales.down": scales.strides[0], f"{name}.scales.between": scales.strides[2]}
            view, between = planes[0], planes[0].strides[2]
            buffers |= {f"{name}.{key}": plane.buffer for key, plane in zip(("address", "low"), planes, strict=False)}
            if supply.operand.gather:
                buffers[f"{name}.gather"] = supply.operand.gather
            sizes |= {f"{name}.rows": view.shape[0], f"{name}.stride": view.strides[1 - supply.axis]}
            sizes |= {f"{name}.groups": view.shape[2] if between else 1, f"{name}.between": between or 32}
        given = wanted.order if wanted and wanted.config == plan.config else None
        order = given or product.order(plan)
        sizes["band"] = order.band
        if not isinstance(kernel, PortableGemm):
            # The next kernel's blocks would wait on the SMs that are to stay free.
            sizes["admits_next"] = int(not (self.target.reserves_sms or self._idle_clusters))
        if product.can_claim_tiles:
            # The order is chosen at run time, so a fixed one still passes some address, which is never used.
            sizes["dynamic"], buffers["counter"] = int(order.dynamic), buffers["a.address"]
            if order.dynamic:
                buffers["counter"] = self._new_scratch(I32, 4)
                self._fill(Fill(buffers["counter"], 1, 16))
        return kernel

    def _copy(self, supply: Supply, problem: Problem, split: bool) -> list[View]:
        planes, scales = supply.new_planes(split, self._new_scratch), supply.operand.scales
        if not (scales and supply.only_expands(split)):
            self._tiles(supply.copy_into(planes, problem))
            return planes
        values, (rows, depth, groups) = supply.operand.values, planes[0].shape
        applied = Scales(scales.dtype, scales.layout.block[COLUMNS])
        kernel = ExpandRows(values.dtype, applied, supply.dtype, supply.shuffled)
        buffers = {"values": values.buffer, "scales": scales.buffer, "target": planes[0].buffer}
        sizes = {"rows": rows, "pieces": depth // 8, "groups": groups, "down": values.strides[0]}
        sizes |= {"between": values.strides[2], "scales.down": scales.strides[0], "scales.between": scales.strides[2]}
        self._flat(kernel, rows * depth * groups // 8, buffers, {planes[0].buffer}, **sizes)
        return planes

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
