"""The steps that the layers' passes are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from .._typing import GateLayout
from ..formats.dtypes import F16, F32, I32, WIDE
from ..formats.layouts import COLUMNS, ROWS
from ..formula.values import Value, pair
from ..program.call import GROUPS, UNUSED_STRIDE, Call, shape_mismatch
from ..program.epilogue import Epilogue, is_wide
from ..program.quantized import quantized_shape, read_quantized
from ..program.steps import Combine, Kind, Operand, Problem, View
from . import activation
from .layer import Layer, Options, gradient_name, second_half


class Weight(NamedTuple):
    """The second operand of a projection."""

    name: str
    operand: Operand  # As (N, K, experts).
    factor: float = 1.0  # Multiplies the product.
    second: "Weight | None" = None  # Up, if gate and up are two arrays. The fields above are then the gate's.
    stored_transposed: bool = False  # Its array is (K, N).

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
        call.program.batch_invariant = self.options.batch_invariant
        # Adapters are for models that barely fit.
        call.program.spares_memory = any(map(call.has, layer.adapters))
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

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axis of a weight, if it has one."""
        return (self.groups,) if self.ends else ()

    def temporary(self, name: str, rows: int, columns: int, dtype: str | None = None) -> View:
        """A matrix that lives for this pass alone, by default of its dtype."""
        self.call.temporary(name, dtype or self.dtype, (rows, columns))
        return self.view(name, (rows, columns), (dtype or self.dtype,))

    def declare_results(self) -> View:
        """Allocates what the layer says that its forward pass makes. Returns "y", or "out" if that was given."""
        call = self.call
        shapes = {name: call.array(name).shape for name in self.layer.inputs if call.has(name)}
        results = self.layer.results(shapes, self.options, call.flag("save"))
        shape, dtype = results["y"].shape, results["y"].dtype or self.dtype
        if call.has("out"):
            if not call.compact("out", (dtype,), shape).aligned and all(shape):
                call.fail("out", "must start on a 16-byte aligned address")
            results = {"out": results["y"]}
        for name, result in results.items():
            call.allocate(name, result.dtype or self.dtype, result.shape)
            call.output(name)
        return self.view(next(iter(results)), shape, (dtype,))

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
        stack = self.stack
        stored_shape = call.array(name).shape
        if len(stored_shape) == 3 and not self.ends:
            call.fail("group_ends", f"is required, as {name} holds {stored_shape[0]} experts")
        encoding = self.options.encoding(name)
        if encoding is not None:
            shape = quantized_shape(call, name, encoding)
            if shape != (*stack, shape[-2], depth) or self.options.transposed:
                call.fail(name, f"shape mismatch: expected {(*stack, '*', depth)} and not transposed, got {shape}")
            return Weight(name, read_quantized(call, name, encoding), 1 / encoding.norm_const)
        if self.options.transposed:
            return Weight(name, Operand(self.view(name, (*stack, depth, None)).transposed()), stored_transposed=True)
        return Weight(name, Operand(self.view(name, (*stack, None, depth))))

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
            e.clear_tail(view, is_compact=True)
        e.store(view, value)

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
            width = e.shape(is_wide(value))[1]
            e.add_column_sums(self._bias_view(self.gradient(name, fill=0), width), value)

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
        stored = self.call.array(weight.name)
        target = self.view(self.gradient(weight.name), stored.shape, (F32 if accumulate else stored.dtype,))
        if weight.stored_transposed:
            target = target.transposed()
        self.outer(outgoing, incoming, rows, target, accumulate)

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
