"""`experts_implementation="fusemm"` for Hugging Face transformers."""

import functools
from typing import Any

import torch

from .._optional import require
from ..layers.api import linear, mlp, moe
from . import activations, gates
from .choices import Choices
from .experts import NAME, Adapters, layer_arguments
from .warning import warn_once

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


def experts_forward(
    experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any, fusemm_adapters: Adapters = None
) -> Any:
    """What transformers calls in place of the `forward` of a module of experts."""
    if "parametrizations" in experts._modules and not torch.compiler.is_compiling():
        _warn_of_unpatched_adapters(experts)
    arguments = layer_arguments(experts, fusemm_adapters)
    fused = gates.fused_gate(experts)
    if fused:
        arguments["activation"], arguments["gate_layout"] = fused
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if fused and not has_norm:
        y = moe(hidden_states, expert_ids=top_k_index, expert_weights=top_k_weights, **arguments)
        return y.to(hidden_states.dtype)

    # The model's own code needs the experts' rows as a tensor.
    count = experts.down_proj.shape[0]
    choices = Choices(top_k_index, count)
    rows = choices.rows_of(hidden_states)
    if fused:
        rows = mlp(rows, group_ends=choices.ends, **arguments)
    else:
        rows = _project(rows, choices.ends, arguments, "up")
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        rows = _project(rows, choices.ends, arguments, "down")
    if has_norm:
        rows = experts._apply_post_expert_norm(rows, choices.experts.clamp(max=count - 1))
    weights = torch.where(choices.experts < count, choices.sorted(top_k_weights), 0)
    return choices.combine(rows * weights[:, None]).to(hidden_states.dtype)


def _project(rows: torch.Tensor, ends: torch.Tensor, arguments: dict[str, Any], side: str) -> torch.Tensor:
    """One of the two projections that `mlp` would make of these arguments."""
    return linear(
        rows,
        arguments[f"w_{side}"],
        bias=arguments.get(f"bias_{side}"),
        group_ends=ends,
        transposed=arguments["transposed"],
        precision=arguments["precision"],
        lora=arguments.get(f"lora_{side}"),
        lora_scale=arguments.get("lora_scale", 1.0),
    )


def _warn_of_unpatched_adapters(experts: Any) -> None:
    if any(type(each).__module__.startswith("peft.") for each in experts.parametrizations.modules()):
        warn_once("peft adds its adapters into a copy of the experts' weights: call fusemm.torch.patch on its model")
