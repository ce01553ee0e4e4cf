"""`precision="fp8"` for a whole model: finds the modules whose weights allow it."""

import logging

import torch

from ..layers.fp8 import WEIGHT_FORMATS
from . import transformers_plugin
from .fused_mlp import FusedMLP
from .precision import mark_as_fp8
from .quantized_modules import QuantizedLinear
from .quantized_weight import QuantizedWeight

_FORMATS_IN_WORDS = " or ".join(WEIGHT_FORMATS)

logger = logging.getLogger("fusemm")


def _weights_by_module(model: torch.nn.Module) -> dict[torch.nn.Module, list[torch.Tensor]]:
    """Of the modules that run on fusemm, the weights that one layer call takes together."""
    found: dict[torch.nn.Module, list[torch.Tensor]] = {}
    for module in model.modules():  # Parents come first.
        if transformers_plugin.is_experts(module):
            found[module] = [getattr(module, name) for name in transformers_plugin.weight_names(module)]
        elif isinstance(module, FusedMLP):
            projections = [getattr(module, name) for name in module._fusemm_roles.projections]
            weights = [projection.weight for projection in projections]
            found |= dict.fromkeys(projections, weights)
        elif isinstance(module, QuantizedLinear):
            found.setdefault(module, [module.weight])
    return found


def _are_fp8(weights: list[torch.Tensor]) -> bool:
    return all(isinstance(w, QuantizedWeight) and w.pieces[0].format in WEIGHT_FORMATS for w in weights)


def require_fp8_weights(model: torch.nn.Module) -> None:
    """Raises if no module could multiply in FP8."""
    if not any(map(_are_fp8, _weights_by_module(model).values())):
        raise ValueError(f"precision='fp8' cannot be honoured: no layer has weights in {_FORMATS_IN_WORDS}")


def use_fp8(model: torch.nn.Module) -> None:
    """Marks each module whose weights allow it, and logs that there are others."""
    weights = _weights_by_module(model)
    others = []
    for path, module in model.named_modules():
        if module not in weights:
            continue
        if _are_fp8(weights[module]):
            mark_as_fp8(module)
        else:
            others.append(path)
    if others:
        message = "fusemm left %d modules, such as %s, at the default precision: their weights are not in %s"
        logger.warning(message, len(others), others[0], _FORMATS_IN_WORDS)
