"""The catalogue's gated activations, with their constants read from a call."""

from ..formula import activations
from ..formula.activations import Curve
from ..formula.values import NO_ADDEND, Value
from ..program.epilogue import Epilogue

GATED = ("swiglu", "geglu", "situglu")
GEGLU_STEEPNESS = 1.702  # With it, x * sigmoid(steepness * x) is close to GELU.


def gate_factors(e: Epilogue, name: str, wide: Value) -> tuple[Curve, Curve]:
    """The functions of gate and of up whose product is the activation."""
    gate, up = e.split(wide)
    if name == "swiglu":
        return activations.silu(gate), activations.identity(up)
    if name == "situglu":
        gate_limit = e.scalar("situ_beta1", 4.0, positive=True)
        up_limit = e.scalar("situ_beta2", 25.0, positive=True)
        return activations.situ_gate(gate, up, gate_limit, up_limit)
    return activations.clamped_gate(
        gate,
        up,
        steepness=e.scalar("geglu_alpha", GEGLU_STEEPNESS),
        offset=e.scalar("linear_offset", 1.0),
        low=e.scalar("glu_clamp_min", -7.0),
        high=e.scalar("glu_clamp_max", 7.0),
    )


def activate(e: Epilogue, name: str, z: Value) -> Value:
    """The activation of that name: one of `GATED`, or "srelu"."""
    if name == "srelu":
        return activations.squared_relu(z).value
    of_gate, of_up = gate_factors(e, name, z)
    return of_up.value * of_gate.value


def pre_activation(e: Epilogue) -> Value:
    """`alpha * acc + bias`."""
    return e.acc * e.per_group("alpha_tensor") + e.per_column("bias_tensor", NO_ADDEND)
