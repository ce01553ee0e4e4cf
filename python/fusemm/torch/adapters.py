"""Reads peft's LoRA layers as arguments of ours. Their parameters stay peft's, so it saves and loads them as ever.

Nothing here imports peft: its classes are known by name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .mixins import own_class
from .tracing import is_intercepted

_PEFT_LORA = "peft.tuners.lora.layer"


class Adapter(NamedTuple):
    """Makes a weight `W + scale * b @ a`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float


def _is_pefts(module: Any, name: str) -> bool:
    """Exact types only: a subclass may compute something else."""
    kind = own_class(module)
    return kind.__module__ == _PEFT_LORA and kind.__name__ == name


def adapts_linear(module: Any) -> bool:
    """Whether it is what peft puts around one of its `target_modules`."""
    return _is_pefts(module, "Linear")


def adapts_parameter(module: Any) -> bool:
    """Whether it is what peft puts around the owner of one of its `target_parameters`."""
    return _is_pefts(module, "ParamWrapper")


def without_adapter(projection: Any) -> Any:
    """The `Linear` inside peft's, or else the module itself."""
    return projection.base_layer if adapts_linear(projection) else projection


def _active(layer: Any) -> list[str]:
    """The names of the adapters that peft would add to the weight in this call."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def obstacle(layer: Any, training: bool = False) -> str | None:
    """Why peft's own `forward` must run, if it must. With `training`, also why it will have to in training."""
    if layer.disable_adapters and layer.merged:
        return "is merged and disabled"  # peft then unmerges it.
    for name in _active(layer):
        if name in layer.lora_variant:
            return f"is a variant of LoRA ({type(layer.lora_variant[name]).__name__})"
        if layer.lora_bias[name]:
            return "has lora_bias"
        dropout = layer.lora_dropout[name]
        if type(dropout) is not torch.nn.Identity and (training or dropout.training):
            return "has lora_dropout, which runs unfused in training"
        for factor in (layer.lora_A[name], layer.lora_B[name]):
            if type(factor) is not torch.nn.Linear or is_intercepted(factor):
                return "has factors with hooks or another forward"
    return None


def adapter_of(layer: Any) -> Adapter | None:
    """All that are active in one of peft's layers, as one. None for any other module."""
    if not adapts_linear(layer) and not adapts_parameter(layer):
        return None
    adapters = [_read(layer, name) for name in _active(layer)]
    if len(adapters) <= 1:
        return adapters[0] if adapters else None
    a = torch.cat([adapter.a for adapter in adapters], dim=-2)
    b = torch.cat([adapter.b * adapter.scale for adapter in adapters], dim=-1)
    return Adapter(a, b, 1.0)


def _read(layer: Any, name: str) -> Adapter:
    if adapts_linear(layer) or layer.get_param().ndim == 2:
        return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
    # The product of these has the layout of the experts' parameter. peft keeps the experts along B's fastest axis.
    left, right, scale = layer.get_delta_factors(name)
    a, b = (left.mT, right.mT) if layer.get_base_layer().is_transposed else (right, left)
    return Adapter(a.contiguous(), b.contiguous(), scale)


def with_one_scale(adapters: Sequence[Adapter | None]) -> tuple[list[Any], float]:
    """The pairs `(A, B)`, or None, and the `lora_scale` for a layer call that takes them all."""
    scales = [adapter.scale for adapter in adapters if adapter is not None]
    if not scales:
        return [*adapters], 1.0
    if all(scale == scales[0] for scale in scales):
        return [None if adapter is None else (adapter.a, adapter.b) for adapter in adapters], scales[0]
    return [None if adapter is None else (adapter.a, adapter.b * adapter.scale) for adapter in adapters], 1.0
