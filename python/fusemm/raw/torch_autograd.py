"""Differentiates a user's kernel through the backward kernel attached to it."""

from typing import Any

import torch


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, others: dict[str, Any], launch: tuple[Any, ...], *tensors: Any) -> Any:
        names = [name for name in kernel.names if name not in others]
        arguments = dict(zip(names, tensors, strict=True))
        results = [*map(kernel.run(others | arguments, *launch).get, kernel.outputs)]
        kept = [name for name in names if name in kernel.reverse.names]
        ctx.kernel, ctx.others, ctx.launch, ctx.kept = kernel, others, launch[:2], kept
        ctx.likes = {name: (x.shape, x.dtype, x.device) for name, x in arguments.items()}
        ctx.mark_dirty(*results)
        ctx.save_for_backward(*map(arguments.get, kept))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        kernel = ctx.kernel
        arguments = ctx.others | dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        arguments |= {f"grad_{name}": grad for name, grad in zip(kernel.outputs, grads, strict=True)}
        for key in kernel.reverse.outputs:
            shape, dtype, device = ctx.likes[key.removeprefix("grad_")]
            arguments[key] = torch.zeros(shape, dtype=dtype, device=device)
        gradients = kernel.reverse.run(arguments, *ctx.launch)
        return None, None, None, *(gradients.get(f"grad_{name}") for name in ctx.likes)


@torch.compiler.disable
def run(kernel: Any, arguments: dict[str, Any], *launch: Any) -> dict[str, Any]:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    tracked = [name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    if not tracked:
        return kernel.run(arguments, *launch)
    if kernel.reverse is None:
        raise ValueError(f"{tracked[0]} requires grad, but {kernel.__name__} has no backward; attach one or detach it")
    for name in set(tracked) & set(kernel.outputs):
        raise ValueError(f"{name} is an output, so it must not require grad")
    others = {name: x for name, x in arguments.items() if name not in tensors}
    return dict(zip(kernel.outputs, _Attached.apply(kernel, others, launch, *tensors.values()), strict=True))
