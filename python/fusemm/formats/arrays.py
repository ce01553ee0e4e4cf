"""The few operations on whole arrays that a `QuantizedTensor` needs, in the library that the array belongs to.

torch has spellings of its own, and every other library is taken to follow NumPy. torch.compile traces all of this.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .._typing import Array
from .dtypes import F32, FP4, LARGEST, U8


def is_torch(array: Any) -> bool:
    """Whether this is a torch tensor. It imports nothing."""
    return hasattr(array, "__torch_dispatch__")


def library_of(array: Any) -> str | None:
    """Which of "torch", "numpy" and "jax" an array belongs to, if any."""
    if is_torch(array):
        return "torch"
    if isinstance(array, np.ndarray):
        return "numpy"
    return "jax" if hasattr(array, "aval") else None


def is_traced(array: Array) -> bool:
    """Whether the array stands for values that a compiler or a CUDA graph will only make later."""
    library = library_of(array)
    if library == "torch":
        import torch

        if torch.compiler.is_compiling() or type(array) is not torch.Tensor:
            return True
        return array.is_cuda and torch.cuda.is_current_stream_capturing()
    if library == "jax":
        import jax

        return isinstance(array, jax.core.Tracer)
    return False


def as_constant(array: Array) -> Array:
    """The same numbers, which no gradient passes through."""
    library = library_of(array)
    if library == "jax":
        import jax

        return jax.lax.stop_gradient(array)
    return array.detach() if library == "torch" and array.requires_grad else array


def counting_writes(like: Array) -> AbstractContextManager[Any]:
    """A context in which new torch tensors get a version counter, which those of inference mode lack."""
    if not is_torch(like) or is_traced(like):
        return nullcontext()
    import torch

    return torch.inference_mode(False)


def device_of(array: Array) -> Any:
    """Where the array lies, or None if JAX has yet to decide that. A JAX array may span a set of devices."""
    if library_of(array) == "jax":
        return array.devices() if not is_traced(array) and array.committed else None
    return getattr(array, "device", "cpu")


def dtype_of(array: Array) -> str:
    """The name of the array's dtype."""
    return str(array.dtype).removeprefix("torch.")


def byte_count(array: Array) -> int:
    """The size of the array's elements together."""
    if is_torch(array):
        return array.numel() * array.element_size()
    return array.size * array.dtype.itemsize


def reinterpret(array: Array, dtype: str) -> Array:
    """The same bytes as another dtype of that size. Only torch has one for packed FP4; elsewhere it stays uint8."""
    if is_torch(array):
        import torch

        return array.view(getattr(torch, f"{FP4}_x2" if dtype == FP4 else dtype))
    return array if dtype == FP4 else array.view(np.dtype(dtype))


def packed_as_bytes(array: Array) -> Array:
    """torch's packed FP4 as uint8, for which it has every operation. Any other array is returned as it is."""
    return reinterpret(array, U8) if dtype_of(array) == f"{FP4}_x2" else array


def permute(array: Array, axes: Sequence[int]) -> Array:
    """With its axes in that order: a view, where the library has views."""
    return array.permute(*axes) if is_torch(array) else array.transpose(*axes)


def contiguous(array: Array) -> Array:
    """Row-major and outside autograd. It is copied only if it must be."""
    if is_torch(array):
        return (array.detach() if array.requires_grad else array).contiguous()
    return np.asarray(array, order="C") if library_of(array) == "numpy" else array


def pad_matrices(array: Array, rows: int, columns: int) -> Array:
    """With zeros after its last two axes, up to these sizes."""
    below = rows - array.shape[-2]
    beside = columns - array.shape[-1]
    if is_torch(array):
        import torch

        return torch.nn.functional.pad(array, (0, beside, 0, below))
    return _namespace(array).pad(array, [(0, 0)] * (array.ndim - 2) + [(0, below), (0, beside)])


def repeat(array: Array, count: int) -> Array:
    """A vector of `count` copies of an array of one element."""
    flat = array.reshape(1)
    return flat.repeat(count)  # torch repeats the array and NumPy its elements, which is the same here.


def full(like: Array, shape: tuple[int, ...], value: float) -> Array:
    """A float32 array of one value, on the device of `like`."""
    if is_torch(like):
        import torch

        return torch.full(shape, value, dtype=torch.float32, device=like.device)
    return _namespace(like).full(shape, value, F32)


def cast(array: Array, dtype: str) -> Array:
    """The values in another float dtype. Narrow ones saturate."""
    if dtype in LARGEST:
        array = array.clip(-LARGEST[dtype], LARGEST[dtype])
    if is_torch(array):
        import torch

        return array.to(getattr(torch, dtype))
    return array.astype(dtype)


def host_integer(like: Array, value: int) -> Any:
    """An integer that safetensors can save beside `like`, and that can be read without waiting for a device."""
    if not is_torch(like):
        return np.array(value, np.int64)
    import torch

    return value if torch.compiler.is_compiling() else torch.tensor(value, device="cpu")


def move(array: Array, device: Any, non_blocking: bool) -> Array:
    """The array on another device of its own library."""
    library = library_of(array)
    if library == "torch":
        import torch

        if not isinstance(device, (str, int, torch.device)):
            raise ValueError(f"device must be a torch.device or its name, got {device!r}. For a dtype, dequantize")
        return array.to(device=device, non_blocking=non_blocking)
    if library == "jax":
        import jax

        if isinstance(device, str):
            platform, _, index = device.partition(":")
            device = jax.local_devices(backend=platform)[int(index or 0)]
        return jax.device_put(array, device)
    if library != "numpy" or str(device) != "cpu":
        raise ValueError(f"device cannot be {device!r}: only torch and JAX arrays can be moved")
    return array


def _namespace(array: Array) -> Any:
    if library_of(array) == "jax":
        import jax.numpy as jnp

        return jnp
    return np
