"""A base for the adapter of any library that offers DLPack."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..formats.dtypes import FP4
from .protocol import ALIGNMENT, ArrayInfo, Device, Shape, TensorAdapter


def _borrow(tensor: Any) -> Any:
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)


class DLPackAdapter(TensorAdapter):
    """For a library whose arrays offer DLPack. A subclass gives `name`, `matches` and `empty`.

    It should also give `current_stream`, unless the library always works on the default stream.
    """

    @abstractmethod
    def empty(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Any:
        """See `TensorAdapter.allocator`. `dtype` is a NumPy name, and strides count elements."""

    def describe(self, tensor: Any) -> ArrayInfo:
        view = _borrow(tensor)
        device = Device(view.device.type, None if view.device.type == "cpu" else view.device.index)
        dtype = FP4 if str(view.dtype).startswith(FP4) else str(view.dtype)
        return ArrayInfo(dtype, tuple(view.shape), tuple(view.strides), device, view.data_ptr() % ALIGNMENT == 0)

    def address(self, tensor: Any) -> int:
        return _borrow(tensor).data_ptr()

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        return lambda: self.empty(dtype, shape, strides, device)

    def scope(self, device: Device, stream: int | None, arrays: Sequence[Any]) -> AbstractContextManager[Any]:
        from ..runtime.device import current

        return current(device.index or 0)
