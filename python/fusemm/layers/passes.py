"""The steps that the layers' passes are made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..formats.dtypes import F32, I32, WIDE
from ..formats.layouts import COLUMNS, ROWS
from ..formula.values import NO_ADDEND, Value
from ..program.call import GROUPS, Call, shape_mismatch
from ..program.epilogue import GATE_LAYOUTS, Epilogue
from ..program.quantized import read_quantized
from ..program.steps import Combine, Operand, Problem, View
from . import activation
from .layer import Layer, Options, is_column_major


class Weight(NamedTuple):
    name: str
    operand: Operand  # As (N, K, experts).
    factor: float = 1.0

    @property
    def sizes(self) -> tuple[int, int]:
        return self.operand.values.shape[:2]

    def transposed(self) -> "Weight":
        return self._replace(operand=self.operand.transposed())


class Pass:
    """One forward or backward pass over rows that may be split into groups."""

    def __init__(self, call: Call, first: str = "x") -> None:
        self.call = call
        self.options: Options = call.get("options")
        self.wanted: tuple[str, ...] = call.get("wanted", ())
        self.dtype = call.array(first, WIDE).dtype
        self.gated = activation.is_gated(self.options.activation)
        self.gate_layout: Any = self.options.gate_layout
        if self.gate_layout not in GATE_LAYOUTS:
            call.fail("gate_layout", f"must be one of {', '.join(GATE_LAYOUTS)}; got {self.gate_layout!r}")
        call.program.idle_sms = self.options.idle_sms
        self.groups, self.ends = 1, None if not call.has("group_ends") else "group_ends"
        if self.ends:
            shape = call.compact("group_ends", (I32,)).shape
            if len(shape) != 1 or shape[0] <= self.options.has_start:
                call.fail("group_ends", f"shape mismatch: must hold one running total per expert, got shape {shape}")
            self.groups = shape[0] - self.options.has_start

    def view(self, name: str, shape: Sequence[int | None], dtypes: Sequence[str] | None = None) -> View:
        """A matrix or a stack of them, of any strides."""
        info = self.call.array(name, dtypes or (self.dtype,))
        if mismatch := shape_mismatch(info.shape, shape):
            self.call.fail(name, mismatch)
        self.call.use(name)
        (groups, rows, columns), (between, down, across) = (1, *info.shape)[-3:], (0, *info.strides)[-3:]
        strides = (down if rows > 1 else 256, across if columns > 1 else 1, between if groups > 1 else 0)
        return View(name, info.dtype, (rows, columns, groups), strides, aligned=info.aligned)

    def temporary(self, name: str, rows: int, columns: int, dtype: str | None = None) -> View:
        self.call.temporary(name, dtype or self.dtype, (rows, columns))
        return self.view(name, (rows, columns), (dtype or self.dtype,))

    def declare_results(self, layer: Layer) -> None:
        shapes = {name: self.call.array(name).shape for name in layer.inputs if self.call.has(name)}
        for name, (shape, dtype) in layer.results(shapes, self.options, self.call.flag("save")).items():
            self.call.allocate(name, dtype or self.dtype, shape)
            self.call.output(name)

    def weight(self, name: str, rows: int | None, depth: int) -> Weight:
        call, stack = self.call, (self.groups,) if self.ends else ()
        packing = next((packing for packing in self.options.packings if packing.weight == name), None)
        shape = packing.shape if packing else call.array(name).shape
        if len(shape) == 3 and not self.ends:
            call.fail("group_ends", f"is required, as {name} holds {shape[0]} experts")
        if packing is None:
            view = self.view(name, (*stack, depth, rows) if self.options.transposed else (*stack, rows, depth))
            return Weight(name, Operand(view.transposed() if self.options.transposed else view))
        if shape != (*stack, shape[-2] if rows is None else rows, depth) or self.options.transposed:
            call.fail(name, f"shape mismatch: expected {(*stack, rows or '*', depth)} and not transposed, got {shape}")
        return Weight(name, read_quantized(call, name, packing.encoding), 1 / packing.encoding.norm_const)

    def activated_width(self, weight: Weight) -> int:
        width, multiple = weight.sizes[0], (64 if self.gate_layout == "blocks32" else 2) if self.gated else 1
        if width % multiple:
            self.call.fail(
                weight.name, f"shape mismatch: gate and up need N to be a multiple of {multiple}, got {width}"
            )
        return width // (1 + self.gated)

    def _over(self, rows: int, columns: int, depth: int = 0) -> Problem:
        kind: Any = "ragged_rows" if self.ends else "dense"
        return Problem(kind, rows, columns, self.groups, depth, self.ends, self.options.has_start)

    def elementwise(self, rows: int, columns: int) -> Epilogue:
        return Epilogue(self.call, self._over(rows, columns), gate_layout=self.gate_layout)

    def product(self, a: Operand, rows: int, weight: Weight, wide: bool = False) -> tuple[Epilogue, Value]:
        """`a @ weight.T`."""
        problem = self._over(rows, weight.sizes[0] // (1 + wide), weight.sizes[1])
        e = Epilogue(self.call, problem, a, weight.operand, wide_product=wide, gate_layout=self.gate_layout)
        return e, e.acc if weight.factor == 1 else e.acc * e.number("factor", weight.factor)

    def _bias_view(self, name: str, width: int) -> View:
        shape = (self.groups, width) if self.ends else (width,)
        if self.call.array(name).shape != shape:
            self.call.fail(name, f"shape mismatch: expected {shape}, got {self.call.array(name).shape}")
        return self.call.vector(name, WIDE, (GROUPS, self.groups), (COLUMNS, width))

    def bias(self, e: Epilogue, name: str, wide: bool = False) -> Any:
        return e.load(self._bias_view(name, e.shape(wide)[1]), wide) if self.call.has(name) else NO_ADDEND

    def per_row(self, e: Epilogue, name: str | None) -> Any:
        return e.load(self.call.vector(name, (F32,), (ROWS, e.problem.rows))) if name else 1.0

    def store(self, e: Epilogue, view: View, value: Value) -> None:
        if view.buffer in self.call.program.outputs:
            e.clear_tail(view)
        e.store(view, value)

    def project(
        self,
        a: Operand,
        rows: int,
        weight: Weight,
        bias: str,
        target: View,
        *,
        activate: bool = False,
        scale: str | None = None,
    ) -> None:
        """The rows' `scale` multiplies an activated result. Otherwise `a` carries it, and only the bias lacks it."""
        e, z = self.product(a, rows, weight, activate and self.gated)
        if self.call.has(bias):
            z = z + self.bias(e, bias, activate and self.gated) * (1.0 if activate else self.per_row(e, scale))
        if activate:
            if "pre" in self.call.program.outputs:
                self.store(e, self.view("pre", (rows, weight.sizes[0])), z)
            z = activation.apply(e, self.options.activation, self.options.constants, z)[0] * self.per_row(e, scale)
        self.store(e, target, z)
        e.finish()

    def gradient(self, name: str, fill: float | None = None) -> str:
        """Allocates the gradient of an input, shaped and laid out like it."""
        info, key = self.call.array(name), f"grad.{name}"
        axes = list(range(len(info.shape)))
        column_major = name.startswith("w") and is_column_major(info.strides)
        self.call.allocate(key, info.dtype, info.shape, [*axes[:-2], *axes[:-3:-1]] if column_major else axes, fill)
        self.call.output(key)
        return key

    def sum_bias_gradient(self, e: Epilogue, name: str, value: Value) -> None:
        if name in self.wanted:
            e.add_column_sums(self._bias_view(self.gradient(name, fill=0), e.shape(len(value.parts) == 2)[1]), value)

    def through_activation(self, e: Epilogue, incoming: Value, bias: str, scale: Any = 1.0) -> tuple[View, Value]:
        """Stores the gradient of the saved pre-activation. Returns where, and the activation computed again."""
        rows, width, _ = e.shape(self.gated)
        saved = e.load(self.view("pre", (rows, width)), self.gated)
        activated, slopes = activation.apply(e, self.options.activation, self.options.constants, saved)
        sides = [incoming * scale * slope for slope in slopes]
        gradient, target = e.join(*sides) if self.gated else sides[0], self.temporary("grad.pre", rows, width)
        e.store(target, gradient)
        self.sum_bias_gradient(e, bias, gradient)
        return target, activated

    def outer(self, left: Operand, right: Operand, rows: int, target: View, accumulate: bool = False) -> None:
        """Each group's `left.T @ right`."""
        if target.strides[ROWS] == 1 and target.shape[ROWS] > 1:  # Results are stored fastest along rows.
            left, right, target = right, left, target.transposed()
        problem = self._over(*target.shape[:2], rows)._replace(kind="ragged_depth" if self.ends else "dense")
        e = Epilogue(self.call, problem, left.transposed(), right.transposed())
        e.store(target, e.acc + e.load(target) if accumulate else e.acc)
        e.finish()

    def weight_gradient(self, weight: Weight, outgoing: Operand, incoming: Operand, rows: int) -> None:
        if weight.name in self.wanted:
            accumulate = self.call.has(f"grad.{weight.name}")
            key = self.gradient(weight.name)
            target = self.view(key, self.call.array(weight.name).shape, (F32,) if accumulate else None)
            self.outer(outgoing, incoming, rows, target.transposed() if self.options.transposed else target, accumulate)

    def input_gradient(self, outgoing: View, weight: Weight, target: View | None = None) -> None:
        rows = outgoing.shape[0]
        e, value = self.product(Operand(outgoing), rows, weight.transposed())
        self.store(e, target or self.view(self.gradient("x"), (rows, weight.sizes[1])), value)
        e.finish()

    def combine(self, source: View, places: str, count: int, target: View) -> None:
        self.call.use(places)
        self.call.program.steps.append(Combine(source, places, count, target))

    def compact_copy(self, view: View, name: str) -> View:
        """`view` itself if it is aligned, compact and of the pass's dtype."""
        rows, columns, _ = view.shape
        if (
            view.dtype == self.dtype
            and view.aligned
            and (rows <= 1 or view.strides[0] == columns)
            and view.strides[1] == 1
        ):
            return view
        e, copy = Epilogue(self.call, Problem("dense", rows, columns)), self.temporary(name, rows, columns)
        e.store(copy, e.load(view))
        e.finish()
        return copy
