"""The mixture-of-experts layer.

Rows are the router's choices sorted by expert. The GEMMs gather them from the tokens as they load, so that all that is
kept for the backward pass is the pre-activation and twelve bytes a row.
"""

from ..formats.dtypes import F32, I32, I64, WIDE
from ..formats.layouts import ROWS, ceil_div
from ..program.call import MAX_EXTENT, Call
from ..program.steps import Operand, Route, Spread, View
from .dense import TOKENS, TwoProjections, through_down_projection
from .layer import Input, Layer, Options, Result, Results, Role, Shapes
from .passes import Pass
from .projection import Projection

# What `Route` makes for each row or choice, and the dtypes.
_ROUTING = {"sources": I32, "sorted_weights": F32, "places": I32}
_EXPERTS = TwoProjections("E")


def _results(shapes: Shapes, options: Options, save: bool) -> Results:
    tokens, top_k = shapes["expert_ids"]
    rows = tokens * top_k
    results = {"y": Result((tokens, options.weight_sizes(shapes, "w_down")[0]))}
    if save:
        results.update(_EXPERTS.saved(shapes, options, rows))
        results["ends"] = Result((shapes["w_up"][0],), I32)
        for name, dtype in _ROUTING.items():
            results[name] = Result((rows,), dtype)
    return results


def _expected_rows(p: Pass, tokens: int, top_k: int) -> int:
    """How many choices will name an expert held here. The ids stay on the device, so this is only a guess."""
    total = p.options.total_experts
    if total and total < p.groups:
        p.call.fail("total_experts", f"must be at least the {p.groups} that w_up holds, got {total}")
    # A token's choices are of distinct experts, so there must be at least that many somewhere.
    return ceil_div(tokens * top_k * p.groups, total or max(p.groups, top_k))


def _inputs(p: Pass) -> tuple[View, View, Projection, Projection]:
    x = p.view("x", (None, None))
    shape = p.call.array("w_up").shape
    if len(shape) != 3 or shape[0] == 0:
        p.call.fail("w_up", f"shape mismatch: must be (experts, N, K) with at least one expert, got {shape}")
    p.groups = shape[0]
    p.ends = "ends"
    ids = p.view("expert_ids", (x.shape[0], None), (I32, I64))
    if ids.shape[0] * ids.shape[1] >= MAX_EXTENT:
        p.call.fail("expert_ids", f"must hold fewer than 2^30 choices, got shape {ids.shape[:2]}")
    p.expected_rows = _expected_rows(p, *ids.shape[:2])
    return x, ids, *_EXPERTS.read(p, x)


def _gathered(tokens: View) -> Operand:
    """Each row's token."""
    return Operand(tokens, gather="sources", places="places")


def _forward(call: Call) -> None:
    p = Pass(call, MOE)
    x, ids, up, down = _inputs(p)
    tokens, top_k, _ = ids.shape
    rows = tokens * top_k
    weights = p.view("expert_weights", (tokens, top_k), WIDE)
    y = p.declare_results()
    call.allocate("ends", I32, (p.groups,))
    for name, dtype in _ROUTING.items():
        call.allocate(name, dtype, (rows,))
    call.program.steps.append(Route(ids, weights, p.groups, "ends", *_ROUTING))
    hidden = p.temporary("hidden", rows, down.depth)
    results = p.temporary("results", rows, down.width)
    up.project_and_activate(_gathered(x), rows, hidden, scale="sorted_weights")
    down.project(Operand(hidden), rows, results, scale="sorted_weights")
    p.combine(results, "places", top_k, y)


def _sorted_copy(p: Pass, tokens: View, top_k: int) -> Operand:
    """The same as `_gathered`, for steps that cannot gather."""
    count, width, _ = tokens.shape
    copy = p.temporary(f"{tokens.buffer}.sorted", count * top_k, width)
    p.call.program.steps.append(Spread(p.compact_copy(tokens, f"{tokens.buffer}.compact"), "places", top_k, copy))
    return Operand(copy)


def _through_down_bias(p: Pass, outgoing: View, router_gradient: View | None) -> None:
    e = p.elementwise(*outgoing.shape[:2])
    p.sum_bias_gradient(e, "bias_down", e.load(outgoing) * p.per_row(e, "sorted_weights"))
    if router_gradient:
        e.add_row_sums(router_gradient, e.load(outgoing) * p.bias(e, "bias_down"))
    e.finish()


def _backward(call: Call) -> None:
    p = Pass(call, MOE)
    x, ids, up, down = _inputs(p)
    tokens, top_k, _ = ids.shape
    rows = tokens * top_k
    grad = p.view("grad", (tokens, down.width))
    call.use("ends")
    call.use("sources")
    call.use("places")

    router_gradient = None  # In the order of the rows.
    if "expert_weights" in p.wanted:
        call.temporary("grad.sorted_weights", F32, (rows,), fill=0)
        router_gradient = call.vector("grad.sorted_weights", (F32,), (ROWS, rows))

    # Only a GEMM can gather, so an elementwise step over the rows needs their copy.
    passes_bias = call.has("bias_down") and ("expert_weights" in p.wanted or "bias_down" in p.wanted)
    scales_outgoing = down.is_trained and not p.scales_hidden
    outgoing = _sorted_copy(p, grad, top_k) if passes_bias or scales_outgoing else _gathered(grad)
    pre_gradient = through_down_projection(outgoing, rows, up, down, "sorted_weights", router_gradient)
    if passes_bias:
        _through_down_bias(p, outgoing.values, router_gradient)

    if router_gradient:
        name = p.gradient("expert_weights")
        p.combine(router_gradient, "places", 1, View(name, call.array(name).dtype, (rows, 1, 1), (1, 1, 0)))
    if "x" in p.wanted:
        x_rows = p.temporary("grad.x_rows", rows, x.shape[1])
        up.store_input_gradient(pre_gradient, x_rows)
        p.combine(x_rows, "places", top_k, p.view(p.gradient("x"), x.shape[:2]))
    # The largest gradient comes last, once the rows above are freed.
    up.weight_gradients(pre_gradient, _gathered(x))


MOE: Layer = Layer(
    "moe",
    [
        TOKENS,
        *_EXPERTS.inputs,
        Input("expert_ids", Role.INDEX, "T C"),
        Input("expert_weights", Role.ROUTER_WEIGHT, "T C"),
        *_EXPERTS.extras,
    ],
    _results,
    _forward,
    _backward,
)
