"""The workloads, and seeded bf16 tensors for each."""

import json
import random
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

import fusemm

RUNS = {"halves": None, "pairs": 1, "blocks32": 32}
WEIGHT_BITS = {"bf16": 16, "fp8_block": 8, "fp8_channel": 8, "mxfp8": 8, "mxfp4": 4, "nvfp4": 4, "int4": 4}
LORA_RANK = 16

_DRAWN_SHAPES = 5  # Of each kind, dense and grouped.
_DRAWN_TOKENS = (3000, 20000)
# So that a drawn layer is no larger than the largest listed one.
_MOST_WEIGHTS = 1.5e9
_MOST_PRODUCTS = 1e12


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
    projection: str | None = None  # "up" or "down", where only one is timed.
    layers: int = 1  # This and the next are of a whole model.
    vocabulary: int = 256

    @property
    def tokens(self) -> int:
        return self.rows // self.top_k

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

    @property
    def sizes(self) -> list[int]:
        return self.offsets.diff().tolist()

    @cached_property
    def choices(self) -> torch.Tensor:
        return torch.multinomial(self._popularity.expand(self.tokens, -1), self.top_k, generator=self._generator)

    @cached_property
    def logits(self) -> torch.Tensor:
        """Their top k are `choices`, in that order and with no tie."""
        others = -self.normal(self.tokens, self.experts).abs()
        falling = torch.linspace(2, 1, self.top_k, dtype=others.dtype, device=self.device)
        return others.scatter(1, self.choices, falling.expand(self.tokens, -1))

    @cached_property
    def routing(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights that a softmax router makes of `logits`."""
        return self.choices.int(), self.logits.gather(1, self.choices).float().softmax(1)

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

    @cached_property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows and the weight of `projection`."""
        if self.projection == "up":
            return self.x, self.w_up
        return self.normal(self.rows, self.intermediate), self.w_down

    def _weight(self, n: int, k: int) -> torch.Tensor:
        shape = (self.experts, n, k) if self.experts else (n, k)
        return self.normal(*shape, scale=k**-0.5)


def from_halves(x: torch.Tensor, layout: str, axis: int) -> torch.Tensor:
    """A copy of [gate | up] along a negative `axis`, in another gate layout."""
    return x.unflatten(axis, (2, -1, RUNS[layout])).transpose(axis - 2, axis - 1).flatten(axis - 2, axis).contiguous()


def to_halves(x: torch.Tensor, layout: str, axis: int) -> torch.Tensor:
    """The inverse of `from_halves`."""
    return x.unflatten(axis, (-1, 2, RUNS[layout])).transpose(axis - 2, axis - 1).flatten(axis - 2, axis)


def stored(weight: torch.Tensor, format: str):
    """As the layers take it, in any of `WEIGHT_BITS`."""
    return weight if format == "bf16" else fusemm.quantize(weight, format)


def rounded(weight: torch.Tensor, format: str) -> torch.Tensor:
    """The numbers that the format keeps, in bf16."""
    return weight if format == "bf16" else fusemm.dequantize(stored(weight, format)).bfloat16()


def _entries(family: str) -> list[dict]:
    return json.loads(Path(__file__).with_name("workloads.json").read_text())[family]


def load(*families: str, device: str = "cuda") -> list[Workload]:
    """The workloads of these families of `workloads.json`."""
    return [Workload(**entry, device=device) for family in families for entry in _entries(family)]


def draw(kind: str, seed: int) -> list[Workload]:
    """Layers of real "dense" or "grouped" models, with odd numbers of tokens. A large one keeps some of its experts."""
    chance = random.Random(f"{kind} {seed}")
    drawn = []
    for entry in chance.sample(_entries(f"{kind}-models"), _DRAWN_SHAPES):
        w = Workload(**entry, rows=0)
        matrix = w.hidden * w.intermediate
        experts = min(w.experts, max(int(_MOST_WEIGHTS / (3 * matrix)), 2 * w.top_k))
        most_tokens = min(int(_MOST_PRODUCTS / (matrix * w.top_k)), _DRAWN_TOKENS[1])
        tokens = chance.randrange(_DRAWN_TOKENS[0], most_tokens) | 1
        name = f"{w.name}{'-shard' if experts < w.experts else ''}@{tokens}"
        drawn.append(replace(w, name=name, rows=tokens * w.top_k, experts=experts))
    return drawn


# Each of these turns one layer into several workloads.


def by_projection(w: Workload) -> list[Workload]:
    return [replace(w, name=f"{w.name}-{projection}", projection=projection) for projection in ("up", "down")]


def _by_tokens(w: Workload, counts: tuple[int, ...]) -> list[Workload]:
    model = re.sub(r"@\d+", "", w.name)
    return [replace(w, name=f"{model}-{tokens}-token-decode", rows=tokens * w.top_k) for tokens in counts]


def by_tokens(w: Workload) -> list[Workload]:
    return _by_tokens(w, (1, 8, 64, 512))


def by_projection_and_tokens(w: Workload) -> list[Workload]:
    """One that is for decoding already stays as it is."""
    if w.decode:
        return [w]
    return [one for half in by_projection(w) for one in _by_tokens(half, (1, 8, 16, 64, 128, 256, 512))]
