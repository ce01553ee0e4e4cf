"""torch is imported only once the caller has shown us one of its tensors."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from ..formats.dtypes import FP4, dtype_name
from .protocol import ALIGNMENT, ArrayInfo, Device, Recogniser, Shape, TensorAdapter


def torch_dtype(name: str) -> Any:
    """torch's dtype of that NumPy name."""
    import torch

    return getattr(torch, f"{name}_x2" if name == FP4 else name)


class TorchAdapter(TensorAdapter):
    """`torch_gate` decides which tensors may be read through their addresses."""

    name = "torch"

    def matches(self, tensor: Any) -> bool:
        """Not by `sys.modules`: torch.compile walks all of that, and fails if an import changes it meanwhile."""
        return hasattr(tensor, "__torch_dispatch__")

    def describe(self, tensor: Any) -> ArrayInfo:
        from . import torch_gate

        dtype = dtype_name(tensor.dtype) or str(tensor.dtype)
        device = Device(tensor.device.type, tensor.device.index)
        if layout := torch_gate.layout_name(tensor):
            # No definition takes such a dtype, so whichever reads the array refuses it by name.
            return ArrayInfo(f"{layout} {dtype}", (1,) * tensor.ndim, (1,) * tensor.ndim, device)
        # A tensor with no address of its own is judged again once the dispatcher has produced one.
        aligned = not torch_gate.is_plain(tensor) or tensor.data_ptr() % ALIGNMENT == 0
        return ArrayInfo(dtype, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), device, aligned)

    def quick_key(self) -> Callable[[Any], Hashable]:
        return attrgetter("shape")

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        from . import torch_gate

        return torch_gate.recogniser(arrays)

    def check(self, name: str, tensor: Any) -> None:
        from . import torch_gate

        torch_gate.check(name, tensor)

    @property
    def mark_written(self) -> Callable[[Sequence[Any]], None]:
        """Bumps versions, or autograd would use a saved tensor that has since been overwritten."""
        return sys.modules["torch"]._C._increment_version

    address = staticmethod(methodcaller("data_ptr"))  # type: ignore[assignment]

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        import torch

        # What torch.compile's code allocates with: on the current device, and in a third of the time.
        quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if quick and device.type == "cuda":
            return partial(quick, shape, strides, torch_dtype(dtype))
        return partial(torch.empty_strided, shape, strides, dtype=torch_dtype(dtype), device=torch.device(str(device)))

    def current_stream(self, device: Device) -> int:
        return sys.modules["torch"].cuda.current_stream(device.index).cuda_stream

    def ready_stream(self, device: Device) -> Callable[[], int | None]:
        # The public call builds a Stream object, which takes as long as the launch.
        current_device = sys.modules["torch"]._C._cuda_getDevice
        raw_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        index = device.index
        return lambda: raw_stream(index) if current_device() == index else None

    @contextmanager
    def scope(self, device: Device, stream: int | None, arrays: Sequence[Any]) -> Iterator[None]:
        import torch

        chosen = None
        if stream == 0:
            chosen = torch.cuda.default_stream(device.index)
        elif stream is not None:
            chosen = torch.cuda.ExternalStream(stream, device.index)
        if chosen is not None:
            for array in arrays:  # Or the allocator could hand their memory out again while the launch still reads it.
                array.record_stream(chosen)
        with torch.cuda.device(device.index), torch.cuda.stream(chosen):
            yield
