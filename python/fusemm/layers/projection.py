"""One projection of a layer, forward and backward: its weight, bias and adapters, at the precision asked for.

An adapter makes the weight `W + lora_scale * B @ A`, which is never formed. The tokens are narrowed by A first, and
their product with B is an *addend* of the projection's own, which a GPU can take as a little more depth. The input's
gradient is the same with A and B swapped.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..formats.dtypes import F32, WIDE
from ..formats.layouts import COLUMNS, ROWS
from ..formula.record import RUN
from ..formula.values import NO_ADDEND, Value, pair, unpair
from ..program import fp8
from ..program.epilogue import Epilogue, is_wide
from ..program.quantized import quantized_shape, read_quantized
from ..program.steps import Operand, Problem, View
from . import activation, lora
from .fp8 import copy_inputs, copy_name
from .layer import Input
from .passes import Pass, Weight

# Gathering costs an FP8 product about 10% on an H200. From this width on, a passing copy of the rows costs less.
_WIDE_FP8_PRODUCT = 4096


class Arguments(NamedTuple):
    """Which of a layer's arguments make up a projection."""

    weight: Input
    bias: Input
    lora: str

    @property
    def extras(self) -> list[Input]:
        """The inputs that few calls give."""
        return [*lora.inputs(self.lora, self.weight), *copy_inputs(self.weight)]


class Adapter(NamedTuple):
    """Its matrices, as weights of the pass's dtype."""

    names: lora.Names
    a: Weight
    b: Weight


class Outgoing(NamedTuple):
    """The gradient of a projection's result, in the forms that the backward pass multiplies."""

    rows: int
    halves: list[Operand]  # One for each of the weight's arrays.
    narrowed: list[View]  # `lora_scale * gradient @ B`, for each adapter.
    whole: Operand | None = None  # If the weight is two arrays and its adapter is one.

    def meeting(self, adapter: Adapter) -> Operand:
        """The part that has a column for each row of the adapter's B."""
        if adapter.names.side is None:
            return self.whole or self.halves[0]
        return self.halves[adapter.names.side]


