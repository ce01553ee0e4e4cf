"""Activations with their derivatives. A kernel computes only the half that its results use."""

import math
from typing import NamedTuple

from .values import Operand, Value, clamp, exp, maximum, minimum, reciprocal, sigmoid, tanh, where


class Curve(NamedTuple):
    value: Value
    slope: Operand


def identity(x: Value) -> Curve:
    return Curve(x, 1.0)


def relu(x: Value) -> Curve:
    return Curve(maximum(x, 0.0), where(x > 0.0, 1.0, 0.0))


def squared_relu(x: Value) -> Curve:
    positive = maximum(x, 0.0)
    return Curve(positive * positive, 2.0 * positive)


def silu(x: Value, steepness: Operand = 1.0) -> Curve:
    """x * sigmoid(steepness * x)."""
    s = sigmoid(x * steepness)
    value = x * s
    return Curve(value, s + steepness * (value - value * s))


def gelu_tanh(x: Value) -> Curve:
    scale, cubic, square = 2.0 * math.sqrt(2.0 / math.pi), 0.044715, x * x
    s = sigmoid(x * (scale + scale * cubic * square))
    value = x * s
    return Curve(value, s + (value - value * s) * (scale + 3.0 * scale * cubic * square))


def gelu(x: Value) -> Curve:
    """By Abramowitz and Stegun's 26.2.17, which gives the normal tail to within 7.5e-8."""
    t, density = reciprocal(1.0 + 0.2316419 * abs(x)), exp(-0.5 * x * x) * (1.0 / math.sqrt(2.0 * math.pi))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = where(x < 0.0, tail, 1.0 - tail)
    return Curve(x * below, below + x * density)


def soft_clamp(x: Value, limit: Value) -> Curve:
    t = tanh(x * (1.0 / limit))
    return Curve(limit * t, 1.0 - t * t)


def clamped_gate(
    gate: Value, up: Value, steepness: Operand, offset: Operand, low: Operand, high: Operand
) -> tuple[Curve, Curve]:
    """The two factors of gpt-oss's activation. The gate has no lower clamp."""
    f = silu(minimum(gate, high), steepness)
    h = Curve(clamp(up, low, high) + offset, where((up >= low) & (up <= high), 1.0, 0.0))
    return Curve(f.value, where(gate <= high, f.slope, 0.0)), h


def situ_gate(gate: Value, up: Value, gate_limit: Value, up_limit: Value) -> tuple[Curve, Curve]:
    soft, s = soft_clamp(gate, gate_limit), sigmoid(gate)
    return Curve(soft.value * s, s * (soft.slope + soft.value * (1.0 - s))), soft_clamp(up, up_limit)
