"""Works out, from the headers alone, which stored tensors fill which parameter, and checks that they all fit."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as conversions

from ...formats.format import FORMATS, Shape
from ...formats.tensor import QuantizedTensor
from ..quantized_modules import part_keys, read_pieces
from . import layouts
from .files import Files, StoredWeight, stored_weights
from .layouts import Layout

_EXPERT_NUMBER = re.compile(r"\.(\d+)\.[^.]+\.weight$")


class Target(NamedTuple):
    """Where a stored weight goes."""

    parameter: str
    expert: int | None = None  # None if it is no single expert's.
    half: int = 0
    halves: int = 1  # 2 if the model joins gate and up, which are stored apart.
    obstacle: str | None = None  # A conversion of transformers' that quantised weights cannot follow.


class Names:
    """Follows a checkpoint's keys to the model's parameters, by transformers' own renamings and converters."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self.parameters: dict[str, torch.Tensor] = model.state_dict()
        self._prefix = model.base_model_prefix
        self._renamings = [entry for entry in transforms if isinstance(entry, conversions.WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, conversions.WeightConverter)]

    def target(self, key: str) -> Target | None:
        """None for a tensor that the model lacks."""
        rename = conversions.rename_source_key
        name, pattern = rename(key, self._renamings, self._converters, self._prefix, self.parameters)
        if name not in self.parameters:
            return Target(key) if key in self.parameters else None
        if pattern is None:
            return Target(name)

        converter = next(entry for entry in self._converters if pattern in entry.source_patterns)
        sources = converter.source_patterns
        target = Target(name, half=sources.index(pattern), halves=len(sources))
        row_axes = (-2, self.parameters[name].ndim - 2)
        number = _EXPERT_NUMBER.search(key)
        for operation in converter.operations:
            kind = type(operation)
            if kind is conversions.MergeModulelist and operation.dim == 0 and number:
                target = target._replace(expert=int(number[1]))
            elif kind is conversions.Concatenate and operation.dim in row_axes and len(sources) == 2:
                continue
            elif kind is conversions.Transpose and getattr(operation, "check_dims", False):
                continue  # It does nothing to a weight of the model's shape, and any other is refused below.
            else:
                target = target._replace(obstacle=kind.__name__)
        return target


@dataclass
class Source:
    """The stored tensors of one quantised parameter."""

    files: Files
    keys: list[str]

    @property
    def nbytes(self) -> int:
        """Their size in the files."""
        return sum(self.files.headers[key].nbytes for key in self.keys)

    def read(self, device: Any) -> list[QuantizedTensor]:
        """The weight, whole or as gate and up."""
        raise NotImplementedError


@dataclass
class SavedSource(Source):
    """As `save_pretrained` writes it. The first key is the weight's own."""

    def read(self, device: Any) -> list[QuantizedTensor]:
        return read_pieces(self.keys[0], {key: self.files.read(key, device) for key in self.keys})


@dataclass
class ShippedSource(Source):
    """As another tool writes it."""

    halves: list[list[tuple[StoredWeight, Layout]]]  # For each half its experts, or its one tensor.
    stored_shape: Shape  # Of each of those weights.
    experts: int | None  # None if they are not stored one by one.

    def read(self, device: Any) -> list[QuantizedTensor]:
        if self.experts is None:
            return [self._tensor(self._parts(*half[0], device)) for half in self.halves]
        block_rows = FORMATS[self._format].scale.block[0] or 1
        if self.stored_shape[-2] % block_rows:  # A block would straddle gate and up.
            return [self._stack([half], device) for half in self.halves]
        return [self._stack(self.halves, device)]

    @property
    def _format(self) -> Any:
        _, layout = self.halves[0][0]
        return layout.format

    def _stack(self, halves: list[list[tuple[StoredWeight, Layout]]], device: Any) -> QuantizedTensor:
        experts = len(halves[0])
        matrices = [self._parts(*half[expert], device) for expert in range(experts) for half in halves]
        return self._tensor(layouts.join(matrices, experts))

    def _tensor(self, parts: layouts.Parts) -> QuantizedTensor:
        return QuantizedTensor.from_parts(self._format, **parts)

    def _parts(self, weight: StoredWeight, layout: Layout, device: Any) -> layouts.Parts:
        tensors = {role: self.files.read(key, device) for role, key in weight.keys.items()}
        try:
            return layouts.without_default_zero_points(layout.parts(tensors, self.stored_shape))
        except layouts.WrongValues as error:
            raise ValueError(f"{weight.keys[error.role]} {error}") from None


