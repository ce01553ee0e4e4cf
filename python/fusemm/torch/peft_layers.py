"""What `patch` adds to peft's LoRA layers."""

from typing import Any

import torch

from . import adapters
from .experts import Adapters, is_experts, runs_on_fusemm, weight_names
from .mixins import Mixin, mix_in
from .quantized_weight import QuantizedWeight
from .warning import warn_once


class LoraLayer(Mixin):
    """One of peft's, whose base weight may be quantised."""

    def merge(self, *args: Any, **kwargs: Any) -> None:
        """Dequantises the weight first. Rounding the sum to its format again could lose most of the adapter."""
        owner = self.get_base_layer()
        name = getattr(self, "parameter_name", "weight")
        weight = getattr(owner, name)
        if not isinstance(weight, QuantizedWeight):
            return super().merge(*args, **kwargs)
        setattr(owner, name, torch.nn.Parameter(weight.dequantize(), requires_grad=False))
        try:
            super().merge(*args, **kwargs)
        finally:
            if self.merged:
                warn_once("fusemm dequantised weights to merge adapters into them")
            else:
                setattr(owner, name, weight)


class ExpertsLoraLayer(LoraLayer):
    """Hands its adapter down to the experts, where peft would add it into a copy of their weight."""

    def forward(self, x: torch.Tensor, *args: Any, fusemm_adapters: Adapters = None, **kwargs: Any) -> torch.Tensor:
        """With both projections adapted, the base layer is another of these."""
        if fusemm_adapters:
            kwargs["fusemm_adapters"] = fusemm_adapters
        if "adapter_names" in kwargs or adapters.obstacle(self) or not runs_on_fusemm(self.get_base_layer()):
            return super().forward(x, *args, **kwargs)
        adapter = adapters.adapter_of(self)
        if adapter is not None:
            kwargs["fusemm_adapters"] = {**(fusemm_adapters or {}), self.parameter_name: adapter}
        return self.base_layer(x, *args, **kwargs)


def adapts_experts(module: torch.nn.Module) -> bool:
    """Whether it is peft's LoRA on a projection of a module of experts."""
    if not adapters.adapts_parameter(module):
        return False
    base = module.get_base_layer()
    return is_experts(base) and module.parameter_name in weight_names(base)


def obstacle(layer: Any) -> str | None:
    """Why such a layer cannot be taken over, if it cannot."""
    if not hasattr(layer, "get_delta_factors"):
        return "this release of peft is too old: pip install -U peft"
    reason = adapters.obstacle(layer)
    return reason and f"its adapter {reason}"


def take_over(model: torch.nn.Module) -> None:
    """Of all of peft's LoRA layers in a model, those on experts and those on quantised weights."""
    for module in model.modules():
        if adapts_experts(module) and hasattr(module, "get_delta_factors"):
            mix_in(module, ExpertsLoraLayer)
        elif _adapts_quantized(module):
            mix_in(module, LoraLayer)


def _adapts_quantized(module: Any) -> bool:
    if not adapters.adapts_linear(module) and not adapters.adapts_parameter(module):
        return False
    return any(isinstance(weight, QuantizedWeight) for weight in module.get_base_layer().parameters(recurse=False))
