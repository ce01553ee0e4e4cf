"""Stand-ins for tensors, which turn torch code that works element by element into a formula.

Whatever they do not know raises, and so does anything in place. The caller then leaves that code to torch.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .._typing import GateLayout
from ..formula import activations, spelling
from ..formula.values import Value, clamp, exp, maximum, minimum, refusal, round_to, sigmoid, tanh, where

_MISH_IS_LINEAR_ABOVE = 20.0  # In float32. The square of the exponential would overflow from 44.


class _OwnDtype:
    """The dtype of the traced tensor. Code may cast back to it, but not depend on it."""

    __eq__ = __ne__ = __hash__ = refusal("it depends on the dtype")


class Element:
    """A tensor that was computed element by element."""

    dtype = _OwnDtype()

    def __init__(self, value: Value) -> None:
        self.value = value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        # Other libraries' functions can come here too, and may mean something else by the name.
        if not any(function is getattr(place, name, None) for place in (torch, F)):
            raise TypeError(f"fusemm has no formula for {name}")
        if name in ("chunk", "split"):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return _call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., "Element"]:
        if name not in _FUNCTIONS:
            raise AttributeError(f"fusemm has no formula for {name}")
        return lambda *args, **kwargs: _call(name, self, *args, **kwargs)

    def where(self, condition: "Element", other: Any) -> "Element":
        """The method takes its arguments in another order than the function."""
        return _call("where", condition, self, other)

    __bool__ = refusal("it branches on a tensor")
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = refusal("it works in place")


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):  # It could change, or need a gradient.
        raise TypeError("it reads another tensor")
    return argument.value if isinstance(argument, Element) else argument


def _apply(function: Callable[..., Value], *args: Any, **kwargs: Any) -> Element:
    return Element(function(*map(_unwrapped, args), **{key: _unwrapped(given) for key, given in kwargs.items()}))


def _call(name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> Element:
    if inplace:
        raise TypeError("it works in place")
    if name not in _FUNCTIONS:
        raise TypeError(f"fusemm has no formula for {name}")
    return _apply(_FUNCTIONS[name], *args, **kwargs)


def _operator(name: str) -> Callable[..., Element]:
    return lambda *operands: _apply(getattr(Value, name), *operands)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    setattr(Element, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(Element, f"__r{_name}__", _operator(f"__r{_name}__"))
for _name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Element, f"__{_name}__", _operator(f"__{_name}__"))


def _cast(x: Value, dtype: Any) -> Value:
    """A formula works in float32, and the layer rounds its result to the tokens' dtype."""
    return x if isinstance(dtype, _OwnDtype | Value) or dtype is torch.float32 else round_to(x, dtype)


def _tie_splitting(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """At a tie, torch gives each side half of the gradient."""
    return lambda a, b: where(a == b, 0.5 * a + 0.5 * b, choose(a, b))


def _hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """Unlike a clamp, it passes no gradient at its bounds."""
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _mish(x: Value) -> Value:
    """`x * tanh(log(1 + exp(x)))`, without the logarithm."""
    growth = exp(minimum(x, _MISH_IS_LINEAR_ABOVE))
    numerator = growth * (growth + 2.0)
    return x * (numerator / (numerator + 2.0))


def _dropout(x: Value, p: float = 0.5, training: bool = True) -> Value:
    if p and training:
        raise TypeError("it has dropout")
    return x


_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}

# By torch's names, for functions and methods alike, and with torch's names for the arguments that have keywords.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "erf": lambda x: 2.0 * activations.normal_distribution(x * math.sqrt(2.0)) - 1.0,
    "where": where,
    "maximum": _tie_splitting(maximum),
    "minimum": _tie_splitting(minimum),
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clip": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": lambda x, min: maximum(x, min),
    "clamp_max": lambda x, max: minimum(x, max),
    "relu": activations.relu,
    "silu": lambda x: activations.silu(x),
    "gelu": lambda x, approximate="none": _GELUS[approximate](x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0.0, x, x * negative_slope),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0.0, 6.0),
    "hardswish": lambda x: x * _hardtanh(x + 3.0, 0.0, 6.0) * (1 / 6),
    "mish": _mish,
    "dropout": _dropout,
    "to": _cast,
    "type_as": _cast,
    "float": lambda x: x,
    "contiguous": lambda x: x,
}


class Projected(Element):
    """A projection's result that holds gate and up, and can only be cut into them.

    Attributes:
        layout: How the code cut it, once it has.
    """

    def __init__(self, width: int) -> None:
        self.sides = spelling.arguments(2)
        self.layout: GateLayout | None = None
        self.shape = {-1: width}  # Only its last axis is known.

    @property
    def value(self) -> Value:  # type: ignore[override]
        """Every operation on elements asks for this."""
        raise TypeError("it works on gate and up before it takes them apart")

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "contiguous"):
            return lambda: self
        return super().__getattr__(name)

    def size(self, dim: int) -> int:
        """As a tensor's."""
        return self.shape[dim]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Element, Element]:
        """As a tensor's."""
        return self.split(self.shape[-1] / chunks, dim)

    def split(self, split_size: float | list[int], dim: int = 0) -> tuple[Element, Element]:
        """As a tensor's."""
        half = self.shape[-1] // 2
        if dim != -1 or split_size not in (half, [half, half], (half, half)):
            raise TypeError("it does not cut the last axis in two")
        return self[..., :half], self[..., half:]

    def __getitem__(self, index: Any) -> Element:
        width = self.shape[-1]
        cuts: dict[range, tuple[GateLayout, int]] = {
            range(0, width, 2): ("pairs", 0),
            range(1, width, 2): ("pairs", 1),
            range(width // 2): ("halves", 0),
            range(width // 2, width): ("halves", 1),
        }
        match index:
            case (leading, slice() as columns) if leading is ... and range(width)[columns] in cuts:
                layout, side = cuts[range(width)[columns]]
                if self.layout in (None, layout):
                    self.layout = layout
                    return Element(self.sides[side])
        raise TypeError("it does not cut the last axis into halves, or into even and odd")


def spelled(result: Any, arguments: list[Value]) -> str:
    """What traced code returned, as the name of an `Activation`."""
    if not isinstance(result, Element):
        raise TypeError("its result is not computed element by element")
    return spelling.spell(result.value, arguments)
