"""Which of our activations a torch module or function computes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._typing import ActivationName


class Names(NamedTuple):
    """Ours for an activation."""

    plain: ActivationName | None = None
    gated: ActivationName | None = None


SILU = Names("silu", "swiglu")
RELU = Names("relu", "reglu")
SQUARED_RELU = Names("srelu")
GELU = Names("gelu", "geglu")
GELU_TANH = Names("gelu_tanh", "geglu_tanh")

# Exact types only: a subclass may compute something else. `register_transformers` adds that library's.
MODULE_TYPES: dict[type, Names] = {torch.nn.SiLU: SILU, torch.nn.ReLU: RELU}
_GELUS = {"none": GELU, "tanh": GELU_TANH}
_FUNCTIONS = {F.silu: SILU, F.relu: RELU, torch.relu: RELU}


def of_module(module: Any) -> Names:
    """Both are None if we have no such activation."""
    if type(module) is torch.nn.GELU:
        return _GELUS[module.approximate]
    return MODULE_TYPES.get(type(module), Names())


def of_function(function: Any, keywords: dict[str, Any]) -> Names:
    """Likewise, for a call with one positional argument."""
    if function is F.gelu:
        return _GELUS.get(keywords.get("approximate", "none"), Names())
    return _FUNCTIONS.get(function, Names()) if isinstance(function, Hashable) else Names()
