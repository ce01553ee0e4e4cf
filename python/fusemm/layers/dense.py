"""`linear` and `mlp`, with or without groups, and the per-group outer product behind `torch.grouped_mm`."""

from ..engine.operation import Operation
from ..formats.dtypes import WIDE
from ..program.call import Call
from ..program.quantized import argument_names
from ..program.steps import Operand, View
from .activation import is_gated
from .layer import Layer, Options, Results, Shapes
from .passes import Pass, Weight


def _linear_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows, width = shapes["x"][0], options.weight_sizes(shapes, "w")[0]
    results: Results = {"y": ((rows, width // 2 if is_gated(options.activation) else width), options.out_dtype or None)}
    if save and options.activation:
        results["pre"] = ((rows, width), None)
    return results


def _linear_inputs(p: Pass) -> tuple[View, Weight, int]:
    x = p.view("x", (None, None))
    w = p.weight("w", None, x.shape[1])
    return x, w, p.activated_width(w)


def _linear_forward(call: Call) -> None:
    p = Pass(call)
    x, w, width = _linear_inputs(p)
    p.declare_results(LINEAR)
    p.project(
        Operand(x), x.shape[0], w, "bias", p.view("y", (x.shape[0], width), WIDE), activate=bool(p.options.activation)
    )


def _linear_backward(call: Call) -> None:
    p = Pass(call)
    x, w, width = _linear_inputs(p)
    rows = x.shape[0]
    outgoing = p.view("grad", (rows, width), WIDE)
    if p.options.activation or "bias" in p.wanted:
        e = p.elementwise(rows, width)
        if p.options.activation:
            outgoing, _ = p.through_activation(e, e.load(outgoing), "bias")
        else:
            p.sum_bias_gradient(e, "bias", e.load(outgoing))
        e.finish()
    if outgoing.dtype != p.dtype:
        outgoing = p.compact_copy(outgoing, "grad.cast")
    p.weight_gradient(w, Operand(outgoing), Operand(x), rows)
    if "x" in p.wanted:
        p.input_gradient(outgoing, w)


LINEAR = Layer(
    "linear",
    ("x", *argument_names("w").values(), "bias", "group_ends"),
    ("x", "w", "bias"),
    _linear_results,
    Operation(_linear_forward),
    Operation(_linear_backward),
)


def mlp_weights(p: Pass, hidden: int) -> tuple[Weight, Weight]:
    up = p.weight("w_up", None, hidden)
    return up, p.weight("w_down", None, p.activated_width(up))


def _mlp_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows = shapes["x"][0]
    results: Results = {"y": ((rows, options.weight_sizes(shapes, "w_down")[0]), None)}
    if save:
        results["pre"] = ((rows, options.weight_sizes(shapes, "w_up")[0]), None)
    return results


def _mlp_forward(call: Call) -> None:
    p = Pass(call)
    x = p.view("x", (None, None))
    rows, (up, down) = x.shape[0], mlp_weights(p, x.shape[1])
    p.declare_results(MLP)
    hidden = p.temporary("hidden", rows, down.sizes[1])
    p.project(Operand(x), rows, up, "bias_up", hidden, activate=True)
    p.project(Operand(hidden), rows, down, "bias_down", p.view("y", (rows, down.sizes[0])))


def through_down_projection(
    p: Pass, outgoing: Operand, rows: int, down: Weight, scale: str | None = None, scale_gradient: View | None = None
) -> View:
    """The gradient of the pre-activation, and those of the second weight and the first bias on the way."""
    e, incoming = p.product(outgoing, rows, down.transposed())
    weights = p.per_row(e, scale)
    pre_gradient, activated = p.through_activation(e, incoming, "bias_up", weights)
    if scale_gradient:
        e.add_row_sums(scale_gradient, incoming * activated)
    hidden = p.temporary("hidden", rows, down.sizes[1]) if down.name in p.wanted else None
    if hidden:
        e.store(hidden, activated * weights)
    e.finish()
    if hidden:
        p.weight_gradient(down, outgoing, Operand(hidden), rows)
    return pre_gradient


def _mlp_backward(call: Call) -> None:
    p = Pass(call)
    x = p.view("x", (None, None))
    rows, (up, down) = x.shape[0], mlp_weights(p, x.shape[1])
    outgoing = p.view("grad", (rows, down.sizes[0]))
    if "bias_down" in p.wanted:
        e = p.elementwise(rows, down.sizes[0])
        p.sum_bias_gradient(e, "bias_down", e.load(outgoing))
        e.finish()
    pre_gradient = through_down_projection(p, Operand(outgoing), rows, down)
    p.weight_gradient(up, Operand(pre_gradient), Operand(x), rows)
    if "x" in p.wanted:
        p.input_gradient(pre_gradient, up)


MLP_INPUTS = ("x", *argument_names("w_up").values(), *argument_names("w_down").values(), "bias_up", "bias_down")
MLP_DIFFERENTIABLE = ("x", "w_up", "w_down", "bias_up", "bias_down")
MLP = Layer(
    "mlp",
    (*MLP_INPUTS, "group_ends"),
    MLP_DIFFERENTIABLE,
    _mlp_results,
    Operation(_mlp_forward),
    Operation(_mlp_backward),
)


def _outer_results(shapes: Shapes, options: Options, save: bool) -> Results:
    return {"y": ((shapes["group_ends"][0], shapes["a"][1], shapes["b"][1]), options.out_dtype or None)}


def _outer_inputs(p: Pass) -> tuple[View, View, tuple[int, int, int]]:
    a = p.view("a", (None, None))
    b = p.view("b", (a.shape[0], None))
    return a, b, (p.groups, a.shape[1], b.shape[1])


def _outer_forward(call: Call) -> None:
    p = Pass(call, "a")
    a, b, shape = _outer_inputs(p)
    p.declare_results(OUTER)
    p.outer(Operand(a), Operand(b), a.shape[0], p.view("y", shape, WIDE))


def _outer_backward(call: Call) -> None:
    p = Pass(call, "a")
    a, b, shape = _outer_inputs(p)
    outgoing = Weight("grad", Operand(p.view("grad", shape, WIDE)))
    for own, other, weight in ((a, b, outgoing.transposed()), (b, a, outgoing)):
        if own.buffer in p.wanted:
            p.input_gradient(other, weight, p.view(p.gradient(own.buffer), own.shape[:2]))


OUTER = Layer(
    "outer", ("a", "b", "group_ends"), ("a", "b"), _outer_results, Operation(_outer_forward), Operation(_outer_backward)
)
