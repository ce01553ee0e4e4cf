"""The catalogue's gated activations, with their constants read from a call."""

from ..formula import activations
from ..formula.activations import Curve
from ..formula.values import Value
from ..program.epilogue import Epilogue

GATED = ("swiglu", "geglu", "situglu")


def gate_factors(e: Epilogue, name: str, wide: Value) -> tuple[Curve, Curve]:
    """The functions of gate and of up whose product is the activation."""
    gate, up = e.split(wide)
    if name == "swiglu":
        return activations.silu(gate), activations.identity(up)
    if name == "situglu":
        limits = e.scalar("situ_beta1", 4.0, positive=True), e.scalar("situ_beta2", 25.0, positive=True)
        return activations.situ_gate(gate, up, *limits)
    constants = (("geglu_alpha", 1.702), ("linear_offset", 1.0), ("glu_clamp_min", -7.0), ("glu_clamp_max", 7.0))
    return activations.clamped_gate(gate, up, *(e.scalar(*constant) for constant in constants))


def activate(e: Epilogue, name: str, z: Value) -> Value:
    if name == "srelu":
        return activations.squared_relu(z).value
    f, h = gate_factors(e, name, z)
    return h.value * f.value


def pre_activation(e: Epilogue) -> Value:
    return e.acc * e.per_group("alpha_tensor") + e.per_column("bias_tensor", 0.0)
