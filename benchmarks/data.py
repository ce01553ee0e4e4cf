"""The workloads, and seeded bf16 tensors for each."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

RUNS = {"halves": None, "pairs": 1, "blocks32": 32}


@dataclass
class Workload:
    """The sizes of one layer. `rows` counts routed rows, and a dense layer has no experts."""

    name: str
    rows: int
    hidden: int
    intermediate: int
    experts: int = 0
    top_k: int = 1
    device: str = "cuda"  # On "cpu" the tensors are left uninitialised: that is enough to compile from.

    @property
    def decode(self) -> bool:
        return self.name.endswith("decode")

    @property
    def unit_flops(self) -> float:
        """Of one product of rows by hidden by intermediate."""
        return 2.0 * self.rows * self.hidden * self.intermediate

    @property
    def activation_bytes(self) -> int:
        return 2 * self.rows * self.intermediate

    @property
    def busy_share(self) -> float:
        """Of the experts, those that have rows."""
        return int(self.offsets.diff().count_nonzero()) / self.experts if self.experts else 1.0

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return tensor if self.device == "cpu" else tensor.normal_(0, scale, generator=self._generator)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)

    @cached_property
    def _popularity(self) -> torch.Tensor:
        return 0.5 + torch.rand(self.experts, device=self.device, generator=self._generator)

    @cached_property
    def ends(self) -> torch.Tensor:
        picks = torch.multinomial(self._popularity, self.rows, replacement=True, generator=self._generator)
        return torch.bincount(picks, minlength=self.experts).cumsum(0).int()

    @cached_property
    def offsets(self) -> torch.Tensor:
        """The ends with a leading zero."""
        return torch.nn.functional.pad(self.ends, (1, 0))

    @cached_property
    def choices(self) -> torch.Tensor:
        return torch.multinomial(
            self._popularity.expand(self.rows // self.top_k, -1), self.top_k, generator=self._generator
        )

    @cached_property
    def prob(self) -> torch.Tensor:
        return torch.rand(self.rows, device=self.device, generator=self._generator)

    @cached_property
    def x(self) -> torch.Tensor:
        return self.normal(self.rows, self.hidden)

    @cached_property
    def dy(self) -> torch.Tensor:
        return self.normal(self.rows, self.hidden)

    @cached_property
    def pre(self) -> torch.Tensor:
        """Stands for a pre-activation or its gradient."""
        return self.normal(self.rows, 2 * self.intermediate)

    @cached_property
    def w_up(self) -> torch.Tensor:
        return self._weight(2 * self.intermediate, self.hidden)

    @cached_property
    def w_down(self) -> torch.Tensor:
        return self._weight(self.hidden, self.intermediate)

    def _weight(self, n: int, k: int) -> torch.Tensor:
        shape = (self.experts, n, k) if self.experts else (n, k)
        return self.normal(*shape, scale=k**-0.5)


def from_halves(x: torch.Tensor, layout: str, axis: int) -> torch.Tensor:
    """A copy of [gate | up] along a negative `axis`, in another gate layout."""
    return x.unflatten(axis, (2, -1, RUNS[layout])).transpose(axis - 2, axis - 1).flatten(axis - 2, axis).contiguous()


def to_halves(x: torch.Tensor, layout: str, axis: int) -> torch.Tensor:
    """The inverse of `from_halves`."""
    return x.unflatten(axis, (-1, 2, RUNS[layout])).transpose(axis - 2, axis - 1).flatten(axis - 2, axis)


def load(*families: str, device: str = "cuda") -> list[Workload]:
    """The workloads of these families of `workloads.json`."""
    table = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return [Workload(**entry, device=device) for family in families for entry in table[family]]
