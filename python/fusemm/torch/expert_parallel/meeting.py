"""The exchange of a fixed size with which a call begins, and which every rank joins whatever its arguments are.

In it each says how much it will send, and what it takes the call to be. So all ranks go on to the same collectives, or
all raise. This is a call's one wait for the GPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...formats.dtypes import WIDE

MAX_CHUNKS = 4
CHUNK_COUNTS = (1, 2, 4)  # Tokens are counted by quarters, before it is known how many chunks there will be.
# Each further chunk reads the weights again, and reads and writes their float32 gradients. By calculation, that is
# about a tenth of the work on this many rows.
_ROWS_FOR_A_CHUNK = 2048


class Terms(NamedTuple):
    """What a rank takes the call to be, in integers. The defaults are those of a rank whose arguments were refused."""

    accepted: int = 0
    experts: int = 0
    width_in: int = 0
    width_out: int = 0
    dtype: int = 0  # An index into `WIDE`.
    is_fp8: int = 0
    chunks: int = 0  # Zero leaves the choice to us.
    has_backward: int = 0
    # Ranks may differ in the rest.
    wants_token_gradients: int = 0
    top_k: int = 0
    choices: int = 0


# The terms on which all ranks must agree.
_SHARED = {
    "experts": "the number of experts in w_up",
    "width_in": "the width of x",
    "width_out": "the width of w_down",
    "dtype": f"the dtype of x, counted along {WIDE}",
    "is_fp8": "whether precision is 'fp8'",
    "chunks": "chunks",
    "has_backward": "whether any argument requires grad, with grad enabled",
}


class Leg(NamedTuple):
    """One chunk's traffic: the rows that go to each rank, those that come from each, and the choices in these."""

    sent: list[int]
    received: list[int]
    choices: int


class Plan(NamedTuple):
    """What the ranks have settled."""

    legs: list[Leg]
    top_k: int  # The largest of any rank.
    returns_token_gradients: bool  # If one rank wants them, all send them back.

    def as_tensor(self) -> torch.Tensor:
        """On the host, as which it can be saved for the backward pass."""
        rows = [[self.top_k, self.returns_token_gradients, leg.choices, *leg.sent, *leg.received] for leg in self.legs]
        return torch.tensor(rows, device="cpu").flatten()

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, ranks: int) -> "Plan":
        """The inverse of `as_tensor`."""
        rows = tensor.view(-1, 3 + 2 * ranks).tolist()
        legs = [Leg(row[3 : 3 + ranks], row[3 + ranks :], choices=row[2]) for row in rows]
        return cls(legs, top_k=rows[0][0], returns_token_gradients=bool(rows[0][1]))


def message_device(x: Any, group: Any) -> torch.device:
    """Where this rank's messages must lie: with `x`, unless that is what is wrong."""
    if isinstance(x, torch.Tensor) and x.is_cuda:
        return x.device
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def meet(terms: Terms, counts: torch.Tensor, group: Any) -> Plan:
    """`counts` is (ranks, 2, MAX_CHUNKS): the rows, and the choices in them, that each quarter has for each rank."""
    sent, received, all_terms = _exchange(terms, counts, group)
    _check_agreement(all_terms)
    chunks = terms.chunks or _fitting_chunks(all_terms)
    rows_sent, _ = _by_chunk(sent, chunks)
    rows_received, choices_received = _by_chunk(received, chunks)
    return Plan(
        legs=[*map(Leg, rows_sent, rows_received, map(sum, choices_received))],
        top_k=max(other.top_k for other in all_terms),
        returns_token_gradients=any(other.wants_token_gradients for other in all_terms),
    )


def refuse(x: Any, group: Any) -> None:
    """Joins the meeting only to say that this rank cannot make the call."""
    shape = (dist.get_world_size(group), 2, MAX_CHUNKS)
    _exchange(Terms(), torch.zeros(shape, dtype=torch.int64, device=message_device(x, group)), group)


def _exchange(terms: Terms, counts: torch.Tensor, group: Any) -> tuple[torch.Tensor, torch.Tensor, list[Terms]]:
    """On the host: the counts that were sent, those that were received, and each rank's terms."""
    ours = torch.tensor(terms, device="cpu").to(counts.device, non_blocking=True)
    outgoing = torch.cat([ours.expand(len(counts), -1), counts.flatten(1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    both = torch.stack([outgoing, incoming]).cpu()
    sent, received = both[..., len(terms) :].unflatten(-1, counts.shape[1:])
    return sent, received, [*map(Terms._make, both[1, :, : len(terms)].tolist())]


def _by_chunk(counts: torch.Tensor, chunks: int) -> list[list[list[int]]]:
    """For rows and for choices, a number for each chunk and rank."""
    return counts.unflatten(-1, (chunks, -1)).sum(-1).permute(1, 2, 0).tolist()


def _check_agreement(all_terms: Sequence[Terms]) -> None:
    refused = [rank for rank, terms in enumerate(all_terms) if not terms.accepted]
    if refused:
        raise ValueError(f"the arguments of ranks {refused} were refused; the errors there say why")
    for field, meaning in _SHARED.items():
        values = [getattr(terms, field) for terms in all_terms]
        if len(set(values)) > 1:
            raise ValueError(f"ranks must agree on {meaning}; by rank it is {values}")


def _fitting_chunks(all_terms: Sequence[Terms]) -> int:
    """As many as leave the average expert enough rows in each. One rank alone has nothing to overlap."""
    if len(all_terms) == 1:
        return 1
    rows_per_expert = sum(terms.choices for terms in all_terms) // sum(terms.experts for terms in all_terms)
    return max([count for count in CHUNK_COUNTS if count * _ROWS_FOR_A_CHUNK <= rows_per_expert], default=1)
