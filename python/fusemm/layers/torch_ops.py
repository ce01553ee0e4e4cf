"""The layers as `torch.library` operators, `fusemm::<layer>` and `fusemm::<layer>_backward`.

Each takes a list of tensors and an encoded `Request`, which names them. So a layer can gain inputs and options with no
change here. The operators are how torch sees a layer, and are not for users to call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..engine import torch_rules, torch_settings
from ..engine.arguments import describe
from ..engine.torch_operator import copy_into, copy_of, declared_program
from ..engine.torch_routes import FORWARD_MODE, SECOND_ORDER
from ..program.steps import Program
from ..tensor_adapter import torch_gate
from ..tensor_adapter.torch_adapter import torch_dtype
from .dense import LINEAR, MLP, OUTER
from .experts import MOE
from .layer import Layer, Options, Result, Results, gradient_name

Tensors = dict[str, torch.Tensor]

LAYERS = {layer.name: layer for layer in (LINEAR, MLP, MOE, OUTER)}


class Request(NamedTuple):
    """All of a pass but its tensors."""

    names: tuple[str, ...]
    options: Options
    save: bool = False  # Of a forward pass.
    wanted: tuple[str, ...] = ()  # Of a backward pass.


def unpack(tensors: Sequence[torch.Tensor], settings: Sequence[Any]) -> tuple[Tensors, Request]:
    """An operator's arguments, as its caller had them."""
    request = torch_settings.decode(*settings)
    return dict(zip(request.names, tensors, strict=True)), request


def _results(layer: Layer, tensors: Tensors, options: Options, save: bool) -> Results:
    return layer.results({name: tensor.shape for name, tensor in tensors.items()}, options, save)


