"""torch is imported only once the caller has shown us one of its tensors."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from ..formats.dtypes import FP4, dtype_name
from .protocol import ArrayInfo, Device, TensorAdapter

_NOTHING = nullcontext()


def torch_dtype(name: str) -> Any:
    import torch

    return getattr(torch, f"{name}_x2" if name == FP4 else name)


class TorchAdapter(TensorAdapter):
    name = "torch"

    def matches(self, tensor: Any) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(tensor, torch.Tensor)

    def describe(self, tensor: Any) -> ArrayInfo:
        dtype, device = dtype_name(tensor.dtype) or str(tensor.dtype), Device(tensor.device.type, tensor.device.index)
        return ArrayInfo(dtype, tuple(tensor.shape), tensor.stride(), device, tensor.data_ptr() % 16 == 0)

    def signature(self, tensor: Any) -> Hashable:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15 == 0

    def address(self, tensor: Any) -> int:
        return tensor.data_ptr()

    def allocator(self, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: Device) -> Callable[[], Any]:
        import torch

        return partial(torch.empty_strided, shape, strides, dtype=torch_dtype(dtype), device=torch.device(str(device)))

    def current_stream(self, device: Device) -> int:
        # The public call builds a Stream object, which takes as long as our whole launch.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(device.index)

    def scope(self, device: Device, stream: int | None, arrays: Sequence[Any]) -> AbstractContextManager[Any]:
        torch = sys.modules["torch"]
        if stream is not None and stream != self.current_stream(device):
            return self._other_stream(device, stream, arrays)
        return _NOTHING if torch._C._cuda_getDevice() == device.index else torch.cuda.device(device.index)

    @contextmanager
    def _other_stream(self, device: Device, handle: int, arrays: Sequence[Any]) -> Iterator[None]:
        import torch

        stream = torch.cuda.ExternalStream(handle, device.index) if handle else torch.cuda.default_stream(device.index)
        for array in arrays:  # Or the allocator could hand their memory out again while the launch still reads it.
            array.record_stream(stream)
        with torch.cuda.device(device.index), torch.cuda.stream(stream):
            yield
