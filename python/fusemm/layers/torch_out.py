"""The layers' `out=` in torch."""

from typing import Any

import torch

from ..tensor_adapter import torch_gate
from . import torch_autograd
from .layer import Layer, Options


def apply(layer: Layer, tensors: dict[str, Any], options: Options, out: Any) -> None:
    """Writes the result into `out`: directly, or by a copy where torch must see the call."""
    if not isinstance(out, torch.Tensor):
        raise ValueError(f"out must be a torch tensor, as {layer.first} is; got {type(out).__name__}")
    if torch_autograd.needs_gradient(layer, tensors, options) or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out must be None where a gradient is required. Call the layer under torch.no_grad()")
    if not torch_autograd.needs_operator({**tensors, "out": out}):
        torch_autograd.convert(layer, tensors, options)
        layer.run_into(tensors, options, out)
        return
    torch_gate.check_one_mesh({**tensors, "out": out})
    torch_gate.check_shard("out", out)
    y = torch_autograd.apply(layer, tensors, options, None)
    if (out.shape, out.dtype, out.device) != (y.shape, y.dtype, y.device) or not out.is_contiguous():
        raise ValueError(f"out must be a contiguous {y.dtype} tensor of shape {tuple(y.shape)} on {y.device}")
    out.copy_(y)
