"""Finds out whether a module computes `down(activation(gate(x)) * up(x))`, by tracing its `forward`."""

import copy
import operator
from typing import Any, NamedTuple

import torch
import torch.fx
from torch.fx import Node

from .._typing import ActivationName
from . import activations


class GatedMLP(NamedTuple):
    """The names of the children that play each role."""

    gate: str
    up: str  # The same as `gate`, if one projection gives both halves.
    down: str
    activation: ActivationName
    activation_module: str | None  # None if `forward` calls a function.

    @property
    def projections(self) -> tuple[str, ...]:
        """Each once."""
        return (self.gate, self.down) if self.gate == self.up else (self.gate, self.up, self.down)


class LeftAlone(Exception):
    """Says why fusemm cannot take a module over."""


_SOMETHING_ELSE = "it computes something other than down(activation(gate(x)) * up(x))"


class _Tracer(torch.fx.Tracer):
    proxy_buffer_attributes = True  # So that a write into a buffer is recorded, and not carried out.

    def __init__(self) -> None:
        super().__init__(autowrap_modules=())

    def call_module(self, module: torch.nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Records the call of a child, and runs neither the child nor its hooks."""
        return self.create_proxy("call_module", self.path_of_module(module), args, kwargs)


def trace_gated_mlp(module: torch.nn.Module) -> GatedMLP:
    """What the module computes, in training and in evaluation alike. Raises `LeftAlone` if it is no gated MLP."""
    in_training = _match(module, _trace(module, training=True))
    if _match(module, _trace(module, training=False)) != in_training:
        raise LeftAlone("it computes something else in training")
    return in_training


def _trace(module: torch.nn.Module, training: bool) -> torch.fx.Graph:
    stand_in = copy.copy(module)  # Keeps whatever `forward` assigns away from the model.
    stand_in.training = training
    # Lists and dictionaries too, since a `forward` may log into one.
    containers = {name: value.copy() for name, value in vars(stand_in).items() if type(value) in (list, dict)}
    vars(stand_in).update(containers)
    before = _attributes(stand_in)
    try:
        graph = _Tracer().trace(stand_in)
    except Exception as error:  # A `forward` may do anything with a symbolic input, such as branch on it.
        raise LeftAlone(f"its forward cannot be traced ({type(error).__name__})") from error
    if _attributes(stand_in) != before:
        raise LeftAlone("its forward changes the module")
    return graph


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Enough to tell that one was assigned or added to."""
    return {name: (id(value), len(value) if type(value) in (list, dict) else 0) for name, value in vars(module).items()}


def _match(module: torch.nn.Module, graph: torch.fx.Graph) -> GatedMLP:
    """Walks back from the result. Every node must be met on the way: any other may have changed a tensor in place."""
    nodes = list(graph.nodes)
    x = nodes[0]
    output = nodes[-1]
    down = output.args[0]
    product = _input_of_child(down)
    if not _calls(product, operator.mul, torch.mul, "mul") or len(product.args) != 2 or product.kwargs:
        raise LeftAlone(_SOMETHING_ELSE)

    activated, up = product.args
    if _is_projection_of(activated, x):
        activated, up = up, activated
    if not _has_one_input(activated) or not _is_projection_of(up, x):
        raise LeftAlone(_SOMETHING_ELSE)
    gate = activated.args[0]
    if not _is_projection_of(gate, x):
        raise LeftAlone(_SOMETHING_ELSE)
    met = {x, output, down, product, activated, gate, up}

    if gate.op == up.op == "call_module" and gate.target != up.target:
        gate_name = gate.target
        up_name = up.target
    elif _calls(gate, operator.getitem) and gate.args[1] == 0 and up.args == (gate.args[0], 1):
        halves = gate.args[0]
        gate_name = up_name = halves.args[0].target
        met |= {halves, halves.args[0]}
    else:
        raise LeftAlone(_SOMETHING_ELSE)
    if met != set(nodes) or x.op != "placeholder":
        raise LeftAlone(_SOMETHING_ELSE)

    activation_module = activated.target if activated.op == "call_module" else None
    if activation_module is None:
        names = activations.of_function(activated.target, activated.kwargs)
    else:
        names = activations.of_module(module.get_submodule(activation_module))
    if names.gated is None:
        raise LeftAlone("fusemm has no such activation")
    found = GatedMLP(gate_name, up_name, down.target, names.gated, activation_module)
    if any("." in name for name in (*found.projections, activation_module or "")):
        raise LeftAlone("its parts are not its own children")
    return found


def _calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def _has_one_input(node: Any) -> bool:
    return isinstance(node, Node) and len(node.args) == 1 and node.all_input_nodes == [node.args[0]]


def _is_child_call(node: Any) -> bool:
    return _has_one_input(node) and node.op == "call_module" and not node.kwargs


def _input_of_child(node: Any) -> Any:
    if not _is_child_call(node):
        raise LeftAlone(_SOMETHING_ELSE)
    return node.args[0]


def _is_projection_of(node: Any, x: Node) -> bool:
    """Whether it is a child's result for `x`, or one half of that along the last axis."""
    if _calls(node, operator.getitem) and _calls(node.args[0], torch.chunk, "chunk"):
        chunk = node.args[0]
        arguments = dict(zip(("input", "chunks", "dim"), chunk.args, strict=False)) | dict(chunk.kwargs)
        if not chunk.args or arguments.get("chunks") != 2 or arguments.get("dim") != -1:
            return False
        node = chunk.args[0]
    return _is_child_call(node) and node.args[0] is x
