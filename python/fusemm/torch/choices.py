"""The router's choices sorted by expert, in plain torch, for the paths that need the rows as a tensor."""

import torch


class Choices:
    """Choices of no expert come last. Every sum has a fixed order, forward and backward.

    Attributes:
        experts: The expert of each sorted row, or the number of experts for a choice of none.
        ends: The running total of rows per expert.
    """

    def __init__(self, expert_ids: torch.Tensor, experts: int) -> None:
        self._shape = expert_ids.shape
        ids = expert_ids.flatten()
        is_held = (ids >= 0) & (ids < experts)
        self.experts, self._order = torch.where(is_held, ids, experts).sort(stable=True)
        self.ends = torch.searchsorted(self.experts, torch.arange(experts, device=ids.device), right=True)

    def sorted(self, per_choice: torch.Tensor, count: int | None = None) -> torch.Tensor:
        """One number for each of the first `count` rows, from one for each choice."""
        return per_choice.flatten()[self._order[:count]]

    def rows_of(self, x: torch.Tensor, count: int | None = None) -> torch.Tensor:
        """The token of each of the first `count` rows."""
        order = self._order[:count]
        top_k = self._shape[-1]
        # Indexing a broadcast by token and slot gives each gradient a place of its own, so none needs an atomic.
        per_choice = x.reshape(self._shape[:-1].numel(), 1, x.shape[-1]).expand(-1, top_k, -1)
        return per_choice[order // top_k, order % top_k]

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Sums each token's rows. Those that are missing at the end count as zeros."""
        width = rows.shape[-1]
        placed = rows.new_zeros(len(self._order), width).index_copy(0, self._order[: len(rows)], rows)
        return placed.view(*self._shape, width).sum(-2, dtype=torch.float32).to(rows.dtype)
