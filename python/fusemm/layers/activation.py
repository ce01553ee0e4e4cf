"""The layers' activations."""

import math
from dataclasses import dataclass

from ..formula import activations
from ..formula.activations import Curve
from ..formula.values import Value, as_value, maximum, minimum, where
from ..program.epilogue import Epilogue

_PLAIN = {
    "relu": activations.relu,
    "srelu": activations.squared_relu,
    "gelu": activations.gelu,
    "gelu_tanh": activations.gelu_tanh,
    "silu": activations.silu,
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "gpt_oss": "silu"}
NAMES = (*_PLAIN, *_GATES)

Constants = tuple[float, float, float]
NEUTRAL: Constants = (math.inf, 1.0, 0.0)


@dataclass(frozen=True)
class Activation:
    """A named activation with constants: `f(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`.

    `alpha` steepens the sigmoid of silu, swiglu and gpt_oss. Without a gate only the first factor is left. Constants
    that are not given change nothing, except in gpt_oss, where they are 7, 1.702 and 1.
    """

    name: str
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"activation must be one of {', '.join(NAMES)}; got {self.name!r}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"activation's limit must be positive, got {self.limit}")
        if self.alpha is not None and _GATES.get(self.name, self.name) != "silu":
            raise ValueError(f"activation {self.name} has no sigmoid for alpha to steepen")
        if self.offset is not None and self.name not in _GATES:
            raise ValueError(f"activation {self.name} has no up projection to add an offset to")

    @property
    def constants(self) -> Constants:
        limit, alpha, offset = (7.0, 1.702, 1.0) if self.name == "gpt_oss" else NEUTRAL
        return (
            limit if self.limit is None else float(self.limit),
            alpha if self.alpha is None else float(self.alpha),
            offset if self.offset is None else float(self.offset),
        )


def is_gated(name: str) -> bool:
    return name in _GATES


def apply(e: Epilogue, name: str, constants: Constants, z: Value) -> tuple[Value, list[Value]]:
    """The activation of `z`, and its derivative by each side of `z`."""
    limit, alpha, offset = (
        None if value == neutral else e.number(key, value)
        for key, value, neutral in zip(("limit", "steepness", "offset"), constants, NEUTRAL, strict=True)
    )
    gate, up = e.split(z) if is_gated(name) else (z, None)
    capped = gate if limit is None else minimum(gate, limit)
    f = _PLAIN[_GATES.get(name, name)](capped) if alpha is None else activations.silu(capped, alpha)
    slope = as_value(f.slope) if limit is None else where(gate <= limit, f.slope, 0.0)
    if up is None:
        return f.value, [slope]
    h = (
        Curve(up, 1.0)
        if limit is None
        else Curve(maximum(minimum(up, limit), -limit), where(abs(up) <= limit, 1.0, 0.0))
    )
    factor = h.value if offset is None else h.value + offset
    return f.value * factor, [slope * factor, f.value * h.slope]
