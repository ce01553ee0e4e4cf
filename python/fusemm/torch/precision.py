"""Marks the modules of a model that are to multiply in FP8. It is a choice of the running model, and is not saved."""

import torch

from .._typing import Precision

_MARK = "_fusemm_precision"


def precision_of(*modules: torch.nn.Module) -> Precision | None:
    """That for a call which takes the weights of all these modules."""
    return "fp8" if all(_MARK in module.__dict__ for module in modules) else None


def mark_as_fp8(module: torch.nn.Module) -> None:
    """Its layer calls then pass `precision="fp8"`."""
    module.__dict__[_MARK] = True
