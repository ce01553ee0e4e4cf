"""One face for every array library. No library is imported merely to classify an object."""

import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..formats.dtypes import FP4, U8, dtype_name
from .dlpack_adapter import DLPackAdapter
from .jax_adapter import JaxAdapter, as_device
from .numpy_adapter import NumpyAdapter
from .protocol import ArrayInfo, Device, TensorAdapter, adapter_for, adapter_named, register, row_major_strides
from .torch_adapter import TorchAdapter, torch_dtype

__all__ = [
    "ArrayInfo",
    "DLPackAdapter",
    "Device",
    "TensorAdapter",
    "adapter_for",
    "allocate_byte_workspace",
    "canonicalize_unit_dim_strides",
    "cuda_is_available",
    "default_stream",
    "detect_framework",
    "framework_dtype",
    "get_compute_capability",
    "get_data_ptr",
    "get_device",
    "get_shape",
    "get_strides",
    "get_version",
    "is_jax_array",
    "is_numpy_array",
    "is_torch_tensor",
    "pad_to_ndim",
    "register",
    "to_host_list",
]

is_numpy_array = register(NumpyAdapter()).matches
is_jax_array = register(JaxAdapter()).matches
is_torch_tensor = register(TorchAdapter()).matches


def detect_framework(tensor: Any) -> str:
    """The name of the array's library, or "unknown"."""
    adapter = adapter_for(tensor)
    return adapter.name if adapter else "unknown"


def get_shape(tensor: Any) -> tuple[int, ...]:
    """As stored: packed FP4 counts bytes."""
    adapter = adapter_for(tensor)
    return tuple(adapter.describe(tensor).shape if adapter and not hasattr(tensor, "shape") else tensor.shape)


def get_strides(tensor: Any) -> tuple[int, ...]:
    """In elements."""
    if callable(getattr(tensor, "stride", None)):
        return tuple(tensor.stride())
    if adapter := adapter_for(tensor):
        return adapter.describe(tensor).strides
    strides = getattr(tensor, "strides", None)
    return row_major_strides(tensor.shape) if strides is None else tuple(strides)


def get_device(tensor: Any) -> Any:
    """A `torch.device` for torch, else a `Device`."""
    adapter = adapter_for(tensor)
    if adapter is None or is_torch_tensor(tensor):
        return getattr(tensor, "device", Device("unknown"))
    if device := adapter.describe(tensor).device:
        return device
    jax = sys.modules["jax"]
    return as_device(jax.local_devices()[0] if isinstance(tensor, jax.core.Tracer) else next(iter(tensor.devices())))


def get_data_ptr(tensor: Any) -> int:
    """The address of the first element. NumPy arrays are refused, as they have none on a device."""
    if hasattr(tensor, "data_ptr"):
        return tensor.data_ptr()
    adapter = adapter_for(tensor)
    if adapter is None or is_numpy_array(tensor):
        raise ValueError(f"tensor of framework '{detect_framework(tensor)}' has no device pointer")
    return adapter.address(tensor)


def get_version(tensor: Any) -> int:
    """torch's count of in-place changes, and 0 for any other array."""
    return tensor._version if is_torch_tensor(tensor) and not tensor.is_inference() else 0


def to_host_list(tensor: Any) -> list[Any]:
    """Waits for the device."""
    return tensor.flatten().tolist() if is_torch_tensor(tensor) else np.asarray(tensor).ravel().tolist()


def pad_to_ndim(tensor: Any, ndim: int) -> Any:
    """A view with axes of one element added at the end. None stays None."""
    missing = 0 if tensor is None else ndim - len(tensor.shape)
    return tensor[(..., *[None] * missing)] if missing > 0 else tensor


def canonicalize_unit_dim_strides(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """Gives each axis of one element the same stride, so that equal layouts compare equal."""
    return tuple(math.prod(shape) if extent == 1 else step for extent, step in zip(shape, stride, strict=True))


def default_stream(framework: str) -> Any:
    """As a `CUstream`: torch's current stream, and for other libraries the default one."""
    from cuda.bindings.driver import CUstream

    on_torch = framework == "torch" and sys.modules["torch"].cuda.is_available()
    return CUstream(sys.modules["torch"].cuda.current_stream().cuda_stream if on_torch else 0)


def allocate_byte_workspace(framework: str, nbytes: int, device: Any) -> Any:
    """A uint8 array of at least one byte."""
    if framework == "numpy":
        raise ValueError("Unsupported tensor framework 'numpy' for a device workspace")
    if hasattr(device, "platform"):
        device = as_device(device)
    elif not isinstance(device, Device):
        kind, _, index = str(device).partition(":")
        device = Device(kind, int(index) if index else None)
    adapter = adapter_named(framework)
    with adapter.scope(device, None, ()) if device.type == "cuda" else nullcontext():
        return adapter.allocator(U8, (max(nbytes, 1),), (1,), device)()


def framework_dtype(dtype: Any, framework: str) -> Any:
    """A dtype in any spelling, as "torch" or "jax" has it."""
    name = dtype_name(dtype)
    if framework not in ("torch", "jax"):
        raise ValueError(f"Unsupported tensor framework '{framework}'")
    if name is None or (name, framework) == (FP4, "jax"):
        raise ValueError(f"dtype {dtype!r} has no {framework} equivalent")
    return torch_dtype(name) if framework == "torch" else np.dtype(name)


def cuda_is_available() -> bool:
    """Whether there is a GPU, by torch's account if torch is loaded."""
    from ..runtime import device

    return sys.modules["torch"].cuda.is_available() if "torch" in sys.modules else device.count() > 0


def get_compute_capability() -> tuple[int, int]:
    """Of the current device."""
    from ..runtime import device

    if not cuda_is_available():
        raise RuntimeError("CUDA is not available")
    return device.facts(
        sys.modules["torch"].cuda.current_device() if "torch" in sys.modules else device.index()
    ).capability
