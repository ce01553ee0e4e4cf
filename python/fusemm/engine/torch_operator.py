"""`fusemm::run`: any `Operation` as a `torch.library` operator, for calls that torch's dispatcher has to see.

The operator changes none of its arguments. An output that the caller gave is copied, written and returned, and the
result is then copied back by torch itself. So every mode, subclass and transform sees the write as one of its own.
"""

import importlib
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..formats.dtypes import dtype_name
from ..program.steps import FusedStep, Program
from ..tensor_adapter import torch_gate
from ..tensor_adapter.protocol import ArrayInfo, Device, adapter_named
from ..tensor_adapter.torch_adapter import torch_dtype
from . import torch_rules, torch_settings
from .arguments import Placement, abstracted, describe
from .registry import MAX_PROGRAMS, operations
from .torch_routes import NO_GRADIENT, undifferentiable

if TYPE_CHECKING:
    from .operation import Operation


class Request(NamedTuple):
    """All of a call but its tensors."""

    operation: str
    allocating: bool
    tensor_names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[str, ...]  # What the operator returns. Those among `tensor_names` are written.


def _operation_named(name: str) -> "Operation":
    if name not in operations and name.startswith("fusemm."):  # The graph was saved by another process.
        importlib.import_module(name.partition(":")[0])
    if name not in operations:
        raise RuntimeError("this graph calls a fusion or kernel that only the process which traced it knows")
    return operations[name]


def declared_program(operation: "Operation", described: Mapping[str, Any], allocating: bool) -> Program:
    """The program for described torch tensors, remembered since a definition takes a millisecond."""
    typed: Any = tuple((name, type(value), value) for name, value in described.items())
    try:
        hash(typed)
    except TypeError:
        return operation.declare(described, adapter_named("torch"), allocating)
    return _remembered_program(operation, typed, allocating)


@lru_cache(MAX_PROGRAMS)
def _remembered_program(
    operation: "Operation", typed: Sequence[tuple[str, type, Hashable]], allocating: bool
) -> Program:
    return operation.declare({name: value for name, _, value in typed}, adapter_named("torch"), allocating)


def _result_names(program: Program) -> tuple[str, ...]:
    """A program that writes only through pointers returns those, or a graph would drop it as unused."""
    return tuple(program.outputs or _pointer_arrays(program))


def _pointer_arrays(program: Program) -> list[str]:
    steps = [step for step in program.steps if isinstance(step, FusedStep)]
    return sorted({view.buffer for step in steps for view in step.views.values() if view.indirect})


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, also for the narrow types that torch cannot copy."""
    if target.element_size() == 1 and target.is_floating_point():
        target.view(torch.uint8).copy_(source.view(torch.uint8))
        return target
    return target.copy_(source)


def copy_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, for an operator's implementation to write."""
    torch_gate.check(name, tensor)
    return copy_into(torch_gate.empty_like(tensor), tensor)


