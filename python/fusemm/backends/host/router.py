"""The router's choice of experts, and its gradient."""

import numpy as np

from ...formats.dtypes import F32, I32
from ...program.steps import ChooseExperts, LogitGradient, RouterRule, View
from .memory import Memory, Rows


def _read(view: View, memory: Memory) -> np.ndarray:
    # NumPy's order of summing follows the layout, which must not change a result.
    return np.ascontiguousarray(memory.read(view, Rows.all_of(view)))


def _scores(logits: np.ndarray, rule: RouterRule) -> np.ndarray:
    if rule.score == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _best_first(values: np.ndarray, *, excluded: np.ndarray | None = None) -> np.ndarray:
    """The indices along the last axis. NaN comes first, the excluded last, and equals stay in order."""
    criteria = [-values, ~np.isnan(values)]
    if excluded is not None:
        criteria.append(excluded)
    return np.lexsort(criteria, axis=-1)


def _outside_top_groups(biased: np.ndarray, rule: RouterRule, has_bias: bool) -> np.ndarray:
    tokens, experts = biased.shape
    size = experts // rule.groups
    rising = np.sort(biased.reshape(tokens, rule.groups, size), axis=2)  # NaN sorts to the end.
    worth = rising[..., -1] + rising[..., -2] if has_bias else rising[..., -1]
    ranks = np.argsort(_best_first(worth), axis=1)
    return (ranks >= rule.top_groups).repeat(size, axis=1)


def _shares(chosen: np.ndarray, rule: RouterRule) -> np.ndarray:
    """The weights before `scale`."""
    if not rule.normalize:
        return chosen
    total = chosen.sum(axis=1, keepdims=True)
    return chosen / np.where(total == 0, 1, total)


def choose_experts(step: ChooseExperts, memory: Memory) -> None:
    rule = step.rule
    scores = _scores(_read(step.logits, memory), rule)
    biased = scores + _read(step.bias, memory) if step.bias else scores
    excluded = _outside_top_groups(biased, rule, step.bias is not None) if rule.groups > 1 else None
    ids = _best_first(biased, excluded=excluded)[:, : rule.top_k]
    weights = _shares(np.take_along_axis(scores, ids, axis=1), rule) * np.float32(rule.scale)
    memory.flat(step.ids, I32, ids.size)[:] = ids.ravel()
    memory.flat(step.weights, F32, ids.size)[:] = weights.ravel()


def logit_gradient(step: LogitGradient, memory: Memory) -> None:
    rule = step.rule
    scores = _scores(_read(step.logits, memory), rule)
    ids = memory.codes(step.ids, Rows.all_of(step.ids)).view(I32)
    chosen = np.take_along_axis(scores, ids, axis=1)
    shares = _shares(chosen, rule)
    grad = _read(step.grad, memory) * np.float32(rule.scale)
    total = (grad * shares).sum(axis=1, keepdims=True)

    gradient = np.zeros_like(scores)
    by_log_score = shares * (grad - total if rule.normalize else grad)
    np.put_along_axis(gradient, ids, by_log_score * (1 - chosen) if rule.score == "sigmoid" else by_log_score, axis=1)
    if rule.score == "softmax" and not rule.normalize:  # Normalising cancels the softmax's own sum.
        gradient -= scores * total
    target = View(step.target, step.logits.dtype, step.logits.shape, (scores.shape[1], 1, 0))
    memory.write(target, Rows.all_of(target), None, gradient)
