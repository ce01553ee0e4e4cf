"""What is compiled for a user's kernel: a launch that rebuilds its arguments from plain numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ..backends.cute.isa.compat import AddressSpace
from ..backends.cute.isa.dsl import when
from ..formats.dtypes import BITS, CUTLASS_NAMES


class Parameter(NamedTuple):
    """`detail` is a tensor's dtype, a number's cutlass type by name, or a constant's value."""

    name: str
    kind: str  # "tensor", "integer", "float" or "constant".
    detail: Any
    rank: int = 0
    last_is_contiguous: bool = False
    last_is_single: bool = False
    small: bool = False  # Its offsets fit 32 bits, which makes indexing several times cheaper.

    def rebuild(self, args: Mapping[str, Any]) -> Any:
        if self.kind == "constant":
            return self.detail
        if self.kind == "float":
            return getattr(cutlass, self.detail)(args[f"scalar.{self.name}"])
        if self.kind == "integer":
            return getattr(cutlass, self.detail)((args[f"{self.name}.high"] << 32) | args[f"{self.name}.low"])
        shape = [Int32(args[f"{self.name}.shape{axis}"]) for axis in range(self.rank)]
        shape[-1] = 1 if self.last_is_single else shape[-1]
        strides = [(Int32 if self.small else Int64)(args[f"{self.name}.stride{axis}"]) for axis in range(self.rank)]
        strides[-1] = 1 if self.last_is_contiguous else strides[-1]
        element, size = getattr(cutlass, CUTLASS_NAMES[self.detail]), BITS[self.detail] // 8
        pointer = cute.make_ptr(element, Int64(args[f"{self.name}.address"]), AddressSpace.gmem, assumed_align=size)
        return cute.make_tensor(pointer, cute.make_layout(tuple(shape), stride=tuple(strides)))


class _Threads:
    """The wrapper of a plain device function: it finds the thread's id and guards the edge."""

    def __init__(self, dispatch: "Dispatch") -> None:
        self._dispatch = dispatch

    def __call__(self, counts: Any, values: Any) -> None:
        dispatch, given = self._dispatch, iter(values)
        places = zip(cute.arch.block_idx(), dispatch.group_size, cute.arch.thread_idx(), strict=False)
        ids = [block * size + thread for block, size, thread in places]
        inside = ids[0] < counts[0]
        for index, count in zip(ids[1:], counts[1:], strict=True):
            inside = inside & (index < count)
        arguments = [p.detail if p.kind == "constant" else next(given) for p in dispatch.parameters]
        with when(inside):
            dispatch.function(ids[0] if len(ids) == 1 else tuple(ids), *arguments)


@cute.kernel
def fusemm_threads(body: cutlass.Constexpr, counts: Any, values: Any) -> None:
    body(counts, values)


@dataclass(frozen=True)
class Dispatch:
    function: Callable[..., Any] = field(compare=False, repr=False)
    fingerprint: str
    is_entry_point: bool
    parameters: tuple[Parameter, ...]
    group_size: tuple[int, ...]

    def launch(self, args: Mapping[str, Any], stream: Any) -> None:
        counts = tuple(Int32(args[f"threads{axis}"]) for axis in range(len(self.group_size)))
        if self.is_entry_point:
            kernel = self.function(*(parameter.rebuild(args) for parameter in self.parameters))
        else:
            values = tuple(parameter.rebuild(args) for parameter in self.parameters if parameter.kind != "constant")
            kernel = fusemm_threads(_Threads(self), counts, values)
        grid = [(count - 1) // size + 1 for count, size in zip(counts, self.group_size, strict=True)]
        kernel.launch(grid=[*grid, 1, 1][:3], block=[*self.group_size, 1, 1][:3], stream=stream)
