"""torch is imported only once the caller has shown us one of its tensors."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any

from ..formats.dtypes import FP4, dtype_name
from .protocol import ArrayInfo, Device, Shape, TensorAdapter


def torch_dtype(name: str) -> Any:
    import torch

    return getattr(torch, f"{name}_x2" if name == FP4 else name)


class TorchAdapter(TensorAdapter):
    name = "torch"

    def matches(self, tensor: Any) -> bool:
        """Not by `sys.modules`: torch.compile walks all of that, and fails if an import changes it meanwhile."""
        return hasattr(tensor, "__torch_dispatch__")

    def describe(self, tensor: Any) -> ArrayInfo:
        dtype, device = dtype_name(tensor.dtype) or str(tensor.dtype), Device(tensor.device.type, tensor.device.index)
        return ArrayInfo(dtype, tuple(tensor.shape), tensor.stride(), device, tensor.data_ptr() % 16 == 0)

    def signature(self, tensor: Any) -> Hashable:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15 == 0

    address = staticmethod(methodcaller("data_ptr"))  # type: ignore[assignment]

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        import torch

        public = partial(
            torch.empty_strided, shape, strides, dtype=torch_dtype(dtype), device=torch.device(str(device))
        )
        # What torch.compile's code allocates with: on the current device, and in a third of the time.
        quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        return partial(quick, shape, strides, torch_dtype(dtype)) if quick and device.type == "cuda" else public

    def current_stream(self, device: Device) -> int:
        return sys.modules["torch"].cuda.current_stream(device.index).cuda_stream

    def ready_stream(self, device: Device) -> Callable[[], int | None]:
        # The public call builds a Stream object, which takes as long as the launch.
        internal, index = sys.modules["torch"]._C, device.index
        current_device, raw_stream = internal._cuda_getDevice, internal._cuda_getCurrentRawStream
        return lambda: raw_stream(index) if current_device() == index else None

    @contextmanager
    def scope(self, device: Device, stream: int | None, arrays: Sequence[Any]) -> Iterator[None]:
        import torch

        chosen = None
        if stream is not None:
            chosen = (
                torch.cuda.ExternalStream(stream, device.index) if stream else torch.cuda.default_stream(device.index)
            )
            for array in arrays:  # Or the allocator could hand their memory out again while the launch still reads it.
                array.record_stream(chosen)
        with torch.cuda.device(device.index), torch.cuda.stream(chosen):
            yield
