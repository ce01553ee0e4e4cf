"""Puts quantised weights into modules, and into and out of their `state_dict`.

A weight's own key holds the name of its format as bytes, so that no model without fusemm can mistake it for numbers.
Its `parts()` follow as `<key>.values`, `<key>.scales` and so on, or as `<key>.gate.values` and `<key>.up.values`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from .._typing import FormatName
from ..formats.format import PART_NAMES
from ..formats.tensor import QuantizedTensor
from ..layers.api import linear
from .mixins import Mixin, mix_in
from .precision import precision_of
from .quantized_weight import QuantizedWeight, are_stored_alike, operand

QUANT_METHOD = "fusemm"  # In the `quantization_config` of a saved model.

_WHOLE = ("",)
_HALVES = (".gate", ".up")
_PARTS = (*PART_NAMES, "group_size")


class HoldsQuantizedWeights(torch.nn.Module):
    """Saves, loads and moves a module's `QuantizedWeight`s."""

    def _quantized_weights(self) -> dict[str, QuantizedWeight]:
        return {name: weight for name, weight in self._parameters.items() if isinstance(weight, QuantizedWeight)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._quantized_weights().items():
            destination.update(_entries(prefix + name, weight.pieces))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *reports: Any) -> None:
        """Leaves one tensor under each weight's key, which torch then copies or assigns as it does any other."""
        is_copied = not metadata.get("assign_to_params_buffers", False)
        for name, weight in self._quantized_weights().items():
            key = prefix + name
            keys = part_keys(key, state)
            if not keys:
                continue
            given = QuantizedWeight(read_pieces(key, state), weight.dtype, weight.transposed)
            for part_key in keys:
                del state[part_key]
            state[key] = given
            if is_copied and given.shape == weight.shape and not are_stored_alike(given, weight):
                # Another format, or zero points that only one of them has: the arrays cannot be reused.
                set_quantized(self, name, given.to(weight.device, copy=True))
        super()._load_from_state_dict(state, prefix, metadata, *reports)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # torch converts a subclass by swapping it, which fails while `torch.compile` holds a weak reference to it.
        for name, weight in self._quantized_weights().items():
            self._parameters[name] = torch.nn.Parameter(weight.detach(), weight.requires_grad)
        return super()._apply(fn, recurse)


class QuantizedExperts(HoldsQuantizedWeights, Mixin):
    """One of transformers' modules of experts. Its own `forward` reaches fusemm through the config."""


class QuantizedLinear(HoldsQuantizedWeights, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is a `QuantizedWeight`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`input @ weight.T + bias`, reading the weight at its stored size."""
        weight = operand(self.weight)
        precision = precision_of(self)
        if not isinstance(weight, tuple):
            return linear(input, weight, bias=self.bias, precision=precision)
        y = torch.cat([linear(input, half, precision=precision) for half in weight], dim=-1)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        """What `print(model)` shows."""
        if not isinstance(self.weight, QuantizedWeight):
            return super().extra_repr()
        return f"{super().extra_repr()}, format={self.weight.pieces[0].format!r}"


def set_quantized(module: torch.nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Makes `weight` a parameter of a `Linear` or of a module of experts."""
    if type(module) is torch.nn.Linear:
        module.__class__ = QuantizedLinear
    elif not isinstance(module, QuantizedLinear):
        mix_in(module, QuantizedExperts)
    setattr(module, name, torch.nn.Parameter(weight, requires_grad=False))


def mark_for_saving(model: torch.nn.Module) -> None:
    """Has transformers' `save_pretrained` write the `state_dict` as it is, and say so in the config."""
    for module in model.modules():
        if hasattr(module, "save_pretrained") and hasattr(module, "config"):
            module._weight_conversions = []  # It would otherwise try to cut the experts apart again.
            module.config.quantization_config = {"quant_method": QUANT_METHOD}


def part_keys(key: str, available: Mapping[str, Any]) -> list[str]:
    """The keys of the parts of the weight at `key`. There are none if it is plain."""
    possible = (f"{key}{piece}.{part}" for piece in _WHOLE + _HALVES for part in _PARTS)
    return [name for name in possible if name in available]


def read_pieces(key: str, tensors: Mapping[str, torch.Tensor]) -> list[QuantizedTensor]:
    """The weight that a `state_dict` holds at `key`."""
    pieces = []
    for piece in _WHOLE if f"{key}.values" in tensors or f"{key}.scales" in tensors else _HALVES:
        for needed in (key, f"{key}{piece}.values", f"{key}{piece}.scales"):
            if needed not in tensors:
                raise ValueError(f"{needed} is missing")
        parts = {part: tensors.get(f"{key}{piece}.{part}") for part in _PARTS}
        group_size = parts.pop("group_size")
        try:
            format = cast(FormatName, bytes(tensors[key].tolist()).decode())
            size = None if group_size is None else int(group_size)
            pieces.append(QuantizedTensor.from_parts(format, **parts, group_size=size))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{key}: {error}") from error
    return pieces


def _entries(key: str, pieces: Sequence[QuantizedTensor]) -> dict[str, torch.Tensor]:
    entries = {key: torch.tensor(list(pieces[0].format.encode()), dtype=torch.uint8, device="cpu")}
    for label, piece in zip(_WHOLE if len(pieces) == 1 else _HALVES, pieces, strict=True):
        for part, array in piece.parts().items():
            entries[f"{key}{label}.{part}"] = array
    return entries
