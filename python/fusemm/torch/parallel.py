"""Expert parallelism over a `torch.distributed` process group."""

from typing import Any

import torch
import torch.distributed as dist

from ..layers.api import check_choices, expert_count, moe
from .choices import Choices


class _Exchange(torch.autograd.Function):
    """All-to-all. Tensors that travel together are one node, so that every rank's backward pass sends in one order."""

    @staticmethod
    def forward(ctx: Any, group: Any, sent: list[int], received: list[int], *tensors: Any) -> Any:
        ctx.route = group, received, sent
        arrived = [tensor.new_empty(sum(received), *tensor.shape[1:]) for tensor in tensors]
        for target, tensor in zip(arrived, tensors, strict=True):
            dist.all_to_all_single(target, tensor.contiguous(), received, sent, group=group)
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, None, *_Exchange.apply(*ctx.route, *grads)


def expert_parallel_moe(
    x: Any, w_up: Any, w_down: Any, expert_ids: Any, expert_weights: Any, *, group: Any = None, **options: Any
) -> Any:
    """`fusemm.moe` with the experts spread over `group`: of E in all, rank r holds those from `r * E / ranks` on.

    Each rank passes its own tokens and its own experts' weights; ids are global. Every rank must call it, and run its
    backward pass, even with no tokens. No token is dropped, which costs one wait for the GPU to learn the counts.
    """
    check_choices(x, expert_ids, expert_weights)
    ranks, local = dist.get_world_size(group), expert_count(w_up)
    choices = Choices(expert_ids, ranks * local)
    sent = choices.ends.diff(prepend=choices.ends.new_zeros(1))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    sent_rows, received_rows = torch.stack([sent, received]).view(2, ranks, local).sum(-1).tolist()
    count = sum(sent_rows)
    rows, weights = _Exchange.apply(
        group, sent_rows, received_rows, choices.rows_of(x, count), choices.sorted(expert_weights, count)
    )
    ids = torch.arange(local, device=x.device).repeat(ranks).repeat_interleave(received, output_size=len(rows))
    results = moe(rows, w_up, w_down, ids[:, None], weights[:, None], **options)
    return choices.combine(*_Exchange.apply(group, received_rows, sent_rows, results))
