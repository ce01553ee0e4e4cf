"""`experts_implementation="fusemm"` for Hugging Face transformers."""

from typing import Any

import torch

from .._optional import require
from .._typing import ActivationName, GateLayout
from ..layers.activation import Activation
from ..layers.api import linear, moe
from .choices import Choices

_Names = tuple[ActivationName, ActivationName | None]  # Ours for an activation: without a gate, and with one.

# Filled on registration. Exact types and functions only: a subclass or an override may compute something else.
_activations: dict[type, _Names] = {}
_gates: dict[str, Any] = {}


def register_transformers() -> None:
    """After this, a mixture-of-experts model loaded with `experts_implementation="fusemm"` runs on fusemm."""
    require("transformers", (5, 17))
    from transformers.activations import ACT2FN
    from transformers.integrations import moe as registry
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    theirs: dict[str, _Names] = {
        "silu": ("silu", "swiglu"),
        "swish": ("silu", "swiglu"),
        "relu": ("relu", "reglu"),
        "relu2": ("srelu", None),
        "gelu": ("gelu", "geglu"),
        "gelu_new": ("gelu_tanh", "geglu_tanh"),
        "gelu_pytorch_tanh": ("gelu_tanh", "geglu_tanh"),
    }
    _activations.update({type(ACT2FN[name]): ours for name, ours in theirs.items()})
    _gates.update(default=registry._default_apply_gate, gpt_oss=GptOssExperts._apply_gate)
    registry.ExpertsInterface.register("fusemm", experts_forward)


def _fused_activation(experts: Any) -> tuple[Activation, GateLayout] | None:
    """The activation and gate layout that equal the module's own function, if we have them."""
    plain, gated = _activations.get(type(getattr(experts, "act_fn", None)), (None, None))
    if not experts.has_gate:
        return (Activation(plain), "halves") if plain else None
    gate = experts.__dict__.get("_apply_gate", type(experts)._apply_gate)
    if gate is _gates["gpt_oss"]:
        return Activation("gpt_oss", limit=experts.limit, alpha=experts.alpha), "pairs"
    return (Activation(gated), "halves") if gated and gate is _gates["default"] else None


def _projection(experts: Any, name: str) -> tuple[Any, Any]:
    """A weight and its bias."""
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return getattr(experts, name), bias


def experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """What transformers calls in place of the `forward` of a module of experts."""
    w_up, bias_up = _projection(experts, "gate_up_proj" if experts.has_gate else "up_proj")
    w_down, bias_down = _projection(experts, "down_proj")
    fused = _fused_activation(experts)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if fused and not has_norm:
        activation, gate_layout = fused
        y = moe(
            hidden_states,
            w_up,
            w_down,
            top_k_index,
            top_k_weights,
            activation=activation,
            gate_layout=gate_layout,
            bias_up=bias_up,
            bias_down=bias_down,
            transposed=experts.is_transposed,
        )
        return y.to(hidden_states.dtype)

    # The model's own function runs between two grouped products.
    count = w_up.shape[0]
    choices = Choices(top_k_index, count)
    rows = choices.rows_of(hidden_states)
    rows = linear(rows, w_up, bias=bias_up, group_ends=choices.ends, transposed=experts.is_transposed)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = linear(rows, w_down, bias=bias_down, group_ends=choices.ends, transposed=experts.is_transposed)
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, choices.experts.clamp(max=count - 1))
    weights = torch.where(choices.experts < count, choices.sorted(top_k_weights), 0)
    return choices.combine(rows * weights[:, None]).to(hidden_states.dtype)
