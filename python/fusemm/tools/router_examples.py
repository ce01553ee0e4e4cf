"""Calls of `route` for `verify` and the stress checks, and the error that a GPU is allowed in them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..backends.host.memory import Memory, Rows
from ..formats.dtypes import BF16, F16, F32
from ..layers.router.passes import run_backward, run_forward
from ..program.steps import ChooseExperts, LogitGradient, RouterRule

_ERROR = 2.0**-17  # Relative, of a weight whose logits lie within 3 of zero. A GPU's exponential is approximate.


def _inputs(rule: RouterRule, tokens: int, experts: int, dtype: str, bias_dtype: str | None) -> dict[str, np.ndarray]:
    """Any two scores are equal or well apart, so that every correct back end chooses the same experts."""
    rng = np.random.default_rng((tokens, experts))
    logits = (rng.integers(-12, 13, (tokens, experts)) / 4).astype(dtype)
    if bias_dtype is None:
        return {"logits": logits}
    bias = rng.uniform(-0.5, 0.5, experts).astype(bias_dtype)
    nudge = rng.uniform(-1e-4, 1e-4, experts).astype(F32)
    one, other = (run_forward({"logits": logits, "bias": bias.astype(F32) + x}, rule)[1] for x in (nudge, -nudge))
    return {"logits": logits[(one == other).all(axis=1)], "bias": bias}


def router_example(
    rule: RouterRule, experts: int, dtype: str, bias_dtype: str | None, place: Callable[[Any], Any], tokens: int = 300
) -> dict[str, Any]:
    """The results of both passes."""
    inputs = _inputs(rule, tokens, experts, dtype, bias_dtype)
    grad = np.random.default_rng(0).uniform(-1, 1, (len(inputs["logits"]), rule.top_k)).astype(F32)
    arrays = {name: place(array) for name, array in inputs.items()}
    weights, ids = run_forward(arrays, rule)
    gradient = run_backward({"logits": arrays["logits"], "ids": ids, "grad": place(grad)}, rule)
    return {"weights": weights, "ids": ids, "grad.logits": gradient}


ROUTER_EXAMPLES = {
    "route:softmax": partial(router_example, RouterRule(8, "softmax", True, 1, 1, 1.0), 128, BF16, None),
    "route:groups": partial(router_example, RouterRule(8, "sigmoid", True, 8, 4, 2.5), 256, F32, F32),
    "route:from_memory": partial(router_example, RouterRule(33, "softmax", False, 3, 2, 1.0), 63, F16, BF16),
}


def allow_error(step: ChooseExperts | LogitGradient, addresses: Mapping[str, int], allowance: float) -> None:
    """Moves the host's results up by the allowed error, or down if `allowance` is negative."""
    memory = Memory(addresses)
    tokens, experts, _ = step.logits.shape
    if isinstance(step, ChooseExperts):
        weights = memory.flat(step.weights, F32, tokens * step.rule.top_k)
        weights += allowance * _ERROR * np.abs(weights)
        return
    gradient = memory.flat(step.target, step.logits.dtype, tokens * experts)
    limits = ml_dtypes.finfo(gradient.dtype)
    values = gradient.astype(F32)
    # Its terms cancel, so its error goes by their size. Rounding may then end one step away.
    term = abs(step.rule.scale) * np.abs(memory.read(step.grad, Rows.all_of(step.grad))).max(initial=0)
    gradient[:] = values + allowance * (_ERROR * term + float(limits.eps) * np.abs(values))
