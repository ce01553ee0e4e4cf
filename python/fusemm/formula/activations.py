"""Activations with their derivatives. A kernel computes only the half that its results use."""

import math
from collections.abc import Iterator

from .values import (
    Operand,
    Value,
    as_number,
    exp,
    maximum,
    minimum,
    reciprocal,
    sigmoid,
    tanh_by_sigmoid,
    where,
    with_slope,
)

_GELU_TANH_SCALE = 2.0 * math.sqrt(2.0 / math.pi)  # Doubled, since (1 + tanh(u)) / 2 is sigmoid(2 u).
_GELU_TANH_CUBIC = 0.044715

# Abramowitz and Stegun's 26.2.17, which gives the tail of the normal distribution to within 7.5e-8.
_TAIL_STRETCH = 0.2316419
_TAIL_POLYNOMIAL = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)  # Highest power first.


class Curve(Value):
    """An activation's value, which also knows its derivative.

    Use it as any other value. It has `.value` and `.slope` too, and unpacks as `value, slope = silu(x)`.
    """

    def __init__(self, value: Value, slope: Operand) -> None:
        super().__init__(*value.parts)
        self.value = value
        self.slope = slope

    def __iter__(self) -> Iterator[Operand]:  # type: ignore[override]
        return iter((self.value, self.slope))

    def __getitem__(self, index: int) -> Operand:  # type: ignore[override]
        if not isinstance(index, int):
            raise TypeError("an activation cannot be indexed, except by 0 for its value and by 1 for its slope")
        return (self.value, self.slope)[index]


def _curve_of(x: Value, value: Value, slope: Value) -> Curve:
    """For a function of `x` and of no other value."""
    return Curve(with_slope(value, x, slope), slope)


def identity(x: Value) -> Curve:
    """`x` itself."""
    return Curve(x, 1.0)


def relu(x: Operand) -> Curve:
    """`maximum(x, 0)`."""
    x = as_number(x)
    return _curve_of(x, maximum(x, 0.0), where(x > 0.0, 1.0, 0.0))


def squared_relu(x: Operand) -> Curve:
    """`maximum(x, 0) ** 2`."""
    x = as_number(x)
    positive = maximum(x, 0.0)
    return _curve_of(x, positive * positive, 2.0 * positive)


def silu(x: Operand, steepness: Operand = 1.0) -> Curve:
    """`x * sigmoid(steepness * x)`."""
    x = as_number(x)
    gate = sigmoid(x * steepness)
    value = x * gate
    slope = gate + steepness * (value - value * gate)
    return Curve(value, slope) if isinstance(steepness, Value) else _curve_of(x, value, slope)


def gelu_tanh(x: Operand) -> Curve:
    """GELU's approximation `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`."""
    x = as_number(x)
    square = x * x
    gate = sigmoid(x * (_GELU_TANH_SCALE + _GELU_TANH_SCALE * _GELU_TANH_CUBIC * square))
    value = x * gate
    inner_slope = _GELU_TANH_SCALE + 3.0 * _GELU_TANH_SCALE * _GELU_TANH_CUBIC * square
    return _curve_of(x, value, gate + (value - value * gate) * inner_slope)


def normal_distribution(x: Value) -> Curve:
    """The probability that a standard normal number is below `x`."""
    t = reciprocal(1.0 + _TAIL_STRETCH * abs(x))
    density = exp(-0.5 * x * x) * (1.0 / math.sqrt(2.0 * math.pi))
    polynomial: Operand = _TAIL_POLYNOMIAL[0]
    for coefficient in _TAIL_POLYNOMIAL[1:]:
        polynomial = t * polynomial + coefficient
    tail = density * t * polynomial
    return _curve_of(x, where(x < 0.0, tail, 1.0 - tail), density)


def gelu(x: Operand) -> Curve:
    """`x` times the probability that a standard normal number is below `x`."""
    x = as_number(x)
    below = normal_distribution(x)
    return _curve_of(x, x * below.value, below.value + x * below.slope)


def soft_clamp(x: Value, limit: Value) -> Curve:
    """`limit * tanh(x / limit)`."""
    t = tanh_by_sigmoid(x * (1.0 / limit))
    return Curve(limit * t, 1.0 - t * t)


def hard_clamp(x: Value, low: Operand, high: Operand) -> Curve:
    """The catalogue's clamp, in which `low` wins if the bounds cross."""
    return Curve(maximum(minimum(x, high), low), where((x >= low) & (x <= high), 1.0, 0.0))


def clamped_gate(
    gate: Value, up: Value, steepness: Operand, offset: Operand, low: Operand, high: Operand
) -> tuple[Curve, Curve]:
    """The two factors of gpt-oss's activation. The gate has no lower clamp."""
    of_gate = silu(minimum(gate, high), steepness)
    of_up = hard_clamp(up, low, high)
    return Curve(of_gate.value, where(gate <= high, of_gate.slope, 0.0)), Curve(of_up.value + offset, of_up.slope)


def situ_gate(gate: Value, up: Value, gate_limit: Value, up_limit: Value) -> tuple[Curve, Curve]:
    """The two factors of SiTU-GLU: `soft_clamp(gate) * sigmoid(gate)`, and `soft_clamp(up)`."""
    soft = soft_clamp(gate, gate_limit)
    opening = sigmoid(gate)
    of_gate = Curve(soft.value * opening, opening * (soft.slope + soft.value * (1.0 - opening)))
    return of_gate, soft_clamp(up, up_limit)
