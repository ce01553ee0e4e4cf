"""What the engine asks of an array library, and the registry of libraries."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Recogniser = Callable[[Sequence[Any], bool], bool]

ALIGNMENT = 16  # Bytes. Vector loads and TMA need it.


@dataclass(frozen=True)
class Device:
    """Where an array is: "cpu", or "cuda" with an index."""

    type: str
    index: int | None = None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


class ArrayInfo(NamedTuple):
    """An array as stored: packed FP4 counts bytes. Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device | None  # None inside `jax.jit`, where XLA decides.
    aligned: bool = True  # It starts on a 16-byte boundary.
    writable: bool = True


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a compact array whose last axis is contiguous."""
    strides = []
    step = 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


class TensorAdapter(ABC):
    """Subclass this, or `DLPackAdapter`, and `register` an instance to use another array library."""

    name: str
    functional = False  # Arrays are immutable and row-major, so that a call only returns new ones.

    @abstractmethod
    def matches(self, tensor: Any) -> bool:
        """Whether this is one of the library's arrays. The answer may depend on the type alone."""

    @abstractmethod
    def describe(self, tensor: Any) -> ArrayInfo:
        """The array's metadata. It must not wait for the device."""

    @abstractmethod
    def address(self, tensor: Any) -> int:
        """Of the first element."""

    @abstractmethod
    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        """A function that makes such an array, uninitialised. Strides describe a permuted compact array.

        Dropping a GPU array must free it in stream order, as the pools of torch and CuPy do.
        """

    def signature(self, tensor: Any) -> Hashable:
        """Equal for arrays that `describe` alike. Override it if there is a faster way."""
        return self.name, self.describe(tensor)

    def quick_key(self) -> Callable[[Any], Hashable]:
        """The function by which a warm call looks an array up. What it leaves out, `recogniser` must tell apart."""
        return self.signature

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        """A function that says whether later arrays, of the same quick keys, may be run just as these were.

        Its second argument says whether it matters that the library is watching calls, as a tracer does.
        """
        return lambda others, heed_watchers: True

    def check(self, name: str, tensor: Any) -> None:  # noqa: B027  Most libraries have nothing to refuse.
        """Raises a ValueError that starts with `name` if the array has no elements that could be read."""

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Told of the caller's arrays that a call has written through their addresses."""

    def current_stream(self, device: Device) -> int:
        """The handle of the stream on which the library queues its work."""
        return 0

    def ready_stream(self, device: Device) -> Callable[[], int | None]:
        """A quick function that gives the current stream if a call there needs no `scope`, and otherwise None."""
        return lambda: None

    def scope(self, device: Device, stream: int | None, arrays: Sequence[Any]) -> AbstractContextManager[Any]:
        """Makes the device, and the stream if one is given, current while a call on `arrays` allocates and launches."""
        return nullcontext()


_adapters: list[TensorAdapter] = []
_lock = threading.Lock()
listeners: list[Callable[[], None]] = []  # Told when the registry changes.


def register(adapter: TensorAdapter) -> TensorAdapter:
    """Later adapters are asked first, and one replaces an earlier one of its name."""
    if not isinstance(adapter, TensorAdapter):
        raise TypeError(f"adapter must be a TensorAdapter instance, got {adapter!r}")
    with _lock:
        _adapters[:] = [adapter, *(other for other in _adapters if other.name != adapter.name)]
        for listener in listeners:
            listener()
    return adapter


def adapter_for(tensor: Any) -> TensorAdapter | None:
    """The adapter of the array's library, or None for anything that is no array."""
    return next((adapter for adapter in _adapters if adapter.matches(tensor)), None)


def adapter_named(name: str) -> TensorAdapter:
    """The registered adapter of that name."""
    for adapter in _adapters:
        if adapter.name == name:
            return adapter
    raise ValueError(f"Unsupported tensor framework '{name}'")
