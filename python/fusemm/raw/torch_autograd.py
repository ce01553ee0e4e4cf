"""Differentiates a user's kernel in torch, through the backward kernel attached to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..engine.torch_operator import copy_into
from ..engine.torch_routes import FORWARD_MODE, SECOND_ORDER, gradient_is_used, undifferentiable, zeros_beside
from ..tensor_adapter import torch_gate

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Launch:
    """All of a call but its tensors."""

    kernel: Any
    names: tuple[str, ...]  # Of the tensors.
    others: dict[str, Any]
    geometry: tuple[Any, Any]  # The thread count and the group size.
    stream: Any

    def named(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        return dict(zip(self.names, tensors, strict=True))

    def run(self, tensors: Tensors) -> tuple[torch.Tensor, ...]:
        results = self.kernel.run(self.others | tensors, *self.geometry, self.stream)
        return tuple(results[name] for name in self.kernel.outputs)


def _keep(ctx: Any, launch: _Launch, tensors: Tensors) -> None:
    """`tensors` holds the inputs, and the outputs as they were written."""
    needed = launch.kernel.reverse.names if launch.kernel.reverse else ()
    ctx.launch = launch
    ctx.kept_names = [name for name in tensors if name in needed]
    ctx.likes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    ctx.save_for_backward(*(tensors[name] for name in ctx.kept_names))


def _refuse_missing_gradients(ctx: Any) -> None:
    """Autograd would take a gradient that the backward kernel does not compute for zero."""
    kernel = ctx.launch.kernel
    computed = kernel.reverse.outputs if kernel.reverse else ()
    for index, name in enumerate(ctx.launch.names):
        is_missing = ctx.needs_input_grad[1 + index] and f"grad_{name}" not in computed
        # Under `vmap` the context is a stand-in, which does not know its place in the graph.
        if is_missing and (torch_gate.is_transformed() or gradient_is_used(ctx.next_functions[index][0])):
            raise NotImplementedError(
                f"{name} requires grad, but {kernel.__name__} has no backward that computes grad_{name}"
            )


def _differentiate(ctx: Any, grads: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    _refuse_missing_gradients(ctx)
    launch = ctx.launch
    reverse = launch.kernel.reverse
    tensors = dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True))
    for name, grad in zip(launch.kernel.outputs, grads, strict=True):
        if f"grad_{name}" in reverse.names:
            tensors[f"grad_{name}"] = grad

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        arguments = launch.others | dict(zip(tensors, given, strict=True))
        for name in reverse.outputs:
            shape, dtype = ctx.likes[name.removeprefix("grad_")]
            arguments[name] = zeros_beside(shape, dtype, given or grads)
        results = reverse.run(arguments, *launch.geometry)
        return [results[name] for name in reverse.outputs]

    if torch.is_grad_enabled() or torch_gate.is_transformed():
        results: Sequence[torch.Tensor] = undifferentiable(run, [*tensors.values()], SECOND_ORDER)
    else:
        results = run(*tensors.values())
    gradients = dict(zip(reverse.outputs, results, strict=True))
    return None, *(gradients.get(f"grad_{name}") for name in launch.names)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: _Launch, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = launch.named(inputs)
        launch.run(tensors)
        results = tuple(tensors[name] for name in launch.kernel.outputs)
        ctx.mark_dirty(*results)
        _keep(ctx, launch, tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return _differentiate(ctx, grads)


class _OnCopies(torch.autograd.Function):
    """For `torch.func` and forward mode, which must be able to refuse before anything is written."""

    generate_vmap_rule = True

    @staticmethod
    def forward(launch: _Launch, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = launch.named(inputs)
        for name in launch.kernel.outputs:
            output = tensors[name]
            tensors[name] = copy_into(zeros_beside(output.shape, output.dtype, inputs), output)
        return launch.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        launch, *tensors = inputs
        _keep(ctx, launch, launch.named(tensors) | dict(zip(launch.kernel.outputs, output, strict=True)))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return _differentiate(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(FORWARD_MODE)


def _check_tracked(kernel: Any, tracked: Sequence[str]) -> None:
    if kernel.reverse is None:
        raise ValueError(f"{tracked[0]} requires grad, but {kernel.__name__} has no backward; attach one or detach it")
    for name in tracked:
        if name in kernel.outputs:
            raise ValueError(f"{name} is an output, so it must not require grad")


@torch.compiler.disable
def run(kernel: Any, arguments: dict[str, Any], thread_count: Any, group_size: Any, stream: Any) -> dict[str, Any]:
    """As `kernel.run`, with a rule for autograd."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    tracked = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    is_transformed = torch_gate.is_transformed()
    if not (tracked or is_transformed) or not tensors.keys() >= set(kernel.outputs):
        return kernel.run(arguments, thread_count, group_size, stream)
    if tracked:
        _check_tracked(kernel, tracked)
    others = {name: value for name, value in arguments.items() if name not in tensors}
    launch = _Launch(kernel, tuple(tensors), others, (thread_count, group_size), stream)
    if not is_transformed:
        return dict(zip(kernel.outputs, _InPlace.apply(launch, *tensors.values()), strict=True))
    for name, tensor in tensors.items():
        torch_gate.check(name, tensor)
    results = _OnCopies.apply(launch, *tensors.values())
    return {name: copy_into(tensors[name], result) for name, result in zip(kernel.outputs, results, strict=True)}
