"""Turns a program's steps into kernel launches, splitting each into what is compiled and what is passed."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ...formats.dtypes import BF16, I32, byte_size
from ...formats.layouts import COLUMNS, round_up
from ...program.steps import (
    BlockMax,
    ChooseExperts,
    Combine,
    ConvertRows,
    Custom,
    Fill,
    FusedStep,
    LogitGradient,
    Operand,
    QuantizeRows,
    QuantizeSquares,
    Route,
    Spread,
    Step,
    View,
)
from ...runtime.targets import HOPPER, PORTABLE, Target
from . import mainloops
from .core.arguments import AddendArgs, BlockArgs, Float, OperandArgs, OrderArgs, ProblemArgs, TensorArgs
from .core.constants import PIECE_BYTES
from .core.kernel import Baseline, Footprint, SelfLaunching
from .core.launch import Launch
from .core.order import Order, most_workers
from .operands.copies import OperandPlan
from .operands.product import AddendPlan, Chosen, Product
from .rewriting.addends import with_addends_merged
from .rewriting.sorted_copies import with_sorted_copies
from .rewriting.split_depth import slice_count, with_depths_split
from .sm90 import plan as sm90
from .small import sums
from .small.block_max import launch_block_max
from .small.combine import launch_combine
from .small.convert_rows import launch_convert
from .small.elementwise import Elementwise
from .small.expand import launch_expand
from .small.fill import launch_fill
from .small.quantize_rows import launch_quantize, merged
from .small.quantize_squares import launch_squares
from .small.router import launch_choice, launch_logit_gradient
from .small.sorting import launch_sort
from .small.sorting_in_chunks import launch_in_chunks, suits_chunks
from .small.spread import launch_spread
from .spec import Choice
from .streaming import launching
from .streaming.kernel import StreamingGemm

Preference = Callable[[FusedStep], Choice | None]
_UNUSED_STRIDE = 32  # Between the groups of an operand that has one. TMA takes no stride of zero.
_COUNTERS = 16  # That one launch clears. A layer's pass has fewer products than that.


def always(choice: Choice | None) -> Preference:
    return lambda step: choice


def _tensor_args(view: View) -> TensorArgs:
    groups = view.shape[2] if view.strides[2] else 1
    return TensorArgs(view.buffer, *view.strides, width=view.shape[1], groups=groups)


def _blocks(step: FusedStep, tile: Footprint, workers: int) -> int:
    """For a kernel that deals its tiles among up to that many workers."""
    return tile.blocks * min(workers, most_workers(step.problem, step.reach, tile))


def _users_launch(step: Custom) -> Launch:
    addresses = {f"{name}.address": name for name in step.arrays}
    scalars = {name: Float(value) for name, value in step.scalars.items()}
    return Launch(step.kernel, {**addresses, **step.sizes, "scalar": scalars}, set(step.outputs))


class Lowering:
    """The launches of some steps, and the bytes of each scratch buffer that they add.

    `prefer` may name a product's choice. One that cannot run it is passed over.
    """

    def __init__(
        self, steps: Iterable[Step], target: Target, idle_clusters: int = 0, prefer: Preference | None = None
    ) -> None:
        self.target = target._replace(reserves_sms=target.reserves_sms or idle_clusters > 0)
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}
        self._idle_clusters = idle_clusters
        self._prefer = prefer or always(None)
        self._sort: Launch | None = None  # Whose work a streaming product has done.
        self._counters: list[tuple[str, int]] = []  # Cleared, and not yet used.
        steps = with_depths_split(steps, self._slice_count, self._new_scratch)
        if target.mainloop == HOPPER:
            steps = with_sorted_copies([*with_addends_merged(steps)], partial(self._new_scratch, label="sorted"))
        remaining = deque(steps)
        while remaining:
            step = remaining.popleft()
            if remaining and self._lower_together(step, remaining[0]):
                remaining.popleft()
            else:
                self._lower(step)

    def _slice_count(self, step: FusedStep) -> int:
        """A product that streams on Hopper splits its depth by itself."""
        count = slice_count(step, self.target.sm_count)
        # `prefer` is asked last, since tuning takes each step that it is asked about for a product of the call.
        may_stream = count > 1 and self.target.mainloop == HOPPER and mainloops.streams(step, self.target)
        return 1 if may_stream and mainloops.streams(step, self.target, self._prefer(step)) else count

    def _lower_together(self, step: Step, following: Step) -> bool:
        if isinstance(step, Route) and isinstance(following, FusedStep):
            return self._route_and_multiply(step, following)
        if isinstance(step, FusedStep) and isinstance(following, QuantizeRows) and self.target.mainloop == HOPPER:
            return self._multiply_and_quantize(step, following)
        return False

    def _route_and_multiply(self, route: Route, step: FusedStep) -> bool:
        """A product that streams can sort a few choices for itself."""
        if step.problem.is_empty or not launching.can_route(route, step):
            return False
        mainloop, chosen = mainloops.choose(step, self.target, self._prefer(step))
        if not isinstance(chosen.kernel, StreamingGemm):
            return False
        self._sort = launch_sort(route, self.target.sm_count)
        self._launch_streaming(mainloop, chosen, routes=True)
        self.launches[-1].writes |= self._sort.writes
        return True

    def _multiply_and_quantize(self, step: FusedStep, following: QuantizeRows) -> bool:
        """A product can quantise its own result, if the tile that suits it covers whole blocks."""
        both = merged(step, following)
        if both is None or not step.a or step.problem.is_empty:
            return False
        _, alone = mainloops.choose(step, self.target, self._prefer(step))
        together = sm90.choose_exactly(both, self.target, Choice(alone.kernel.config, alone.order))
        if together:
            self._launch_gemm(HOPPER, together)
        return together is not None

    def _lower(self, step: Step) -> None:
        if isinstance(step, Fill):
            self._add(launch_fill(step, self.target.sm_count))
        elif isinstance(step, Custom):
            self._add(_users_launch(step))
        elif isinstance(step, ChooseExperts):
            self._add(launch_choice(step))
        elif isinstance(step, LogitGradient):
            self._add(launch_logit_gradient(step))
        elif isinstance(step, Route) and suits_chunks(step):
            for part in launch_in_chunks(step, self._new_scratch):
                self._add(part)
        elif isinstance(step, Route):
            self._add(launch_sort(step, self.target.sm_count))
        elif isinstance(step, Combine):
            self._add(launch_combine(step))
        elif isinstance(step, Spread):
            self._add(launch_spread(step))
        elif isinstance(step, QuantizeRows):
            self._add(launch_quantize(step))
        elif isinstance(step, QuantizeSquares):
            self._add(launch_squares(step))
        elif isinstance(step, ConvertRows):
            self._add(launch_convert(step))
        elif isinstance(step, BlockMax):
            self._add(launch_block_max(step))
        elif not (step.problem.rows and step.problem.columns and step.problem.groups):
            return
        elif step.a and step.b:
            step = self._with_depth(step)
            mainloop, chosen = mainloops.choose(step, self.target, self._prefer(step))
            launch = self._launch_streaming if isinstance(chosen.kernel, StreamingGemm) else self._launch_gemm
            launch(mainloop, chosen)
        else:
            self._elementwise(step)

    def _add(self, launch: Launch, mainloop: str | None = None) -> None:
        if launch.sizes.get("blocks") == 0:
            return
        if (mainloop or self.target.mainloop) == PORTABLE and not isinstance(launch.kernel, SelfLaunching):
            launch.kernel = Baseline(launch.kernel)
        self.launches.append(launch)

    def _new_scratch(self, dtype: str, count: int, label: str = "scratch") -> str:
        name = f"{label}.{len(self.scratch)}"
        self.scratch[name] = max(byte_size(dtype, count), PIECE_BYTES)
        return name

    def _new_zeros(self, words: int) -> str:
        name = self._new_scratch(I32, words)
        self._lower(Fill(name, 1, self.scratch[name]))
        return name

    def _new_counter(self) -> tuple[str, int]:
        """A buffer, and the number of a word in it that is zero. One launch clears the counters of many products."""
        if not self._counters:
            name = self._new_zeros(_COUNTERS)
            self._counters = [(name, number) for number in range(_COUNTERS)]
        return self._counters.pop()

    def _elementwise(self, step: FusedStep) -> None:
        kernel = Elementwise.within(step, self.target.shared_bytes)
        blocks = _blocks(step, kernel.footprint, kernel.BLOCKS_PER_SM * self.target.sm_count)
        self._over_tiles(step, kernel, OrderArgs(kernel.BAND), blocks)

    def _with_depth(self, step: FusedStep) -> FusedStep:
        """TMA has no empty tensors, so an empty product multiplies a few zeros."""
        if step.problem.depth:
            return step
        depth = PIECE_BYTES // 2
        zeros = Operand(View(self._new_zeros(depth // 2), BF16, (1, depth, 1), (depth, 1, 0)))
        problem = step.problem._replace(depth=depth)
        if problem.kind == "ragged_depth":
            problem = problem._replace(kind="dense", ends=None)
        return replace(step, problem=problem, a=zeros, b=zeros)

    def _launch_gemm(self, mainloop: str, chosen: Chosen) -> None:
        kernel, product, order = chosen
        a = self._operand_args(product, product.a)
        b = self._operand_args(product, product.b)
        addends = {str(number): self._addend_args(product, plan) for number, plan in enumerate(product.addends)}
        workers = max(self.target.clusters_at_once(kernel.footprint.blocks) - self._idle_clusters, 1)
        if not self.target.reserves_sms:  # More blocks than that would spread over every SM.
            workers *= kernel.footprint.blocks_per_sm
        order_args = self._order_args(order, mainloop, a)
        blocks = _blocks(product.step, kernel.footprint, workers)
        self._over_tiles(product.step, kernel, order_args, blocks, mainloop, a=a, b=b, addends=addends)

    def _launch_streaming(self, mainloop: str, chosen: Chosen, routes: bool = False) -> None:
        kernel, product, _ = chosen
        step = product.step
        a = self._operand_args(product, product.a)
        b = self._operand_args(product, product.b)
        sort = self._sort if self._sort and step.problem.ends == self._sort.args.ends else None
        if sort:
            kernel = replace(kernel, sort=sort.kernel, routes=routes)
        # Whatever says where the groups lie is final once a streaming kernel lets the next one start.
        looks_ahead = bool(self.launches) and isinstance(self.launches[-1].kernel, StreamingGemm)
        blocks = launching.blocks(kernel, step.problem)
        early = launching.early_reading(kernel, blocks if looks_ahead else 0, self.target.sm_count)
        self._over_tiles(
            step, kernel, OrderArgs(band=1), blocks, mainloop, a=a, b=b, choices=sort and sort.args, **early
        )

    def _addend_args(self, product: Product, plan: AddendPlan) -> AddendArgs:
        a, b = (self._operand_args(product, operand) for operand in (plan.a, plan.b))
        return AddendArgs(a, b, depth=plan.a.operand.values.shape[COLUMNS])

    def _operand_args(self, product: Product, plan: OperandPlan) -> OperandArgs:
        if plan.operand.second_half:
            first, second = (self._operand_args(product, half) for half in plan.halves())
            return replace(first, second_half=second)
        planes = self._copy(product, plan) if plan.copied else [plan.operand.values]
        view = planes[0]
        return OperandArgs(
            scales=BlockArgs.of(plan.applied_scales),
            zero_points=None if plan.copied else BlockArgs.of(plan.operand.zero_points),
            address=view.buffer,
            low_plane=planes[1].buffer if product.two_planes else None,
            gather=plan.operand.gather,
            rows=view.shape[0],
            line_stride=view.strides[1 - plan.axis],
            groups=view.shape[2] if view.strides[2] else 1,
            group_stride=view.strides[2] or _UNUSED_STRIDE,
        )

    def _copy(self, product: Product, plan: OperandPlan) -> list[View]:
        planes = plan.new_planes(product.two_planes, self._new_scratch)
        if plan.only_expands(product.two_planes):
            self._add(launch_expand(plan, planes[0]))
        else:
            self._lower(plan.copy_into(planes, product.step.problem))
        return planes

    def _order_args(self, order: Order, mainloop: str, a: OperandArgs) -> OrderArgs:
        if mainloop == PORTABLE:
            return OrderArgs(order.band)
        # The next kernel's blocks would wait on the SMs that are to stay free.
        admits_next = not self.target.reserves_sms
        if mainloop != HOPPER:
            return OrderArgs(order.band, admits_next)
        # The order is chosen at run time, so a fixed one still passes some address, which is never used.
        counter = self._new_counter() if order.dynamic else (a.address, 0)
        return OrderArgs(order.band, admits_next, order.dynamic, *counter)

    def _over_tiles(
        self, step: FusedStep, kernel: Any, order: OrderArgs, blocks: int, mainloop: str | None = None, **operands: Any
    ) -> None:
        """Launches a kernel that runs the step's formula, and then whatever finishes its sums."""
        problem = step.problem
        tile = kernel.footprint
        names = [*step.formula.tensors(), *(scale.tensor for scale in step.early_scales)]
        views = {name: step.views[name] for name in names}
        slots = round_up(step.reach, tile.columns) // tile.epilogue_columns
        for name, sink in step.formula.sums().items():
            views[name] = sums.new_partials(sink, problem, views[name], slots, self._new_scratch)
        args = kernel.Args(
            problem=ProblemArgs(
                problem.rows,
                problem.columns,
                step.reach,
                problem.groups,
                problem.depth,
                problem.has_start,
                problem.ends,
            ),
            **operands,
            order=order,
            blocks=blocks,
            tensors={name: _tensor_args(view) for name, view in views.items()},
            scalar={name: Float(step.scalars[name]) for name in step.formula.details("scalar")},
        )
        writes = {views[sink.tensor].buffer for sink in step.formula.sinks}
        if order.dynamic:
            writes.add(order.counters)
        self._add(Launch(kernel, args, writes), mainloop)
        for name, sink in step.formula.sums().items():
            self._add(sums.launch_sum(sink, problem, views[name], step.views[name]))
