"""`linear` and `mlp`, with or without groups, and the per-group outer product behind `torch.grouped_mm`."""

from ..formats.dtypes import WIDE
from ..program.call import Call
from ..program.steps import Operand, View
from .activation import is_gated
from .layer import Input, Layer, Options, Result, Results, Role, Shapes
from .passes import Pass, Weight

TOKENS = Input("x", Role.TOKENS, "T K")
_GROUP_ENDS = Input("group_ends", Role.GROUP_ENDS, "E")


def _linear_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows = shapes["x"][0]
    width = options.weight_sizes(shapes, "w")[0]
    activated_width = width // 2 if is_gated(options.activation) else width
    results = {"y": Result((rows, activated_width), options.out_dtype)}
    if save and options.activation:
        results["pre"] = Result((rows, width))
    return results


def _linear_inputs(p: Pass) -> tuple[View, Weight, int]:
    x = p.view("x", (None, None))
    w = p.weight("w", depth=x.shape[1])
    return x, w, p.activated_width(w)


def _linear_forward(call: Call) -> None:
    p = Pass(call, LINEAR)
    x, w, width = _linear_inputs(p)
    rows = x.shape[0]
    p.declare_results()
    y = p.view("y", (rows, width), WIDE)
    if p.options.activation:
        p.project_and_activate(Operand(x), rows, w, "bias", y)
    else:
        p.project(Operand(x), rows, w, "bias", y)


def _linear_backward(call: Call) -> None:
    p = Pass(call, LINEAR)
    x, w, width = _linear_inputs(p)
    rows = x.shape[0]
    grad = p.view("grad", (rows, width), WIDE)
    outgoing = [grad]
    if p.options.activation or "bias" in p.wanted:
        e = p.elementwise(rows, width)
        if p.options.activation:
            outgoing, _ = p.through_activation(e, e.load(grad), w, "bias")
        else:
            p.sum_bias_gradient(e, "bias", e.load(grad))
        e.finish()
    outgoing = p.by_half(outgoing, w)
    p.weight_gradients(w, outgoing, Operand(x))
    if "x" in p.wanted:
        p.input_gradient(outgoing, w)


LINEAR: Layer = Layer(
    "linear",
    [TOKENS, Input("w", Role.WEIGHT, "E? N K", may_be_pair=True), Input("bias", Role.BIAS, "E? N"), _GROUP_ENDS],
    _linear_results,
    _linear_forward,
    _linear_backward,
)


def mlp_weights(p: Pass, x: View) -> tuple[Weight, Weight]:
    """The up and down projections, checked against `x` and each other."""
    up = p.weight("w_up", depth=x.shape[1])
    return up, p.weight("w_down", depth=p.activated_width(up))


def _mlp_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows = shapes["x"][0]
    results = {"y": Result((rows, options.weight_sizes(shapes, "w_down")[0]))}
    if save:
        results["pre"] = Result((rows, options.weight_sizes(shapes, "w_up")[0]))
    return results


def _mlp_forward(call: Call) -> None:
    p = Pass(call, MLP)
    x = p.view("x", (None, None))
    rows = x.shape[0]
    up, down = mlp_weights(p, x)
    p.declare_results()
    hidden = p.temporary("hidden", rows, down.depth)
    p.project_and_activate(Operand(x), rows, up, "bias_up", hidden)
    p.project(Operand(hidden), rows, down, "bias_down", p.view("y", (rows, down.width)))


def through_down_projection(
    p: Pass,
    outgoing: Operand,
    rows: int,
    up: Weight,
    down: Weight,
    scale: str | None = None,
    scale_gradient: View | None = None,
) -> list[View]:
    """The gradient of the pre-activation by half, and those of the second weight and the first bias on the way.

    Args:
        p: The backward pass.
        outgoing: The gradient of the projection's result.
        rows: How many rows that has.
        up: The projection before it.
        down: The projection.
        scale: The array of a factor for each row's result, if there is one.
        scale_gradient: Where that factor's gradient is added, if it is wanted.
    """
    e, incoming = p.product(outgoing, rows, down.transposed())
    factor = p.per_row(e, scale)
    pre_gradient, activated = p.through_activation(e, incoming, up, "bias_up", factor)
    if scale_gradient:
        e.add_row_sums(scale_gradient, incoming * activated)
    if down.name not in p.wanted:
        e.finish()
        return p.by_half(pre_gradient, up)
    hidden = p.temporary("hidden", rows, down.depth)
    e.store(hidden, activated * (factor if p.scales_hidden else 1.0))
    e.finish()
    if scale and not p.scales_hidden:
        outgoing = Operand(p.scaled_copy(outgoing.values, scale, "grad.scaled"))
    p.weight_gradient(down, outgoing, Operand(hidden), rows)
    return p.by_half(pre_gradient, up)


def _mlp_backward(call: Call) -> None:
    p = Pass(call, MLP)
    x = p.view("x", (None, None))
    rows = x.shape[0]
    up, down = mlp_weights(p, x)
    outgoing = p.view("grad", (rows, down.width))
    if "bias_down" in p.wanted:
        e = p.elementwise(rows, down.width)
        p.sum_bias_gradient(e, "bias_down", e.load(outgoing))
        e.finish()
    pre_gradient = through_down_projection(p, Operand(outgoing), rows, up, down)
    p.weight_gradients(up, pre_gradient, Operand(x))
    if "x" in p.wanted:
        p.input_gradient(pre_gradient, up)


MLP: Layer = Layer(
    "mlp",
    [
        TOKENS,
        Input("w_up", Role.WEIGHT, "E? 2H K", may_be_pair=True),
        Input("w_down", Role.WEIGHT, "E? N H"),
        Input("bias_up", Role.BIAS, "E? 2H"),
        Input("bias_down", Role.BIAS, "E? N"),
        _GROUP_ENDS,
    ],
    _mlp_results,
    _mlp_forward,
    _mlp_backward,
)


def _outer_results(shapes: Shapes, options: Options, save: bool) -> Results:
    return {"y": Result((shapes["group_ends"][0], shapes["a"][1], shapes["b"][1]), options.out_dtype)}


def _outer_inputs(p: Pass) -> tuple[View, View, tuple[int, int, int]]:
    a = p.view("a", (None, None))
    b = p.view("b", (a.shape[0], None))
    return a, b, (p.groups, a.shape[1], b.shape[1])


def _outer_forward(call: Call) -> None:
    p = Pass(call, OUTER)
    a, b, shape = _outer_inputs(p)
    p.declare_results()
    p.outer(Operand(a), Operand(b), a.shape[0], p.view("y", shape, WIDE))


def _outer_backward(call: Call) -> None:
    p = Pass(call, OUTER)
    a, b, shape = _outer_inputs(p)
    outgoing = Weight("grad", Operand(p.view("grad", shape, WIDE)))
    if "a" in p.wanted:
        p.input_gradient([b], outgoing.transposed(), p.view(p.gradient("a"), a.shape[:2]))
    if "b" in p.wanted:
        p.input_gradient([a], outgoing, p.view(p.gradient("b"), b.shape[:2]))


OUTER: Layer = Layer(
    "outer",
    [Input("a", Role.TOKENS, "T N"), Input("b", Role.TOKENS, "T K"), _GROUP_ENDS],
    _outer_results,
    _outer_forward,
    _outer_backward,
)
