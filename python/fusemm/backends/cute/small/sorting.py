"""Sorts the router's choices by expert."""

import operator
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

from cutlass import Int32, Int64, cute

from ....formats.dtypes import BITS
from ....formats.layouts import ceil_div
from ....program.steps import Route
from ..core.arguments import Address, Size
from ..core.kernel import Geometry, TensorMaps
from ..core.launch import Launch
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, least, loop, quotient, select, shared_base, when
from ..isa.instructions import WARP

_BLOCKS_PER_SM = 2
_IN_FLIGHT = 8  # Loads that each thread issues before it uses the first.
_RESULTS = ("ends", "sources", "sorted_weights", "places")


@dataclass(frozen=True)
class ChoiceArgs:
    """An array of one number for each token and slot."""

    address: Address
    token_stride: Size
    slot_stride: Size


@dataclass(frozen=True)
class SortArgs:
    choices: Size
    top_k: Size
    experts: Size
    ids: ChoiceArgs
    weights: ChoiceArgs
    ends: Address
    sources: Address
    sorted_weights: Address
    places: Address
    span: Size  # Experts in a block, if that is more than one.

    def without_results(self) -> "SortArgs":
        """For a launch that only reads the choices."""
        return replace(self, ends=None, sources=None, sorted_weights=None, places=None)


