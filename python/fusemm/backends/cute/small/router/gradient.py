"""Takes the gradient of the router's weights to its logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64

from .....formats.dtypes import BITS, F32, I32
from .....program.steps import LogitGradient
from ...core.arguments import Address, Float, Size
from ...core.launch import Launch
from ...isa import convert
from ...isa import instructions as isa
from ...isa.dsl import Scalar, greatest, least
from ...isa.instructions import WARP
from ..flat import Flat, blocks_for
from . import scores
from .scores import MatrixArgs, Row, across_lanes, sum_over


@dataclass(frozen=True)
class GradientArgs:
    logits: MatrixArgs
    ids: MatrixArgs
    grad: MatrixArgs
    target: Address
    tokens: Size
    experts: Size
    top_k: Size
    blocks: Size
    scalar: Mapping[str, Any]


@dataclass(frozen=True)
class DifferentiateChoice(Flat):
    """Writes the whole row as if nothing had been chosen, and then the chosen experts again."""

    dtype: str
    score: str
    normalize: bool

    Args = GradientArgs

    def run(self, args: GradientArgs) -> None:
        for token in scores.own_token(args.tokens):
            self._differentiate(args, token)

    def _differentiate(self, args: GradientArgs, token: Scalar) -> None:
        experts = Int32(args.experts)
        top_k = Int32(args.top_k)
        logits = Row(args.logits, self.dtype, token)
        score = scores.score_from_memory(self.score, logits, experts)

        def expert_of(slot: Scalar) -> Scalar:
            return greatest(least(Row(args.ids, I32, token).code(slot), experts - 1), 0)

        def chosen(slot: Scalar) -> Scalar:
            return score(logits.value(expert_of(slot)))

        def incoming(slot: Scalar) -> Scalar:
            return Row(args.grad, F32, token).value(slot) * args.scalar["scale"]

        def write(expert: Scalar, value: Scalar) -> None:
            place = args.target + (token * args.experts + Int64(expert)) * (BITS[self.dtype] // 8)
            isa.store(place, convert.encode(value, self.dtype), BITS[self.dtype])

        divisor = scores.divisor(sum_over(top_k, chosen)) if self.normalize else None

        def share(slot: Scalar) -> Scalar:
            return scores.divide(chosen(slot), divisor) if self.normalize else chosen(slot)

        total = sum_over(top_k, lambda slot: incoming(slot) * share(slot))
        reaches_all = self.score == "softmax" and not self.normalize  # Normalising cancels the softmax's own sum.
        for expert in across_lanes(0, experts):
            write(expert, score(logits.value(expert)) * -total if reaches_all else Float32(0))
        isa.sync_warp()  # Orders the two stores to an element, which may come from different lanes.
        for slot in across_lanes(0, top_k):
            is_coupled = self.normalize or self.score == "softmax"
            value = share(slot) * (incoming(slot) - total if is_coupled else incoming(slot))
            write(expert_of(slot), value * (1.0 - chosen(slot)) if self.score == "sigmoid" else value)


def launch_logit_gradient(step: LogitGradient) -> Launch:
    rule = step.rule
    tokens, experts, _ = step.logits.shape
    args = GradientArgs(
        logits=MatrixArgs.of(step.logits),
        ids=MatrixArgs.of(step.ids),
        grad=MatrixArgs.of(step.grad),
        target=step.target,
        tokens=tokens,
        experts=experts,
        top_k=rule.top_k,
        blocks=blocks_for(tokens * WARP),
        scalar={"scale": Float(rule.scale)},
    )
    return Launch(DifferentiateChoice(step.logits.dtype, rule.score, rule.normalize), args, {step.target})