def is_transposed(model: torch.nn.Module, parameter: str) -> bool:
    """Whether the model sees that weight as `(..., K, N)`."""
    module = model.get_submodule(parameter.rpartition(".")[0])
    return getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D"


def plan_saved(files: Files, names: Names) -> dict[str, Source]:
    """The quantised parameters of a checkpoint that fusemm saved."""
    sources: dict[str, Source] = {}
    for key in files.headers:
        parts = part_keys(key, files.headers)
        target = names.target(key) if parts else None
        if target:
            sources[target.parameter] = SavedSource(files, [key, *parts])
    return sources


def plan_shipped(files: Files, names: Names, model: torch.nn.Module, allowed: Sequence[Layout]) -> dict[str, Source]:
    """The quantised parameters of any other checkpoint."""
    by_parameter: dict[str, list[tuple[Target, StoredWeight]]] = defaultdict(list)
    for weight in stored_weights(files.headers, names.parameters):
        target = names.target(weight.name) if weight.keys else None
        if target and names.parameters[target.parameter].is_floating_point():
            by_parameter[target.parameter].append((target, weight))
            _check_bias(files, names, weight)
        elif list(weight.keys) == ["scales"] and any(isinstance(layout, layouts.AWQ) for layout in allowed):
            raise ValueError(f"fusemm cannot load {weight.keys['scales']}, by which AWQ scales an activation")

    sources: dict[str, Source] = {}
    for parameter, members in by_parameter.items():
        shape = tuple(names.parameters[parameter].shape)
        if any(weight.is_quantized for _, weight in members):
            sources[parameter] = _source(files, members, shape, is_transposed(model, parameter), allowed)
        elif members[0][0].expert is not None and not members[0][0].obstacle:
            _check_complete(members, shape[0])  # transformers would stack whichever experts there are.
    return sources


def _check_bias(files: Files, names: Names, weight: StoredWeight) -> None:
    """Some tools give every quantised layer a bias, which may be dropped only if it is zero."""
    key = weight.name.removesuffix("weight") + "bias"
    if weight.is_quantized and key in files.headers and not names.target(key) and files.read(key, "cpu").any():
        raise ValueError(f"{key} is not zero, and the model has no such bias")


