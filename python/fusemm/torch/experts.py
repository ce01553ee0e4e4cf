"""What transformers' modules of experts and the modules of `nn.py` have in common, as `patch` sees them."""

from collections.abc import Mapping
from typing import Any

import torch

from .adapters import Adapter, with_one_scale
from .precision import precision_of
from .quantized_weight import QuantizedWeight, operand

NAME = "fusemm"  # Of our implementation of transformers' experts.

Adapters = Mapping[str, Adapter] | None  # By the name of the parameter.


class OwnProjections(torch.nn.Module):
    """One of our own modules. It names its parameters as transformers' experts do."""

    has_gate: bool
    has_bias: bool
    is_transposed = False


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it is ours, or its class has transformers' `forward` that calls the implementation in the config."""
    if isinstance(module, OwnProjections):
        return True
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def has_another_forward(experts: Any) -> bool:
    """The one that accelerate gives a model spread over devices only moves the inputs, and calls the class's."""
    return "forward" in experts.__dict__ and not hasattr(experts, "_hf_hook")


def runs_on_fusemm(experts: Any) -> bool:
    """Whether a call would reach our layers."""
    if has_another_forward(experts):
        return False
    return isinstance(experts, OwnProjections) or experts.config._experts_implementation == NAME


def weight_names(experts: Any) -> tuple[str, str]:
    """Those of the first projection and the second."""
    return ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")


def layer_arguments(experts: Any, adapters: Adapters) -> dict[str, Any]:
    """All that `mlp` and `moe` take from the module, but its activation."""
    up_name, down_name = weight_names(experts)
    w_up, w_down, transposed = _weights(getattr(experts, up_name), getattr(experts, down_name), experts.is_transposed)
    arguments = {"w_up": w_up, "w_down": w_down, "transposed": transposed, "precision": precision_of(experts)}
    if experts.has_bias:
        arguments["bias_up"] = getattr(experts, f"{up_name}_bias")
        arguments["bias_down"] = getattr(experts, f"{down_name}_bias")
    if adapters:
        (lora_up, lora_down), scale = with_one_scale([adapters.get(up_name), adapters.get(down_name)])
        arguments.update(lora_up=lora_up, lora_down=lora_down, lora_scale=scale)
    return arguments


def _weights(up: torch.Tensor, down: torch.Tensor, is_transposed: bool) -> tuple[Any, Any, bool]:
    """Both as the layers take them, and whether they are transposed. A quantised one never is."""
    if not isinstance(up, QuantizedWeight) and not isinstance(down, QuantizedWeight):
        return up, down, is_transposed
    if is_transposed:
        up = up if isinstance(up, QuantizedWeight) else up.mT
        down = down if isinstance(down, QuantizedWeight) else down.mT
    return operand(up), operand(down), False
