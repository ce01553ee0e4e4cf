"""The auxiliary loss that keeps a router's load even."""

from typing import Any

import torch

from ..layers.router.api import ScoreName, check_score
from ..tensor_adapter import torch_gate


def _check(logits: Any, expert_ids: Any, mask: Any) -> None:
    given = {"logits": logits, "expert_ids": expert_ids} | ({} if mask is None else {"mask": mask})
    torch_gate.check_tensors(given, torch_gate.check_shard)
    torch_gate.check_one_mesh(given)
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"logits shape mismatch: must be (..., experts), got {tuple(logits.shape)}")
    leading = tuple(logits.shape[:-1])
    if expert_ids.ndim != logits.ndim or expert_ids.shape[:-1] != leading or not expert_ids.shape[-1]:
        raise ValueError(f"expert_ids shape mismatch: expected {(*leading, 'top_k')}, got {tuple(expert_ids.shape)}")
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expert_ids dtype mismatch: must be int32 or int64, got {expert_ids.dtype}")
    if mask is not None and mask.shape != leading:
        raise ValueError(f"mask shape mismatch: expected {leading}, got {tuple(mask.shape)}")


def load_balancing_loss(
    logits: torch.Tensor, expert_ids: torch.Tensor, *, score: ScoreName = "softmax", mask: torch.Tensor | None = None
) -> torch.Tensor:
    """`E * sum(share of the choices * mean probability)` over the experts, as in the Switch Transformer.

    It is 1 when the load is even, whatever `top_k` is. Add about 0.01 of it to the model's loss.

    Args:
        logits: `(..., E)`, the router's.
        expert_ids: `(..., top_k)`, from `fusemm.route`. An id out of range adds to no expert's load, as in `moe`.
        score: As given to `route`. Sigmoids are divided by each token's sum, to make probabilities.
        mask: `(...)`, zero for the tokens that do not count, such as padding.

    Returns:
        A float32 scalar, which is differentiable in the logits.

    Raises:
        ValueError: Naming the argument that is wrong.

    Example:
        >>> import fusemm, torch
        >>> fusemm.torch.load_balancing_loss(torch.zeros(2, 4), torch.tensor([[0, 1], [2, 3]]))
        tensor(1.)
    """
    check_score(score)
    _check(logits, expert_ids, mask)
    experts = logits.shape[-1]
    logits = logits.float()  # The leading axes stay apart, as a DTensor's uneven shards cannot be folded.
    counts = torch.ones_like(logits[..., :1], dtype=torch.bool) if mask is None else mask[..., None] != 0
    tokens = counts.sum().clamp(min=1)

    logits = torch.where(counts, logits, 0)  # Padding may hold anything.
    log_scores = logits if score == "softmax" else torch.nn.functional.logsigmoid(logits)
    probabilities = (log_scores.softmax(-1) * counts).sum_to_size(experts) / tokens

    in_range = expert_ids.long().clamp(0, experts - 1)
    chosen = torch.zeros_like(logits).scatter_add(-1, in_range, (counts & (expert_ids == in_range)).float())
    shares = chosen.sum_to_size(experts) / (tokens * expert_ids.shape[-1])
    return experts * (shares * probabilities).sum()
