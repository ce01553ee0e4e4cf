"""What the CUDA driver says of each GPU. No framework is asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver

from . import targets

ARCHITECTURES = {entry.capability: name for name, entry in targets.ARCHITECTURES.items()}

_LONGEST_NAME = 128
_FIRST_DRIVER_RELEASE = {12: 525, 13: 580}  # Of each major version of CUDA.


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


class Facts(NamedTuple):
    """A GPU's model, compute capability and number of SMs."""

    name: str
    capability: tuple[int, int]
    sm_count: int

    @property
    def arch(self) -> str:
        """The architecture to compile for, such as "sm_90a". Raises RuntimeError if fusemm does not support it."""
        if self.capability not in ARCHITECTURES:
            found = _dotted(self.capability)
            supported = ", ".join(map(_dotted, ARCHITECTURES))
            raise RuntimeError(f"{self.name} has compute capability {found}; fusemm supports {supported}")
        return ARCHITECTURES[self.capability]


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver returned beside its status. Raises RuntimeError if the call failed."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA driver error {result[0].name}")
    return result[-1]


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver supports, or None without a driver."""
    try:
        number = checked(driver.cuDriverGetVersion())
    except (RuntimeError, OSError):
        return None
    major, rest = divmod(number, 1000)
    return major, rest // 10


def needed_cuda() -> tuple[int, str]:
    """The major version of CUDA that the driver must support, and the installed package that asks for it.

    Kernels are loaded as machine code, which any driver of their compiler's major version accepts.
    """
    import cutlass  # Slow, and not needed to count GPUs.

    bindings = driver.CUDA_VERSION // 1000
    if bindings > cutlass.CUDA_VERSION.major:
        return bindings, "cuda-bindings"
    return cutlass.CUDA_VERSION.major, "nvidia-cutlass-dsl"


def describe_needed_driver() -> str:
    """Such as "CUDA 13.0 or newer (release 580)"."""
    major, _ = needed_cuda()
    if major in _FIRST_DRIVER_RELEASE:
        return f"CUDA {major}.0 or newer (release {_FIRST_DRIVER_RELEASE[major]})"
    return f"CUDA {major}.0 or newer"


def check_driver() -> None:
    """Raises RuntimeError, with the versions found and needed, if the driver is too old for the installed packages."""
    found = driver_version()
    major, package = needed_cuda()
    if found is None or found[0] >= major:
        return
    advice = "Update the driver"
    if found[0] in _FIRST_DRIVER_RELEASE:
        advice += f", or install the CUDA {found[0]} builds of nvidia-cutlass-dsl and cuda-bindings"
    raise RuntimeError(
        f"The NVIDIA driver supports CUDA {_dotted(found)}, but the installed {package} needs "
        f"{describe_needed_driver()}. {advice}."
    )


@cache
def count() -> int:
    """The number of GPUs, which is zero without a driver."""
    try:
        checked(driver.cuInit(0))
        return checked(driver.cuDeviceGetCount())
    except (RuntimeError, OSError):  # No driver library, or no device.
        return 0


def index() -> int:
    """The number of this thread's current GPU."""
    status, device = driver.cuCtxGetDevice()
    return int(device) if status == driver.CUresult.CUDA_SUCCESS else 0


@cache
def facts(number: int) -> Facts:
    """Describes GPU `number`. Raises RuntimeError if there is none, or if the driver is too old."""
    check_driver()
    if not 0 <= number < count():
        raise RuntimeError(f"CUDA is not available on device cuda:{number}: found {count()} GPUs")
    device = checked(driver.cuDeviceGet(number))

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(driver.cuDeviceGetAttribute(key, device))

    name = checked(driver.cuDeviceGetName(_LONGEST_NAME, device)).split(b"\0")[0].decode()
    capability = (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR"))
    return Facts(name, capability, attribute("MULTIPROCESSOR_COUNT"))


@cache
def _primary_context(number: int) -> Any:
    facts(number)  # Starts the driver, and checks that there is such a device.
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))


@contextmanager
def current(number: int) -> Iterator[None]:
    """Makes GPU `number` this thread's current one for the block."""
    checked(driver.cuCtxPushCurrent(_primary_context(number)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
