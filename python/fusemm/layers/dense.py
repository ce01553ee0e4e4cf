"""`linear` and `mlp`, with or without groups, and the per-group outer product behind `torch.grouped_mm`."""

from ..formats.dtypes import WIDE
from ..program.call import Call
from ..program.steps import Operand, View
from . import lora
from .activation import is_gated
from .layer import Input, Layer, Options, Result, Results, Role, Shapes
from .passes import Pass, Weight
from .projection import Arguments, Outgoing, Projection

TOKENS = Input("x", Role.TOKENS, "T K")
_GROUP_ENDS = Input("group_ends", Role.GROUP_ENDS, "E")
_LINEAR = Arguments(Input("w", Role.WEIGHT, "E? N K", may_be_pair=True), Input("bias", Role.BIAS, "E? N"), "lora")


def _linear_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows = shapes["x"][0]
    width = options.weight_sizes(shapes, "w")[0]
    activated_width = width // 2 if is_gated(options.activation) else width
    results = {"y": Result((rows, activated_width), options.out_dtype)}
    if save and options.activation:
        results["pre"] = Result((rows, width))
    if save:
        results.update(lora.results(shapes, rows, _LINEAR.lora))
    return results


def _linear_inputs(p: Pass) -> tuple[View, Projection, int]:
    x = p.view("x", (None, None))
    projection = Projection(p, _LINEAR, depth=x.shape[1])
    return x, projection, projection.activated_width


def _linear_forward(call: Call) -> None:
    p = Pass(call, LINEAR)
    x, projection, _ = _linear_inputs(p)
    y = p.declare_results()
    if p.options.activation:
        projection.project_and_activate(Operand(x), x.shape[0], y)
    else:
        projection.project(Operand(x), x.shape[0], y)


def _linear_backward(call: Call) -> None:
    p = Pass(call, LINEAR)
    x, projection, width = _linear_inputs(p)
    rows = x.shape[0]
    grad = p.view("grad", (rows, width), WIDE)
    stored = [grad]
    if p.options.activation or "bias" in p.wanted:
        e = p.elementwise(rows, width)
        if p.options.activation:
            stored, _ = projection.through_activation(e, e.load(grad))
        else:
            p.sum_bias_gradient(e, "bias", e.load(grad))
        e.finish()
    outgoing = projection.outgoing_from(stored)
    projection.weight_gradients(outgoing, Operand(x))
    if "x" in p.wanted:
        projection.store_input_gradient(outgoing)


LINEAR: Layer = Layer(
    "linear",
    [TOKENS, _LINEAR.weight, _LINEAR.bias, _GROUP_ENDS, *_LINEAR.extras],
    _linear_results,
    _linear_forward,
    _linear_backward,
)


class TwoProjections:
    """The arguments of an MLP. `experts` is how its weights' first axis is declared."""

    def __init__(self, experts: str) -> None:
        w_up = Input("w_up", Role.WEIGHT, f"{experts} 2H K", may_be_pair=True)
        w_down = Input("w_down", Role.WEIGHT, f"{experts} N H")
        self._up = Arguments(w_up, Input("bias_up", Role.BIAS, f"{experts} 2H"), "lora_up")
        self._down = Arguments(w_down, Input("bias_down", Role.BIAS, f"{experts} N"), "lora_down")
        self.inputs = [w_up, w_down, self._up.bias, self._down.bias]
        self.extras = [*self._up.extras, *self._down.extras]

    def read(self, p: Pass, x: View) -> tuple[Projection, Projection]:
        """Up and down, checked against `x` and each other."""
        up = Projection(p, self._up, depth=x.shape[1])
        return up, Projection(p, self._down, depth=up.activated_width)

    def saved(self, shapes: Shapes, options: Options, rows: int) -> Results:
        """What the backward pass needs of them."""
        pre = Result((rows, options.weight_sizes(shapes, "w_up")[0]))
        return {"pre": pre, **lora.results(shapes, rows, self._up.lora, self._down.lora)}


_MLP = TwoProjections("E?")


