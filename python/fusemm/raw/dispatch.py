"""What is compiled for a user's kernel: a launch that rebuilds its arguments from plain numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from ..backends.cute.isa.compat import AddressSpace
from ..backends.cute.isa.dsl import when
from ..formats.dtypes import BITS, CUTLASS_NAMES


class Parameter(NamedTuple):
    """What the compiled code knows of one argument."""

    name: str
    kind: Literal["tensor", "integer", "float", "constant"]
    dtype: str = ""  # A tensor's by its NumPy name, and a number's by the name of its cutlass type.
    rank: int = 0
    last_is_contiguous: bool = False
    last_is_single: bool = False
    small: bool = False  # Its offsets fit 32 bits, which makes indexing several times cheaper.

    def rebuild(self, args: Mapping[str, Any]) -> Any:
        """The tensor or number, from the launch's plain numbers."""
        if self.kind == "tensor":
            return self._tensor(args)
        number_type = getattr(cutlass, self.dtype)
        if self.kind == "float":
            return number_type(args[f"scalar.{self.name}"])
        return number_type((args[f"{self.name}.high"] << 32) | args[f"{self.name}.low"])

    def _tensor(self, args: Mapping[str, Any]) -> Any:
        shape = [Int32(args[f"{self.name}.shape{axis}"]) for axis in range(self.rank)]
        if self.last_is_single:
            shape[-1] = 1
        stride_type = Int32 if self.small else Int64
        strides = [stride_type(args[f"{self.name}.stride{axis}"]) for axis in range(self.rank)]
        if self.last_is_contiguous:
            strides[-1] = 1
        element_type = getattr(cutlass, CUTLASS_NAMES[self.dtype])
        address = Int64(args[f"{self.name}.address"])
        pointer = cute.make_ptr(element_type, address, AddressSpace.gmem, assumed_align=BITS[self.dtype] // 8)
        return cute.make_tensor(pointer, cute.make_layout(tuple(shape), stride=tuple(strides)))


class _Threads:
    """The wrapper of a plain device function: it finds the thread's id and guards the edge."""

    def __init__(self, dispatch: "Dispatch") -> None:
        self._dispatch = dispatch

    def __call__(self, counts: Any, values: Any) -> None:
        dispatch = self._dispatch
        places = zip(cute.arch.block_idx(), dispatch.group_size, cute.arch.thread_idx(), strict=False)
        ids = [block * size + thread for block, size, thread in places]
        inside = ids[0] < counts[0]
        for index, count in zip(ids[1:], counts[1:], strict=True):
            inside = inside & (index < count)
        thread = ids[0] if len(ids) == 1 else tuple(ids)
        with when(inside):
            dispatch.function(thread, *dispatch.with_constants(values))


@cute.kernel
def fusemm_threads(body: cutlass.Constexpr, counts: Any, values: Any) -> None:
    """The entry point of every plain device function."""
    body(counts, values)


def _three_axes(extents: Sequence[Any]) -> list[Any]:
    return [*extents, 1, 1][:3]


@dataclass(frozen=True)
class Dispatch:
    """A user's kernel as a launch sees it. In the cache key, `fingerprint` stands for the function and constants."""

    function: Callable[..., Any] = field(compare=False, repr=False)
    constants: Mapping[str, Any] = field(compare=False, repr=False)
    fingerprint: str
    is_entry_point: bool
    parameters: tuple[Parameter, ...]
    group_size: tuple[int, ...]

    def with_constants(self, values: Sequence[Any]) -> list[Any]:
        """All the function's arguments, from those that are known only at run time."""
        remaining = iter(values)
        return [self.constants[name] if kind == "constant" else next(remaining) for name, kind, *_ in self.parameters]

    def launch(self, args: Mapping[str, Any], stream: Any) -> None:
        """Traces the launch."""
        counts = tuple(Int32(args[f"threads{axis}"]) for axis in range(len(self.group_size)))
        values = tuple(parameter.rebuild(args) for parameter in self.parameters if parameter.kind != "constant")
        if self.is_entry_point:
            kernel = self.function(*self.with_constants(values))
        else:
            kernel = fusemm_threads(_Threads(self), counts, values)
        grid = [(count - 1) // size + 1 for count, size in zip(counts, self.group_size, strict=True)]
        kernel.launch(grid=_three_axes(grid), block=_three_axes(self.group_size), stream=stream)
