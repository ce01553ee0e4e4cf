"""Four decoder layers shaped like Qwen3-30B-A3B's, in transformers, under each implementation of the experts."""

import copy
from functools import partial

import torch

import fusemm

from . import memory
from .contest import HOST_BOUND, OURS, Contest, Entrant
from .data import Workload

SEQUENCE = 4096
CONTEXT = 512


def qwen3_config(w: Workload, layers: int):
    """With the attention of Qwen3-30B-A3B."""
    from transformers import Qwen3MoeConfig

    return Qwen3MoeConfig(
        vocab_size=w.vocabulary,
        hidden_size=w.hidden,
        moe_intermediate_size=w.intermediate,
        num_hidden_layers=layers,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=w.experts,
        num_experts_per_tok=w.top_k,
        norm_topk_prob=True,
    )


def _models(w: Workload, implementations: list[str]) -> dict:
    """They share their weights."""
    from transformers import AutoModel

    fusemm.torch.register_transformers()
    torch.manual_seed(0)
    with torch.device("cuda"):
        first = AutoModel.from_config(qwen3_config(w, layers=4), dtype=torch.bfloat16)
    models = {name: copy.deepcopy(first, {id(p): p for p in first.parameters()}) for name in implementations}
    for name, model in models.items():
        model.set_experts_implementation(name)
    return models


def _train(model, x, dy):
    y = model(inputs_embeds=x, use_cache=False).last_hidden_state
    return y.detach(), *torch.autograd.grad(y, list(model.layers.parameters()), dy)


@torch.no_grad()
def _decode(model, x, cache):
    y = model(inputs_embeds=x, past_key_values=cache).last_hidden_state
    cache.crop(-1)
    return (y,)


def model(w: Workload) -> Contest:
    """A training step, or the decoding of one token for each sequence."""
    tokens = w.tokens
    # At 8,192 tokens "batched_mm" needs hundreds of GiB, and "eager" loops over the experts on the host.
    peers = ["grouped_mm", "batched_mm"] if w.decode else ["grouped_mm"]
    models = _models(w, [OURS, *peers])
    if w.decode:
        with torch.no_grad():
            cache = models[OURS](inputs_embeds=w.normal(tokens, CONTEXT, w.hidden), use_cache=True).past_key_values
        x = w.normal(tokens, 1, w.hidden)
        runs = {name: partial(_decode, model, x, cache) for name, model in models.items()}
    else:
        x, dy = (w.normal(tokens // SEQUENCE, SEQUENCE, w.hidden) for _ in range(2))
        if "compiled" in w.name:
            for model in models.values():
                for layer in model.layers:
                    layer.compile(dynamic=False)
        runs = {name: partial(_train, model, x.requires_grad_(), dy) for name, model in models.items()}
    # Rounding flips near ties in later routers, so agreement is checked on the first layer's experts.
    entrants = {
        name: Entrant(run, lambda _, name=name: [models[name].layers[0].mlp(x).detach()]) for name, run in runs.items()
    }
    return Contest(0, entrants, probes={"peak MiB": memory.peak}, **(HOST_BOUND if w.decode else {}))
