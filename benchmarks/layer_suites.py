"""Whole layers, forward and backward."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import silu

import fusemm

from . import memory, timing
from .contest import OURS, SHORT_BURSTS, SUSTAINED, Contest, Entrant, Notes, deferred, unchecked
from .data import LORA_RANK, Workload, from_halves, rounded, stored, to_halves
from .kernel_suites import compiled
from .peers import quack, sonicmoe

PEAK_MEMORY = {"peak MiB": memory.peak_beyond_inputs}


def training_step(layer, dy, *inputs):
    y = layer(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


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
    x = w.normal(w.tokens, w.hidden)
    weights = w.prob.view(w.tokens, -1).bfloat16()
    return w.normal(w.tokens, w.hidden), (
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
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device, dtype=torch.short), out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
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
    """A training step, routing included, against transformers' experts, SonicMoE and a layer of QuACK's kernels."""
    dy, inputs = moe_inputs(w)
    x, w_up, w_down, ids, weights = (t.detach() for t in inputs)
    operands = dy, x, from_halves(w_up, "pairs", -2), w_down
    for_sonic = *operands, ids.int(), weights.float()
    layers = {OURS: fusemm.moe, "transformers, compiled": _transformers_experts(w)}
    entrants = {name: Entrant(partial(training_step, layer, dy, *inputs)) for name, layer in layers.items()}
    for entrant in entrants.values():
        entrant.run()
    held = {name: memory.held(layer, *inputs) for name, layer in layers.items()}
    in_halves = _with_w_up_gradient_in_halves
    entrants |= quack.entrants(lambda best: _quack_step(best, *operands, ids, weights), in_halves, w)
    entrants |= quack.entrants(lambda best: sonicmoe.step(best, *for_sonic), in_halves, w, "SonicMoE")
    options = {"notes": {"MiB held": held}, "moved_bytes": 3 * (w_up.nbytes + w_down.nbytes)}
    return Contest(9 * w.unit_flops, entrants, probes=PEAK_MEMORY, **options, **SUSTAINED)


def _adapter(w: Workload, weight) -> list[torch.Tensor]:
    """A and B. Their product is as large as the weight, so that no error in it can hide."""
    experts, n, k = weight.shape
    pair = w.normal(experts, LORA_RANK, k, scale=k**-0.5), w.normal(experts, n, LORA_RANK, scale=LORA_RANK**-0.5)
    return [tensor.requires_grad_() for tensor in pair]


def lora(w: Workload) -> Contest:
    """A step with adapters on both projections, beside the frozen bf16 layer's forward pass and input gradient."""
    dy, (x, *_, ids, weights) = moe_inputs(w)
    bases = w.w_up.detach(), w.w_down.detach()
    leaves = x, weights, *_adapter(w, w.w_up), *_adapter(w, w.w_down)

    def frozen(x, weights):
        return fusemm.moe(x, *bases, ids, weights)

    def adapted(w_up, w_down, x, weights, a_up, b_up, a_down, b_down):
        return fusemm.moe(x, w_up, w_down, ids, weights, lora_up=(a_up, b_up), lora_down=(a_down, b_down))

    def merged(w_up, w_down, x, weights, a_up, b_up, a_down, b_down):
        return fusemm.moe(x, w_up.baddbmm(b_up, a_up), w_down.baddbmm(b_down, a_down), ids, weights)

    def step(layer, convert, format: str):
        return partial(training_step, partial(layer, *(convert(base, format) for base in bases)), dy, *leaves)

    entrants = {"frozen": Entrant(partial(training_step, frozen, dy, x, weights), unchecked)}
    for format in ("bf16", "mxfp4", "nvfp4", "int4"):
        run = deferred(step, adapted, stored, format)
        entrants[format] = Entrant(run, expected=lambda format=format: step(merged, rounded, format)())

    def derive(ms: dict[str, float]) -> Notes:
        return {
            "time over frozen": {name: time / ms["frozen"] for name, time in ms.items() if name != "frozen"},
            "MiB of the bf16 weights": {"": sum(base.nbytes for base in bases) / 2**20},
        }

    return Contest(6 * w.unit_flops, entrants, derive=derive, probes=PEAK_MEMORY, **SHORT_BURSTS)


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
        peaks[name] = memory.peak_beyond_inputs(runs[name])

    def derive(ms: dict[str, float]) -> Notes:
        return {"growth": {"time": ms["tenfold"] / ms[OURS], "memory": peaks["tenfold"] / peaks[OURS]}}

    entrants = {OURS: Entrant(runs[OURS], unchecked), "tenfold": Entrant(runs["tenfold"], None)}
    return Contest(9 * w.unit_flops, entrants, derive=derive)
