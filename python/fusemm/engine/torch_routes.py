"""Chooses between a direct launch and torch's dispatcher, and says what autodiff cannot follow on either route."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..tensor_adapter import torch_gate

FORWARD_MODE = "fusemm has no forward-mode derivatives (jvp, jacfwd, hessian): use reverse mode"
SECOND_ORDER = "fusemm has no second-order derivatives: a gradient made with create_graph cannot be differentiated"
NO_GRADIENT = "fusemm's fusions are not differentiable: use the layers, or call them in a torch.autograd.Function"

_PACKAGE = str(Path(__file__).parent.parent)


def needs_dispatcher(tensors: Mapping[str, torch.Tensor], heed_watchers: bool) -> bool:
    """Whether the call must go through an operator."""
    return (heed_watchers and torch_gate.is_watched()) or not all(map(torch_gate.is_plain, tensors.values()))


def warn_of_dropped_gradients(tensors: Mapping[str, torch.Tensor]) -> None:
    """A fusion's results are detached, as cuDNN frontend's are, so that inference may pass it parameters."""
    tracked = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if tracked and torch.is_grad_enabled() and not torch_gate.is_transformed():
        message = f"{tracked[0]} requires grad, but gets none through this call. {NO_GRADIENT}, or under no_grad"
        warnings.warn(message, stacklevel=_frames_to_caller())


def _frames_to_caller() -> int:
    """The `stacklevel` at which a warning from our caller points at the user's line."""
    frame = inspect.currentframe()
    count = 0
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        count += 1
    return count


class _Undifferentiable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[..., Sequence[Any]], reason: str, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return tuple(function(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.reason = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(ctx.reason)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(FORWARD_MODE)


def undifferentiable(
    function: Callable[..., Sequence[Any]], tensors: Sequence[torch.Tensor], reason: str
) -> tuple[torch.Tensor, ...]:
    """`function(*tensors)`, such that a derivative which passes through it raises with `reason`.

    `once_differentiable` is not enough: it looks at the incoming gradients alone, and so lets terms drop that come
    from saved tensors.
    """
    return _Undifferentiable.apply(function, reason, *tensors)


def gradient_is_used(node: Any) -> bool:
    """Whether the running backward pass has a use for the gradient that goes to this node of the graph.

    `needs_input_grad` only says that an input requires grad, not that this pass was asked for it.
    """
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # How torch says that `torch.autograd.grad` returns this leaf's gradient.
        return True


def zeros_beside(shape: Sequence[int], dtype: torch.dtype, beside: Sequence[torch.Tensor]) -> torch.Tensor:
    """Under `vmap` a kernel's output needs a batch axis if any of its inputs has one, so it descends from them all."""
    zeros = torch.zeros(shape, dtype=dtype, device=beside[0].device)
    if torch._C._are_functorch_transforms_active():
        for tensor in beside:
            zeros = zeros + tensor.new_zeros([1] * len(shape), dtype=dtype)
    return zeros
