"""The layers' activations."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast, get_args

from .._typing import ActivationName
from ..formula import activations, spelling
from ..formula.activations import Curve
from ..formula.values import FrozenTensorWarning, Value, as_value, maximum, minimum, where
from ..program.epilogue import Epilogue

NAMES: tuple[ActivationName, ...] = get_args(ActivationName)
_CURVES = {
    "relu": activations.relu,
    "srelu": activations.squared_relu,
    "gelu": activations.gelu,
    "gelu_tanh": activations.gelu_tanh,
    "silu": activations.silu,
}
# The curve that each gated activation applies to its gate.
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "gpt_oss": "silu"}


class Constants(NamedTuple):
    """Those of an `Activation`, all filled in."""

    limit: float
    alpha: float
    offset: float


NEUTRAL = Constants(limit=math.inf, alpha=1.0, offset=0.0)
_GPT_OSS = Constants(limit=7.0, alpha=1.702, offset=1.0)


@dataclass(frozen=True)
class Activation:
    """A named activation with constants: `f(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`.

    Without a gate only the first factor is left. Constants that are not given change nothing, except in "gpt_oss",
    where they are 7, 1.702 and 1. For any other function, see `Activation.from_formula`.

    Args:
        name: "relu", "srelu", "gelu", "gelu_tanh" or "silu"; or with a gate "swiglu", "geglu", "geglu_tanh", "reglu"
            or "gpt_oss".
        limit: Caps the gate, and clamps up.
        alpha: Steepens the sigmoid of "silu", "swiglu" and "gpt_oss".
        offset: Is added to up.

    Raises:
        ValueError: For an unknown name, a limit that is not positive, or a constant that the activation has no use for.

    Example:
        >>> import fusemm, numpy
        >>> x = numpy.array([[-1, 4, 9]], "float32")
        >>> fusemm.linear(x, numpy.eye(3, dtype="float32"), activation=fusemm.Activation("relu", limit=6)).tolist()
        [[0.0, 4.0, 6.0]]
    """

    name: ActivationName
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None

    def __post_init__(self) -> None:
        if callable(self.name):
            raise ValueError(
                f"activation is a function: name one of {', '.join(NAMES)}, "
                "or write it with fusemm.formula and pass that through fusemm.Activation.from_formula"
            )
        if spelling.is_spelled(self.name):
            if (self.limit, self.alpha, self.offset) != (None, None, None):
                raise ValueError("activation is a formula, which has its constants in it")
            return
        if self.name not in NAMES:
            raise ValueError(f"activation must be one of {', '.join(NAMES)}; got {self.name!r}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"activation's limit must be positive, got {self.limit}")
        if self.alpha is not None and _GATES.get(self.name, self.name) != "silu":
            raise ValueError(f"activation {self.name} has no sigmoid for alpha to steepen")
        if self.offset is not None and not is_gated(self.name):
            raise ValueError(f"activation {self.name} has no up projection to add an offset to")

    @classmethod
    def from_formula(cls, function: Callable[..., Any]) -> "Activation":
        """Your own activation, which the layers fuse and differentiate as they do theirs. It suits use as a decorator.

        The function runs once, here, so call this outside `torch.compile`. The numbers that it uses are compiled in.

        Args:
            function: Takes `x`, or `gate` and `up`, and returns one value, in the language of `fusemm.formula`.
                Parameters with defaults keep them.

        Raises:
            ValueError: If it takes another number of values, returns anything but one, or uses a tensor that
                requires grad.
            TypeError: Naming what it does that a formula cannot.

        Example:
            >>> import fusemm, numpy
            >>> capped = fusemm.Activation.from_formula(lambda gate, up: fusemm.formula.minimum(gate, 2) * up)
            >>> x = numpy.array([[1, 5], [3, 5]], "float32")
            >>> fusemm.linear(x, numpy.eye(2, dtype="float32"), activation=capped).tolist()
            [[5.0], [10.0]]
        """
        count = _required_arguments(function)
        if count not in (1, 2):
            raise ValueError(f"function must take x, or gate and up; it takes {count} arguments")
        arguments = spelling.arguments(count)
        result = _traced(function, arguments)
        if not isinstance(result, Value):
            raise ValueError(f"function must return one value, computed from its arguments; got {result!r}")
        return cls(cast(ActivationName, spelling.spell(result, arguments)))

    @property
    def constants(self) -> Constants:
        """The limit, alpha and offset that it runs with."""
        usual = _GPT_OSS if self.name == "gpt_oss" else NEUTRAL
        return Constants(
            usual.limit if self.limit is None else _number("limit", self.limit),
            usual.alpha if self.alpha is None else _number("alpha", self.alpha),
            usual.offset if self.offset is None else _number("offset", self.offset),
        )


def _number(name: str, given: Any) -> float:
    # A tensor's product requires grad only while gradients are enabled.
    if not isinstance(given, float | int) and getattr(given * 1, "requires_grad", False):
        raise ValueError(f"activation's {name} requires grad, but is a constant and would get none")
    return float(given)


def _traced(function: Callable[..., Any], arguments: list[Value]) -> Any:
    try:
        with warnings.catch_warnings(action="error", category=FrozenTensorWarning):
            return function(*arguments)
    except FrozenTensorWarning as error:
        raise ValueError("function uses a tensor that requires grad, which would be frozen and get none") from error


def _required_arguments(function: Callable[..., Any]) -> int:
    if not callable(function):
        raise ValueError(f"function must be callable, got {function!r}")
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional)


def is_gated(name: str) -> bool:
    """Whether the activation takes a gate and an up projection, and so halves the width."""
    return name in _GATES or spelling.takes_two(name)


# An activation given by name needs no checking on each call.
_NAMED = {name: Activation(name).constants for name in NAMES}


def resolve(activation: ActivationName | Activation) -> tuple[str, Constants]:
    """A user's argument, as a layer's options hold it."""
    if isinstance(activation, str) and activation in _NAMED:
        return activation, _NAMED[activation]
    chosen = activation if isinstance(activation, Activation) else Activation(activation)
    return chosen.name, chosen.constants


def _unless_neutral(e: Epilogue, name: str, value: float, neutral: float) -> Value | None:
    """A constant that changes nothing costs the kernel nothing."""
    return None if value == neutral else e.number(name, value)


def apply(e: Epilogue, name: str, constants: Constants, z: Value) -> tuple[Value, list[Value]]:
    """The activation of `z`, and its derivative by each side of `z`."""
    if spelling.is_spelled(name):
        return spelling.replay(name, e.split(z) if is_gated(name) else (z,))

    limit = _unless_neutral(e, "limit", constants.limit, NEUTRAL.limit)
    alpha = _unless_neutral(e, "steepness", constants.alpha, NEUTRAL.alpha)
    offset = _unless_neutral(e, "offset", constants.offset, NEUTRAL.offset)

    gate, up = e.split(z) if is_gated(name) else (z, None)
    capped = gate if limit is None else minimum(gate, limit)
    curve = _CURVES[_GATES.get(name, name)](capped) if alpha is None else activations.silu(capped, alpha)
    slope = as_value(curve.slope) if limit is None else where(gate <= limit, curve.slope, 0.0)
    if up is None:
        return curve.value, [slope]

    if limit is None:
        clamped = Curve(up, 1.0)
    else:
        clamped = Curve(maximum(minimum(up, limit), -limit), where(abs(up) <= limit, 1.0, 0.0))
    factor = clamped.value if offset is None else clamped.value + offset
    return curve.value * factor, [slope * factor, curve.value * clamped.slope]