def _run(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    request: Request = torch_settings.decode(*settings)
    arguments = dict(request.options)
    for name, tensor in zip(request.tensor_names, tensors, strict=True):
        plain = torch_gate.as_plain(name, tensor)
        arguments[name] = copy_of(name, plain) if name in request.results else plain
    runner = _operation_named(request.operation).runner(arguments, request.allocating, False)
    found = arguments | runner(arguments, None)
    return [found[name] for name in request.results]


def _fake_run(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    request: Request = torch_settings.decode(*settings)
    given = dict(zip(request.tensor_names, tensors, strict=True))
    described, _ = describe(dict(request.options) | given)
    program = declared_program(_operation_named(request.operation), described, request.allocating)
    results = []
    for name in request.results:
        if name in given:
            results.append(torch_gate.empty_like(given[name]))
        else:
            buffer = program.allocations[name]
            results.append(tensors[0].new_empty_strided(buffer.shape, buffer.strides, dtype=torch_dtype(buffer.dtype)))
    return results


def _program_of(tensors: list[torch.Tensor], *settings: Any) -> Program:
    request: Request = torch_settings.decode(*settings)
    described = {name: abstracted(value) for name, value in request.options}
    described |= dict(zip(request.tensor_names, map(torch_rules.estimate, tensors), strict=True))
    return declared_program(_operation_named(request.operation), described, request.allocating)


torch_rules.define_undifferentiable("run", _run, _fake_run, NO_GRADIENT)
torch_rules.count_flops(torch.ops.fusemm.run, _program_of)


def has_tensors(arguments: Mapping[str, Any]) -> bool:
    """Whether any argument is a torch tensor."""
    return any(isinstance(value, torch.Tensor) for value in arguments.values())


def _call(
    operation: str, arguments: Mapping[str, Any], allocating: bool, results: tuple[str, ...], has_derivative: bool
) -> dict[str, Any]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    options = tuple((name, value) for name, value in arguments.items() if name not in tensors and value is not None)
    settings = torch_settings.encode(Request(operation, allocating, tuple(tensors), options, results))

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        return torch_rules.call(torch.ops.fusemm.run, dict(zip(tensors, given, strict=True)), *settings)

    if has_derivative and torch_gate.is_transformed():
        found: Sequence[torch.Tensor] = undifferentiable(run, [*tensors.values()], NO_GRADIENT)
    else:
        found = run(*[tensor.detach() for tensor in tensors.values()])
    outputs = dict(zip(results, found, strict=True))
    for name in results:
        if name in tensors:
            # A direct launch also writes past autograd, even into a parameter.
            with nullcontext() if torch_gate.is_transformed() else torch.no_grad():
                outputs[name] = copy_into(tensors[name], outputs[name])
    return outputs


class DispatchedRunner:
    """Runs a call through the operator."""

    def __init__(
        self, operation: "Operation", described: Mapping[str, Any], placement: Placement, allocating: bool
    ) -> None:
        assert placement.device
        self.program = declared_program(operation, described, allocating)
        self.device = placement.device
        self._operation = operation
        self._allocating = allocating

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        arguments = dict(arguments)
        results = _result_names(self.program)
        for name in self.program.given:
            if arguments[name]._is_zerotensor():
                if name in results:
                    raise ValueError(f"{name} is a ZeroTensor, which cannot be written")
                arguments[name] = torch_gate.empty_like(arguments[name]).zero_()  # torch's own would have no strides.
        with self._on_stream(stream, arguments):
            found = _call(self._operation.name, arguments, self._allocating, results, self._operation.has_derivative)
        return {name: found[name] for name in self.program.outputs}

    def _on_stream(self, stream: int | None, arguments: Mapping[str, Any]) -> Any:
        adapter = adapter_named("torch")
        if stream is None or self.device.type != "cuda" or stream == adapter.current_stream(self.device):
            return nullcontext()
        plain = [arguments[name] for name in self.program.given if torch_gate.is_plain(arguments[name])]
        return adapter.scope(self.device, stream, plain)


def call_in_graph(operation: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What torch.compile traces. A definition needs true sizes, so the graph is specialised to them."""
    layouts = []
    options = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            torch_gate.check(name, value)
            layouts.append((name, value.dtype, _fixed(value.shape), _fixed(value.stride()), value.device.type))
        else:
            options.append((name, value))
    settings, integers, numbers = torch_settings.encode(tuple(options))
    results = _traced_result_names(operation, tuple(layouts), settings, _fixed(integers), len(numbers))
    return _call(operation, arguments, True, tuple(results.split(",")), False)


def _fixed(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([operator.index(size) for size in sizes])


@torch.compiler.assume_constant_result
def _traced_result_names(
    operation: str, layouts: Sequence[Any], settings: str, integers: Sequence[int], number_count: int
) -> str:
    """As one string, since torch.compile stumbles over the members of a constant tuple."""
    options = torch_settings.decode(settings, integers, [1.0] * number_count)  # No name depends on a float.
    described = {name: abstracted(value) for name, value in options}
    for name, dtype, shape, strides, device_type in layouts:
        described[name] = ArrayInfo(dtype_name(dtype) or str(dtype), shape, strides, Device(device_type))
    return ",".join(_result_names(declared_program(operations[operation], described, True)))


@torch.compiler.disable
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which torch.compile does not look into."""
    return function(*arguments)
