"""The steps that the layers' passes are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from .._typing import GateLayout
from ..formats.dtypes import F16, F32, I32, WIDE
from ..formats.layouts import COLUMNS, ROWS
from ..formula.record import RUN
from ..formula.values import Value, pair
from ..program.call import GROUPS, UNUSED_STRIDE, Call, shape_mismatch
from ..program.epilogue import Epilogue
from ..program.quantized import quantized_shape, read_quantized
from ..program.steps import Combine, Kind, Operand, Problem, View
from . import activation, fp8
from .layer import Layer, Options, gradient_name, second_half


class Weight(NamedTuple):
    """The second operand of a projection."""

    name: str
    operand: Operand  # As (N, K, experts).
    factor: float = 1.0  # Multiplies the product.
    second: "Weight | None" = None  # Up, if gate and up are two arrays. The fields above are then the gate's.

    @property
    def halves(self) -> list["Weight"]:
        """One weight for each of its arrays."""
        return [self._replace(second=None), self.second] if self.second else [self]

    @property
    def width(self) -> int:
        """N."""
        return self.operand.values.shape[0] * len(self.halves)

    @property
    def depth(self) -> int:
        """K."""
        return self.operand.values.shape[1]

    def transposed(self) -> "Weight":
        """As the backward pass multiplies by it."""
        return self._replace(operand=self.operand.transposed())


def _is_wide(value: Value) -> bool:
    return len(value.parts) == 2


class Pass:
    """One forward or backward pass over rows that may be split into groups.

    Attributes:
        wanted: In a backward pass, the inputs whose gradients it makes.
        dtype: That of the tokens, which the weights and all that lies between the projections share.
        groups: The number of groups.
        ends: The name of the array of their ends, if the rows are split.
        expected_rows: How many rows the groups are likely to hold, if not all.
    """

    def __init__(self, call: Call, layer: Layer) -> None:
        self.call = call
        self.layer = layer
        self.options: Options = call.get("options")
        self.wanted: tuple[str, ...] = call.get("wanted", ())
        self.dtype = call.array(layer.first, WIDE).dtype
        self.gated = activation.is_gated(self.options.activation)
        self.gate_layout = self.options.gate_layout
        if self.gate_layout not in get_args(GateLayout):
            call.fail("gate_layout", f"must be one of {', '.join(get_args(GateLayout))}; got {self.gate_layout!r}")
        call.program.idle_sms = self.options.idle_sms
        self.groups = 1
        self.ends: str | None = None
        self.expected_rows: int | None = None
        if call.has("group_ends"):
            self._read_group_ends()

    def _read_group_ends(self) -> None:
        shape = self.call.compact("group_ends", (I32,)).shape
        starts = 1 if self.options.has_start else 0
        if len(shape) != 1 or shape[0] <= starts:
            self.call.fail("group_ends", f"shape mismatch: must hold one running total per expert, got shape {shape}")
        self.groups = shape[0] - starts
        self.ends = "group_ends"

    @property
    def scales_hidden(self) -> bool:
        """Whether a row's scale is applied to the activation, before the second projection.

        That is free in the backward pass. But fp16 has so little range that the scaled activation could overflow, or
        vanish, where the plain formula does not. There the scale goes where that formula has it, on the result.
        """
        return self.dtype != F16

    def view(self, name: str, shape: Sequence[int | None], dtypes: Sequence[str] | None = None) -> View:
        """A matrix or a stack of them, of any strides. None in `shape` stands for any extent."""
        info = self.call.array(name, dtypes or (self.dtype,))
        if mismatch := shape_mismatch(info.shape, shape):
            self.call.fail(name, mismatch)
        self.call.use(name)
        groups, rows, columns = (1, *info.shape)[-3:]
        between, down, across = (0, *info.strides)[-3:]
        strides = (down if rows > 1 else UNUSED_STRIDE, across if columns > 1 else 1, between if groups > 1 else 0)
        return View(name, info.dtype, (rows, columns, groups), strides, aligned=info.aligned)

    def temporary(self, name: str, rows: int, columns: int) -> View:
        """A matrix of the pass's dtype that lives for this pass alone."""
        self.call.temporary(name, self.dtype, (rows, columns))
        return self.view(name, (rows, columns))

    def declare_results(self) -> None:
        """Allocates what the layer says that its forward pass makes."""
        shapes = {name: self.call.array(name).shape for name in self.layer.inputs if self.call.has(name)}
        for name, result in self.layer.results(shapes, self.options, self.call.flag("save")).items():
            self.call.allocate(name, result.dtype or self.dtype, result.shape)
            self.call.output(name)

    def weight(self, name: str, depth: int) -> Weight:
        """Reads a weight of any width: plain or quantised, and one array or a pair."""
        first = self._array_weight(name, depth)
        if not self.call.has(second_half(name)):
            return first
        second = self._array_weight(second_half(name), depth)
        if second.width != first.width:
            self.call.fail(
                name, f"shape mismatch: gate and up must be equally wide, got {first.width} and {second.width}"
            )
        if self.gate_layout != "halves":
            self.call.fail("gate_layout", f"must be 'halves', as {name} is a pair; got {self.gate_layout!r}")
        return first._replace(second=second)

    def _array_weight(self, name: str, depth: int) -> Weight:
        call = self.call
        stack = (self.groups,) if self.ends else ()
        stored_shape = call.array(name).shape
        if len(stored_shape) == 3 and not self.ends:
            call.fail("group_ends", f"is required, as {name} holds {stored_shape[0]} experts")
        encoding = self.options.encoding(name)
        if self.options.precision and (encoding is None or encoding.format not in fp8.WEIGHT_FORMATS):
            stored = encoding.format if encoding else call.array(name).dtype
            call.fail("precision", f"'fp8' needs weights in {' or '.join(fp8.WEIGHT_FORMATS)}, but {name} is {stored}")
        if encoding is not None:
            shape = quantized_shape(call, name, encoding)
            if shape != (*stack, shape[-2], depth) or self.options.transposed:
                call.fail(name, f"shape mismatch: expected {(*stack, '*', depth)} and not transposed, got {shape}")
            return Weight(name, read_quantized(call, name, encoding), 1 / encoding.norm_const)
        if self.options.transposed:
            return Weight(name, Operand(self.view(name, (*stack, depth, None)).transposed()))
        return Weight(name, Operand(self.view(name, (*stack, None, depth))))

    def activated_width(self, weight: Weight) -> int:
        """The width of a projection's result after the activation."""
        if not self.gated:
            return weight.width
        multiple = 2 * RUN if self.gate_layout == "blocks32" else 2
        if weight.width % multiple:
            self.call.fail(
                weight.name, f"shape mismatch: gate and up need N to be a multiple of {multiple}, got {weight.width}"
            )
        return weight.width // 2

    def _problem(self, rows: int, columns: int, depth: int = 0, ragged: Kind = "ragged_rows") -> Problem:
        kind = ragged if self.ends else "dense"
        expected_rows = self.expected_rows if kind == "ragged_rows" else None
        return Problem(kind, rows, columns, self.groups, depth, self.ends, self.options.has_start, expected_rows)

    def elementwise(self, rows: int, columns: int) -> Epilogue:
        """Begins a step with no product."""
        return Epilogue(self.call, self._problem(rows, columns), gate_layout=self.gate_layout)

    def product(self, a: Operand, rows: int, weight: Weight, wide: bool = False) -> tuple[Epilogue, Value]:
        """Begins a step with `a @ weight.T`, which if `wide` holds gate and up. That of a pair always does."""
        operand = weight.operand
        if weight.second:
            operand = replace(operand, second_half=weight.second.operand)
            wide = True
        columns = weight.width // 2 if wide else weight.width
        problem = self._problem(rows, columns, weight.depth)
        e = Epilogue(self.call, problem, a, operand, wide_product=wide, gate_layout=self.gate_layout)
        if weight.second and weight.second.factor != weight.factor:
            factors = pair(e.number("factor", weight.factor), e.number("second_factor", weight.second.factor))
            return e, e.acc * factors
        if weight.factor == 1:
            return e, e.acc
        return e, e.acc * e.number("factor", weight.factor)

    def _forward_product(self, a: Operand, rows: int, weight: Weight, wide: bool = False) -> tuple[Epilogue, Value]:
        """`product`, at the precision that the user asked for."""
        if self.options.precision and weight.depth:
            a = fp8.quantized_tokens(self.call, a)
            first, *others = (
                half._replace(operand=fp8.with_float32_scales(self.call, half.operand)) for half in weight.halves
            )
            weight = first._replace(second=others[0]) if others else first
        return self.product(a, rows, weight, wide)

    def _bias_view(self, name: str, width: int) -> View:
        shape = (self.groups, width) if self.ends else (width,)
        if self.call.array(name).shape != shape:
            self.call.fail(name, f"shape mismatch: expected {shape}, got {self.call.array(name).shape}")
        return self.call.vector(name, WIDE, (GROUPS, self.groups), (COLUMNS, width))

    def bias(self, e: Epilogue, name: str, wide: bool = False) -> Value:
        """Loads a bias that was given."""
        return e.load(self._bias_view(name, e.shape(wide)[1]), wide)

    def per_row(self, e: Epilogue, name: str | None) -> Any:
        """Loads a float32 factor for each row. Without a name it is one."""
        if name is None:
            return 1.0
        return e.load(self.call.vector(name, (F32,), (ROWS, e.problem.rows)))

    def store(self, e: Epilogue, view: View, value: Value) -> None:
        """Stores a value. In an array that the caller will see, the rows past the last group become zeros."""
        if view.buffer in self.call.program.outputs:
            e.clear_tail(view)
        e.store(view, value)

    def project_and_activate(
        self, a: Operand, rows: int, weight: Weight, bias: str, target: View, scale: str | None = None
    ) -> None:
        """`activation(a @ weight.T + bias)`, times each row's `scale` if `scales_hidden`."""
        e, z = self._forward_product(a, rows, weight, self.gated)
        if self.call.has(bias):
            z = z + self.bias(e, bias, _is_wide(z))
        if "pre" in self.call.program.outputs:
            self.store(e, self.view("pre", (rows, weight.width)), z)
        activated, _ = activation.apply(e, self.options.activation, self.options.constants, z)
        self.store(e, target, activated * self.per_row(e, scale if self.scales_hidden else None))
        e.finish()

    def project(self, a: Operand, rows: int, weight: Weight, bias: str, target: View, scale: str | None = None) -> None:
        """`(a @ weight.T + bias) * scale`, where `a` already carries each row's `scale` if `scales_hidden`."""
        e, z = self._forward_product(a, rows, weight)
        if self.call.has(bias):
            z = z + self.bias(e, bias, _is_wide(z)) * self.per_row(e, scale if self.scales_hidden else None)
        if not self.scales_hidden:
            z = z * self.per_row(e, scale)
        self.store(e, target, z)
        e.finish()

    def gradient(self, name: str, fill: float | None = None) -> str:
        """Allocates the gradient of an input, unless it was given, and returns its name."""
        info = self.call.array(name)
        order = list(range(len(info.shape)))
        if self.layer.inputs[name].has_column_major_gradient(info.strides):
            order[-2:] = reversed(order[-2:])
        self.call.allocate(gradient_name(name), info.dtype, info.shape, order, fill)
        self.call.output(gradient_name(name))
        return gradient_name(name)

    def sum_bias_gradient(self, e: Epilogue, name: str, value: Value) -> None:
        """Sums `value` over each group's rows, if the gradient of that bias is wanted."""
        if name in self.wanted:
            width = e.shape(_is_wide(value))[1]
            e.add_column_sums(self._bias_view(self.gradient(name, fill=0), width), value)

    def through_activation(
        self, e: Epilogue, incoming: Value, weight: Weight, bias: str, scale: Any = 1.0
    ) -> tuple[list[View], Value]:
        """Stores the gradient of the saved pre-activation. Returns where, and the activation computed again."""
        rows, width, _ = e.shape(self.gated)
        saved = e.load(self.view("pre", (rows, width)), self.gated)
        activated, slopes = activation.apply(e, self.options.activation, self.options.constants, saved)
        sides = [incoming * scale * slope for slope in slopes]
        gradient = e.join(*sides) if self.gated else sides[0]
        if self.gated and weight.second:
            targets = self._store_apart(e, sides)
        else:
            targets = [self.temporary("grad.pre", rows, width)]
            e.store(targets[0], gradient)
        self.sum_bias_gradient(e, bias, gradient)
        return targets, activated

    def _store_apart(self, e: Epilogue, sides: Sequence[Value]) -> list[View]:
        targets = [self.temporary(f"grad.pre.{name}", *e.shape()[:2]) for name in ("gate", "up")]
        for target, side in zip(targets, sides, strict=True):
            e.store(target, side)
        return targets

    def by_half(self, outgoing: list[View], weight: Weight) -> list[View]:
        """The gradient of a projection's result in the pass's dtype, as one array for each of the weight's."""
        whole = outgoing[0]
        if len(outgoing) < len(weight.halves):
            e = self.elementwise(whole.shape[ROWS], weight.width // 2)
            outgoing = self._store_apart(e, e.split(e.load(whole, wide=True)))
            e.finish()
        elif whole.dtype != self.dtype:
            outgoing = [self.compact_copy(whole, "grad.cast")]
        return outgoing

    def outer(self, left: Operand, right: Operand, rows: int, target: View, accumulate: bool = False) -> None:
        """Each group's `left.T @ right`."""
        if target.strides[ROWS] == 1 and target.shape[ROWS] > 1:  # Results are stored fastest along rows.
            left, right = right, left
            target = target.transposed()
        problem = self._problem(target.shape[ROWS], target.shape[COLUMNS], rows, ragged="ragged_depth")
        e = Epilogue(self.call, problem, left.transposed(), right.transposed())
        e.store(target, e.acc + e.load(target) if accumulate else e.acc)
        e.finish()

    def weight_gradient(self, weight: Weight, outgoing: Operand, incoming: Operand, rows: int) -> None:
        """If it is wanted. Where the caller gave a buffer for it, it is added to that."""
        if weight.name not in self.wanted:
            return
        accumulate = self.call.has(gradient_name(weight.name))
        dtype = F32 if accumulate else self.dtype
        target = self.view(self.gradient(weight.name), self.call.array(weight.name).shape, (dtype,))
        if self.options.transposed:
            target = target.transposed()
        self.outer(outgoing, incoming, rows, target, accumulate)

    def weight_gradients(self, weight: Weight, outgoing: Sequence[View], incoming: Operand) -> None:
        """Those of each of the weight's arrays, from its own part of `outgoing`."""
        for half, gradient in zip(weight.halves, outgoing, strict=True):
            self.weight_gradient(half, Operand(gradient), incoming, gradient.shape[ROWS])

    def input_gradient(self, outgoing: Sequence[View], weight: Weight, target: View | None = None) -> None:
        """`outgoing @ weight`, into `target` or else as the gradient of the tokens. A pair's takes two products."""
        rows = outgoing[0].shape[ROWS]
        e, value = self.product(Operand(outgoing[0]), rows, weight.halves[0].transposed())
        if weight.second:
            self.call.temporary("grad.by_gate", F32, (rows, weight.depth))
            by_gate = self.view("grad.by_gate", (rows, weight.depth), (F32,))
            e.store(by_gate, value)
            e.finish()
            e, value = self.product(Operand(outgoing[1]), rows, weight.second.transposed())
            value = value + e.load(by_gate)
        self.store(e, target or self.view(self.gradient(self.layer.first), (rows, weight.depth)), value)
        e.finish()

    def combine(self, source: View, places: str, count: int, target: View) -> None:
        """See `Combine`."""
        self.call.use(places)
        self.call.program.steps.append(Combine(source, places, count, target))

    def scaled_copy(self, view: View, scale: str, name: str) -> View:
        """Each row of `view` times its `scale`."""
        rows, columns, _ = view.shape
        copy = self.temporary(name, rows, columns)
        e = self.elementwise(rows, columns)
        e.store(copy, e.load(view) * self.per_row(e, scale))
        e.finish()
        return copy

    def compact_copy(self, view: View, name: str) -> View:
        """`view` itself if it is aligned, compact and of the pass's dtype."""
        rows, columns, _ = view.shape
        is_compact = view.strides[COLUMNS] == 1 and (rows <= 1 or view.strides[ROWS] == columns)
        if is_compact and view.aligned and view.dtype == self.dtype:
            return view
        copy = self.temporary(name, rows, columns)
        e = Epilogue(self.call, Problem("dense", rows, columns))
        e.store(copy, e.load(view))
        e.finish()
        return copy