class Projection:
    """`tokens @ weight.T + bias`, within a pass."""

    def __init__(self, p: Pass, arguments: Arguments, depth: int) -> None:
        self.p = p
        self.bias = arguments.bias.name
        self.weight = p.weight(arguments.weight.name, depth)
        self.width = self.weight.width
        self.depth = depth
        self.adapters = [self._adapter(names) for names in lora.possible(arguments.lora) if p.call.has(names.a)]

    def _adapter(self, names: lora.Names) -> Adapter:
        p = self.p
        a = p.view(names.a, (*p.stack, None, self.depth), WIDE)
        width = self.width if names.side is None else self.width // 2
        b = p.view(names.b, (*p.stack, width, a.shape[ROWS]), WIDE)
        return Adapter(names, self._in_own_dtype(a), self._in_own_dtype(b))

    def _in_own_dtype(self, matrix: View) -> Weight:
        """Adapters are often kept in float32 beside a 16-bit model."""
        p = self.p
        if matrix.dtype == p.dtype:
            return Weight(matrix.buffer, Operand(matrix))
        shape = (*p.stack, *matrix.shape[:2])
        p.call.temporary(f"{matrix.buffer}.cast", p.dtype, shape)
        cast = p.view(f"{matrix.buffer}.cast", shape)
        e = Epilogue(p.call, Problem("dense", *matrix.shape))
        e.store(cast, e.load(matrix))
        e.finish()
        return Weight(matrix.buffer, Operand(cast))

    @property
    def activated_width(self) -> int:
        """The width of the result after the pass's activation."""
        if not self.p.gated:
            return self.width
        multiple = 2 * RUN if self.p.gate_layout == "blocks32" else 2
        if self.width % multiple:
            problem = f"shape mismatch: gate and up need N to be a multiple of {multiple}, got {self.width}"
            self.p.call.fail(self.weight.name, problem)
        return self.width // 2

    # What both passes share.

    def _narrow(self, tokens: Operand, rows: int, matrix: Weight, target: View) -> None:
        e, value = self.p.product(tokens, rows, matrix)
        self.p.store(e, target, value * e.number("lora_scale", self.p.options.lora_scale))
        e.finish()

    def _addend(self, narrowed: View, matrix: Weight, wide: bool = False) -> View:
        """Their product in float32. A GPU that can add it on the way never stores it."""
        rows = narrowed.shape[ROWS]
        target = self.p.temporary(f"{matrix.name}.product", rows, matrix.width, F32)
        e, value = self.p.product(Operand(narrowed), rows, matrix, wide)
        e.store(target, value)
        e.finish(is_addend=True)
        return target

    def _tokens_in_fp8(self, tokens: Operand, rows: int, width: int, is_spare: bool = False) -> Operand:
        """For a product of that width."""
        p = self.p
        most_are_here = 2 * (p.expected_rows or rows) > rows
        if tokens.gather and width >= _WIDE_FP8_PRODUCT and most_are_here:
            return fp8.sorted_tokens_in_fp8(p.call, tokens, rows)
        return fp8.tokens_in_fp8(p.call, tokens, is_spare)

    def _in_fp8(self, half: Weight, backward: bool) -> Weight:
        """One array of the weight, which for the backward pass is transposed already."""
        call = self.p.call
        name = copy_name(half.name, backward)
        encoding = self.p.options.encoding(name)
        if encoding is None:
            return half._replace(operand=fp8.weight_in_fp8(call, half.operand))
        shape = (*self.p.stack, half.width, half.depth)
        if quantized_shape(call, name, encoding) != shape:
            call.fail("fp8_copies", f"shape mismatch: {half.name} has a copy that was made from another shape")
        return half._replace(operand=read_quantized(call, name, encoding))

    # The forward pass.

    def _product(self, tokens: Operand, rows: int, wide: bool) -> tuple[Epilogue, Value]:
        p = self.p
        weight = self.weight
        multiplied = tokens
        if p.options.precision and self.depth:
            is_spare = tokens.values.buffer in p.call.program.allocations and not self.adapters
            multiplied = self._tokens_in_fp8(tokens, rows, self.width, is_spare)
            first, *others = (self._in_fp8(half, backward=False) for half in weight.halves)
            weight = first._replace(second=others[0]) if others else first
        wide = wide or weight.second is not None
        narrowed = [self._narrow_tokens(tokens, rows, adapter) for adapter in self.adapters]
        addends = {
            adapter.names.side: self._addend(view, adapter.b, wide and adapter.names.side is None)
            for adapter, view in zip(self.adapters, narrowed, strict=True)
        }
        e, z = p.product(multiplied, rows, weight, wide)
        if None in addends:
            z = z + e.load(addends[None], wide)
        elif addends:
            by_side = [e.load(addends[side]) if side in addends else NO_ADDEND for side in range(2)]
            z = pair(*(half + addend for half, addend in zip(unpair(z), by_side, strict=True)))
        return e, z

    def _narrow_tokens(self, tokens: Operand, rows: int, adapter: Adapter) -> View:
        shape = (rows, adapter.a.width)
        self.p.call.allocate(adapter.names.narrowed, self.p.dtype, shape)
        narrowed = self.p.view(adapter.names.narrowed, shape)
        self._narrow(tokens, rows, adapter.a, narrowed)
        return narrowed

    def project_and_activate(self, tokens: Operand, rows: int, target: View, scale: str | None = None) -> None:
        """Stores the activation of the result, times each row's `scale` if the pass `scales_hidden`."""
        p = self.p
        e, z = self._product(tokens, rows, p.gated)
        if p.call.has(self.bias):
            z = z + p.bias(e, self.bias, is_wide(z))
        if "pre" in p.call.program.outputs:
            p.store(e, p.view("pre", (rows, self.width)), z)
        activated, _ = activation.apply(e, p.options.activation, p.options.constants, z)
        p.store(e, target, activated * p.per_row(e, scale if p.scales_hidden else None))
        e.finish()

    def project(self, tokens: Operand, rows: int, target: View, scale: str | None = None) -> None:
        """Stores the result times each row's `scale`, which the tokens already carry if the pass `scales_hidden`."""
        p = self.p
        e, z = self._product(tokens, rows, wide=False)
        if p.call.has(self.bias):
            z = z + p.bias(e, self.bias, is_wide(z)) * p.per_row(e, scale if p.scales_hidden else None)
        if not p.scales_hidden:
            z = z * p.per_row(e, scale)
        p.store(e, target, z)
        e.finish()

    # The backward pass: first the gradient of the result.

    @property
    def _needs_whole(self) -> bool:
        return not self.weight.second or any(adapter.names.side is None for adapter in self.adapters)

    def through_activation(self, e: Epilogue, incoming: Value, scale: Any = 1.0) -> tuple[list[View], Value]:
        """Stores the gradient of the saved pre-activation. Returns where, and the activation computed again."""
        p = self.p
        rows, width, _ = e.shape(p.gated)
        saved = e.load(p.view("pre", (rows, width)), p.gated)
        p.call.program.spent.append("pre")
        activated, slopes = activation.apply(e, p.options.activation, p.options.constants, saved)
        sides = [incoming * scale * slope for slope in slopes]
        gradient = e.join(*sides) if p.gated else sides[0]
        if p.gated and not self._needs_whole:
            targets = self._store_apart(e, sides)
        else:
            targets = [p.temporary("grad.pre", rows, width)]
            e.store(targets[0], gradient)
        p.sum_bias_gradient(e, self.bias, gradient)
        return targets, activated

    def _store_apart(self, e: Epilogue, sides: Sequence[Value]) -> list[View]:
        targets = [self.p.temporary(f"grad.pre.{name}", *e.shape()[:2]) for name in ("gate", "up")]
        for target, side in zip(targets, sides, strict=True):
            e.store(target, side)
        return targets

    def outgoing_from(self, stored: Sequence[View]) -> Outgoing:
        """From the gradient of the result: whole and in any dtype, or as `through_activation` stored it."""
        p = self.p
        rows = stored[0].shape[ROWS]
        if len(stored) == 2:
            return self.outgoing(rows, [*map(Operand, stored)])
        (whole,) = stored
        if self._needs_whole and whole.dtype != p.dtype:
            whole = p.compact_copy(whole, "grad.cast")
        if not self.weight.second:
            return self.outgoing(rows, [Operand(whole)])
        e = p.elementwise(rows, self.width // 2)
        halves = self._store_apart(e, e.split(e.load(whole, wide=True)))
        e.finish()
        return self.outgoing(rows, [*map(Operand, halves)], Operand(whole))

    def outgoing(self, rows: int, halves: list[Operand], whole: Operand | None = None) -> Outgoing:
        """Narrows the gradient for each adapter."""
        outgoing = Outgoing(rows, halves, [], whole)
        for adapter in self.adapters:
            narrowed = self.p.temporary(f"grad.{adapter.names.narrowed}", rows, adapter.b.depth)
            self._narrow(outgoing.meeting(adapter), rows, adapter.b.transposed(), narrowed)
            outgoing.narrowed.append(narrowed)
        return outgoing

    def scaled(self, outgoing: Outgoing, scale: str) -> Outgoing:
        """Each row times its `scale`. The weight must be one array."""
        (whole,) = outgoing.halves
        halves = [Operand(self.p.scaled_copy(whole.values, scale, "grad.scaled"))]
        narrowed = [self.p.scaled_copy(view, scale, f"{view.buffer}.scaled") for view in outgoing.narrowed]
        return Outgoing(outgoing.rows, halves, narrowed)

    # The gradients of the weights.

    @property
    def needs_tokens(self) -> bool:
        """Whether a gradient is wanted that is made from the projection's input."""
        matrices = [*self.weight.halves, *(adapter.a for adapter in self.adapters)]
        return any(matrix.name in self.p.wanted for matrix in matrices)

    @property
    def is_trained(self) -> bool:
        """Whether the gradient of the weight or of an adapter is wanted."""
        return self.needs_tokens or any(adapter.b.name in self.p.wanted for adapter in self.adapters)

    def weight_gradients(self, outgoing: Outgoing, tokens: Operand | None) -> None:
        """Those that are wanted, always from unrounded operands. `tokens` may be None unless it `needs_tokens`."""
        p = self.p
        if tokens:
            for half, gradient in zip(self.weight.halves, outgoing.halves, strict=True):
                p.weight_gradient(half, gradient, tokens, outgoing.rows)
            for adapter, narrowed in zip(self.adapters, outgoing.narrowed, strict=True):
                p.weight_gradient(adapter.a, Operand(narrowed), tokens, outgoing.rows)
        for adapter in self.adapters:
            saved = p.view(adapter.names.narrowed, (outgoing.rows, adapter.b.depth))
            p.weight_gradient(adapter.b, outgoing.meeting(adapter), Operand(saved), outgoing.rows)

    # The gradient of the input.

    def _backward_operands(self, outgoing: Outgoing) -> Iterator[tuple[Operand, Weight]]:
        """For each of the weight's arrays. Scales that vary by row would here vary within an FP8 MMA's sum."""
        for gradient, half in zip(outgoing.halves, self.weight.halves, strict=True):
            transposes = half.operand.values.dtype in WIDE or fp8.has_square_blocks(half.operand)
            if self.p.options.precision and transposes and gradient.values.shape[COLUMNS]:
                in_fp8 = self._tokens_in_fp8(gradient, outgoing.rows, self.depth)
                yield in_fp8, self._in_fp8(half.transposed(), backward=True)
            else:
                yield gradient, half.transposed()

    def input_gradient(self, outgoing: Outgoing) -> tuple[Epilogue, Value]:
        """Begins a step with the gradient of the tokens. A pair's takes two products."""
        p = self.p
        rows = outgoing.rows
        *earlier, (gradient, weight) = self._backward_operands(outgoing)
        terms = []
        for by_gate, gate in earlier:
            e, value = p.product(by_gate, rows, gate)
            terms.append(p.temporary("grad.by_gate", rows, self.depth, F32))
            e.store(terms[0], value)
            e.finish()
        narrowed = zip(outgoing.narrowed, self.adapters, strict=True)
        addends = [self._addend(view, adapter.a.transposed()) for view, adapter in narrowed]
        e, value = p.product(gradient, rows, weight)
        for term in (*addends, *terms):
            value = value + e.load(term)
        return e, value

    def store_input_gradient(self, outgoing: Outgoing, target: View | None = None) -> None:
        """Into `target`, or else as the gradient of the layer's tokens."""
        p = self.p
        e, value = self.input_gradient(outgoing)
        p.store(e, target or p.view(p.gradient(p.layer.first), (outgoing.rows, self.depth)), value)
        e.finish()
