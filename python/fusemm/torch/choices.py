"""The router's choices sorted by expert, in plain torch, for the paths that need the rows as a tensor."""

from typing import Any

import torch


class Choices:
    """Choices of no expert come last. Every sum has a fixed order, forward and backward."""

    def __init__(self, expert_ids: Any, experts: int) -> None:
        self._shape, flat = expert_ids.shape, expert_ids.flatten()
        self.experts, self._order = torch.where((flat >= 0) & (flat < experts), flat, experts).sort(stable=True)
        self.ends = torch.searchsorted(self.experts, torch.arange(experts, device=flat.device), right=True)

    def sorted(self, per_choice: Any, count: int | None = None) -> Any:
        return per_choice.flatten()[self._order[:count]]

    def rows_of(self, x: Any, count: int | None = None) -> Any:
        """Indexing a broadcast by token and slot gives each gradient a place of its own, so none needs an atomic."""
        order, top_k = self._order[:count], self._shape[-1]
        return x.reshape(self._shape[:-1].numel(), 1, x.shape[-1]).expand(-1, top_k, -1)[order // top_k, order % top_k]

    def combine(self, rows: Any) -> Any:
        """Sums each token's rows. Those that are missing at the end count as zeros."""
        placed = rows.new_zeros(len(self._order), rows.shape[-1]).index_copy(0, self._order[: len(rows)], rows)
        return placed.view(*self._shape, rows.shape[-1]).sum(-2, dtype=torch.float32).to(rows.dtype)
