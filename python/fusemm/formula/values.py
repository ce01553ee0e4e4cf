"""Symbolic values. A formula is ordinary Python over these; running it records what it computes.

Every operator and function here means what it does in NumPy, or raises an error that names it. A value holds float32
numbers, or the truths that a comparison gives. The back ends' instructions never mix the two, so the conversions that
NumPy would make are recorded here.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from .._typing import DType
from ..formats.dtypes import E5M3, E8M0, F64, FP4, FP8, WIDE, dtype_name
from ..formats.layouts import COLUMNS, ROWS

NO_ADDEND = -0.0
"""Stands for a missing term: adding it records nothing. Adding +0 does, since it turns -0 into +0."""

_TRUTH_INSTRUCTIONS = ("less", "less_equal", "both", "index_bit", "live")
_ROUNDED_TYPES = (*WIDE, *FP8, FP4, E8M0, E5M3)
_BLOCK_SIZES = (16, 32)
_INDEX_BITS = (1, 2, 4, 8)

# Below this magnitude, the terms of tanh's series up to the 11th power are exact in float32.
_TANH_SERIES_LIMIT = 0.4
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)  # tanh(x) / x in x^2, highest power first.


@dataclass(frozen=True, eq=False)
class Node:
    """One instruction, and the nodes whose results it reads.

    `known_slope` marks the result of a function of one argument: that argument, and the derivative by it.
    """

    op: str
    inputs: tuple[Node, ...] = ()
    detail: Hashable = None
    known_slope: tuple[Node, Node] | None = None


def refusal(message: str) -> Callable[..., NoReturn]:
    """A method that raises `TypeError(message)`, for an operator that Python would give another meaning or none."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(message)

    return refuse


