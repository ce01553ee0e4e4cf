"""`precision="fp8"` for a whole model."""

import torch

from .experts import is_experts, runs_on_fusemm
from .fused_mlp import FusedMLP, base_layers
from .precision import mark_as_fp8
from .quantized_modules import QuantizedLinear


def _weight_holders(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules whose weights go to our layers."""
    found: list[torch.nn.Module] = []
    for module in model.modules():
        if isinstance(module, FusedMLP):
            found += base_layers(module, module._fusemm_roles).values()
        elif isinstance(module, QuantizedLinear) or (is_experts(module) and runs_on_fusemm(module)):
            found.append(module)
    return found


def use_fp8(model: torch.nn.Module) -> None:
    """Marks every module that runs on fusemm. Raises if there is none."""
    modules = _weight_holders(model)
    if not modules:
        raise ValueError("precision='fp8' cannot be honoured: no layer of the model runs on fusemm")
    for module in modules:
        mark_as_fp8(module)
