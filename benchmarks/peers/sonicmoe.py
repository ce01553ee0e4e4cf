"""SonicMoE's training step for a fixed top-k, less its router."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from .quack import gemm_config


@contextmanager
def _pinned(best):
    """Gives its GEMMs, which are QuACK's, the configs that won there. Its own search would take minutes."""
    from quack.gemm_interface import gemm_dgated, gemm_gated, gemm_tuned
    from sonicmoe.functional import backward, forward
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as combine

    def pin(gemm, kernel: str):
        return partial(gemm, config=gemm_config(*best(kernel)))

    def backward_gemm(a, b, out, **options):
        if "cu_seqlens_m" in options:
            kernel = "dx"
        else:
            kernel = "gather_wgrad_down" if out.is_contiguous() else "gather_wgrad_up"
        pin(gemm_tuned.fn, kernel)(a, b, out, **options)

    wide = [config for config in combine.configs if config.kwargs["BLOCK_H"] >= 1024 and config.num_warps == 4]
    with (
        patch.multiple(forward, gemm=pin(gemm_tuned.fn, "down"), gemm_gated=pin(gemm_gated, "gather_act")),
        patch.multiple(backward, gemm=backward_gemm, gemm_dgated=pin(gemm_dgated, "gather_dact")),
        patch.object(combine, "configs", wide),
    ):
        yield


def _layer(x, w_up, w_down, ids, weights):
    from sonicmoe import functional as sonic
    from sonicmoe.enums import ActivationType

    tokens, top_k = ids.shape
    experts = len(w_up)
    offsets = ids.new_empty(experts + 1)
    orders = [ids.new_empty(ids.numel()) for _ in range(3)]
    sonic.TC_topk_router_metadata_triton(ids, experts, ids.new_empty(experts), offsets, *orders)
    routing = *orders, None, False, ActivationType.SWIGLU  # None and False: every token has `top_k` experts.
    for_inference = in_halves = False
    activated, pre = sonic._UpProjection.apply(
        x, w_up.permute(1, 2, 0), None, offsets, ids.numel(), top_k, *routing, for_inference, in_halves
    )
    return sonic._DownProjection.apply(
        activated, pre, w_down.permute(1, 2, 0), None, weights, offsets, tokens, top_k, *routing
    )


def step(best, dy, x, w_up, w_down, ids, weights):
    """The result, and the gradients of all but `ids`. Gate and up are in pairs, ids int32, and `weights` float32."""
    leaves = x, w_up, w_down, weights = [tensor.detach().requires_grad_() for tensor in (x, w_up, w_down, weights)]
    with _pinned(best):
        y = _layer(x, w_up, w_down, ids, weights)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)
