"""What all our operators share. Each takes a list of tensors and then settings, and returns a list of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..formats.dtypes import dtype_name
from ..program.steps import FusedStep, Program
from ..tensor_adapter import torch_gate
from ..tensor_adapter.protocol import ArrayInfo, Device
from . import torch_settings
from .arguments import Placement
from .torch_routes import SECOND_ORDER, undifferentiable

Operator = Callable[..., list[torch.Tensor]]


def define(name: str, run: Operator, fake: Operator, tags: Sequence[torch.Tag] = ()) -> torch.library.CustomOpDef:
    """Registers `fusemm::<name>`, which changes none of its arguments."""
    schema = f"(Tensor[] tensors, {torch_settings.SCHEMA}) -> Tensor[]"
    defined = torch.library.custom_op(f"fusemm::{name}", run, mutates_args=(), schema=schema, tags=tags)
    defined.register_fake(fake)
    return defined


def define_undifferentiable(
    name: str, run: Operator, fake: Operator, reason: str, tags: Sequence[torch.Tag] = ()
) -> None:
    """As `define`. A gradient through the operator raises with `reason`, and `vmap` calls it once for each element."""

    def refuse(ctx: Any, grads: Any) -> Any:
        raise NotImplementedError(reason)

    defined = define(name, run, fake, tags)
    defined.register_autograd(refuse)
    defined.register_vmap(one_call_each(getattr(torch.ops.fusemm, name)))


def call(operator: Operator, tensors: Mapping[str, torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    """Calls an operator on named tensors. A subclass that turns it down is reported under its argument's name."""
    if torch.compiler.is_compiling():
        return operator([*tensors.values()], *settings)
    _introduce_to_flop_counters(operator)
    try:
        return operator([*tensors.values()], *settings)
    except (NotImplementedError, TypeError) as error:
        for name, tensor in tensors.items():
            if not torch_gate.is_plain_type(type(tensor)):
                raise TypeError(f"{name} is a {type(tensor).__name__}, which cannot run {operator}: {error}") from error
        raise


def call_backward(operator: Operator, tensors: Mapping[str, torch.Tensor], *settings: Any) -> Sequence[torch.Tensor]:
    """As `call`, for a backward pass. Differentiating its results raises, under `torch.func` too."""
    torch_gate.check_tensors(tensors)

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        return call(operator, dict(zip(tensors, given, strict=True)), *settings)

    if torch_gate.is_transformed():
        return undifferentiable(run, [*tensors.values()], SECOND_ORDER)
    return run(*tensors.values())


def check_one_device(tensors: Mapping[str, torch.Tensor]) -> None:
    """For a fake implementation. A stray meta tensor sends a call there, where it would pass for a valid one."""
    placement = Placement()
    for name, tensor in tensors.items():
        placement.add(name, None, Device(tensor.device.type, tensor.device.index))


def one_call_each(operator: Operator) -> Callable[..., Any]:
    """The `vmap` rule that holds for any operator."""

    def rule(info: Any, in_dims: Sequence[Any], tensors: list[torch.Tensor], *settings: Any) -> Any:
        calls = []
        for index in range(max(info.batch_size, 1)):
            elements = [_element(tensor, axis, index) for tensor, axis in zip(tensors, in_dims[0], strict=True)]
            calls.append(operator(elements, *settings))
        stacked = [_stack(results)[: info.batch_size] for results in zip(*calls, strict=True)]
        return stacked, [0] * len(stacked)

    return rule


def _element(tensor: torch.Tensor, axis: int | None, index: int) -> torch.Tensor:
    if axis is None:
        return tensor
    if tensor.shape[axis] == 0:  # An empty batch still needs one call, to learn the shapes of its results.
        return tensor.new_zeros(tensor.movedim(axis, 0).shape[1:])
    return tensor.select(axis, index)


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each element keeps the order of its axes in memory, so that another fusion can take it."""
    first = tensors[0]
    if first.element_size() == 1 and first.is_floating_point():
        return _stack([tensor.view(torch.uint8) for tensor in tensors]).view(first.dtype)
    outermost_first = sorted(range(first.ndim), key=first.stride, reverse=True)
    stacked = torch.stack([tensor.permute(outermost_first) for tensor in tensors])
    return stacked.permute(0, *(1 + outermost_first.index(axis) for axis in range(first.ndim)))


def estimate(tensor: torch.Tensor) -> ArrayInfo:
    """Describes a tensor whose sizes may be symbols by the sizes of its example, without tying the graph to those."""

    def example(size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint or 0

    dtype = dtype_name(tensor.dtype) or str(tensor.dtype)
    device = Device(tensor.device.type, tensor.device.index)
    return ArrayInfo(dtype, tuple(map(example, tensor.shape)), tuple(map(example, tensor.stride())), device)


def count_flops(operator: Any, program_of: Callable[..., Program]) -> None:
    """Lets `FlopCounterMode` count the products in the program that `program_of` finds for the operator's arguments."""

    @flop_counter.register_flop_formula(operator, get_raw=True)
    def formula(*arguments: Any, out_val: Any = None) -> int:
        steps = program_of(*arguments).steps
        return sum(_flops(step) for step in steps if isinstance(step, FusedStep) and step.a)


def _flops(step: FusedStep) -> int:
    problem = step.problem
    batches = problem.groups if problem.kind == "dense" else 1  # Ragged groups share one axis between them.
    return 2 * batches * problem.rows * step.product_columns * problem.depth


def _introduce_to_flop_counters(operator: Operator) -> None:
    """A counter copies torch's formulas when it is made, which may be before the first call has loaded ours."""
    if operator not in flop_counter.flop_registry:  # It multiplies no matrices.
        return
    for mode in _get_current_dispatch_mode_stack():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, flop_counter.FlopCounterMode):
            counter.flop_registry.setdefault(operator, flop_counter.flop_registry[operator])