def empty_gradient(layer: Layer, name: str, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Laid out as the backward pass lays out the gradient of that input."""
    if layer.inputs[name].has_column_major_gradient(tensor.stride()):
        return tensor.new_empty(tensor.mT.shape, dtype=dtype).mT
    return tensor.new_empty(tensor.shape, dtype=dtype)


def empty_result(result: Result, like: torch.Tensor) -> torch.Tensor:
    """`like` holds the tokens."""
    return like.new_empty(result.shape, dtype=torch_dtype(result.dtype) if result.dtype else like.dtype)


# What the layers call.


def forward(layer: Layer, tensors: Tensors, options: Options, save: bool) -> Tensors:
    """As `layer.run_forward`, through the dispatcher. Its "y" is differentiable."""
    torch_gate.check_tensors(tensors)
    request = Request(tuple(tensors), options, save)
    if torch_gate.is_transformed():
        results = _Transformed.apply(_Invocation(layer, request), *tensors.values())
    else:
        results = _call(layer.name, request, *tensors.values())
    return dict(zip(_results(layer, tensors, options, save), results, strict=True))


def backward(layer: Layer, tensors: Tensors, options: Options, wanted: tuple[str, ...]) -> Tensors:
    """As `layer.run_backward`, through the dispatcher. Differentiating the gradients raises."""
    settings = torch_settings.encode(Request(tuple(tensors), options, wanted=wanted))
    results = torch_rules.call_backward(getattr(torch.ops.fusemm, f"{layer.name}_backward"), tensors, *settings)
    gradients = dict(zip(map(gradient_name, wanted), results, strict=True))
    for name in gradients.keys() & tensors.keys():
        with torch.no_grad():
            copy_into(tensors[name], gradients[name])
    return gradients


def _call(operator: str, request: Request, *tensors: torch.Tensor) -> list[torch.Tensor]:
    named = dict(zip(request.names, tensors, strict=True))
    return torch_rules.call(getattr(torch.ops.fusemm, operator), named, *torch_settings.encode(request))


# The gradient, as the operator's own and as a function that `torch.func` understands.


@dataclass(frozen=True)
class _Invocation:
    """No tuple, since `torch.func` would take that apart."""

    layer: Layer
    request: Request


def _keep(ctx: Any, invocation: _Invocation, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    ctx.invocation = invocation
    ctx.save_for_backward(*inputs, *results[1:])
    ctx.mark_non_differentiable(*results[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: torch.Tensor | None, needed: Sequence[bool]) -> list[torch.Tensor | None]:
    layer = ctx.invocation.layer
    names, options, was_saved, _ = ctx.invocation.request
    trainable = layer.trainable(options)
    wanted = tuple([name for name, needs in zip(names, needed, strict=True) if needs and name in trainable])
    if grad is None or not wanted:
        return [None] * len(names)
    kept = ctx.saved_tensors
    tensors = dict(zip(names, kept[: len(names)], strict=True))
    if was_saved:
        saved_names = [*_results(layer, tensors, options, True)][1:]
        saved = dict(zip(saved_names, kept[len(names) :], strict=True))
    else:  # The graph was traced without gradients, or `vmap` hid that they are required.
        with torch.no_grad():
            saved = forward(layer, tensors, options, True)
        del saved["y"]
    gradients = backward(layer, {**tensors, **saved, "grad": grad}, options, wanted)
    return [gradients.get(gradient_name(name)) for name in names]


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(invocation: _Invocation, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_call(invocation.layer.name, invocation.request, *tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        _keep(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *_differentiate(ctx, grads[0], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(FORWARD_MODE)


# The operators themselves.


def _check_without_data(layer: Layer, tensors: Tensors, request: Request) -> None:
    """Meta tensors and exported graphs never reach the real checks. A compiled graph does, each time that it runs."""
    sizes = [size for tensor in tensors.values() for size in (*tensor.shape, *tensor.stride())]
    if all(isinstance(size, int) for size in sizes) and not torch.compiler.is_compiling():
        described, _ = describe(tensors)
        declared_program(layer.forward, described | {"options": request.options, "save": request.save}, True)
    else:
        torch_rules.check_one_device(tensors)


class Operators:
    """Registers both operators of a layer. Every method takes their arguments."""

    def __init__(self, layer: Layer, tags: Sequence[torch.Tag] = ()) -> None:
        self._layer = layer
        forward_op = torch_rules.define(layer.name, self.forward, self.fake_forward, tags)
        self._forward = getattr(torch.ops.fusemm, layer.name)
        forward_op.register_autograd(self.differentiate, setup_context=self.keep)
        forward_op.register_vmap(self.map_forward)
        torch_rules.count_flops(self._forward, self.forward_program)

        name = f"{layer.name}_backward"
        torch_rules.define_undifferentiable(name, self.backward, self.fake_backward, SECOND_ORDER, tags)
        torch_rules.count_flops(getattr(torch.ops.fusemm, name), self.backward_program)

    def forward(self, tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        named, request = unpack(tensors, settings)
        plain = {name: torch_gate.as_plain(name, tensor) for name, tensor in named.items()}
        return [*self._layer.run_forward(plain, request.options, request.save).values()]

    def backward(self, tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        named, request = unpack(tensors, settings)
        plain = {name: torch_gate.as_plain(name, tensor) for name, tensor in named.items()}
        results = [*map(gradient_name, request.wanted)]
        for name in plain.keys() & results:  # A buffer to add to, which an operator may not change.
            plain[name] = copy_of(name, plain[name])
        gradients = self._layer.run_backward(plain, request.options, request.wanted)
        return [gradients[name] for name in results]

    def fake_forward(self, tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        named, request = unpack(tensors, settings)
        _check_without_data(self._layer, named, request)
        results = _results(self._layer, named, request.options, request.save)
        return [empty_result(result, named[self._layer.first]) for result in results.values()]

    def fake_backward(self, tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        named, request = unpack(tensors, settings)
        gradients = []
        for name in request.wanted:
            if gradient_name(name) in named:
                gradients.append(torch_gate.empty_like(named[gradient_name(name)]))
            else:
                gradients.append(empty_gradient(self._layer, name, named[name]))
        return gradients

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        tensors, *settings = inputs
        _keep(ctx, _Invocation(self._layer, torch_settings.decode(*settings)), tensors, output)

    def differentiate(self, ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        return _differentiate(ctx, grads[0], ctx.needs_input_grad[0]), None, None, None

    def map_forward(self, info: Any, in_dims: Sequence[Any], tensors: list[torch.Tensor], *settings: Any) -> Any:
        """A batch of tokens is just more tokens, unless they are grouped or their routing is saved."""
        named, request = unpack(tensors, settings)
        axes = {name: axis for name, axis in zip(named, in_dims[0], strict=True) if axis is not None}
        per_token = {name for name, declared in self._layer.inputs.items() if declared.is_per_token}
        if request.save or axes.keys() != per_token or named.keys() & self._layer.group_ends:
            return torch_rules.one_call_each(self._forward)(info, in_dims, tensors, *settings)
        batches = {name: named[name].movedim(axis, 0) for name, axis in axes.items()}
        named |= {name: batch.flatten(0, 1) for name, batch in batches.items()}
        (y,) = self._forward([*named.values()], *settings)
        return [y.unflatten(0, batches[self._layer.first].shape[:2])], [0]

    def forward_program(self, tensors: list[torch.Tensor], *settings: Any) -> Program:
        named, request = unpack([*map(torch_rules.estimate, tensors)], settings)
        return declared_program(self._layer.forward, named | {"options": request.options, "save": request.save}, True)

    def backward_program(self, tensors: list[torch.Tensor], *settings: Any) -> Program:
        named, request = unpack([*map(torch_rules.estimate, tensors)], settings)
        options = {"options": request.options, "wanted": request.wanted}
        return declared_program(self._layer.backward, named | options, True)


for _layer in LAYERS.values():
    Operators(_layer)
