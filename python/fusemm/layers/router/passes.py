"""The router's two passes, each of one step."""

import math
from collections.abc import Mapping, Sequence

from ..._typing import Array
from ...engine.operation import Operation
from ...engine.outlook import Outlook
from ...formats.dtypes import F32, I32, WIDE
from ...program.call import MAX_EXTENT, Call, shape_mismatch
from ...program.steps import ChooseExperts, LogitGradient, RouterRule, View


def _view(call: Call, name: str, dtypes: Sequence[str], shape: Sequence[int | None]) -> View:
    """A matrix of any strides, or a vector as its one row."""
    info = call.array(name, dtypes)
    if mismatch := shape_mismatch(info.shape, shape):
        call.fail(name, mismatch)
    call.use(name)
    rows, columns = (1, *info.shape)[-2:]
    down, across = (0, *info.strides)[-2:]
    # A single row keeps the stride that it would have among others, and so their kernel.
    strides = (down if rows > 1 else columns, across if columns > 1 else 1, 0)
    return View(name, info.dtype, (rows, columns, 1), strides, aligned=info.aligned)


def _checked_rule(call: Call, experts: int) -> RouterRule:
    rule: RouterRule = call.get("rule")
    if not math.isfinite(rule.scale):
        call.fail("scale", f"must be finite, got {rule.scale}")
    if experts % rule.groups:
        call.fail("groups", f"must divide the {experts} experts of logits, got {rule.groups}")
    if rule.top_groups > rule.groups:
        call.fail("top_groups", f"must be at most groups, {rule.groups}; got {rule.top_groups}")
    group_size = experts // rule.groups
    if rule.top_k > rule.top_groups * group_size:
        among = "logits" if rule.groups == 1 else "the top_groups"
        call.fail("top_k", f"must be at most the {rule.top_groups * group_size} experts of {among}, got {rule.top_k}")
    if rule.top_groups == rule.groups:
        return rule._replace(groups=1, top_groups=1)
    if group_size == 1 and call.has("bias"):
        call.fail("groups", f"must hold two experts each, since with a bias their two best count; got {rule.groups}")
    return rule


def _logits(call: Call) -> View:
    logits = _view(call, "logits", WIDE, (None, None))
    if max(logits.shape) >= MAX_EXTENT:
        call.fail("logits", f"shape mismatch: neither tokens nor experts may reach 2^30, got {logits.shape[:2]}")
    return logits


def _forward(call: Call) -> None:
    logits = _logits(call)
    tokens, experts, _ = logits.shape
    bias = _view(call, "bias", WIDE, (experts,)) if call.has("bias") else None
    rule = _checked_rule(call, experts)
    for name, dtype in (("weights", F32), ("ids", I32)):
        call.allocate(name, dtype, (tokens, rule.top_k))
        call.output(name)
    call.program.steps.append(ChooseExperts(rule, logits, bias, "ids", "weights"))


def _backward(call: Call) -> None:
    logits = _logits(call)
    rule: RouterRule = call.get("rule")
    choices = (logits.shape[0], rule.top_k)
    ids = _view(call, "ids", (I32,), choices)
    grad = _view(call, "grad", (F32,), choices)
    call.allocate("grad.logits", logits.dtype, logits.shape[:2])
    call.output("grad.logits")
    call.program.steps.append(LogitGradient(rule, logits, ids, grad, "grad.logits"))


FORWARD = Operation(_forward)
FORWARD.outlook = Outlook(per_token=("logits",))
BACKWARD = Operation(_backward)


def run_forward(arrays: Mapping[str, Array], rule: RouterRule) -> tuple[Array, Array]:
    """Weights and ids, from "logits" and any "bias". Seeing to torch's dispatch modes is left to the caller."""
    arguments = {**arrays, "rule": rule}
    results = FORWARD.runner(arguments, True, False)(arguments, None)
    return results["weights"], results["ids"]


def run_backward(arrays: Mapping[str, Array], rule: RouterRule) -> Array:
    """The gradient of "logits", from those, "ids" and the weights' "grad"."""
    arguments = {**arrays, "rule": rule}
    return BACKWARD.runner(arguments, True, False)(arguments, None)["grad.logits"]
