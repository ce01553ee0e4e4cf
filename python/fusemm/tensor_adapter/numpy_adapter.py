"""NumPy arrays, which the host back end runs on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formats.dtypes import FP4, U8
from .protocol import ALIGNMENT, ArrayInfo, Device, Shape, TensorAdapter

HOST = Device("cpu")


def stored_name(dtype: np.dtype) -> str:
    """NumPy and JAX spend a whole byte on an FP4 element, which is not the packed type that we mean by that name."""
    if dtype.name == FP4:
        return f"unpacked {FP4}"
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


class NumpyAdapter(TensorAdapter):
    """Takes any strides that are whole elements."""

    name = "numpy"

    def matches(self, tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray)

    def describe(self, tensor: Any) -> ArrayInfo:
        dtype = stored_name(tensor.dtype)
        size = max(tensor.itemsize, 1)
        if any(stride % size for stride in tensor.strides):
            dtype = f"{dtype} with strides that split elements"
        strides = tuple(stride // size for stride in tensor.strides)
        aligned = self.address(tensor) % ALIGNMENT == 0
        return ArrayInfo(dtype, tensor.shape, strides, HOST, aligned, tensor.flags.writeable)

    def address(self, tensor: Any) -> int:
        return tensor.__array_interface__["data"][0]

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        stored = [shape[axis] for axis in order]
        return lambda: np.empty(stored, U8 if dtype == FP4 else dtype).transpose(np.argsort(order))