@dataclass(frozen=True)
class SortChoices:
    """One block per expert, and one for the choices of none. Each reads all choices twice: to count, then to place.

    That repeats work, but takes one launch, no scratch and no atomics, and the ids stay in L2.
    """

    id_dtype: str
    weight_dtype: str
    compact_ids: bool

    Args = SortArgs

    def prepare(self, args: SortArgs) -> tuple[Geometry, TensorMaps]:
        return Geometry(args.experts + 1, WARP * WARP, shared_bytes=WARP * 8), {}

    def _address(self, array: ChoiceArgs, top_k: Size, choice: Scalar, dtype: str, compact: bool = False) -> Scalar:
        offset = Int64(choice)
        if not compact:
            token = Int64(quotient(choice, top_k))
            offset = token * array.token_stride + (offset - token * top_k) * array.slot_stride
        return array.address + offset * (BITS[dtype] // 8)

    def id_address(self, args: SortArgs, choice: Scalar) -> Scalar:
        return self._address(args.ids, args.top_k, choice, self.id_dtype, self.compact_ids)

    def expert(self, args: SortArgs, found: Scalar) -> Scalar:
        """Every id that names no expert held here counts as one more expert."""
        experts = Int32(args.experts)
        return select((found >= 0) & (found < type(found)(experts)), Int32(found), experts)

    def weight(self, args: SortArgs, choice: Scalar) -> Scalar:
        """As the bits of a float32."""
        code = isa.load(self._address(args.weights, args.top_k, choice, self.weight_dtype), BITS[self.weight_dtype])
        return as_bits(convert.decode(code, self.weight_dtype))

    def choices(self, args: SortArgs, warp: Scalar, warps: int) -> Iterator[tuple[Scalar, Scalar]]:
        """One warp's share in order, as (index, expert). Past its end the expert is one that no choice has."""
        count = Int32(args.choices)
        experts = Int32(args.experts)
        share = quotient(count + (warps * WARP - 1), warps * WARP) * WARP
        first = warp * share
        end = least(first + share, count)
        for start in loop(first, end, WARP * _IN_FLIGHT):
            choices = [start + step * WARP + isa.lane_index() for step in range(_IN_FLIGHT)]
            places = [self.id_address(args, least(choice, end - 1)) for choice in choices]
            ids = [isa.load(place, BITS[self.id_dtype]) for place in places]
            for choice, found in zip(choices, ids, strict=True):
                yield choice, select(choice < end, self.expert(args, found), experts + 1)

    def run(self, args: SortArgs) -> None:
        isa.await_earlier_kernels()
        expert = cute.arch.block_idx()[0]
        lane = isa.lane_index()
        warp = isa.warp_index()
        earlier = Var(0)
        own = Var(0)
        for _, found in self.choices(args, isa.warp_index(), WARP):
            earlier.set(earlier.get() + Int32(found < expert))
            own.set(own.get() + Int32(found == expert))
        isa.store_shared(shared_base() + warp * 8, [_warp_sum(earlier.get()), _warp_sum(own.get())])
        isa.sync_threads(0, WARP * WARP)
        each_earlier, each_own = isa.load_shared(shared_base() + lane * 8, count=2)
        start = _warp_sum(each_earlier)
        local = expert < Int32(args.experts)
        isa.store(args.ends + Int64(expert) * 4, start + _warp_sum(each_own), live=local & (isa.thread_index() == 0))
        next_row = Var(start + _warp_sum(select(lane < warp, each_own, 0)))
        for choice, found in self.choices(args, isa.warp_index(), WARP):
            mine = isa.ballot(found == expert)
            with when(found == expert):
                row = next_row.get() + isa.count_bits(mine & ((Int32(1) << lane) - 1))
                isa.store(args.places + Int64(choice) * 4, select(local, row, -1))
                isa.store(args.sources + Int64(row) * 4, choice)
            next_row.set(next_row.get() + isa.count_bits(mine))
        self._fetch_weights(args, start, start + _warp_sum(each_own))

    def _fetch_weights(self, args: SortArgs, start: Scalar, end: Scalar) -> None:
        """Apart from the scan, which each would stall. Until now `sources` holds choices, and not yet tokens."""
        isa.sync_threads(0, WARP * WARP)
        for row in loop(start + isa.thread_index(), end, WARP * WARP):
            choice = isa.load(args.sources + Int64(row) * 4)
            isa.store(args.sorted_weights + Int64(row) * 4, self.weight(args, choice))
            isa.store(args.sources + Int64(row) * 4, quotient(choice, args.top_k))


@dataclass(frozen=True)
class SortManyChoices(SortChoices):
    """For more experts than blocks run at once. A block takes a `span` of up to 32, and each lane counts for one."""

    def prepare(self, args: SortArgs) -> tuple[Geometry, TensorMaps]:
        blocks = args.experts // args.span + 1
        return Geometry(blocks, WARP * WARP, shared_bytes=(WARP + 1) * WARP * 4), {}

    def run(self, args: SortArgs) -> None:
        isa.await_earlier_kernels()
        lane = isa.lane_index()
        experts = Int32(args.experts)
        first = cute.arch.block_idx()[0] * Int32(args.span)
        last = least(first + Int32(args.span) - 1, experts)

        earlier = Var(0)
        own = Var(0)
        for _, found in self.choices(args, isa.warp_index(), WARP):
            earlier.set(earlier.get() + Int32(found < first))
            in_span = isa.ballot((found >= first) & (found <= last))
            with when(in_span != 0):
                own.set(own.get() + isa.count_bits(_lanes_that_chose(found - first, in_span)))

        start, total, in_earlier_warps = self._add_up(earlier.get(), own.get())
        expert_end = start + isa.scan(total, operator.add)
        is_local = (first + lane <= last) & (first + lane < experts)
        isa.store(args.ends + Int64(first + lane) * 4, expert_end, live=is_local & (isa.warp_index() == 0))

        next_row = Var(expert_end - total + in_earlier_warps)
        for choice, found in self.choices(args, isa.warp_index(), WARP):
            is_ours = (found >= first) & (found <= last)
            in_span = isa.ballot(is_ours)
            with when(in_span != 0):
                choosers = _lanes_that_chose(found - first, in_span)
                counting_lane = (found - first) & (WARP - 1)
                lower_rivals = isa.shuffle(choosers, counting_lane) & ((Int32(1) << lane) - 1)
                row = isa.shuffle(next_row.get(), counting_lane) + isa.count_bits(lower_rivals)
                isa.store(args.places + Int64(choice) * 4, select(found < experts, row, -1), live=is_ours)
                isa.store(args.sources + Int64(row) * 4, choice, live=is_ours)
                next_row.set(next_row.get() + isa.count_bits(choosers))
        self._fetch_weights(args, start, isa.shuffle(expert_end, WARP - 1))

    def _add_up(self, earlier: Scalar, own: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Over the block: the rows before its span, those of this lane's expert, and those of them in earlier warps."""
        lane = isa.lane_index()
        warp = isa.warp_index()
        earlier_by_warp = shared_base() + WARP * WARP * 4
        isa.store_shared(shared_base() + isa.thread_index() * 4, [own])
        isa.store_shared(earlier_by_warp + warp * 4, [_warp_sum(earlier)])
        isa.sync_threads(0, WARP * WARP)
        counts = [isa.load_shared(shared_base() + (other * WARP + lane) * 4)[0] for other in range(WARP)]
        in_earlier_warps = sum(select(other < warp, count, 0) for other, count in enumerate(counts))
        return _warp_sum(isa.load_shared(earlier_by_warp + lane * 4)[0]), sum(counts), in_earlier_warps


def _lanes_that_chose(number: Scalar, among: Scalar) -> Scalar:
    """In lane i, the mask of those lanes `among` whose `number` is i. It is found bit by bit."""
    for bit in (1, 2, 4, 8, 16):
        having = isa.ballot((number & bit) != 0)
        among = among & select((isa.lane_index() & bit) != 0, having, ~having)
    return among


def _warp_sum(value: Scalar) -> Scalar:
    return isa.warp_reduce("add", value)


def sort_parts(step: Route) -> tuple[SortChoices, SortArgs, set[str]]:
    """The plainest kernel for the step, its arguments, and the buffers that it writes."""
    tokens, top_k, _ = step.ids.shape
    rows_adjoin = tokens == 1 or step.ids.strides[0] == top_k
    compact = rows_adjoin and (top_k == 1 or step.ids.strides[1] == 1)
    results = {name: getattr(step, name) for name in _RESULTS}
    args = SortArgs(
        choices=tokens * top_k,
        top_k=top_k,
        experts=step.experts,
        ids=ChoiceArgs(step.ids.buffer, *step.ids.strides[:2]),
        weights=ChoiceArgs(step.weights.buffer, *step.weights.strides[:2]),
        **results,
        span=None,
    )
    return SortChoices(step.ids.dtype, step.weights.dtype, compact), args, set(results.values())


def launch_sort(step: Route, sm_count: int) -> Launch:
    kernel, args, results = sort_parts(step)
    if step.experts < _BLOCKS_PER_SM * sm_count:
        return Launch(kernel, args, results)
    span = min(ceil_div(step.experts + 1, sm_count), WARP)
    return Launch(SortManyChoices(*astuple(kernel)), replace(args, span=span), results)
