"""One pass of a layer over JAX arrays, as a value that a primitive can hold."""

from typing import NamedTuple

import jax

from ..backends.xla.primitives import Arrays, as_rows
from .activation import is_gated
from .layer import Layer, Options, Shape, gradient_name
from .sharding import EXPERTS, input_axes


def per_token_inputs(layer: Layer) -> list[str]:
    """The names of those with a row for each token."""
    return [name for name, declared in layer.inputs.items() if declared.is_per_token]


class JaxPass(NamedTuple):
    """A forward pass, or with `wanted` a backward one.

    Attributes:
        layer: The layer.
        options: The call's options.
        inputs: The names of the arrays that the call was given, the parts of quantised weights among them.
        save: Whether a forward pass also returns what the backward pass needs.
        trained: The inputs whose gradients will then be wanted. It only says which kernels to compile early.
        wanted: The inputs whose gradients a backward pass returns.
        portable: Whether what is saved means the same however it is sharded. XLA may share the two passes out
            differently, so rows that a device sorted by expert are of no use. The backward pass makes what is missing.
        on_explicit_mesh: Whether a forward pass has yet to be shared out by its inputs' types.
    """

    layer: Layer
    options: Options
    inputs: tuple[str, ...]
    save: bool = False
    trained: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    portable: bool = False
    on_explicit_mesh: bool = False

    def __repr__(self) -> str:
        return f"{self.layer.name}.{'backward' if self.wanted else 'forward'}"

    @property
    def only_gives_result(self) -> bool:
        """Whether it is a forward pass that saves nothing."""
        return not (self.save or self.wanted)

    def run(self, arrays: Arrays) -> Arrays:
        """On one device. The backward pass takes the inputs, what was saved, and "grad".

        Tokens may have several axes. They are merged only here, since each may be sharded.
        """
        token_shape = arrays[self.layer.first].shape[:-1]
        per_token = ["y", "grad", *per_token_inputs(self.layer), *map(gradient_name, per_token_inputs(self.layer))]
        rows = {name: as_rows(array) if name in per_token else array for name, array in arrays.items()}
        results = self._backward(rows) if self.wanted else self._forward(rows, token_shape)
        return {name: x.reshape(*token_shape, x.shape[1]) if name in per_token else x for name, x in results.items()}

    def _forward(self, arrays: Arrays, token_shape: Shape) -> Arrays:
        keeps_pre = self.save and not (self.portable and self._has_experts(arrays))
        results = self.layer.run_forward(arrays | {"trained": self.trained}, self.options, keeps_pre)
        if not self.portable:
            return results
        return {"y": results["y"]} | ({"pre": self._by_half(results["pre"], token_shape)} if "pre" in results else {})

    def _backward(self, arrays: Arrays) -> Arrays:
        saved = self._saved_again(arrays) if self.portable else {}
        gradients = self.layer.run_backward(arrays | saved, self.options, self.wanted)
        return {name: gradients[name] for name in map(gradient_name, self.wanted)}

    def _has_experts(self, arrays: Arrays) -> bool:
        shapes = {name: array.shape for name, array in arrays.items()}
        return EXPERTS in input_axes(self.layer, self.layer.weights[0], shapes, self.options)

    def _by_half(self, pre: jax.Array, token_shape: Shape) -> jax.Array:
        """With an axis for gate and up if they lie apart, since a device may hold the same range of each."""
        halves = 2 if is_gated(self.options.activation) and self.options.gate_layout == "halves" else 1
        return pre.reshape(*token_shape, halves, pre.shape[1] // halves)

    def _saved_again(self, arrays: Arrays) -> Arrays:
        """XLA drops the launches whose results are not used."""
        saved = self.layer.run_forward({name: arrays[name] for name in self.inputs}, self.options, save=True)
        del saved["y"]
        if "pre" in arrays:
            saved["pre"] = arrays["pre"].reshape(saved["pre"].shape)
        return saved