def _source(
    files: Files, members: list[tuple[Target, StoredWeight]], shape: Shape, transposed: bool, allowed: Sequence[Layout]
) -> ShippedSource:
    target, first = next(member for member in members if member[1].is_quantized)
    if not allowed:
        raise ValueError(f"{first.name} is stored quantised, but no quantization_config says how")
    if target.obstacle:
        raise ValueError(f"fusemm cannot load {first.name} quantised: transformers applies {target.obstacle} to it")
    if len(shape) not in (2, 3):
        raise ValueError(f"fusemm cannot load {first.name} quantised: it is no matrix, but has shape {shape}")
    if transposed:
        # Only these say which way round they are, and with a square weight a wrong guess would raise nothing.
        if not first.keys.get("values", "_blocks").endswith(("_blocks", ".qweight")):
            raise ValueError(f"fusemm cannot load {first.name} quantised: the model keeps it transposed")
        shape = (*shape[:-2], shape[-1], shape[-2])

    experts = None if target.expert is None else shape[0]
    stack = shape[:-2] if experts is None else ()
    stored_shape = (*stack, shape[-2] // target.halves, shape[-1])
    first_layout = _layout_of(files, first, stored_shape, allowed)
    _check_complete(members, experts)
    placed = {}
    for place, weight in members:
        layout = _layout_of(files, weight, stored_shape, allowed) if weight.is_quantized else None
        if layout is None or _kind(layout) != _kind(first_layout):
            kinds = f"{first.name} is {_kind(first_layout)}, and {weight.name} is {_kind(layout)}"
            raise ValueError(f"the weights of {target.parameter} must have one format, but {kinds}")
        placed[place.half, place.expert] = (weight, layout)

    halves = [[placed[half, expert] for expert in _numbers(experts)] for half in range(target.halves)]
    keys = [key for _, weight in members for key in (*weight.keys.values(), *weight.unused)]
    return ShippedSource(files, keys, halves, stored_shape, experts)


def _numbers(experts: int | None) -> Sequence[int | None]:
    return [None] if experts is None else range(experts)


def _check_complete(members: list[tuple[Target, StoredWeight]], experts: int | None) -> None:
    """Each half of each expert must be there once."""
    target, _ = members[0]
    vacant = dict.fromkeys(itertools.product(range(target.halves), _numbers(experts)))  # An ordered set.
    for place, weight in members:
        if (place.half, place.expert) not in vacant:
            raise ValueError(f"{weight.name} is one weight too many for {target.parameter}")
        del vacant[place.half, place.expert]
    if vacant:
        raise ValueError(f"the checkpoint lacks {_missing_name(members, target, *next(iter(vacant)))}")


def _missing_name(members: list[tuple[Target, StoredWeight]], target: Target, half: int, expert: int | None) -> str:
    for place, weight in members:
        number = _EXPERT_NUMBER.search(weight.name)
        if place.half == half and number:
            return f"{weight.name[: number.start(1)]}{expert}{weight.name[number.end(1) :]}"
    return f"the {('first', 'second')[half]} half of {target.parameter}"


def _kind(layout: Layout | None) -> str:
    """What the matrices of one stack must share."""
    if layout is None:
        return "not quantised"
    if isinstance(layout, layouts.Int4):
        return f"{layout.format} with group_size={layout.group_size or -1}"
    return layout.format


def _layout_of(files: Files, weight: StoredWeight, shape: Shape, allowed: Sequence[Layout]) -> Layout:
    """The first layout that the tensors fit. If there is none, the error is that of the closest."""
    closest: list[str] = []
    for layout in allowed:
        misfits = _misfits(files, weight, layout, shape)
        if not misfits:
            return layout
        if not closest or len(misfits) < len(closest):
            closest = misfits
    raise ValueError("; ".join(closest))


def _misfits(files: Files, weight: StoredWeight, layout: Layout, shape: Shape) -> list[str]:
    expected = layout.expected(shape)
    misfits = [f"{key} has no place in {layout.format}" for role, key in weight.keys.items() if role not in expected]
    if shape[-1] % FORMATS[layout.format].values_per_element:
        misfits.append(f"{weight.name} must have an even K for {layout.format}, and has shape {shape}")
    for role, wanted in expected.items():
        key = weight.keys.get(role)
        if key is None:
            if wanted.required:
                misfits.append(f"the checkpoint lacks {_spelling(weight, role, layout)}")
            continue
        header = files.headers[key]
        if header.dtype not in wanted.dtypes:
            misfits.append(f"{key} has dtype {header.dtype}, and must be {' or '.join(wanted.dtypes)}")
        if header.shape not in wanted.shapes:
            misfits.append(f"{key} has shape {header.shape}, and must be {wanted.shapes[0]} for {_kind(layout)}")
    return misfits


def _spelling(weight: StoredWeight, role: str, layout: Layout) -> str:
    """A missing tensor, with the key that it most likely had."""
    if not weight.name.endswith(".weight"):
        return f"the {role} of {weight.name}"
    usual = {
        "scales": "weight_scale_inv or weight_scale" if layout.format == "fp8_block" else "weight_scale",
        "zero_points": "weight_zero_point",
        "multiplier": "weight_scale_2",
        "divisor": "weight_global_scale",
    }
    if isinstance(layout, layouts.GPTQ | layouts.AWQ):
        usual = {"values": "qweight", "scales": "scales", "zero_points": "qzeros"}
    return weight.name.removesuffix("weight") + usual.get(role, "weight or weight_packed")
