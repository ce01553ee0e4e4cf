"""Chooses each token's experts.

Scores are compared as integer *keys*, so that one instruction finds the best of a warp, and NaN has its place. A
choice takes the lowest index that holds the best key, and so the ids are distinct whatever the logits hold.
"""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from .....formats.dtypes import BITS
from .....formats.layouts import COLUMNS, ceil_div
from .....program.steps import ChooseExperts, View
from ...core.arguments import Address, Float, Size
from ...core.constants import PIECE_BYTES
from ...core.launch import Launch
from ...epilogue.fragments import fold
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_bits, greatest, instruction, least, loop, select
from ...isa.instructions import WARP
from ..flat import Flat, blocks_for
from . import scores
from .scores import HIGHEST, NOTHING, MatrixArgs, Row, Score, across_lanes, key_of, value_of

_MOST_PER_LANE = 32
_add = instruction("add.rn.f32", Float32)  # Never fused with the product before it, so a score is rounded first.


@dataclass(frozen=True)
class ChoiceArgs:
    logits: MatrixArgs
    bias: MatrixArgs | None
    ids: Address
    weights: Address
    tokens: Size
    top_k: Size
    groups: Size
    top_groups: Size
    group_size: Size
    blocks: Size
    scalar: Mapping[str, Any]


class Candidate(NamedTuple):
    """An expert or a group."""

    key: Scalar
    number: Scalar

    def beats(self, other: "Candidate") -> Scalar:
        return (self.key > other.key) | ((self.key == other.key) & (self.number < other.number))

    def unless_beaten_by(self, later: "Candidate") -> "Candidate":
        """The better of the two, where `later` has the higher number."""
        return Candidate(greatest(self.key, later.key), select(later.key > self.key, later.number, self.number))

    def best_of_warp(self) -> "Candidate":
        key = isa.warp_reduce("max", self.key)
        return Candidate(key, isa.warp_reduce("min", select(self.key == key, self.number, HIGHEST)))


class Leader:
    """A `Candidate` that changes in a run-time loop."""

    def __init__(self, key: int, number: int) -> None:
        self._key = Var(key)
        self._number = Var(number)

    def get(self) -> Candidate:
        return Candidate(self._key.get(), self._number.get())

    def set(self, candidate: Candidate) -> None:
        self._key.set(candidate.key)
        self._number.set(candidate.number)

    def offer(self, candidate: Candidate, eligible: Scalar) -> None:
        """Candidates must come with rising numbers."""
        self.set(self.get().unless_beaten_by(Candidate(select(eligible, candidate.key, NOTHING), candidate.number)))


class TwoBest(NamedTuple):
    """Keys."""

    first: Scalar
    second: Scalar = NOTHING

    def merged(self, other: "TwoBest") -> "TwoBest":
        runner_up = greatest(least(self.first, other.first), greatest(self.second, other.second))
        return TwoBest(greatest(self.first, other.first), runner_up)


@dataclass(frozen=True)
class _Choice(Flat):
    dtype: str
    bias_dtype: str | None
    score: str
    normalize: bool

    Args = ChoiceArgs

    def bias_row(self, args: ChoiceArgs) -> Row | None:
        return Row(args.bias, self.bias_dtype) if args.bias and self.bias_dtype else None

    def worth(self, own: TwoBest, lanes: int) -> Scalar:
        """The key of a group, whose experts are spread over that many neighbouring lanes."""
        for level in range(lanes.bit_length() - 1):
            first = isa.shuffle(own.first, 1 << level, "bfly")
            second = isa.shuffle(own.second, 1 << level, "bfly") if self.bias_dtype else NOTHING
            own = own.merged(TwoBest(first, second))
        return key_of(value_of(own.first) + value_of(own.second)) if self.bias_dtype else own.first


def _key(score: Scalar, bias: Scalar | None) -> Scalar:
    return key_of(score if bias is None else _add(score, bias))


