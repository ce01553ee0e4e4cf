"""`TensorDesc`: a tensor's metadata, with torch's view methods."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .tensor_adapter.protocol import Device, row_major_strides

_CHANNELS_LAST_RANKS = {"torch.channels_last": 4, "torch.channels_last_3d": 5}


def stride_order_of(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """Axes from innermost to outermost."""
    return tuple(sorted(range(len(shape)), key=lambda axis: (stride[axis], shape[axis], axis)))


def _integers(values: tuple[Any, ...]) -> tuple[int, ...]:
    """Accepts `f(2, 3)` and `f((2, 3))` alike."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], Sequence) else values


@dataclass(frozen=True)
class TensorDesc:
    """A tensor without its data, which can be a sample for any class. Its methods are torch's.

    Shape and strides are logical: they count FP4 elements, not the bytes that hold two. `stride_order` lists the axes
    from innermost to outermost, and `interpret_uint8_as_fp4x2` says that a uint8 tensor holds FP4.
    """

    dtype: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    stride_order: tuple[int, ...]
    device: Any
    interpret_uint8_as_fp4x2: bool = False
    name: str = ""
    ndim: int = field(init=False)

    def __post_init__(self) -> None:
        for name in ("shape", "stride", "stride_order"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "ndim", len(self.shape))
        if len(self.stride) != self.ndim:
            raise ValueError(f"stride {self.stride} and shape {self.shape} differ in rank")
        if sorted(self.stride_order) != list(range(self.ndim)):
            raise ValueError(f"stride_order {self.stride_order} is no permutation of {self.ndim} axes")
        torch = sys.modules.get("torch")
        if torch and not isinstance(self.device, Device | torch.device):
            try:
                object.__setattr__(self, "device", torch.device(self.device))
            except (TypeError, RuntimeError) as error:
                raise TypeError(f"device {self.device!r} is not a device") from error

    def _with(self, shape: Sequence[int], stride: Sequence[int]) -> TensorDesc:
        return replace(self, shape=tuple(shape), stride=tuple(stride), stride_order=stride_order_of(shape, stride))

    def _keeping(self, axes: Sequence[int]) -> TensorDesc:
        return self._with([self.shape[axis] for axis in axes], [self.stride[axis] for axis in axes])

    def _axis(self, dim: int, rank: int | None = None) -> int:
        rank = max(self.ndim, 1) if rank is None else rank
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
            )
        return dim % rank

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the extent along `dim`."""
        return self.shape if dim is None else self.shape[self._axis(dim, self.ndim)]

    def permute(self, *dims: Any) -> TensorDesc:
        """With its axes in that order."""
        axes = [self._axis(dim) for dim in _integers(dims)]
        if sorted(axes) != list(range(self.ndim)):
            raise RuntimeError(f"dims {_integers(dims)} is no permutation of {self.ndim} axes")
        return self._keeping(axes)

    def transpose(self, dim0: int, dim1: int) -> TensorDesc:
        """With those two axes exchanged."""
        first = self._axis(dim0)
        second = self._axis(dim1)
        swapped = {first: second, second: first}
        return self._keeping([swapped.get(axis, axis) for axis in range(self.ndim)])

    def squeeze(self, dim: int | Sequence[int] | None = None) -> TensorDesc:
        """Without its axes of one element, or without those of them that `dim` names."""
        named = range(self.ndim) if dim is None else [self._axis(one) for one in _integers((dim,))]
        return self._keeping([axis for axis in range(self.ndim) if self.shape[axis] != 1 or axis not in named])

    def unsqueeze(self, dim: int) -> TensorDesc:
        """With a new axis of one element at `dim`."""
        axis = self._axis(dim, self.ndim + 1)
        step = self.shape[axis] * self.stride[axis] if axis < self.ndim else 1
        return self._with((*self.shape[:axis], 1, *self.shape[axis:]), (*self.stride[:axis], step, *self.stride[axis:]))

    def _format_strides(self, memory_format: Any) -> tuple[int, ...] | None:
        """None if the format does not exist for this rank."""
        if memory_format is None or str(memory_format) in ("torch.contiguous_format", "torch.preserve_format"):
            return row_major_strides(self.shape)
        if str(memory_format) not in _CHANNELS_LAST_RANKS:
            raise ValueError(f"Unsupported memory_format: {memory_format!r}")
        if self.ndim != _CHANNELS_LAST_RANKS[str(memory_format)]:
            return None
        batch, *spatial, channels = row_major_strides((self.shape[0], *self.shape[2:], self.shape[1]))
        return (batch, channels, *spatial)

    def is_contiguous(self, memory_format: Any = None) -> bool:
        """Whether it is compact in torch's `memory_format`, or row-major. Axes of one element do not count."""
        wanted = self._format_strides(memory_format)
        if wanted is None:
            return False
        axes = zip(self.shape, self.stride, wanted, strict=True)
        return 0 in self.shape or all(extent == 1 or step == wanted_step for extent, step, wanted_step in axes)

    def contiguous(self, memory_format: Any = None) -> TensorDesc:
        """With the compact strides of torch's `memory_format`, or row-major ones."""
        wanted = self._format_strides(memory_format)
        if wanted is None:
            raise RuntimeError(f"memory_format {memory_format} does not apply to {self.ndim} axes")
        return self if self.is_contiguous(memory_format) else self._with(self.shape, wanted)

    def view(self, *shape: Any) -> TensorDesc:
        """The same elements in another shape, in which one extent may be -1. It raises if they would have to move."""
        target = list(_integers(shape))
        count = math.prod(self.shape)
        if target.count(-1) == 1 and math.prod(target) < 0:
            target[target.index(-1)] = count // -math.prod(target)
        if math.prod(target) != count or min(target, default=0) < 0:
            raise RuntimeError(f"shape {_integers(shape)} is invalid for input of size {count}")
        if not count:
            return self._with(target, row_major_strides(target))
        # Innermost first, each new axis must be cut from what is left of one stretch.
        stretches = self._stretches()
        left, step = stretches.pop(0) if stretches else (1, 1)
        strides = []
        for extent in reversed(target):
            if left == 1 and extent != 1:
                left, step = stretches.pop(0)
            if left % extent:
                raise RuntimeError(f"view size {tuple(target)} is not compatible with strides {self.stride}")
            strides.append(step)
            left //= extent
            step *= extent
        return self._with(target, strides[::-1])

    def _stretches(self) -> list[tuple[int, int]]:
        """The count and step of each run of axes whose elements are evenly spaced, innermost first."""
        stretches: list[tuple[int, int]] = []
        for extent, step in zip(self.shape[::-1], self.stride[::-1], strict=True):
            if stretches and (extent == 1 or step == math.prod(stretches[-1])):
                inner_count, inner_step = stretches.pop()
                stretches.append((inner_count * extent, inner_step))
            else:
                stretches.append((extent, step))
        return stretches

    def as_strided(self, size: Sequence[int], stride: Sequence[int], storage_offset: int = 0) -> TensorDesc:
        """With that shape and those strides."""
        if storage_offset:
            raise RuntimeError("storage_offset must be 0: a descriptor has no storage")
        if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
            raise RuntimeError(f"size {tuple(size)} and stride {tuple(stride)} describe no layout")
        return self._with(size, stride)
