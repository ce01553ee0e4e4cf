"""GPU arrays straight from the driver, between guard bytes. They need no framework, and show stray writes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from ..runtime import device
from ..tensor_adapter import ArrayInfo, Device, TensorAdapter
from ..tensor_adapter.numpy_adapter import NumpyAdapter
from ..tensor_adapter.protocol import Shape
from .examples import Example

GUARD_BYTES = 4096
NUMPY = NumpyAdapter()
_POISON = 0xFF  # Such bytes read as NaN in every float type that has one.


def bits_of(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, which copy and compare exactly."""
    return array.view(f"uint{8 * array.itemsize}")


def _poison(array: np.ndarray) -> None:
    bits = bits_of(array)
    bits[...] = np.iinfo(bits.dtype).max


def poisoned(dtype: str, shape: Shape, strides: Shape) -> np.ndarray:
    """A new NumPy array in which any element that stays unwritten will show."""
    array = NUMPY.allocator(dtype, shape, strides, Device("cpu"))()
    _poison(array)
    return array


class GpuCopy:
    """A NumPy array on the GPU, in an allocation of its own and with the same strides. Its gaps are guard bytes too."""

    def __init__(self, array: np.ndarray, guard: int) -> None:
        last = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
        self._bytes = np.full(guard + max(last + array.itemsize, 1) + guard, _POISON, np.uint8)
        self.host = np.ndarray(array.shape, array.dtype, self._bytes, guard, array.strides)
        bits_of(self.host)[...] = bits_of(array)
        self._allocation = int(device.checked(driver.cuMemAlloc(self._bytes.size)))
        self.address = self._allocation + guard
        device.checked(driver.cuMemcpyHtoD(self._allocation, self._bytes.ctypes.data, self._bytes.size))

    def download_and_free(self) -> None:
        """Afterwards `host` holds what the GPU left in the array."""
        device.checked(driver.cuMemcpyDtoH(self._bytes.ctypes.data, self._allocation, self._bytes.size))
        device.checked(driver.cuMemFree(self._allocation))

    def guards_intact(self) -> bool:
        """Whether the downloaded bytes outside the array's elements are as they were."""
        outside = self._bytes.copy()
        guard = self.address - self._allocation
        _poison(np.ndarray(self.host.shape, self.host.dtype, outside, guard, self.host.strides))
        return bool((outside == _POISON).all())


class GpuCopyAdapter(TensorAdapter):
    """Runs examples on GPU `index`, once it is registered and that GPU is current."""

    name = "verify"

    def __init__(self, index: int, guard: int = GUARD_BYTES) -> None:
        self._device = Device("cuda", index)
        self._guard = guard
        self._live: list[GpuCopy] = []

    def matches(self, tensor: Any) -> bool:
        return isinstance(tensor, GpuCopy)

    def describe(self, tensor: Any) -> ArrayInfo:
        return NUMPY.describe(tensor.host)._replace(device=self._device, aligned=True)

    def address(self, tensor: Any) -> int:
        return tensor.address

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        return lambda: self.place(poisoned(dtype, shape, strides))

    def place(self, array: Any) -> GpuCopy:
        """Copies an array to the GPU. A list of arrays becomes an array of their addresses."""
        if isinstance(array, list):
            array = np.array([self.place(target).address for target in array], np.int64)
        self._live.append(GpuCopy(array, self._guard))
        return self._live[-1]

    def run(self, example: Example) -> dict[str, np.ndarray]:
        """Returns the example's results. Raises MemoryError if it wrote outside any array, temporaries included."""
        arrays = self._live = []
        try:
            results = example(self.place)
        finally:
            for array in arrays:
                array.download_and_free()
        if overrun := [array.host.shape for array in arrays if not array.guards_intact()]:
            raise MemoryError(f"bytes were written outside arrays of shapes {overrun}")
        return {name: result.host for name, result in results.items() if result is not None}