class Value:
    """A float32 number, or a truth, for each row and column of the problem.

    It has NumPy's `+ - * / **`, `abs`, comparisons and `& | ^ ~`, and NumPy's functions of the same meaning take it.
    A *wide* value, of a tensor that holds gate and up, has two parts. Arithmetic acts on each, and a value of one part
    combines with both.
    """

    def __init__(self, *parts: Node) -> None:
        self.parts = parts

    def __repr__(self) -> str:
        return f"<formula value: {', '.join(part.op for part in self.parts)}>"

    def __add__(self, other: Operand) -> Value:
        if _are_truths(self, other):
            return self | other
        if _is_negative_zero(other):
            return as_number(self)
        return apply("add", self, other)

    def __mul__(self, other: Operand) -> Value:
        if _are_truths(self, other):
            return self & other
        if isinstance(other, int | float) and other == 1:
            return as_number(self)
        return apply("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Value:
        return _subtract(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _subtract(other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __pow__(self, exponent: float) -> Value:
        return _power(self, exponent)

    def __rpow__(self, base: float) -> Value:
        return _power(base, self)

    def __pos__(self) -> Value:
        return Value(*self.parts)

    def __neg__(self) -> Value:
        if _are_truths(self):
            raise TypeError("the negative (-) of a comparison is not defined, as in NumPy; use ~, or multiply by -1")
        return self * -1.0

    def __abs__(self) -> Value:
        return self if _are_truths(self) else apply("absolute", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else (self <= other) & (self >= other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    __hash__ = object.__hash__

    def __and__(self, other: Operand) -> Value:
        _require_truths("&", self, other)
        return _record("both", self, as_value(other))

    def __or__(self, other: Operand) -> Value:
        _require_truths("|", self, other)
        return maximum(self, other)

    def __xor__(self, other: Operand) -> Value:
        _require_truths("^", self, other)
        return abs(apply("subtract", self, other)) > 0.0

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __invert__(self) -> Value:
        _require_truths("~", self)
        return self < 1.0

    __bool__ = refusal(
        "a formula cannot branch on a tensor's values, as if, and, or, not, in, a < x < b, max() and min() do; "
        "use where(condition, a, b), &, |, ~, maximum(a, b) or minimum(a, b)"
    )
    __float__ = __int__ = __index__ = refusal(
        "a formula's value is no Python number, so float(), int() and math's functions cannot take it; "
        "use the functions of fusemm.formula"
    )
    __iter__ = refusal(
        "a formula's value cannot be unpacked or iterated over, as sum(), max() and min() would; use row_sum, "
        "column_sum or amax, or gated=True to get gate and up"
    )
    __getitem__ = refusal("a formula's value cannot be indexed; use gated=True to get gate and up")
    __array__ = refusal("a formula's value cannot become a NumPy array; use the functions of fusemm.formula")
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = refusal("a formula has no remainder (%, mod, divmod)")
    __floordiv__ = __rfloordiv__ = refusal("a formula has no floor division (//)")
    __round__ = __floor__ = __ceil__ = __trunc__ = refusal("a formula has no round, floor, ceil or trunc")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, **keywords: Any) -> Value:
        """NumPy calls this for its own functions, and for an operator whose left side is one of its scalars."""
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call_numpy(name, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, inputs: tuple[Operand, ...], keywords: Any) -> Value:
        return _call_numpy(function.__name__, inputs, keywords)


Operand: TypeAlias = Value | float


def leaf(op: str, detail: Hashable = None) -> Value:
    """An instruction without inputs."""
    return Value(Node(op, (), detail))


def _record(op: str, *values: Value, detail: Hashable = None) -> Value:
    """One node for each part. A value of one part serves both parts of a wide one."""
    count = max(len(value.parts) for value in values)
    inputs = [value.parts if len(value.parts) == count else value.parts * count for value in values]
    return Value(*(Node(op, nodes, detail) for nodes in zip(*inputs, strict=True)))


def apply(op: str, *operands: Operand, detail: Hashable = None) -> Value:
    """An instruction that takes numbers."""
    return _record(op, *map(as_number, operands), detail=detail)


def with_slope(result: Value, x: Value, slope: Value) -> Value:
    """`result`, marked as a function of `x` alone. Differentiating an approximation would be slower and less exact."""
    parts = zip(result.parts, x.parts, slope.parts, strict=True)
    return Value(*(replace(node, known_slope=(argument, derivative)) for node, argument, derivative in parts))


def _is_negative_zero(operand: Operand) -> bool:
    return isinstance(operand, float) and operand == 0 and math.copysign(1, operand) < 0


class FrozenTensorWarning(UserWarning):
    """A formula has taken a tensor that is being trained for a constant."""


def _python_number(operand: Any) -> float:
    is_single = math.prod(getattr(operand, "shape", ())) == 1
    is_complex = isinstance(operand, numbers.Complex) and not isinstance(operand, numbers.Real)
    if not hasattr(operand, "__float__") or not is_single or is_complex:
        raise TypeError(
            f"a formula computes with its parameters and with real numbers, not with a {type(operand).__name__}. "
            "Pass an array as a parameter, take a pair apart first, and return a reduction as it is"
        )
    if getattr(operand, "requires_grad", False):
        message = "a formula keeps the present value of a tensor that requires grad, and gives it no gradient"
        warnings.warn(FrozenTensorWarning(message), stacklevel=2)
    return float(operand.item() if hasattr(operand, "item") else operand)


def as_value(operand: Operand) -> Value:
    """Turns a Python or NumPy scalar into a constant."""
    if isinstance(operand, Value):
        return operand
    number = _python_number(operand)
    if _are_truths(operand):
        return leaf("constant", number) > 0.0
    if _is_negative_zero(number):  # As a constant it would equal +0, and so be merged with it, in cache keys too.
        return -leaf("constant", 0.0)
    return leaf("constant", number)


def as_number(operand: Operand) -> Value:
    """A truth counts as 1 or 0."""
    value = as_value(operand)
    return where(value, 1.0, 0.0) if _are_truths(value) else value


def as_truth(operand: Operand) -> Value:
    """A number is true unless it is zero. NaN is true."""
    value = as_value(operand)
    return value if _are_truths(value) else value != 0.0


def _are_truths(*operands: Operand) -> bool:
    def is_truth(operand: Operand) -> bool:
        if isinstance(operand, Value):
            return operand.parts[0].op in _TRUTH_INSTRUCTIONS
        return isinstance(operand, bool) or str(getattr(operand, "dtype", "")) == "bool"

    return all(map(is_truth, operands))


def _require_truths(symbol: str, *operands: Operand) -> None:
    if not _are_truths(*operands):
        raise TypeError(f"{symbol} takes comparisons, not numbers; put each in parentheses, as in (x > 0) & (x < 1)")


def _chosen_from(result: Value, a: Operand, b: Operand) -> Value:
    """A choice between two truths is a truth."""
    return result > 0.0 if _are_truths(a, b) else result


def _subtract(a: Operand, b: Operand) -> Value:
    if _are_truths(a, b):
        raise TypeError("comparisons cannot be subtracted (-), as in NumPy; use ^, or multiply one by 1.0 first")
    return apply("subtract", a, b)


def _power(base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        if isinstance(base, Value) or not 0 < _python_number(base) < math.inf:
            raise TypeError("a power (**) with a tensor or a Scalar as its exponent needs a positive constant base")
        return as_value(1.0) if base == 1 else exp(exponent * math.log(base))
    if not _python_number(exponent).is_integer():
        raise ValueError(f"a power (**) of a formula's value needs a whole-number exponent, got {exponent}")
    count = int(_python_number(exponent))
    if count < 0:
        return _power(apply("divide", 1.0, base), -count)
    if count == 0:
        return as_value(1.0)
    x = as_number(base)
    if count == 1:
        return x
    even_power = _power(x * x, count // 2)
    return even_power * x if count % 2 else even_power


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two, or NaN if either is."""
    return _chosen_from(apply("maximum", a, b), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two, or NaN if either is."""
    return _chosen_from(apply("minimum", a, b), a, b)


def clamp(x: Operand, low: Operand | None, high: Operand | None) -> Value:
    """As `numpy.clip`: None is no bound, NaN stays NaN, and `high` wins if the bounds cross."""
    raised = as_value(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, and `b` elsewhere. A number holds unless it is zero."""
    return _chosen_from(_record("where", as_truth(condition), as_number(a), as_number(b)), a, b)


def exp(x: Operand) -> Value:
    """`e ** x`. A GPU gives zero for results below 2^-126."""
    return apply("exp", x)


def reciprocal(x: Operand) -> Value:
    """`1 / x` within two units in the last place, and faster. A GPU takes magnitudes below 2^-126 for zero."""
    return apply("reciprocal", x)


def sigmoid(x: Operand) -> Value:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def tanh_by_sigmoid(x: Value) -> Value:
    """Its error is about 2e-7 whatever `x` is, so a small result keeps few digits."""
    return 2.0 * sigmoid(2.0 * x) - 1.0


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent, with a small relative error near zero too."""
    x = as_number(x)
    square = x * x
    series = as_value(_TANH_SERIES[0])
    for coefficient in _TANH_SERIES[1:]:
        series = series * square + coefficient
    result = where(abs(x) < _TANH_SERIES_LIMIT, x * series, tanh_by_sigmoid(x))
    return with_slope(result, x, 1.0 - result * result)


def round_to(x: Operand, dtype: DType) -> Value:
    """What storing `x` as that floating-point dtype and reading it back gives. Types below 16 bits saturate."""
    name = dtype_name(dtype) or str(dtype)
    if name == F64:
        return as_number(x)
    if name not in _ROUNDED_TYPES:
        raise ValueError(f"round_to's dtype must be one of {', '.join(_ROUNDED_TYPES)}; got {dtype!r}")
    return apply("round_to", x, detail=name)


def _axis(function: str, axis: int) -> int:
    if axis not in (ROWS, COLUMNS, -1, -2):
        raise ValueError(f"{function}'s axis must be 0 (rows) or 1 (columns), got {axis!r}")
    return int(axis) % 2


def block_max(x: Operand, axis: int, size: int) -> Value:
    """The maximum over each block of 16 or 32 rows or columns. Rows count from the start of their group."""
    if size not in _BLOCK_SIZES:
        raise ValueError(f"block_max's size must be 16 or 32, got {size!r}")
    return apply("block_max", x, detail=(_axis("block_max", axis), int(size)))


def swap(x: Operand, axis: int, distance: int) -> Value:
    """The value at index `i ^ distance` along `axis`, for a distance below 16."""
    if distance not in range(16):
        raise ValueError(f"swap's distance must be 0 to 15, got {distance!r}")
    detail = (_axis("swap", axis), int(distance))
    return apply("swap", x, detail=detail) if distance else as_number(x)


def index_bit(axis: int, bit: int) -> Value:
    """Whether the index along `axis` has this bit (1, 2, 4 or 8) set."""
    if bit not in _INDEX_BITS:
        raise ValueError(f"index_bit's bit must be 1, 2, 4 or 8; got {bit!r}")
    return leaf("index_bit", (_axis("index_bit", axis), int(bit)))


def row_in_group() -> Value:
    """The row's number, counted from the start of its group."""
    return leaf("row_in_group")


def column_phase(period: int) -> Value:
    """The number of this column's run of 32, modulo `period`."""
    return leaf("column_phase", period)


def unzip(x: Value) -> Value:
    """Regroups a wide value from (first 32, last 32) of each 64 columns to (even, odd)."""
    return Value(*(Node("unzip", x.parts, part) for part in range(2)))


def interleave(x: Value) -> Value:
    """The inverse of `unzip`."""
    return Value(*(Node("interleave", x.parts, part) for part in range(2)))


def pair(first: Value, second: Value) -> Value:
    """The wide value of these two parts."""
    return Value(*first.parts, *second.parts)


def unpair(x: Value) -> tuple[Value, Value]:
    """The two parts of a wide value."""
    first, second = x.parts
    return Value(first), Value(second)


def _on_values(function: Callable[..., Value]) -> Callable[..., Value]:
    """With a NumPy scalar on its left, an operator would hand the work back to NumPy."""
    return lambda *operands: function(*map(as_value, operands))


# NumPy's functions that a formula can express, by NumPy's names for them.
_NUMPY_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": _on_values(Value.__add__),
    "subtract": _subtract,
    "multiply": _on_values(Value.__mul__),
    "divide": _on_values(Value.__truediv__),
    "power": _power,
    "square": lambda x: _power(x, 2),
    "reciprocal": lambda x: 1.0 / x,
    "negative": Value.__neg__,
    "positive": Value.__pos__,
    "absolute": Value.__abs__,
    "less": _on_values(Value.__lt__),
    "less_equal": _on_values(Value.__le__),
    "greater": _on_values(Value.__gt__),
    "greater_equal": _on_values(Value.__ge__),
    "equal": _on_values(Value.__eq__),
    "not_equal": _on_values(Value.__ne__),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "bitwise_and": _on_values(Value.__and__),
    "bitwise_or": _on_values(Value.__or__),
    "bitwise_xor": _on_values(Value.__xor__),
    "invert": Value.__invert__,
    "logical_and": lambda a, b: as_truth(a) & as_truth(b),
    "logical_or": lambda a, b: as_truth(a) | as_truth(b),
    "logical_not": lambda x: ~as_truth(x),
    "maximum": maximum,
    "minimum": minimum,
    "clip": clamp,
    "where": where,
    "exp": exp,
    "tanh": tanh,
}


def _call_numpy(name: str, inputs: tuple[Operand, ...], keywords: dict[str, Any]) -> Value:
    if name not in _NUMPY_FUNCTIONS:
        raise TypeError(f"a formula has no numpy.{name}; it has {', '.join(sorted(_NUMPY_FUNCTIONS))}")
    if keywords:
        raise TypeError(f"in a formula, numpy.{name} takes no keywords; got {', '.join(keywords)}")
    return _NUMPY_FUNCTIONS[name](*inputs)
