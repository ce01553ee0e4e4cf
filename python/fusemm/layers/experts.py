"""The mixture-of-experts layer.

Rows are the router's choices sorted by expert. The GEMMs gather them from the tokens as they load, so that all that is
kept for the backward pass is the pre-activation and twelve bytes a row.
"""

from ..engine.operation import Operation
from ..formats.dtypes import F32, I32, I64, WIDE
from ..formats.layouts import ROWS
from ..program.call import Call
from ..program.steps import Operand, Route, View
from .dense import MLP_DIFFERENTIABLE, MLP_INPUTS, mlp_weights, through_down_projection
from .layer import Layer, Options, Results, Shapes
from .passes import Pass, Weight

_ROUTING = {"sources": I32, "sorted_weights": F32, "places": I32}
# Gathering costs a weight gradient about 10% on an H200. From this width on, a passing copy of the rows costs less.
_WIDE_EXPERT = 2048


def _expert_count(shapes: Shapes, options: Options) -> int:
    return next((packing.shape for packing in options.packings if packing.weight == "w_up"), shapes["w_up"])[0]


def _results(shapes: Shapes, options: Options, save: bool) -> Results:
    tokens, top_k = shapes["expert_ids"]
    results: Results = {"y": ((tokens, options.weight_sizes(shapes, "w_down")[0]), None)}
    if save:
        results["pre"] = ((tokens * top_k, options.weight_sizes(shapes, "w_up")[0]), None)
        results["ends"] = ((_expert_count(shapes, options),), I32)
        results |= {name: ((tokens * top_k,), dtype) for name, dtype in _ROUTING.items()}
    return results


def _inputs(p: Pass) -> tuple[View, View, Weight, Weight]:
    x, shape = p.view("x", (None, None)), p.call.array("w_up").shape
    if (len(shape) != 3 and not p.options.packings) or not all(shape[:1]):
        p.call.fail("w_up", f"shape mismatch: must be (experts, N, K) with at least one expert, got {shape}")
    p.groups, p.ends = _expert_count({"w_up": shape}, p.options), "ends"
    ids = p.view("expert_ids", (x.shape[0], None), (I32, I64))
    if ids.shape[0] * ids.shape[1] >= 2**30:
        p.call.fail("expert_ids", f"must hold fewer than 2^30 choices, got shape {ids.shape[:2]}")
    return x, ids, *mlp_weights(p, x.shape[1])


def _forward(call: Call) -> None:
    p = Pass(call)
    x, ids, up, down = _inputs(p)
    (tokens, top_k, _), weights = ids.shape, p.view("expert_weights", ids.shape[:2], WIDE)
    rows = tokens * top_k
    p.declare_results(MOE)
    call.allocate("ends", I32, (p.groups,))
    for name, dtype in _ROUTING.items():
        call.allocate(name, dtype, (rows,))
    call.program.steps.append(Route(ids, weights, p.groups, "ends", *_ROUTING))
    hidden, results = p.temporary("hidden", rows, down.sizes[1]), p.temporary("results", rows, down.sizes[0])
    p.project(Operand(x, gather="sources"), rows, up, "bias_up", hidden, activate=True, scale="sorted_weights")
    p.project(Operand(hidden), rows, down, "bias_down", results, scale="sorted_weights")
    p.combine(results, "places", top_k, p.view("y", (tokens, down.sizes[0])))


def _passing_rows(p: Pass, name: str, rows: int, width: int) -> View:
    """The backward pass needs these one after another, so they share memory. XLA sees to that itself."""
    return p.temporary(name if p.call.functional else f"rows.{width}", rows, width)


def _sorted_copy(p: Pass, tokens: View, rows: int) -> View:
    copy = _passing_rows(p, f"{tokens.buffer}.sorted", rows, tokens.shape[1])
    p.combine(p.compact_copy(tokens, f"{tokens.buffer}.compact"), "sources", 1, copy)
    return copy


def _through_down_bias(p: Pass, outgoing: View, weight_gradient: View | None) -> None:
    e = p.elementwise(*outgoing.shape[:2])
    p.sum_bias_gradient(e, "bias_down", e.load(outgoing) * p.per_row(e, "sorted_weights"))
    if weight_gradient:
        e.add_row_sums(weight_gradient, e.load(outgoing) * p.bias(e, "bias_down"))
    e.finish()


def _backward(call: Call) -> None:
    p = Pass(call)
    x, ids, up, down = _inputs(p)
    tokens, top_k, _ = ids.shape
    rows, outgoing, by_row = tokens * top_k, p.view("grad", (tokens, down.sizes[0])), None
    for name in ("ends", "sources"):
        call.use(name)
    if "expert_weights" in p.wanted:
        call.temporary("grad.sorted_weights", F32, (rows,), fill=0)
        by_row = call.vector("grad.sorted_weights", (F32,), (ROWS, rows))
    wide = down.sizes[1] >= _WIDE_EXPERT
    biased = call.has("bias_down") and (by_row or "bias_down" in p.wanted)
    sorted_outgoing = (
        Operand(_sorted_copy(p, outgoing, rows)) if wide or biased else Operand(outgoing, gather="sources")
    )
    pre_gradient = through_down_projection(p, sorted_outgoing, rows, down, "sorted_weights", by_row)
    if biased:
        _through_down_bias(p, sorted_outgoing.values, by_row)
    if by_row:
        key = p.gradient("expert_weights")
        p.combine(by_row, "places", 1, View(key, call.array(key).dtype, (rows, 1, 1), (1, 1, 0)))
    if "w_up" in p.wanted:
        sorted_x = Operand(_sorted_copy(p, x, rows)) if wide else Operand(x, gather="sources")
        p.weight_gradient(up, Operand(pre_gradient), sorted_x, rows)
    if "x" in p.wanted:
        x_rows = _passing_rows(p, "grad.x_rows", rows, x.shape[1])
        p.input_gradient(pre_gradient, up, x_rows)
        p.combine(x_rows, "places", top_k, p.view(p.gradient("x"), x.shape[:2]))


MOE = Layer(
    "moe",
    (*MLP_INPUTS, "expert_ids", "expert_weights"),
    (*MLP_DIFFERENTIABLE, "expert_weights"),
    _results,
    Operation(_forward),
    Operation(_backward),
)
