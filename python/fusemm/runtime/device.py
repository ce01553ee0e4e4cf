"""What the CUDA driver says of each GPU. No framework is asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver

from . import targets

ARCHITECTURES = {entry.capability: name for name, entry in targets.ARCHITECTURES.items()}


class Facts(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int

    @property
    def arch(self) -> str:
        if self.capability not in ARCHITECTURES:
            found, *known = (".".join(map(str, capability)) for capability in (self.capability, *ARCHITECTURES))
            raise RuntimeError(f"{self.name} has compute capability {found}; fusemm supports {', '.join(known)}")
        return ARCHITECTURES[self.capability]


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error {result[0].name}")
    return result[-1]


@cache
def count() -> int:
    try:
        checked(driver.cuInit(0))
        return checked(driver.cuDeviceGetCount())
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
    device = checked(driver.cuDeviceGet(number))
    major, minor, sm_count = (
        checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
    return Facts(name, (major, minor), sm_count)


@cache
def _primary_context(number: int) -> Any:
    facts(number)  # Starts the driver, and checks that there is such a device.
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))


@contextmanager
def current(number: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(_primary_context(number)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
