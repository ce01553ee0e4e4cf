"""The router in torch: directly for plain eager calls, and otherwise as `fusemm::route` and `fusemm::route_backward`.

The operators take a list of tensors and an encoded `RouterRule`. They are not for users to call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...engine import torch_rules, torch_settings
from ...engine.torch_operator import declared_program
from ...engine.torch_routes import FORWARD_MODE, SECOND_ORDER
from ...program.steps import RouterRule
from ...tensor_adapter import torch_gate
from ..torch_autograd import needs_operator
from .passes import FORWARD, run_backward, run_forward

Tensors = dict[str, torch.Tensor]

_INPUTS = ("logits", "bias")  # The bias may be missing.
_BACKWARD_INPUTS = ("logits", "ids", "grad")


def _named(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Tensors:
    return dict(zip(names[: len(tensors)], tensors, strict=True))


def apply(tensors: Tensors, rule: RouterRule) -> Sequence[torch.Tensor]:
    """Weights and ids, from "logits" and any "bias"."""
    if needs_operator(tensors):
        if any([torch_gate.is_dtensor(tensor) for tensor in tensors.values()]):
            import fusemm.layers.router.torch_dtensor as torch_dtensor  # It imports `torch.distributed`, which is slow.

            return torch_dtensor.apply(apply, tensors, rule)
        torch_gate.check_tensors(tensors)
        if "bias" in tensors and tensors["bias"].requires_grad:
            tensors["bias"] = tensors["bias"].detach()
        if torch_gate.is_transformed():
            return _Transformed.apply(_Whole(rule), *tensors.values())
        return torch_rules.call(torch.ops.fusemm.route, tensors, *torch_settings.encode(rule))
    if tensors["logits"].requires_grad and torch.is_grad_enabled():
        return _Eager.apply(rule, *tensors.values())
    return run_forward(tensors, rule)


# The gradient, which is the same on every route.


def _keep(ctx: Any, rule: RouterRule, logits: torch.Tensor, ids: torch.Tensor) -> None:
    ctx.rule = rule
    ctx.save_for_backward(logits, ids)
    ctx.mark_non_differentiable(ids)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: torch.Tensor | None, input_count: int) -> list[torch.Tensor | None]:
    gradients: list[torch.Tensor | None] = [None] * input_count
    if grad is None:
        return gradients
    tensors = _named(_BACKWARD_INPUTS, [*ctx.saved_tensors, grad])
    # With `create_graph` the operator leaves a node that refuses to be differentiated.
    if torch.is_grad_enabled() or needs_operator(tensors):
        settings = torch_settings.encode(ctx.rule)
        (gradients[0],) = torch_rules.call_backward(torch.ops.fusemm.route_backward, tensors, *settings)
    else:
        gradients[0] = run_backward(tensors, ctx.rule)
    return gradients


class _Differentiable(torch.autograd.Function):
    """Takes the rule, and then the tensors."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *_differentiate(ctx, grads[0], len(ctx.needs_input_grad) - 1)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(FORWARD_MODE)


class _Eager(_Differentiable):
    @staticmethod
    def forward(ctx: Any, rule: RouterRule, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weights, ids = run_forward(_named(_INPUTS, tensors), rule)
        _keep(ctx, rule, tensors[0], ids)
        return weights, ids


@dataclass(frozen=True)
class _Whole:
    """No tuple, since `torch.func` would take that apart."""

    rule: RouterRule


class _Transformed(_Differentiable):
    generate_vmap_rule = True

    @staticmethod
    def forward(whole: _Whole, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = _named(_INPUTS, tensors)
        return tuple(torch_rules.call(torch.ops.fusemm.route, named, *torch_settings.encode(whole.rule)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        _keep(ctx, inputs[0].rule, inputs[1], output[1])


# The operators themselves.


def _plain(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Tensors:
    return {name: torch_gate.as_plain(name, tensor) for name, tensor in _named(names, tensors).items()}


def _forward(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    return [*run_forward(_plain(_INPUTS, tensors), torch_settings.decode(*settings))]


def _backward(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    return [run_backward(_plain(_BACKWARD_INPUTS, tensors), torch_settings.decode(*settings))]


def _fake_forward(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    rule: RouterRule = torch_settings.decode(*settings)
    named = _named(_INPUTS, tensors)
    torch_rules.check_one_device(named)
    # Meta tensors and exported graphs never reach the real checks. A compiled graph does, each time that it runs.
    if not torch.compiler.is_compiling():
        described = {name: torch_rules.estimate(tensor) for name, tensor in named.items()}
        declared_program(FORWARD, described | {"rule": rule}, True)
    shape = (tensors[0].shape[0], rule.top_k)
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32)]


def _fake_backward(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    return [tensors[0].new_empty(tensors[0].shape)]


def _keep_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    tensors, *settings = inputs
    _keep(ctx, torch_settings.decode(*settings), tensors[0], output[1])


def _differentiate_operator(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    return _differentiate(ctx, grads[0], len(ctx.needs_input_grad[0])), None, None, None


def _map_forward(info: Any, in_dims: Sequence[Any], tensors: list[torch.Tensor], *settings: Any) -> Any:
    """A batch of logits is just more tokens."""
    logits_axis, *bias_axis = in_dims[0]
    if bias_axis not in ([], [None]):
        return torch_rules.one_call_each(torch.ops.fusemm.route)(info, in_dims, tensors, *settings)
    batch = tensors[0].movedim(logits_axis, 0)
    results = torch.ops.fusemm.route([batch.flatten(0, 1), *tensors[1:]], *settings)
    return [result.unflatten(0, batch.shape[:2]) for result in results], [0, 0]


_forward_op = torch_rules.define("route", _forward, _fake_forward)
_forward_op.register_autograd(_differentiate_operator, setup_context=_keep_operator)
_forward_op.register_vmap(_map_forward)
torch_rules.define_undifferentiable("route_backward", _backward, _fake_backward, SECOND_ORDER)
