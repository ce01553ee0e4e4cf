"""Finds out whether a module computes `down(f(gate(x), up(x)))`, element by element, by tracing its `forward`."""

import operator
from typing import Any, NamedTuple, cast

import torch
import torch.fx
from torch.fx import Node

from .._typing import ActivationName, GateLayout
from . import activations, symbolic, tracing
from .mixins import own_class
from .tracing import LeftAlone


class Roles(NamedTuple):
    """The names of the children that play each role in a gated MLP, and what it computes between them."""

    gate: str
    up: str  # The same as `gate`, if one projection gives both halves.
    down: str
    activation: ActivationName  # Or a formula.
    gate_layout: GateLayout = "halves"
    settings: tuple[Any, ...] = ()  # Those of the module and its other children, which the trace took for constant.

    @property
    def projections(self) -> tuple[str, ...]:
        """Each once."""
        return (self.gate, self.down) if self.gate == self.up else (self.gate, self.up, self.down)


_SOMETHING_ELSE = "it computes something other than down(f(gate(x), up(x)))"


class _Tracer(torch.fx.Tracer):
    proxy_buffer_attributes = True  # So that a write into a buffer is recorded, and not carried out.

    def __init__(self) -> None:
        super().__init__(autowrap_modules=())

    def call_module(self, module: torch.nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Records the call of a child, and runs neither the child nor its hooks."""
        return self.create_proxy("call_module", self.path_of_module(module), args, kwargs)


def trace_gated_mlp(module: torch.nn.Module) -> Roles:
    """What the module computes, in training and in evaluation alike. Raises `LeftAlone` if it is no gated MLP."""
    roles = tracing.in_both_modes(module, _trace)
    if any("." in name for name in roles.projections):
        raise LeftAlone("its parts are not its own children")
    return roles._replace(settings=tracing.settings(module, skipped=roles.projections))


def _trace(stand_in: torch.nn.Module) -> Roles:
    stand_in.__class__ = own_class(stand_in)  # If it was patched before, its own `forward` is the one to trace.
    try:
        graph = _Tracer().trace(stand_in)
    except Exception as error:  # A `forward` may do anything with a symbolic input, such as branch on it.
        raise LeftAlone(f"its forward cannot be traced ({type(error).__name__})") from error
    x, *steps, output = graph.nodes
    down = output.args[0]
    projections = [node for node in steps if _is_child_call(node) and node.args[0] is x]
    if x.op != "placeholder" or not _is_child_call(down) or len(projections) not in (1, 2):
        raise LeftAlone(_SOMETHING_ELSE)
    if set(x.users) != set(projections) or len({node.target for node in (*projections, down)}) <= len(projections):
        raise LeftAlone(_SOMETHING_ELSE)
    between = [node for node in steps if node not in (*projections, down)]
    return _by_name(stand_in, projections, between, down) or _as_formula(stand_in, projections, between, down)


def _by_name(module: torch.nn.Module, projections: list[Node], between: list[Node], down: Node) -> Roles | None:
    """If it is `activation(gate) * up` with one of our activations, and nothing else."""
    product = down.args[0]
    if not _calls(product, operator.mul, torch.mul, "mul") or len(product.args) != 2 or product.kwargs:
        return None
    for activated, up in (product.args, reversed(product.args)):
        if not _has_one_input(activated):
            continue
        gate = activated.args[0]
        name = _gated_name(module, activated)
        if name and {gate, up} == set(projections) and gate is not up and set(between) == {activated, product}:
            return Roles(gate.target, up.target, down.target, name)
        halves = _halves_of(projections[0], gate, up)
        if name and halves and len(projections) == 1 and set(between) == {halves, gate, up, activated, product}:
            return Roles(projections[0].target, projections[0].target, down.target, name)
    return None


def _gated_name(module: torch.nn.Module, node: Node) -> ActivationName | None:
    if node.op != "call_module":
        return activations.of_function(node.target, node.kwargs).gated
    child = module.get_submodule(node.target)
    if tracing.is_intercepted(child):
        raise LeftAlone(f"its {node.target} has hooks or another forward")
    return activations.of_module(child).gated


def _halves_of(projection: Node, first: Any, second: Any) -> Node | None:
    """The call that cuts the projection's result into these two, along the last axis."""
    if not _calls(first, operator.getitem) or not _calls(second, operator.getitem):
        return None
    chunk = first.args[0]
    if not _calls(chunk, torch.chunk, "chunk") or first.args != (chunk, 0) or second.args != (chunk, 1):
        return None
    arguments = dict(zip(("input", "chunks", "dim"), chunk.args, strict=False)) | dict(chunk.kwargs)
    return chunk if arguments == {"input": projection, "chunks": 2, "dim": -1} else None


def _as_formula(module: torch.nn.Module, projections: list[Node], between: list[Node], down: Node) -> Roles:
    """Runs all that lies between the projections on symbolic elements."""
    first, last = projections[0], projections[-1]
    whole = symbolic.Projected(getattr(module.get_submodule(first.target), "out_features", 0))
    results: dict[Node, Any] = {first: whole}
    if first is not last:
        results = dict(zip(projections, map(symbolic.Element, whole.sides), strict=True))
    if any(node.op == "get_attr" or down in node.all_input_nodes for node in between):
        raise LeftAlone(_SOMETHING_ELSE)
    if first is last and not any(_calls(node, operator.getitem) for node in between):  # It has no gate.
        raise LeftAlone(_SOMETHING_ELSE)
    tracing.seal(module)
    try:
        for node in between:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), results.__getitem__)
            results[node] = _callee(module, node)(*args, **kwargs)
        formula = symbolic.spelled(results[down.args[0]], whole.sides)
    except Exception as error:  # As above.
        raise LeftAlone(f"its activation cannot be made a formula ({error})") from error
    return Roles(first.target, last.target, down.target, cast(ActivationName, formula), whole.layout or "halves")


def _callee(module: torch.nn.Module, node: Node) -> Any:
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)
    return module.get_submodule(node.target) if node.op == "call_module" else node.target


def _calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def _has_one_input(node: Any) -> bool:
    return isinstance(node, Node) and len(node.args) == 1 and node.all_input_nodes == [node.args[0]]


def _is_child_call(node: Any) -> bool:
    return _has_one_input(node) and node.op == "call_module" and not node.kwargs
