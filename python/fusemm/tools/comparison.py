"""One child of `verify`: runs an example on the GPU and on the host, and exits with 0 only if they agree.

It needs no framework, as its GPU arrays come straight from the driver.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from ..formats.dtypes import BITS, FP4, U8
from ..runtime import device
from ..tensor_adapter import ArrayInfo, Device, TensorAdapter, adapter_for, register
from ..tensor_adapter.protocol import Shape
from .examples import EXAMPLES, Place, on_host

_GUARD = 4096
_live: list["GpuCopy"] = []


class GpuCopy:
    """A NumPy array on the GPU, with the same strides. Round it and in its gaps lie 0xFF bytes, which read as NaN."""

    def __init__(self, array: np.ndarray, guard: int = _GUARD) -> None:
        span = array.itemsize + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
        self._bytes = np.full(max(span, 1) + 2 * guard, 0xFF, np.uint8)
        self.host = np.ndarray(array.shape, array.dtype, self._bytes, guard, array.strides)
        self._raw = self.host.view(f"uint{8 * array.itemsize}")
        self._raw[...] = array.view(self._raw.dtype)
        self._start = int(device.checked(driver.cuMemAlloc(self._bytes.size)))
        self.address = self._start + guard
        device.checked(driver.cuMemcpyHtoD(self._start, self._bytes.ctypes.data, self._bytes.size))
        _live.append(self)

    def download(self) -> np.ndarray:
        device.checked(driver.cuMemcpyDtoH(self._bytes.ctypes.data, self._start, self._bytes.size))
        return self.host.copy()

    def release(self) -> bool:
        """Frees it, and tells whether the bytes round it were left alone."""
        self.download()
        device.checked(driver.cuMemFree(self._start))
        self._raw[...] = np.iinfo(self._raw.dtype).max
        return bool((self._bytes == 0xFF).all())


class GpuCopyAdapter(TensorAdapter):
    name = "verify"

    def __init__(self, index: int, guard: int = _GUARD) -> None:
        self._device, self._guard = Device("cuda", index), guard

    def matches(self, tensor: Any) -> bool:
        return isinstance(tensor, GpuCopy)

    def describe(self, tensor: Any) -> ArrayInfo:
        return _numpy().describe(tensor.host)._replace(device=self._device, aligned=True)

    def address(self, tensor: Any) -> int:
        return tensor.address

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        def poisoned() -> GpuCopy:
            array = _numpy().allocator(U8 if dtype == FP4 else dtype, shape, strides, device)()
            array.view(f"uint{8 * array.itemsize}")[...] = 2 ** (8 * array.itemsize) - 1
            return GpuCopy(array, self._guard)

        return poisoned

    def place(self, array: Any) -> GpuCopy:
        if isinstance(array, list):
            array = np.array([self.place(target).address for target in array], np.int64)
        return GpuCopy(array, self._guard)

    def run(self, example: Callable[[Place], dict[str, Any]]) -> dict[str, np.ndarray]:
        """Downloads the results, and checks the guard bytes of every array, temporaries included."""
        try:
            found = {key: x.download() for key, x in example(self.place).items() if x is not None}
        finally:
            overrun = [array.host.shape for array in _live if not array.release()]
            _live.clear()
        if overrun:
            raise MemoryError(f"bytes were written outside arrays of shapes {overrun}")
        return found


def _numpy() -> TensorAdapter:
    adapter = adapter_for(np.empty(0))
    assert adapter
    return adapter


def disagreement(found: np.ndarray, wanted: np.ndarray) -> str | None:
    """Narrow types are compared as bytes, of which a few may fall either side of a rounding boundary."""
    if BITS[wanted.dtype.name] == 8:
        differing = np.count_nonzero(found.view(np.uint8) != wanted.view(np.uint8))
        return f"{differing} of {found.size} bytes differ" if differing > 0.01 * found.size + 2 else None
    a, b = found.astype(np.float64), wanted.astype(np.float64)
    scale = math.sqrt(np.sum(b[np.isfinite(b)] ** 2) / (np.count_nonzero(b) or 1))
    wrong = ~np.isclose(a, b, rtol=0.02, atol=0.02 * scale)
    return f"{wrong.sum()} of {wrong.size} elements differ" if wrong.any() else None


def compare(found: dict[str, Any], wanted: dict[str, Any]) -> int:
    problems = {key: disagreement(found[key], x) for key, x in wanted.items() if x is not None}
    for key, problem in problems.items():
        if problem:
            print(f"wrong numbers in {key}: {problem}")
    return int(any(problems.values()))


def main(label: str, index: int) -> int:
    register(adapter := GpuCopyAdapter(index))
    with device.current(index):
        found = adapter.run(EXAMPLES[label])
    return compare(found, EXAMPLES[label](on_host))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
