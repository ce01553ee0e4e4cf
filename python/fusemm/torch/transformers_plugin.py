"""`experts_implementation="fusemm"` for Hugging Face transformers."""

import functools
from typing import Any

import torch

from .._optional import require
from ..layers.api import linear, mlp, moe
from . import activations, gates
from .choices import Choices
from .precision import precision_of
from .quantized_weight import QuantizedWeight, operand

NAME = "fusemm"

# For these, transformers puts modules of its own in the experts' place, which never ask for ours.
_METHODS_THAT_REPLACE_EXPERTS = ("fp8", "mxfp4", "awq", "gptq")
_METHODS_THAT_LOSE_SCALES = ("modelopt",)


def register_transformers() -> None:
    """After this, a mixture-of-experts model loaded with `experts_implementation="fusemm"` runs on fusemm.

    Where transformers' own handling of a quantised checkpoint would prevent that, asking for it raises a ValueError.
    Load those with `from_pretrained`.
    """
    require("transformers", (5, 17))
    if gates.KNOWN:
        return
    from transformers import PreTrainedModel
    from transformers.activations import ACT2FN
    from transformers.integrations import moe as registry
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    theirs = {
        "silu": activations.SILU,
        "swish": activations.SILU,
        "relu": activations.RELU,
        "relu2": activations.SQUARED_RELU,
        "gelu": activations.GELU,
        "gelu_new": activations.GELU_TANH,
        "gelu_pytorch_tanh": activations.GELU_TANH,
    }
    activations.MODULE_TYPES.update({type(ACT2FN[name]): ours for name, ours in theirs.items()})
    gates.KNOWN.update(default=registry._default_apply_gate, gpt_oss=GptOssExperts._apply_gate)
    registry.ExpertsInterface.register(NAME, experts_forward)
    _check_requests(PreTrainedModel)


def _check_requests(model_class: Any) -> None:
    """Wraps the method that sees every request for an implementation, since transformers has no hook there."""
    choose = model_class.get_correct_experts_implementation

    @functools.wraps(choose)
    def checked(model: Any, requested_experts: str | None) -> str:
        if requested_experts == NAME:
            _refuse_foreign_quantization(getattr(model.config, "quantization_config", None))
        return choose(model, requested_experts)

    model_class.get_correct_experts_implementation = checked


def _refuse_foreign_quantization(settings: Any) -> None:
    if isinstance(settings, dict):  # No quantizer of transformers' has taken it up.
        method = settings.get("quant_method")
        is_refused = method in _METHODS_THAT_LOSE_SCALES
    else:
        method = getattr(settings, "quant_method", None)
        is_refused = method in _METHODS_THAT_REPLACE_EXPERTS and not getattr(settings, "dequantize", False)
    if is_refused:
        raise ValueError(
            f"experts_implementation={NAME!r} cannot be honoured when transformers loads a checkpoint with "
            f"quant_method={getattr(method, 'value', method)!r}: load it with fusemm.torch.from_pretrained"
        )


def is_experts(module: torch.nn.Module) -> bool:
    """Whether its class has the `forward` that calls whichever implementation the config names."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def weight_names(experts: Any) -> tuple[str, str]:
    """Those of the first projection and the second."""
    return ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")


def _weights(experts: Any) -> tuple[Any, Any, bool]:
    """Both as the layers take them, and whether they are transposed. A quantised one never is."""
    up_name, down_name = weight_names(experts)
    up = getattr(experts, up_name)
    down = getattr(experts, down_name)
    if not isinstance(up, QuantizedWeight) and not isinstance(down, QuantizedWeight):
        return up, down, experts.is_transposed
    if experts.is_transposed:
        up = up if isinstance(up, QuantizedWeight) else up.mT
        down = down if isinstance(down, QuantizedWeight) else down.mT
    return operand(up), operand(down), False


def _biases(experts: Any) -> tuple[Any, Any]:
    if not experts.has_bias:
        return None, None
    up_name, down_name = weight_names(experts)
    return getattr(experts, f"{up_name}_bias"), getattr(experts, f"{down_name}_bias")


def _grouped_linear(rows: Any, weight: Any, bias: Any, **options: Any) -> Any:
    if not isinstance(weight, tuple):
        return linear(rows, weight, bias=bias, **options)
    biases = (None, None) if bias is None else bias.chunk(2, dim=-1)
    halves = [linear(rows, half, bias=own, **options) for half, own in zip(weight, biases, strict=True)]
    return torch.cat(halves, dim=-1)


def experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """What transformers calls in place of the `forward` of a module of experts."""
    w_up, w_down, transposed = _weights(experts)
    bias_up, bias_down = _biases(experts)
    shared: dict[str, Any] = {"transposed": transposed, "precision": precision_of(experts)}
    fused = gates.fused_gate(experts)
    if fused:
        activation, gate_layout = fused
        both: dict[str, Any] = {"activation": activation, "gate_layout": gate_layout}
        both |= {"bias_up": bias_up, "bias_down": bias_down}
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if fused and not has_norm:
        y = moe(hidden_states, w_up, w_down, top_k_index, top_k_weights, **both, **shared)
        return y.to(hidden_states.dtype)

    # The model's own code needs the experts' rows as a tensor.
    count = w_down.shape[0]
    choices = Choices(top_k_index, count)
    shared["group_ends"] = choices.ends
    rows = choices.rows_of(hidden_states)
    if fused:
        rows = mlp(rows, w_up, w_down, **both, **shared)
    else:
        rows = _grouped_linear(rows, w_up, bias_up, **shared)
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        rows = _grouped_linear(rows, w_down, bias_down, **shared)
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, choices.experts.clamp(max=count - 1))
    weights = torch.where(choices.experts < count, choices.sorted(top_k_weights), 0)
    return choices.combine(rows * weights[:, None]).to(hidden_states.dtype)
