"""`accumulate_grads`: a buffer that gets what a weight's `.grad` otherwise would."""

from collections.abc import Mapping
from typing import Any

import torch

from ..engine.torch_routes import gradient_is_used
from ..tensor_adapter import torch_gate
from .layer import Layer, Options


class Accumulator:
    """A weight's buffer, and the place in the autograd graph that its gradient would go to."""

    def __init__(self, name: str, weight: torch.Tensor, buffer: torch.Tensor) -> None:
        self.label = _label(name)
        self.buffer = buffer
        self._edge = torch.autograd.graph.get_gradient_edge(weight)
        self._had_hooks = bool(weight._backward_hooks)

    def is_used(self) -> bool:
        """Whether the running backward pass has any use for the weight's gradient."""
        return gradient_is_used(self._edge.node)

    def is_due(self) -> bool:
        """Whether the running pass would add that gradient to a `.grad`. `torch.autograd.grad` returns it instead."""
        pending = [self._edge.node]
        seen = set(pending)
        while pending:  # A weight that was computed, as a transposed view is, counts by the leaves that it came from.
            node = pending.pop()
            if _adds_to_grad(node):
                return True
            earlier = {found for found, _ in node.next_functions if found is not None} - seen
            seen |= earlier
            pending += earlier
        return False

    def has_hooks(self) -> bool:
        """Whether the weight has hooks, which must see its gradient and may change it."""
        leaf = getattr(self._edge.node, "variable", None)
        return self._had_hooks if leaf is None else bool(leaf._backward_hooks)

    def take_after_hooks(self) -> None:
        """Lets the gradient travel as usual in this pass, and moves it into the buffer once the hooks have run."""

        def take(grads: tuple[Any, ...]) -> tuple[Any, ...]:
            handle.remove()
            remaining = list(grads)
            if remaining[self._edge.output_nr] is not None:
                self.buffer.detach().add_(remaining[self._edge.output_nr].detach())
                remaining[self._edge.output_nr] = None
            return tuple(remaining)

        handle = self._edge.node.register_prehook(take)


def _adds_to_grad(node: Any) -> bool:
    try:
        return hasattr(node, "variable") and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # How torch says that `torch.autograd.grad` returns this leaf's gradient.
        return False


def _label(name: str) -> str:
    return f"accumulate_grads[{name!r}]"


def _check_buffer(label: str, buffer: Any, weight: torch.Tensor) -> None:
    if not isinstance(buffer, torch.Tensor):
        raise ValueError(f"{label} must be a tensor, got {type(buffer).__name__}")
    torch_gate.check(label, buffer)
    found = (buffer.dtype, buffer.shape, buffer.device)
    if found != (torch.float32, weight.shape, weight.device):
        raise ValueError(f"{label} must be float32 {tuple(weight.shape)} on {weight.device}, got {found}")
    repeats = any(extent > 1 and not stride for extent, stride in zip(buffer.shape, buffer.stride(), strict=True))
    if (repeats and buffer.numel()) or buffer._is_zerotensor():
        raise ValueError(f"{label} must have memory of its own for each element")


def check_buffers(layer: Layer, tensors: Mapping[str, Any], options: Options, buffers: Mapping[str, Any]) -> None:
    """Checks a call's `accumulate_grads`."""
    if not isinstance(buffers, Mapping):
        raise ValueError(f"accumulate_grads must map names of weights to buffers, got {type(buffers).__name__}")
    if torch._C._are_functorch_transforms_active() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise ValueError("accumulate_grads cannot be used under torch.func, torch.export or torch.jit.trace")
    for name, buffer in buffers.items():
        weight = tensors.get(name)
        is_trainable = name in layer.weights and name in layer.trainable(options)
        if not is_trainable or weight is None or not getattr(weight, "requires_grad", False):
            raise ValueError(f"accumulate_grads names {name!r}, which is not a weight of this layer that requires grad")
        torch_gate.check(name, weight)
        _check_buffer(_label(name), buffer, weight)
