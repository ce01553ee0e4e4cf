"""Single fusions against their peers. Every entrant stores the same results."""

import os
from functools import partial

import torch
from torch.nn.functional import grouped_mm, silu

import fusemm
from fusemm.engine.operation import Operation
from fusemm.formats.dtypes import BF16, HALF
from fusemm.formula.activations import silu as silu_curve
from fusemm.fusions.gradients import dprob_view
from fusemm.fusions.products import grouped_product
from fusemm.fusions.results import store_result
from fusemm.program.call import Call

from . import peers
from .contest import OURS, SUSTAINED, Contest, Entrant, alone
from .data import Workload, from_halves, to_halves
from .peers import cudnn, quack
from .peers.padding import padded_groups


def compiled(function):
    return torch.compile(function, dynamic=False)


def _product(x, w, ends):
    return x @ w.T if ends is None else grouped_mm(x, w.mT, offs=ends)


def _swiglu(x, w, ends):
    pre = _product(x, w, ends)
    gate, up = pre.chunk(2, -1)
    return pre, silu(gate) * up


def grouped_glu(w: Workload, x, weights, **options):
    ones = torch.ones(w.rows, 1, 1, device=w.device)
    options = {"sfa_tensor": None, "generate_c": True, "prob_tensor": ones} | options
    return partial(
        fusemm.grouped_gemm_glu_wrapper_sm100,
        x,
        padded_offsets=w.ends,
        alpha_tensor=ones[: w.experts, 0, 0],
        b_tensor=weights,
        **options,
    )


def _our_forward(w: Workload):
    """The call, and how to put its pre-activation in halves."""
    if w.experts:
        run = grouped_glu(w, w.x[..., None], from_halves(w.w_up, "blocks32", -2).permute(1, 2, 0))
        return run, lambda pre: to_halves(pre, "blocks32", -1)
    up_first = from_halves(w.w_up.roll(w.intermediate, 0), "blocks32", -2)
    run = partial(
        fusemm.gemm_swiglu_wrapper_sm100,
        w.x[..., None],
        up_first[..., None],
        ab12_dtype=torch.bfloat16,
        c_dtype=torch.bfloat16,
    )
    return run, lambda pre: to_halves(pre, "blocks32", -1).roll(w.intermediate, 1)


def forward(w: Workload) -> Contest:
    """The gate and up projection with SwiGLU, dense or grouped."""
    ends = w.ends if w.experts else None
    ours, in_halves = _our_forward(w)
    paired = from_halves(w.w_up, "pairs", -2)
    offsets = w.offsets if w.experts else None
    return Contest(
        2 * w.unit_flops,
        {
            OURS: Entrant(ours, lambda result: (in_halves(result[0][..., 0]), result[1])),
            **quack.entrants(
                lambda best: quack.act(best("act" if w.experts else "dense_act"), w.x, paired, offsets),
                lambda result: (to_halves(result[0], "pairs", -1), result[1]),
                w,
            ),
            "torch": Entrant(partial(_swiglu, w.x, w.w_up, ends)),
            "torch.compile": Entrant(partial(compiled(_swiglu), w.x, w.w_up, ends)),
            "bare GEMM": Entrant(partial(_product, w.x, w.w_up, ends), None),
        },
        moved_bytes=w.w_up.nbytes * w.busy_share + w.x.nbytes + 3 * w.activation_bytes,
        **SUSTAINED,
    )


@Operation
def DGLU_WITH_ACTIVATION(call: Call) -> None:
    """QuACK's dSwiGLU always stores the activation too, so ours is given that store, as it is in the MoE layer."""
    e, _ = grouped_product(call, HALF, gated=True, backward=True)
    gate, up = e.split(e.tile("c_tensor", HALF, wide=True))
    f = silu_curve(gate)
    prob = e.per_row("prob_tensor") if call.has("prob_tensor") else 1.0
    store_result(e, "d_row_tensor", BF16, e.join(e.acc * prob * (f.slope * up), e.acc * prob * f.value))
    store_result(e, "activation", BF16, f.value * up * prob)
    if call.has("prob_tensor"):
        e.add_row_sums(dprob_view(e), e.acc * (f.value * up))
    e.finish()


def dglu_arguments(w: Workload, pre) -> dict:
    return {"a_tensor": w.dy, "b_tensor": w.w_down.mT, "c_tensor": pre, "padded_offsets": w.ends, "prob_tensor": w.prob}


def _dswiglu(dy, w_down, pre, prob, ends):
    incoming = grouped_mm(dy, w_down, offs=ends).float()
    gate, up = pre.float().chunk(2, -1)
    s = gate.sigmoid()
    weighted = incoming * prob[:, None]
    gradient = torch.cat([weighted * up * s * (1 + gate * (1 - s)), weighted * gate * s], -1)
    return gradient.to(dy.dtype), (gate * s * up * prob[:, None]).to(dy.dtype), (incoming * gate * s * up).sum(-1)


def _dense_dswiglu(dy, w_down, pre):
    incoming = (dy @ w_down).float()
    gate, up = pre.float().chunk(2, -1)
    s = gate.sigmoid()
    gradient = torch.cat([incoming * up * s * (1 + gate * (1 - s)), incoming * gate * s], -1)
    return gradient.to(dy.dtype), (gate * s * up).to(dy.dtype)


