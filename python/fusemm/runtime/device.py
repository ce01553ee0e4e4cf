"""What the CUDA driver says of each GPU. No framework is asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver

ARCHITECTURES = {(9, 0): "sm_90a"}


class Facts(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int

    @property
    def arch(self) -> str:
        if self.capability not in ARCHITECTURES:
            major, minor = self.capability
            raise RuntimeError(
                f"{self.name} has compute capability {major}.{minor}; fusemm's kernels need 9.0 (H100, H200). "
                "Arrays on the CPU run anywhere."
            )
        return ARCHITECTURES[self.capability]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error {result[0].name}")
    return result[-1]


@cache
def count() -> int:
    try:
        _checked(driver.cuInit(0))
        return _checked(driver.cuDeviceGetCount())
    except (RuntimeError, OSError):  # No driver library, or no device.
        return 0


def index() -> int:
    """Of this thread's current device."""
    status, device = driver.cuCtxGetDevice()
    return int(device) if status == driver.CUresult.CUDA_SUCCESS else 0


@cache
def facts(number: int) -> Facts:
    if number >= count():
        raise RuntimeError(f"CUDA is not available on device cuda:{number}: found {count()} GPUs")
    device = _checked(driver.cuDeviceGet(number))
    major, minor, sm_count = (
        _checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = _checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
    return Facts(name, (major, minor), sm_count)


@cache
def _primary_context(number: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(number))))


@contextmanager
def current(number: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_primary_context(number)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