@dataclass(frozen=True)
class ChooseInRegisters(_Choice):
    """A group's experts lie in `group_lanes` neighbouring lanes, `per_lane` consecutive ones in each.

    Lane i ends up with choice i, so there are at most 32.
    """

    per_lane: int
    group_lanes: int  # The whole warp if there are no groups.
    logits_at_once: int
    bias_at_once: int

    def run(self, args: ChoiceArgs) -> None:
        lane = isa.lane_index()
        group = lane >> (self.group_lanes.bit_length() - 1)
        skipped = (lane & (self.group_lanes - 1)) * self.per_lane
        first = group * Int32(args.group_size) + skipped
        held = select(group < Int32(args.groups), Int32(args.group_size) - skipped, 0)  # Or more than `per_lane`.
        for token in scores.own_token(args.tokens):
            row = Row(args.logits, self.dtype, token)
            logits = row.values(first, self.per_lane, held, self.logits_at_once)
            bias = self.bias_row(args)
            biases = bias.values(first, self.per_lane, held, self.bias_at_once) if bias else [None] * self.per_lane
            score = self._score(logits, held)
            keys = [_key(score(logit), shift) for logit, shift in zip(logits, biases, strict=True)]
            keys = [select(index < held, key, NOTHING) for index, key in enumerate(keys)]
            if self.group_lanes < WARP:
                is_kept = self._rank(keys, group, group < Int32(args.groups)) < Int32(args.top_groups)
                keys = [select(is_kept, key, NOTHING) for key in keys]
            chosen = self._choose(keys, first, Int32(args.top_k))

            has_choice = lane < Int32(args.top_k)
            weight = select(has_choice, score(row.value(chosen)), 0.0)
            if self.normalize:
                weight = scores.divide(weight, scores.divisor(scores.warp_sum(weight)))
            offset = (token * args.top_k + Int64(lane)) * 4
            isa.store(args.ids + offset, chosen, live=has_choice)
            isa.store(args.weights + offset, as_bits(weight * args.scalar["scale"]), live=has_choice)

    def _score(self, logits: list[Scalar], held: Scalar) -> Score:
        if self.score == "sigmoid":
            return scores.sigmoid
        largest = fold([select(index < held, x, -math.inf) for index, x in enumerate(logits)], scores.larger)
        largest = scores.warp_max(largest)
        powers = [select(index < held, scores.exp(x - largest), 0.0) for index, x in enumerate(logits)]
        return scores.softmax(largest, scores.warp_sum(fold(powers, operator.add)))

    def _rank(self, keys: list[Scalar], group: Scalar, is_real: Scalar) -> Scalar:
        """How many groups beat this lane's."""
        worth = self.worth(fold([TwoBest(key, Int32(NOTHING)) for key in keys], TwoBest.merged), self.group_lanes)
        own = Candidate(select(is_real, worth, NOTHING), group)
        others = range(WARP // self.group_lanes)
        rivals = [Candidate(isa.shuffle(own.key, other * self.group_lanes), other) for other in others]
        return sum(Int32(rival.beats(own)) for rival in rivals)

    def _choose(self, keys: list[Scalar], first: Scalar, top_k: Scalar) -> Scalar:
        """Choice i in lane i, and expert 0 in the lanes past the last."""
        remaining = [Var(key) for key in keys]
        chosen = Var(0)
        for slot in loop(0, top_k):
            own = fold([Candidate(key.get(), index) for index, key in enumerate(remaining)], Candidate.unless_beaten_by)
            best = Candidate(own.key, first + own.number).best_of_warp()
            chosen.set(select(isa.lane_index() == slot, best.number, chosen.get()))
            place = best.number - first
            for index, key in enumerate(remaining):
                key.set(select(place == index, NOTHING, key.get()))
        return chosen.get()


@dataclass(frozen=True)
class ChooseFromMemory(_Choice):
    """For sizes that registers cannot hold. Each choice reads the row again, for the best that the last one beats."""

    has_groups: bool

    def run(self, args: ChoiceArgs) -> None:
        top_k = Int32(args.top_k)
        for token in scores.own_token(args.tokens):
            row = Row(args.logits, self.dtype, token)
            score = scores.score_from_memory(self.score, row, Int32(args.groups * args.group_size))
            search = _Search(self, args, row, score)
            last_group = search.last_top_group() if self.has_groups else None
            previous = Leader(HIGHEST, -1)
            total = Var(0.0)
            for slot in loop(0, top_k):
                previous.set(search.next_expert(previous.get(), last_group))
                total.set(total.get() + score(row.value(previous.get().number)))
                # The lane that stores an id is the one that reads it back.
                is_own = isa.lane_index() == (slot & (WARP - 1))
                isa.store(args.ids + (token * args.top_k + Int64(slot)) * 4, previous.get().number, live=is_own)
            for slot in across_lanes(0, top_k):
                offset = (token * args.top_k + Int64(slot)) * 4
                weight = score(row.value(isa.load(args.ids + offset)))
                if self.normalize:
                    weight = scores.divide(weight, scores.divisor(total.get()))
                isa.store(args.weights + offset, as_bits(weight * args.scalar["scale"]))


class _Search:
    """The passes of `ChooseFromMemory` over one token's row."""

    def __init__(self, kernel: ChooseFromMemory, args: ChoiceArgs, row: Row, score: Score) -> None:
        self._kernel = kernel
        self._args = args
        self._row = row
        self._score = score
        self._bias = kernel.bias_row(args)

    def _members(self, group: Scalar) -> Iterator[Candidate]:
        """This lane's share of a group."""
        size = Int32(self._args.group_size)
        for expert in across_lanes(group * size, (group + 1) * size):
            bias = self._bias.value(expert) if self._bias else None
            yield Candidate(_key(self._score(self._row.value(expert)), bias), expert)

    def _group(self, number: Scalar) -> Candidate:
        first = Var(NOTHING)
        second = Var(NOTHING)
        for member in self._members(number):
            both = TwoBest(first.get(), second.get()).merged(TwoBest(member.key))
            first.set(both.first)
            second.set(both.second)
        return Candidate(self._kernel.worth(TwoBest(first.get(), second.get()), WARP), number)

    def last_top_group(self) -> Candidate:
        """The worst of those that may be chosen from."""
        previous = Leader(HIGHEST, -1)
        for _ in loop(0, Int32(self._args.top_groups)):
            best = Leader(NOTHING, 0)
            for number in loop(0, Int32(self._args.groups)):
                group = self._group(number)
                best.offer(group, previous.get().beats(group))
            previous.set(best.get())
        return previous.get()

    def next_expert(self, previous: Candidate, last_group: Candidate | None) -> Candidate:
        best = Leader(NOTHING, 0)
        for number in loop(0, Int32(self._args.groups)):
            is_left_out = last_group.beats(self._group(number)) if last_group else False
            for member in self._members(number):
                best.offer(member._replace(key=select(is_left_out, NOTHING, member.key)), previous.beats(member))
        return best.get().best_of_warp()


def _at_once(view: View | None, per_lane: int, group_size: int) -> int:
    """How many elements one load can fetch."""
    if view is None or not view.vectorizes(COLUMNS):
        return 1
    return math.gcd(PIECE_BYTES * 8 // BITS[view.dtype], per_lane, group_size)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _kernel(step: ChooseExperts) -> _Choice:
    rule = step.rule
    shared = (step.logits.dtype, step.bias.dtype if step.bias else None, rule.score, rule.normalize)
    group_size = step.logits.shape[COLUMNS] // rule.groups
    group_lanes = WARP // _power_of_two_from(rule.groups)
    if not group_lanes or rule.top_k > WARP or group_size > group_lanes * _MOST_PER_LANE:
        return ChooseFromMemory(*shared, has_groups=rule.groups > 1)
    per_lane = _power_of_two_from(ceil_div(group_size, group_lanes))
    widths = [_at_once(view, per_lane, group_size) for view in (step.logits, step.bias)]
    return ChooseInRegisters(*shared, per_lane, group_lanes, *widths)


def launch_choice(step: ChooseExperts) -> Launch:
    rule = step.rule
    tokens, experts, _ = step.logits.shape
    args = ChoiceArgs(
        logits=MatrixArgs.of(step.logits),
        bias=MatrixArgs.of(step.bias) if step.bias else None,
        ids=step.ids,
        weights=step.weights,
        tokens=tokens,
        top_k=rule.top_k,
        groups=rule.groups,
        top_groups=rule.top_groups,
        group_size=experts // rule.groups,
        blocks=blocks_for(tokens * WARP),
        scalar={"scale": Float(rule.scale)},
    )
    return Launch(_kernel(step), args, {step.ids, step.weights})
