"""Runs and differentiates the layers in torch.

Plain eager calls skip the dispatcher, which would cost more than a small layer's kernels. Any other goes through the
operators of `torch_ops`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch._functorch.utils import unwrap_dead_wrappers

from ..engine.torch_routes import FORWARD_MODE
from ..tensor_adapter import torch_gate
from . import torch_ops
from .layer import Layer, Options, gradient_name
from .torch_accumulation import Accumulator, check_buffers

Tensors = dict[str, Any]

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_END_DTYPES = (torch.int32, torch.int64)


def apply(layer: Layer, tensors: Tensors, options: Options, accumulate_grads: Mapping[str, Any] | None) -> torch.Tensor:
    """The layer's result. `tensors` holds the inputs that were given, and may be changed."""
    if accumulate_grads:
        return _apply_accumulating(layer, tensors, options, accumulate_grads)
    convert(layer, tensors, options)
    save = needs_gradient(layer, tensors, options)
    if needs_operator(tensors):
        if any([torch_gate.is_dtensor(tensor) for tensor in tensors.values()]):
            import fusemm.layers.torch_dtensor as torch_dtensor  # It imports `torch.distributed`, which is slow.

            return torch_dtensor.apply(layer, tensors, options, save)
        return torch_ops.forward(layer, tensors, options, save)["y"]
    if save:
        return _apply_unwatched((layer, options, tuple(tensors), None), *unwrap_dead_wrappers(tensors.values()))
    return layer.run_forward(tensors, options, False)["y"]


@torch.compiler.disable  # A compiled backward pass cannot write into a buffer of the caller's.
def _apply_accumulating(layer: Layer, tensors: Tensors, options: Options, buffers: Mapping[str, Any]) -> Any:
    check_buffers(layer, tensors, options, buffers)
    if not torch.is_grad_enabled():
        return apply(layer, tensors, options, None)
    accumulators = {name: Accumulator(name, tensors[name], buffer) for name, buffer in buffers.items()}
    convert(layer, tensors, options)
    return _Eager.apply((layer, options, tuple(tensors), accumulators), *tensors.values())


def convert(layer: Layer, tensors: Tensors, options: Options) -> None:
    """Applies autocast, and makes group ends compact int32. What cannot be converted is left for the definition."""
    device = "cuda" if tensors[layer.first].is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        for name in layer.operands:
            tensor = tensors.get(name)
            if isinstance(tensor, torch.Tensor) and tensor.dtype != dtype and tensor.dtype in _AUTOCAST_DTYPES:
                torch_gate.check_shard(name, tensor)
                tensors[name] = tensor.to(dtype)
    for name in layer.group_ends:
        ends = tensors.get(name)
        if not isinstance(ends, torch.Tensor) or ends.dtype not in _END_DTYPES or ends.ndim != 1:
            continue
        if ends.dtype != torch.int32 or not ends.is_contiguous():
            torch_gate.check_shard(name, ends)
            tensors[name] = ends.to(torch.int32).contiguous()


def needs_gradient(layer: Layer, tensors: Tensors, options: Options) -> bool:
    """Whether the result must be differentiable."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if getattr(tensor, "requires_grad", False) and name in layer.trainable(options):
                return True
    return False


def needs_operator(tensors: Tensors) -> bool:
    """Whether torch must see the call. The engine's gate catches what needs a closer look, such as a lazy negation."""
    if torch.compiler.is_compiling() or torch_gate.is_watched():
        return True
    for tensor in tensors.values():
        kind = type(tensor)
        if kind not in torch_gate.USUAL_TYPES and issubclass(kind, torch.Tensor) and not torch_gate.is_plain_type(kind):
            return True
    return False


class _Eager(torch.autograd.Function):
    """Takes the layer, its options, the tensors' names and any accumulators in one tuple, and then the tensors."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: torch.Tensor) -> torch.Tensor:
        layer, options, names, accumulators = ctx.settings = settings
        tensors = dict(zip(names, inputs, strict=True))
        if accumulators and needs_operator(tensors):
            saved = torch_ops.forward(layer, tensors, options, True)
        else:
            saved = layer.run_forward(tensors, options, True)
        y = saved.pop("y")
        ctx.kept_names = (*names, *saved)
        ctx.save_for_backward(*inputs, *saved.values())
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        layer, options, names, accumulators = ctx.settings
        trainable = layer.trainable(options)
        needed = zip(names, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, needs in needed if needs and name in trainable]
        tensors = dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True), grad=grad)
        if accumulators:
            _plan_accumulation(accumulators, tensors, wanted)
        # With `create_graph` the operator leaves a node that refuses to be differentiated.
        if torch.is_grad_enabled() or needs_operator(tensors):
            gradients = torch_ops.backward(layer, tensors, options, tuple(wanted))
        else:
            ctx.maybe_clear_saved_tensors()  # Unless the graph is to be retained.
            gradients = layer.run_backward(tensors, options, tuple(wanted))
        keys = map(gradient_name, names)
        return None, *[None if key in tensors else gradients.get(key) for key in keys]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(FORWARD_MODE)


# What `_Eager.apply` ends up calling. Its slow checks are for live transforms, which `needs_operator` has ruled out.
_apply_unwatched = super(torch.autograd.Function, _Eager).apply


def _plan_accumulation(accumulators: Mapping[str, Accumulator], tensors: Tensors, wanted: list[str]) -> None:
    """Puts among `tensors` the buffers that this pass adds to, and takes out of `wanted` what it has no use for."""
    for name, accumulator in accumulators.items():
        if not accumulator.is_used():
            wanted.remove(name)
        elif accumulator.is_due():
            torch_gate.check(accumulator.label, accumulator.buffer)
            if accumulator.has_hooks():
                accumulator.take_after_hooks()
            else:
                tensors[gradient_name(name)] = accumulator.buffer
