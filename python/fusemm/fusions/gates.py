"""The catalogue's gated activations, with their constants read from a call."""

from .._typing import GateLayout
from ..formula import activations
from ..formula.activations import Curve
from ..formula.values import NO_ADDEND, Value, maximum, tanh
from ..program.call import Call
from ..program.epilogue import Epilogue

GATED = ("swiglu", "geglu", "situglu")
GEGLU_STEEPNESS = 1.702  # With it, x * sigmoid(steepness * x) is close to GELU.
GLU_LAYOUTS: dict[str, GateLayout] = {"interleaved_32": "blocks32", "gate_then_up": "halves"}


def gate_layout(call: Call) -> GateLayout:
    """Our name for the call's `glu_layout`."""
    return GLU_LAYOUTS[call.choice("glu_layout", tuple(GLU_LAYOUTS), "interleaved_32")]


def gate_factors(e: Epilogue, name: str, gate: Value, up: Value) -> tuple[Curve, Curve]:
    """The functions of gate and of up whose product is the activation."""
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


def srelu(e: Epilogue, z: Value) -> Curve:
    """`relu(z)^2`. With a `tanh_clamp_scale` of `s`, the ReLU first levels off as `s * tanh(relu(z) / s)`."""
    if not e.call.has("tanh_clamp_scale"):
        return activations.squared_relu(z)
    limit = e.scalar("tanh_clamp_scale", 1.0, positive=True)
    level = tanh(maximum(z, 0.0) * (1.0 / limit))  # Not `soft_clamp`, whose error would grow with the limit.
    clamped = limit * level
    return Curve(clamped * clamped, 2.0 * clamped * (1.0 - level * level))


def activate(e: Epilogue, name: str, z: Value) -> Value:
    """The activation of that name: one of `GATED`, or "srelu"."""
    if name == "srelu":
        return srelu(e, z).value
    of_gate, of_up = gate_factors(e, name, *e.split(z))
    return of_up.value * of_gate.value


def pre_activation(e: Epilogue) -> Value:
    """`alpha * acc + bias`."""
    return e.acc * e.per_group("alpha_tensor") + e.per_column("bias_tensor", NO_ADDEND)