def _dense_dglu(w: Workload) -> Contest:
    arguments = {
        "a_tensor": w.dy,
        "b_tensor": w.w_down.mT[None],
        "c_tensor": from_halves(w.pre, "blocks32", -1),
        "padded_offsets": torch.tensor([w.rows], dtype=torch.int32, device=w.device),
        "use_single_group_runtime_offsets": True,  # Which makes the product a dense one.
    }
    operands = w.dy, w.w_down, from_halves(w.pre, "pairs", -1)
    entrants = {
        OURS: Entrant(
            partial(DGLU_WITH_ACTIVATION, arguments),
            lambda r: (to_halves(r["d_row_tensor"], "blocks32", -1), r["activation"]),
        ),
        **quack.entrants(
            lambda best: quack.dact(best("dense_dact"), *operands), lambda r: (to_halves(r[0], "pairs", -1), r[1]), w
        ),
        "torch.compile": Entrant(partial(compiled(_dense_dswiglu), w.dy, w.w_down, w.pre)),
    }
    return Contest(w.unit_flops, entrants, **SUSTAINED)


def dglu(w: Workload) -> Contest:
    """The gradient through the down projection and SwiGLU."""
    if not w.experts:
        return _dense_dglu(w)
    arguments = dglu_arguments(w, from_halves(w.pre, "blocks32", -1))
    ones = torch.ones(w.experts, device=w.device)
    operands = w.dy, w.w_down, from_halves(w.pre, "pairs", -1), w.prob, w.offsets
    wrapper = partial(
        fusemm.grouped_gemm_dglu_wrapper_sm100,
        **arguments,
        sfa_tensor=None,
        alpha_tensor=ones,
        beta_tensor=ones,
        dprob_tensor=torch.zeros_like(w.prob),
    )
    return Contest(
        w.unit_flops,
        {
            OURS: Entrant(
                partial(DGLU_WITH_ACTIVATION, arguments),
                lambda r: (to_halves(r["d_row_tensor"], "blocks32", -1), r["activation"], r["dprob_tensor"]),
            ),
            **quack.entrants(
                lambda best: quack.dact(best("dact"), *operands), lambda r: (to_halves(r[0], "pairs", -1), *r[1:]), w
            ),
            "torch.compile": Entrant(partial(compiled(_dswiglu), w.dy, w.w_down, w.pre, w.prob, w.ends)),
            "wrapper, one store fewer": Entrant(wrapper, None),
        },
        moved_bytes=w.w_down.nbytes + w.dy.nbytes + 5 * w.activation_bytes,
        **SUSTAINED,
    )


def wgrad(w: Workload) -> Contest:
    """The gradient of the gate and up weights."""
    if w.experts:
        entrants = {
            OURS: Entrant(partial(fusemm.grouped_gemm_wgrad_wrapper_sm100, w.pre.T, w.x, None, None, w.ends)),
            **quack.entrants(lambda best: quack.wgrad(best("wgrad"), w.pre, w.x, w.offsets), alone, w),
            "torch": Entrant(partial(grouped_mm, w.pre.T, w.x, offs=w.ends), alone),
        }
    else:
        entrants = {
            OURS: Entrant(partial(fusemm.linear, w.pre.T, w.x.T), alone),
            **quack.entrants(lambda best: quack.rows_gemm(best("dense_wgrad"), w.pre.T, w.x), alone, w),
            "torch": Entrant(partial(torch.mm, w.pre.T, w.x), alone),
        }
    return Contest(2 * w.unit_flops, entrants, moved_bytes=w.pre.nbytes + w.x.nbytes + w.w_up.nbytes, **SUSTAINED)


def grouped_gemm(w: Workload) -> Contest:
    """A plain product against cuDNN frontend's. Both get the same arguments, with groups padded as it needs them."""
    x, weight = w.operands
    # Copies of real rows, since zeros would draw less power.
    rows = x[padded_groups(torch.arange(w.rows, device=w.device), w.sizes, cudnn.ROW_MULTIPLE)]
    sizes = w.offsets.diff()
    ends = (sizes + -sizes % cudnn.ROW_MULTIPLE).cumsum(0).int()
    ones = torch.ones(len(rows), device=w.device)

    def entrant(wrapper) -> Entrant:
        options = {"b_tensor": weight, "prob_tensor": ones, "d_tensor": rows.new_empty(len(rows), weight.shape[1])}
        return Entrant(partial(wrapper, rows, ends, ones[: w.experts], **options), lambda result: [result["d_tensor"]])

    entrants = {OURS: entrant(fusemm.grouped_gemm_wrapper_sm100)}
    for schedule in cudnn.SCHEDULES if peers.is_installed("cuDNN frontend") else ():
        entrants[f"cuDNN, {schedule}"] = entrant(partial(cudnn.grouped_gemm, schedule))
    entrants["fusemm without padding"] = Entrant(partial(fusemm.linear, x, weight, group_ends=w.ends), None)
    return Contest(2 * len(rows) * weight.shape[1:].numel(), entrants, **SUSTAINED)


def portable(w: Workload) -> Contest:
    """The portable mainloop, on a plain product."""

    def ours():
        os.environ["FUSEMM_MAINLOOP"] = "portable"
        try:
            return [fusemm.linear(w.x, w.w_up)]
        finally:
            del os.environ["FUSEMM_MAINLOOP"]

    return Contest(2 * w.unit_flops, {OURS: Entrant(ours), "cuBLAS": Entrant(lambda: [w.x @ w.w_up.T])})