def _mlp_results(shapes: Shapes, options: Options, save: bool) -> Results:
    rows = shapes["x"][0]
    results = {"y": Result((rows, options.weight_sizes(shapes, "w_down")[0]))}
    if save:
        results.update(_MLP.saved(shapes, options, rows))
    return results


def _mlp_forward(call: Call) -> None:
    p = Pass(call, MLP)
    x = p.view("x", (None, None))
    rows = x.shape[0]
    up, down = _MLP.read(p, x)
    y = p.declare_results()
    hidden = p.temporary("hidden", rows, down.depth)
    up.project_and_activate(Operand(x), rows, hidden)
    down.project(Operand(hidden), rows, y)


def through_down_projection(
    gradient: Operand,
    rows: int,
    up: Projection,
    down: Projection,
    scale: str | None = None,
    scale_gradient: View | None = None,
) -> Outgoing:
    """The gradient of the pre-activation, and those of the second weights and the first bias on the way.

    Args:
        gradient: That of the second projection's result.
        rows: How many rows that has.
        up: The first projection.
        down: The second.
        scale: The array of a factor for each row's result, if there is one.
        scale_gradient: Where that factor's gradient is added, if it is wanted.
    """
    p = down.p
    outgoing = down.outgoing(rows, [gradient])
    e, incoming = down.input_gradient(outgoing)
    factor = p.per_row(e, scale)
    pre_gradient, activated = up.through_activation(e, incoming, factor)
    if scale_gradient:
        e.add_row_sums(scale_gradient, incoming * activated)
    hidden = None
    if down.needs_tokens:
        hidden = Operand(p.temporary("hidden", rows, down.depth))
        e.store(hidden.values, activated * (factor if p.scales_hidden else 1.0))
    e.finish()
    if down.is_trained:
        down.weight_gradients(down.scaled(outgoing, scale) if scale and not p.scales_hidden else outgoing, hidden)
    return up.outgoing_from(pre_gradient)


def _mlp_backward(call: Call) -> None:
    p = Pass(call, MLP)
    x = p.view("x", (None, None))
    rows = x.shape[0]
    up, down = _MLP.read(p, x)
    grad = p.view("grad", (rows, down.width))
    if "bias_down" in p.wanted:
        e = p.elementwise(rows, down.width)
        p.sum_bias_gradient(e, "bias_down", e.load(grad))
        e.finish()
    outgoing = through_down_projection(Operand(grad), rows, up, down)
    up.weight_gradients(outgoing, Operand(x))
    if "x" in p.wanted:
        up.store_input_gradient(outgoing)


MLP: Layer = Layer("mlp", [TOKENS, *_MLP.inputs, _GROUP_ENDS, *_MLP.extras], _mlp_results, _mlp_forward, _mlp_backward)


def _outer_results(shapes: Shapes, options: Options, save: bool) -> Results:
    return {"y": Result((shapes["group_ends"][0], shapes["a"][1], shapes["b"][1]), options.out_dtype)}


def _outer_inputs(p: Pass) -> tuple[View, View, tuple[int, int, int]]:
    a = p.view("a", (None, None))
    b = p.view("b", (a.shape[0], None))
    return a, b, (p.groups, a.shape[1], b.shape[1])


def _outer_forward(call: Call) -> None:
    p = Pass(call, OUTER)
    a, b, _ = _outer_inputs(p)
    p.outer(Operand(a), Operand(b), a.shape[0], p.declare_results())


def _outer_backward(call: Call) -> None:
    p = Pass(call, OUTER)
    a, b, shape = _outer_inputs(p)
    outgoing = Weight("grad", Operand(p.view("grad", shape, WIDE)))
    for own, other, weight in ((a, b, outgoing), (b, a, outgoing.transposed())):
        if own.buffer in p.wanted:
            e, value = p.product(Operand(other), other.shape[0], weight)
            p.store(e, p.view(p.gradient(own.buffer), own.shape[:2]), value)
            e.finish()


OUTER: Layer = Layer(
    "outer",
    [Input("a", Role.TOKENS, "T N"), Input("b", Role.TOKENS, "T K"), _GROUP_ENDS],
    _outer_results,
    _outer_forward,
    _outer_backward,
)
