"""Differentiates the layers. Eager calls skip the dispatcher, which would cost more than a small layer's kernels."""

from collections.abc import Mapping
from typing import Any

import torch

from . import torch_ops
from .layer import Layer, Options

_AUTOCAST_INPUTS = ("x", "w", "w_up", "w_down", "a", "b")


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, options: Options, accumulators: Any, *tensors: Any) -> Any:
        results = layer.run_forward(dict(zip(layer.inputs, tensors, strict=True)), options, save=True)
        y = results.pop("y")
        ctx.layer, ctx.options, ctx.accumulators, ctx.names = layer, options, accumulators, (*layer.inputs, *results)
        ctx.save_for_backward(*tensors, *results.values())
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        layer, buffers = ctx.layer, {f"grad.{name}": buffer for name, buffer in ctx.accumulators.items()}
        wanted = tuple(name for name, needed in zip(layer.inputs, ctx.needs_input_grad[3:], strict=True) if needed)
        arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True), grad=grad)
        arrays |= {key: buffer for key, buffer in buffers.items() if key.removeprefix("grad.") in wanted}
        gradients = layer.run_backward(arrays, ctx.options, wanted)
        return (
            None,
            None,
            None,
            *(None if name in ctx.accumulators else gradients.get(f"grad.{name}") for name in layer.inputs),
        )


def _check_accumulators(accumulators: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    for name, buffer in accumulators.items():
        weight = arrays.get(name) if name in ("w", "w_up", "w_down") else None
        if weight is None or not weight.requires_grad:
            raise ValueError(f"accumulate_grads names {name!r}, which is not a weight of this layer that requires grad")
        found = (buffer.dtype, buffer.shape, buffer.device) if isinstance(buffer, torch.Tensor) else type(buffer)
        if found != (torch.float32, weight.shape, weight.device):
            raise ValueError(
                f"accumulate_grads[{name!r}] must be float32 {tuple(weight.shape)} on {weight.device}, got {found}"
            )


def apply(layer: Layer, arrays: dict[str, Any], options: Options, accumulators: Mapping[str, Any] | None) -> Any:
    if accumulators:
        _check_accumulators(accumulators, arrays)
    device = "cuda" if arrays[layer.inputs[0]].is_cuda else "cpu"
    cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    tensors, save = [], False
    for name in layer.inputs:
        tensor = arrays.get(name)
        if isinstance(tensor, torch.Tensor):
            if (
                cast is not None
                and name in _AUTOCAST_INPUTS
                and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
            ):
                tensor = tensor.to(cast)
            elif name == "group_ends" and tensor.dtype in (torch.int32, torch.int64):
                tensor = tensor.to(torch.int32).contiguous()
            save = save or tensor.requires_grad
        tensors.append(tensor)
    save = save and torch.is_grad_enabled()
    if accumulators and save:
        return _accumulating(layer, options, accumulators, *tensors)
    if torch.compiler.is_compiling() or type(tensors[0]) not in (torch.Tensor, torch.nn.Parameter):
        return torch_ops.call(layer.name, tensors, options, save)
    if save:
        return _Eager.apply(layer, options, {}, *tensors)
    return layer.run_forward(dict(zip(layer.inputs, tensors, strict=True)), options, save=False)["y"]


# A compiled backward pass cannot write into a buffer of the caller's, so this case stays outside the graph.
_accumulating = torch.compiler.disable(_Eager.apply)
