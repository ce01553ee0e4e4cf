"""Whole layers, forward and backward."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import silu

import fusemm

from . import quack_peer as quack
from . import timing
from .contest import OURS, SUSTAINED, Contest, Entrant
from .data import Workload, from_halves, to_halves
from .kernel_suites import compiled


def training_step(layer, dy, *inputs):
    y = layer(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def held_mib(layer, *inputs) -> float:
    """What stays allocated after the forward pass, less its result."""
    before = torch.cuda.memory_allocated()
    y = layer(*inputs)
    return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def _plain_mlp(x, w_up, w_down):
    gate, up = (x @ w_up.T).chunk(2, -1)
    return (silu(gate) * up) @ w_down.T


def _mlp_inputs(w: Workload):
    return [x.requires_grad_() for x in (w.x, w.w_up, w.w_down)]


def mlp(w: Workload) -> Contest:
    """A training step against the compiled formula."""
    inputs = _mlp_inputs(w)
    layers = {OURS: fusemm.mlp, "torch.compile": compiled(_plain_mlp)}
    return Contest(
        9 * w.unit_flops, {name: Entrant(partial(training_step, f, w.dy, *inputs)) for name, f in layers.items()}
    )


def moe_inputs(w: Workload):
    """The incoming gradient, and the arguments of `fusemm.moe`."""
    tokens = w.rows // w.top_k
    x = w.normal(tokens, w.hidden)
    weights = w.prob.view(tokens, -1).bfloat16()
    return w.normal(tokens, w.hidden), (
        *(t.requires_grad_() for t in (x, w.w_up, w.w_down)),
        w.choices,
        weights.requires_grad_(),
    )


def _transformers_experts(w: Workload):
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=w.hidden,
        moe_intermediate_size=w.intermediate,
        num_experts=w.experts,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts._parameters.update(gate_up_proj=w.w_up, down_proj=w.w_down)
    run = compiled(experts)
    return lambda x, w_up, w_down, ids, weights: run(x, ids, weights)


@compiled
def _route(ids, weights, experts: int):
    keys, order = ids.flatten().short().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device="cuda", dtype=torch.short), out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
    return offsets, (order // ids.shape[1]).int(), places.view(ids.shape).int(), weights.flatten()[order].float()


@compiled
def _combine(rows, places, weights=None):
    terms = (
        rows[places[:, k]].float() * (1 if weights is None else weights[:, k, None]) for k in range(places.shape[1])
    )
    return sum(terms).to(rows.dtype)


@torch.no_grad()
def _quack_step(config, dy, x, w_up, w_down, ids, weights):
    offsets, sources, places, prob = _route(ids, weights, len(w_up))
    pre, hidden = quack.act(config("gather_act"), x, w_up, offsets, sources)
    y = _combine(quack.rows_gemm(config("down"), hidden, w_down.mT, offsets), places, weights)
    dpre, hidden, dprob = quack.dact(config("gather_dact"), dy, w_down, pre, prob, offsets, sources)
    d_down = quack.wgrad(config("gather_wgrad_down"), dy, hidden, offsets, sources)
    d_up = quack.wgrad(config("gather_wgrad_up"), x, dpre, offsets, sources, transposed=True)
    return y, _combine(quack.rows_gemm(config("dx"), dpre, w_up, offsets), places), d_up, d_down, dprob[places]


def _with_w_up_gradient_in_halves(results):
    y, dx, d_up, *others = results
    return y, dx, to_halves(d_up, "pairs", -2), *others


def moe(w: Workload) -> Contest:
    """A training step, routing included, against transformers' experts and a layer built from QuACK's kernels."""
    dy, inputs = moe_inputs(w)
    theirs = _transformers_experts(w)
    x, w_up, *rest = (t.detach() for t in inputs)
    operands = dy, x, from_halves(w_up, "pairs", -2), *rest
    layers = {OURS: fusemm.moe, "transformers, compiled": theirs}
    entrants = {name: Entrant(partial(training_step, layer, dy, *inputs)) for name, layer in layers.items()}
    entrants |= quack.entrants(lambda best: _quack_step(best, *operands), _with_w_up_gradient_in_halves, w)
    for entrant in entrants.values():
        entrant.run()
    held = {name: held_mib(layer, *inputs) for name, layer in layers.items()}
    weight_bytes = w.w_up.nbytes + w.w_down.nbytes
    return Contest(9 * w.unit_flops, entrants, notes={"MiB held": held}, moved_bytes=3 * weight_bytes, **SUSTAINED)


def published(w: Workload) -> Contest:
    """A training step alone, with the rate of each pass."""
    dy, inputs = moe_inputs(w)
    y = fusemm.moe(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    passes = {
        "forward": partial(fusemm.moe, *inputs),
        "backward": partial(torch.autograd.grad, y, leaves, dy, retain_graph=True),
    }
    times = timing.interleave(passes, rounds=3)
    rates = {name: units * w.unit_flops / times[name] / 1e9 for name, units in (("forward", 3), ("backward", 6))}
    return Contest(
        9 * w.unit_flops, {OURS: Entrant(partial(training_step, fusemm.moe, dy, *inputs))}, notes={"TFLOP/s": rates}
    )


def growth(w: Workload) -> Contest:
    """A training step at ten times the rows. Its peak memory leaves out the inputs."""
    runs = {}
    peaks = {}
    for name, sized in ((OURS, replace(w)), ("tenfold", replace(w, rows=10 * w.rows))):
        dy, inputs = moe_inputs(sized) if w.experts else (sized.dy, _mlp_inputs(sized))
        runs[name] = partial(training_step, fusemm.moe if w.experts else fusemm.mlp, dy, *inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runs[name]()
        peaks[name] = torch.cuda.max_memory_allocated() - before

    def derive(ms: dict[str, float]) -> dict[str, dict[str, float]]:
        return {"growth": {"time": ms["tenfold"] / ms[OURS], "memory": peaks["tenfold"] / peaks[OURS]}}

    entrants = {OURS: Entrant(runs[OURS], lambda result: []), "tenfold": Entrant(runs["tenfold"], None)}
    return Contest(9 * w.unit_flops, entrants, derive=derive)
