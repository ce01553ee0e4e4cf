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
from .examples import EXAMPLES, on_host


class GpuCopy:
    """A compact NumPy array's bytes on the GPU. They are freed when the process ends."""

    def __init__(self, array: np.ndarray) -> None:
        self.host = array.copy(order="K")
        self.address = int(device.checked(driver.cuMemAlloc(max(array.nbytes, 1))))
        device.checked(driver.cuMemcpyHtoD(self.address, self.host.ctypes.data, array.nbytes))

    def download(self) -> np.ndarray:
        device.checked(driver.cuMemcpyDtoH(self.host.ctypes.data, self.address, self.host.nbytes))
        return self.host


class GpuCopyAdapter(TensorAdapter):
    name = "verify"

    def __init__(self, index: int) -> None:
        self._device = Device("cuda", index)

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
            return GpuCopy(array)

        return poisoned


def _numpy() -> TensorAdapter:
    adapter = adapter_for(np.empty(0))
    assert adapter
    return adapter


def on_gpu(array: Any) -> GpuCopy:
    return GpuCopy(np.array([GpuCopy(x).address for x in array], np.int64) if isinstance(array, list) else array)


def disagreement(found: np.ndarray, wanted: np.ndarray) -> str | None:
    """Narrow types are compared as bytes, of which a few may fall either side of a rounding boundary."""
    if BITS[wanted.dtype.name] == 8:
        differing = np.mean(found.view(np.uint8) != wanted.view(np.uint8))
        return f"{differing:.1%} of its bytes differ" if differing > 0.01 else None
    a, b = found.astype(np.float64), wanted.astype(np.float64)
    scale = math.sqrt(np.mean(b[np.isfinite(b)] ** 2))
    wrong = ~np.isclose(a, b, rtol=0.02, atol=0.02 * scale)
    return f"{wrong.sum()} of {wrong.size} elements differ" if wrong.any() else None


def compare(found: dict[str, Any], wanted: dict[str, Any]) -> int:
    problems = {key: disagreement(found[key], x) for key, x in wanted.items() if x is not None}
    for key, problem in problems.items():
        if problem:
            print(f"wrong numbers in {key}: {problem}")
    return int(any(problems.values()))


def main(label: str, index: int) -> int:
    register(GpuCopyAdapter(index))
    with device.current(index):
        results = EXAMPLES[label](on_gpu)
        found = {key: x.download() for key, x in results.items() if x is not None}
    return compare(found, EXAMPLES[label](on_host))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
