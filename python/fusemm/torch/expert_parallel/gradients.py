"""Sums the gradients of a rank's parameters over the chunks of a backward pass."""

from collections.abc import Mapping

import torch

from ...layers import torch_ops
from ...layers.experts import MOE
from ...layers.layer import gradient_name
from ...layers.torch_ops import Tensors


class ParameterGradients:
    """Those of weights, biases and adapters. Sums are in float32, and one chunk alone needs none."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], wanted: tuple[str, ...], chunks: int) -> None:
        self.wanted = tuple(name for name in wanted if not MOE.inputs[name].is_per_token)
        self._tensors = tensors
        self._is_summed = chunks > 1
        self._totals: Tensors = {}

    def buffers(self) -> Tensors:
        """Those that the next chunk's kernels add to, besides the caller's own."""
        for name in self.wanted:
            key = gradient_name(name)
            if self._is_summed and name in MOE.weights and key not in self._tensors and key not in self._totals:
                self._totals[key] = torch_ops.empty_gradient(MOE, name, self._tensors[name], torch.float32).zero_()
        return {key: self._totals[key] for key in map(gradient_name, MOE.weights) if key in self._totals}

    def add(self, gradients: Tensors) -> None:
        """Takes in one chunk's."""
        for name in self.wanted:
            key = gradient_name(name)
            if name in MOE.weights or key not in self._totals:
                self._totals[key] = gradients[key]
            else:
                self._totals[key] = self._totals[key].float() + gradients[key]

    def totals(self) -> Tensors:
        """In the dtypes of the inputs, or in the caller's buffers."""
        dtypes = {gradient_name(name): self._tensors[name].dtype for name in self.wanted}
        return {key: total if key in self._tensors else total.to(dtypes[key]) for key, total in self._totals.items()}
