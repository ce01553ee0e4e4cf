"""The router as users call it."""

import numbers
from typing import Any, Literal, get_args

from ..._typing import Array, ArrayT
from ...program.steps import RouterRule
from ...tensor_adapter import is_jax_array, is_torch_tensor
from ..leading_axes import as_matrix, with_leading_axes
from .passes import run_forward

ScoreName = Literal["softmax", "sigmoid"]
_SCORES = get_args(ScoreName)


def positive_integer(name: str, value: Any) -> int:
    """The argument of that name, checked."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def check_score(score: ScoreName) -> None:
    """Raises unless it is one that we have."""
    if not isinstance(score, str) or score not in _SCORES:
        raise ValueError(f"score must be 'softmax' or 'sigmoid', got {score!r}")


def _rule(top_k: int, score: ScoreName, normalize: bool, groups: int, top_groups: int, scale: float) -> RouterRule:
    check_score(score)
    if not isinstance(normalize, (bool, numbers.Integral)) or normalize not in (False, True):
        raise ValueError(f"normalize must be True or False, got {normalize!r}")
    if not isinstance(scale, (float, numbers.Real)):
        raise ValueError(f"scale must be a number, got {scale!r}")
    return RouterRule(
        top_k=positive_integer("top_k", top_k),
        score=score,
        normalize=bool(normalize),
        groups=positive_integer("groups", groups),
        top_groups=positive_integer("top_groups", top_groups),
        scale=float(scale),
    )


def route(
    logits: ArrayT,
    top_k: int,
    *,
    score: ScoreName = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[ArrayT, ArrayT]:
    """Chooses each token's experts and weighs them, in one launch.

    Experts are chosen by score plus `bias`, best first. Ties go to the lowest index, and NaN counts as the best. A
    token's ids are distinct and in range, whatever its logits hold.

    Args:
        logits: `(..., E)` in bf16, fp16 or float32, from NumPy, torch or JAX.
        top_k: How many experts each token gets.
        score: The function that makes float32 scores of the logits.
        normalize: Whether a token's weights are divided by their sum, unless that is zero.
        bias: `(E,)`. It steers the choice alone, so it is no part of the weights and gets no gradient.
        groups: Into how many equal, consecutive groups the experts fall.
        top_groups: How many of the best groups may be chosen from. A group counts as its best score or, with a `bias`,
            as the sum of its two best biased scores.
        scale: Multiplies the weights.

    Returns:
        `(weights, ids)`, each `(..., top_k)`. The weights are the chosen scores in float32, and are differentiable in
        the logits. The ids are int32.

    Raises:
        ValueError: Naming the argument that is wrong. Nothing has been launched.

    Example:
        >>> import fusemm, numpy
        >>> logits = numpy.array([[0, 2, -1, 2]], "float32")
        >>> weights, ids = fusemm.route(logits, 2)
        >>> weights.tolist(), ids.tolist()
        ([[0.5, 0.5]], [[1, 3]])
    """
    rule = _rule(top_k, score, normalize, groups, top_groups, scale)
    rows = as_matrix("logits", logits)
    arrays = {"logits": rows} if bias is None else {"logits": rows, "bias": bias}
    if is_torch_tensor(rows):
        import fusemm.layers.router.torch_ops as torch_ops  # A relative import takes three times as long.

        weights, ids = torch_ops.apply(arrays, rule)
    elif is_jax_array(rows):
        from .jax_vjp import differentiable

        weights, ids = differentiable(arrays, rule)
    else:
        weights, ids = run_forward(arrays, rule)
    return with_leading_axes(weights, logits, rows), with_leading_axes(ids, logits, rows)
