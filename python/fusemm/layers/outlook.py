"""What a layer's forward pass says about its backward pass."""

from typing import TYPE_CHECKING

from ..engine.outlook import Described, Outlook
from ..program.steps import Program
from ..tensor_adapter.protocol import ArrayInfo, TensorAdapter

if TYPE_CHECKING:
    from .layer import Layer


class LayerOutlook(Outlook):
    """A pass that saves is followed by a backward pass, probably with a compact gradient and no buffer to add to."""

    def __init__(self, layer: "Layer") -> None:
        per_token = [name for name, declared in layer.inputs.items() if declared.is_per_token]
        super().__init__((*per_token, "out") if layer.first in per_token else ())
        self._layer = layer

    def following(
        self, described: Described, program: Program, adapter: TensorAdapter, tracked: frozenset[str]
    ) -> list[Program]:
        if not described["save"]:
            return []
        options = described["options"]
        trainable = [name for name in described if name in self._layer.trainable(options)]
        # No array says whether it needs a gradient in JAX, whose passes name them, or in a graph of torch's.
        trained = described.get("trained", tracked)
        wanted = tuple([name for name in trainable if name in trained] or trainable)
        arguments = {name: value for name, value in described.items() if name != "save"}
        for name in program.outputs:
            buffer = program.allocations[name]
            arguments["grad" if name == "y" else name] = ArrayInfo(buffer.dtype, buffer.shape, buffer.strides, None)
        try:
            return [self._layer.backward.declare(arguments | {"wanted": wanted}, adapter, True)]
        except ValueError:  # It is for the backward pass to refuse, if it ever comes.
            return []
