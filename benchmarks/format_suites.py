"""Narrow formats beside our bf16 and beside torch's FP8."""

import os
from functools import partial
from unittest import mock

import torch
from torch.nn.functional import silu

import fusemm

from .contest import OURS, SHORT_BURSTS, Contest, Entrant, assert_close
from .data import Workload, from_halves, to_halves
from .kernel_suites import compiled, grouped_glu
from .timing import graphed

FORMATS = ("mxfp8", "mxfp4", "nvfp4")
WEIGHT_FORMATS = {name: {} for name in ("fp8_block", "fp8_channel", *FORMATS)} | {"int4": {"group_size": 128}}
_FP8_TOLERANCE = 0.06  # Tokens are rounded twice, to three bits of mantissa.
_BF16_RESULTS = {"ab12_dtype": torch.bfloat16, "c_dtype": torch.bfloat16}


def _speeds(ms: dict[str, float]) -> dict[str, dict[str, float]]:
    return {"speed over bf16": {name: ms[OURS] / time for name, time in ms.items() if name != OURS}}


def _swiglu(w: Workload, a, b, **options):
    if w.experts:
        return grouped_glu(w, a, b, **options)
    return partial(fusemm.gemm_swiglu_wrapper_sm100, a, b, **_BF16_RESULTS, **options)


def _from_bf16(w: Workload, x, weights):
    return _swiglu(w, x.bfloat16()[..., None], weights.bfloat16().view(-1, *weights.shape[-2:]).permute(1, 2, 0))


def scaled(w: Workload) -> Contest:
    """The forward fusion with both inputs block-scaled. Each format is checked against bf16 on its own values."""
    entrants = {OURS: Entrant(_from_bf16(w, w.x, w.w_up), lambda result: [])}
    for name in FORMATS:
        a, b = (fusemm.quantize(t, name) for t in (w.x, w.w_up))
        options = {"sfa_tensor": a.scales, "sfb_tensor": b.scales, "sf_vec_size": a.block_size}
        if w.experts and name == "mxfp8":  # This fusion then has to quantise its result, along both axes.
            options |= {"norm_const_tensor": torch.ones(1, device="cuda"), "d_dtype": torch.float8_e4m3fn}
        run = _swiglu(w, a.data, b.data, **options)
        assert_close(name, run()[0], _from_bf16(w, fusemm.dequantize(a), fusemm.dequantize(b))()[0])
        entrants[name] = Entrant(run, None)
    return Contest(2 * w.unit_flops, entrants, derive=_speeds, **SHORT_BURSTS)


def decode(w: Workload) -> Contest:
    """`linear` with quantised weights beside the same with bf16 ones."""
    linear = partial(fusemm.linear, w.x, activation="swiglu", group_ends=w.ends if w.experts else None)
    entrants = {OURS: Entrant(partial(linear, w.w_up), lambda result: [])}
    for name in FORMATS:
        weights = fusemm.quantize(w.w_up, name)
        entrants[name] = Entrant(partial(linear, weights), None)
        assert_close(name, linear(weights), linear(fusemm.dequantize(weights).bfloat16()))
    return Contest(2 * w.unit_flops, entrants, derive=_speeds, **SHORT_BURSTS)


def moe_decode(w: Workload) -> Contest:
    """The whole layer in every format, beside the same with bf16 weights."""
    tokens = w.rows // w.top_k
    routing = {"expert_ids": w.choices, "expert_weights": w.prob.view(tokens, w.top_k)}
    layer = partial(fusemm.moe, w.x[:tokens], **routing)
    entrants = {OURS: Entrant(graphed(partial(layer, w.w_up, w.w_down)), lambda result: [])}
    for name, options in WEIGHT_FORMATS.items():
        weights = [fusemm.quantize(weight, name, **options) for weight in (w.w_up, w.w_down)]
        replay = graphed(partial(layer, *weights))
        assert_close(name, replay(), layer(*(fusemm.dequantize(q).bfloat16() for q in weights)))
        entrants[name] = Entrant(replay, None)
    return Contest(0, entrants, derive=_speeds, **SHORT_BURSTS)


def portable_moe_decode(w: Workload) -> Contest:
    """A graph keeps the kernels that it was captured with."""
    with mock.patch.dict(os.environ, FUSEMM_MAINLOOP="portable"):
        return moe_decode(w)


def moe_fp8(w: Workload) -> Contest:
    """The layer's forward pass with block FP8 weights, at both precisions, beside the same with bf16 weights."""
    tokens = w.rows // w.top_k
    layer = partial(fusemm.moe, w.x[:tokens], expert_ids=w.choices, expert_weights=w.prob.view(tokens, w.top_k))
    weights = [fusemm.quantize(weight, "fp8_block") for weight in (w.w_up, w.w_down)]
    exact = layer(*(fusemm.dequantize(q).bfloat16() for q in weights))
    entrants = {OURS: Entrant(partial(layer, w.w_up, w.w_down), lambda result: [])}
    for name, precision in (("default precision", None), ('precision="fp8"', "fp8")):
        entrants[name] = Entrant(partial(layer, *weights, precision=precision), None)
        assert_close(name, entrants[name].run(), exact, _FP8_TOLERANCE)
    return Contest(3 * w.unit_flops, entrants, derive=_speeds, **SHORT_BURSTS)


def _activate(pre):
    up, gate = pre.chunk(2, -1)
    return pre, silu(gate) * up


def fp8(w: Workload) -> Contest:
    x = w.x.to(torch.float8_e4m3fn)
    weights = (w.w_up * 16).to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    sixteenth = torch.full((), 1 / 16, device="cuda")
    activate = compiled(_activate)
    ours = _swiglu(w, x[..., None], from_halves(weights, "blocks32", -2)[..., None], alpha=1 / 16)

    def peer(fast: bool):
        return activate(torch._scaled_mm(x, weights.T, one, sixteenth, out_dtype=torch.bfloat16, use_fast_accum=fast))

    entrants = {
        OURS: Entrant(ours, lambda result: (to_halves(result[0][..., 0], "blocks32", -1), result[1])),
        "_scaled_mm": Entrant(partial(peer, False)),
        "_scaled_mm, fast accumulation": Entrant(partial(peer, True)),
    }
    return Contest(2 * w.unit_flops, entrants)
