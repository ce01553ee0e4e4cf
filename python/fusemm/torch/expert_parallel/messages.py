"""What travels for a token: one row for each rank that holds any expert of its choice.

A message is two matrices. The first has the tokens, as they are or as FP8 bytes. The second has 32-bit words: each
choice's expert on the receiving rank or -1, then each choice's weight, and then any FP8 scales.
"""

from itertools import pairwise

import torch
from torch.nn.functional import pad

from ...formats.layouts import FP8_BLOCK, ceil_div
from ...layers.rows import QUANTIZE_ROWS, SUM_ROWS
from .meeting import MAX_CHUNKS
from .relay import Form, Message


def chunk_slices(tokens: int, chunks: int) -> list[slice]:
    """Consecutive and nearly equal. Each is a whole number of the slices for `MAX_CHUNKS`."""
    return [slice(*ends) for ends in pairwise(tokens * chunk // chunks for chunk in range(chunks + 1))]


def message_form(x: torch.Tensor, top_k: int, is_fp8: bool) -> Form:
    """That of the messages for tokens like these."""
    width = x.shape[1]
    if is_fp8:
        return [(width, torch.uint8), (2 * top_k + ceil_div(width, FP8_BLOCK), torch.int32)]
    return [(width, x.dtype), (2 * top_k, torch.int32)]


class Selection:
    """Some slots of a matrix, as a list in the order of their keys. Neither direction needs an atomic.

    Args:
        keys: One for each slot. Those of the chosen slots are the smallest.
        count: How many are chosen.
    """

    def __init__(self, keys: torch.Tensor, count: int) -> None:
        self._slots = keys.flatten().argsort(stable=True)[:count]
        self._rows = self._slots // keys.shape[1]
        numbers = torch.arange(count, dtype=torch.int32, device=keys.device)
        self._places = numbers.new_full((keys.numel(),), -1).index_copy_(0, self._slots, numbers).view(keys.shape)

    def rows_of(self, matrix: torch.Tensor) -> torch.Tensor:
        """For each chosen slot, the row of `matrix` that it lies in."""
        return matrix.index_select(0, self._rows)

    def slots_of(self, matrix: torch.Tensor) -> torch.Tensor:
        """The chosen slots of a matrix shaped like the keys, as one column."""
        return matrix.reshape(-1, 1).index_select(0, self._slots)

    def sum_by_row(self, listed: torch.Tensor) -> torch.Tensor:
        """The adjoint of `rows_of`. It sums in float32, in the order of the slots."""
        return SUM_ROWS({"rows": listed, "places": self._places})["sums"]

    def into_slots(self, column: torch.Tensor) -> torch.Tensor:
        """The adjoint of `slots_of`."""
        return column.new_zeros(self._places.numel()).index_copy_(0, self._slots, column[:, 0]).view_as(self._places)


class Addresses:
    """Which ranks each of this rank's tokens goes to.

    Args:
        expert_ids: Counted over the experts of all ranks.
        experts: How many each rank holds.
        ranks: How many there are.
    """

    def __init__(self, expert_ids: torch.Tensor, experts: int, ranks: int) -> None:
        self._ranks = ranks
        ids = expert_ids.long()
        self._local_ids = (ids % experts).int()
        # A choice of no expert goes to the rank after the last.
        self._owners = torch.where((ids >= 0) & (ids < experts * ranks), ids // experts, ranks)
        is_repeat = (self._owners[:, :, None] == self._owners[:, None, :]).tril(-1).any(-1)
        self._destinations = self._owners.masked_fill(is_repeat, ranks)

    def counts(self) -> torch.Tensor:
        """What `meeting.meet` takes."""
        both = torch.stack([self._destinations, self._owners])
        counts = both.new_zeros(MAX_CHUNKS, 2, self._ranks + 1)
        for counted, tokens in zip(counts, chunk_slices(both.shape[1], MAX_CHUNKS), strict=True):
            ranks = both[:, tokens].flatten(1)
            counted.scatter_add_(1, ranks, torch.ones_like(ranks))
        return counts[..., :-1].permute(2, 1, 0)

    def selection(self, tokens: slice, count: int) -> Selection:
        """The `count` rows of a chunk's message, by rank: each token's first choice there stands for the rest."""
        return Selection(self._destinations[tokens], count)

    def choices(self, tokens: slice, selection: Selection, top_k: int) -> torch.Tensor:
        """For each row of that message, `top_k` experts on its rank or -1."""
        owners = self._owners[tokens]
        is_there = selection.rows_of(owners) == selection.slots_of(owners)
        ids = torch.where(is_there, selection.rows_of(self._local_ids[tokens]), -1)
        return pad(ids, (0, top_k - ids.shape[1]), value=-1)


def pack(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, selection: Selection, is_fp8: bool) -> Message:
    """A chunk's message. `x` and `weights` have a row for each token, and `ids` one for each row of the message."""
    words = [ids, pad(selection.rows_of(weights).float(), (0, ids.shape[1] - weights.shape[1])).view(torch.int32)]
    if is_fp8:
        quantized = QUANTIZE_ROWS({"rows": x.contiguous()})
        x = quantized["values"].view(torch.uint8)[:, : x.shape[1]]
        words.append(selection.rows_of(quantized["scales"]).view(torch.int32))
    return [selection.rows_of(x), torch.cat(words, dim=1)]


def unpack(message: Message, top_k: int, choices: int, dtype: torch.dtype) -> tuple[Selection, dict[str, torch.Tensor]]:
    """The arguments of `moe` with a row for each choice, so that its buffers hold none for other ranks' experts."""
    x, words = message
    ids = words[:, :top_k]
    weights, scales = words[:, top_k:].view(torch.float32).tensor_split([top_k], dim=1)
    if x.dtype == torch.uint8:
        x = _dequantized(x, scales, dtype)
    selection = Selection((ids < 0).byte(), choices)
    return selection, {
        "x": selection.rows_of(x),
        "expert_ids": selection.slots_of(ids),
        "expert_weights": selection.slots_of(weights),
    }


def _dequantized(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The layer will round these to the same values again."""
    x = values.view(torch.float8_e4m3fn).to(dtype)
    blocks = x.shape[1] // FP8_BLOCK
    whole, rest = x.tensor_split([blocks * FP8_BLOCK], dim=1)
    whole.unflatten(1, (blocks, FP8_BLOCK)).mul_(scales[:, :blocks, None])
    rest.mul_(scales[:, -1:])
    return x
