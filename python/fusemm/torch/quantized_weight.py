"""A tensor that stands in a model where a 16-bit weight was, and holds only the quantised arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..formats.format import Encoding
from ..formats.tensor import QuantizedTensor
from ..quantization import dequantize

aten = torch.ops.aten

_Context = tuple[tuple[tuple[Encoding, tuple[str, ...]], ...], torch.dtype, bool]


class QuantizedWeight(torch.Tensor):
    """A frozen parameter with the shape and dtype that the model expects.

    Moving it moves its arrays, and casting it changes only the dtype that it reports. An operation that knows nothing
    of it gets a dequantised copy, and one that would write into it is refused.

    Attributes:
        pieces: One `QuantizedTensor`, or gate and up as two. They are `(..., N, K)`, however the model sees them.
        transposed: Whether the model sees the last two axes swapped.
    """

    pieces: tuple[QuantizedTensor, ...]
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, pieces: Sequence[QuantizedTensor], dtype: torch.dtype, transposed: bool = False) -> Any:
        *stack, _, depth = pieces[0].shape
        rows = sum(piece.shape[-2] for piece in pieces)
        shape = (*stack, depth, rows) if transposed else (*stack, rows, depth)
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=pieces[0].device)

    def __init__(self, pieces: Sequence[QuantizedTensor], dtype: torch.dtype, transposed: bool = False) -> None:
        self.transposed = transposed
        self._hold(pieces)

    def _hold(self, pieces: Sequence[QuantizedTensor]) -> None:
        self.pieces = tuple(pieces)
        # torch finds the arrays of a subclass by the names of attributes.
        for name, array in self._arrays().items():
            setattr(self, name, array)

    def _arrays(self) -> dict[str, torch.Tensor]:
        return {
            f"{part}_{index}": array
            for index, piece in enumerate(self.pieces)
            for part, array in piece.stored().items()
        }

    def _layout(self) -> tuple[tuple[Encoding, tuple[str, ...]], ...]:
        return tuple((piece.encoding, tuple(piece.stored())) for piece in self.pieces)

    def _mapped(self, function: Callable[[Any], Any], dtype: torch.dtype | None = None) -> "QuantizedWeight":
        pieces = [tree_map_only(torch.Tensor, function, piece) for piece in self.pieces]
        return QuantizedWeight(pieces, dtype or self.dtype, self.transposed)

    @property
    def nbytes(self) -> int:
        """The stored size."""
        return sum(piece.nbytes for piece in self.pieces)

    def element_size(self) -> float:
        """The stored bytes for each element, which is how transformers adds up a model's size."""
        return self.nbytes / max(self.numel(), 1)

    def dequantize(self) -> torch.Tensor:
        """The plain tensor that it stands for."""
        plain = torch.cat([dequantize(piece).to(self.dtype) for piece in self.pieces], dim=-2)
        return plain.mT.contiguous() if self.transposed else plain

    def __repr__(self) -> str:
        format = self.pieces[0].format
        return f"QuantizedWeight({format!r}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        copy = self._mapped(torch.clone)
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        memo[id(self)] = copy
        return copy

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        return list(self._arrays()), (self._layout(), self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(arrays: dict[str, Any], context: _Context, size: Any, stride: Any) -> "QuantizedWeight":
        layout, dtype, transposed = context
        pieces = []
        for index, (encoding, parts) in enumerate(layout):
            pieces.append(QuantizedTensor.from_stored(encoding, {part: arrays[f"{part}_{index}"] for part in parts}))
        return QuantizedWeight(pieces, dtype, transposed)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # torch gives a view the version counter of its base, which a tensor made in inference mode cannot have.
            with torch.inference_mode(False):
                return cls.__torch_dispatch__(operator, types, args, kwargs)
        if operator in _OWN_OPERATORS and isinstance(args[0], cls):
            return _OWN_OPERATORS[operator](*args, **kwargs)
        # In inference mode, operators such as `to` arrive whole.
        result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        _refuse_writing(operator, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return operator(*args, **kwargs)


def _refuse_writing(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is None or not argument.alias_info.is_write:
            continue
        given = args[position] if position < len(args) else kwargs.get(argument.name)
        written = given if isinstance(given, list | tuple) else [given]
        if any(isinstance(tensor, QuantizedWeight) for tensor in written):
            raise ValueError(
                f"a quantised weight is frozen, and {operator} would write into it. "
                "To merge adapters, call fusemm.torch.patch on peft's model first"
            )


def _alias(weight: QuantizedWeight) -> QuantizedWeight:
    return QuantizedWeight(weight.pieces, weight.dtype, weight.transposed)


def _clone(weight: QuantizedWeight, memory_format: Any = None) -> QuantizedWeight:
    return weight._mapped(torch.clone)


def _to_copy(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:
    if dtype is not None and not dtype.is_floating_point:
        return weight.dequantize().to(device=device, dtype=dtype)
    non_blocking = options.get("non_blocking", False)
    return weight._mapped(lambda array: array.to(device=device, non_blocking=non_blocking, copy=True), dtype)


def _copy_into(weight: QuantizedWeight, source: torch.Tensor, non_blocking: bool = False) -> QuantizedWeight:
    if not isinstance(source, QuantizedWeight):
        raise ValueError("a quantised weight cannot take the values of a plain tensor: load first, and then quantise")
    if _description(source) != _description(weight):
        raise ValueError(f"a quantised weight can only take the values of one stored like it: {source} into {weight}")
    arrays = source._arrays()
    for name, array in weight._arrays().items():
        array.copy_(arrays[name], non_blocking)
    return weight


def _description(weight: QuantizedWeight) -> Any:
    blocks = [(piece.format, piece.encoding.block, piece.norm_const) for piece in weight.pieces]
    arrays = {name: (array.shape, array.dtype) for name, array in weight._arrays().items()}
    return blocks, arrays, weight.transposed


def are_stored_alike(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    """Whether they differ in nothing but the numbers in their arrays, and their devices."""
    return _description(first) == _description(second)


_OWN_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_into,
}


def operand(weight: torch.Tensor) -> Any:
    """A model's weight as the layers take it: plain as it is, or one or two `QuantizedTensor`s."""
    if not isinstance(weight, QuantizedWeight):
        return weight
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("a quantised weight is frozen and gets no gradient, but its requires_grad is set")
    pieces = weight.pieces
    return pieces[0] if len(pieces) == 1 else pieces
