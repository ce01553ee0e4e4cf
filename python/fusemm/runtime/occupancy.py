"""How many clusters a GPU runs at once, which only its driver knows."""

from functools import cache

from cuda.bindings import driver

from . import device

# Our GEMMs take a whole SM each, by their shared memory. An empty kernel that takes as much fits just as often.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def _clusters(function: driver.CUfunction, size: int, shared_bytes: int) -> int:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x = size
    attribute.value.clusterDim.y = attribute.value.clusterDim.z = 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX = size
    launch.gridDimY = launch.gridDimZ = 1
    launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
    launch.sharedMemBytes = shared_bytes
    launch.attrs = [attribute]
    launch.numAttrs = 1
    answer = driver.cuOccupancyMaxActiveClusters(function, launch)
    if answer[0] == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return 0
    return device.checked(answer)


@cache
def cluster_capacity(number: int, sizes: tuple[int, ...], shared_bytes: int) -> tuple[tuple[int, int], ...]:
    """For each size, how many clusters of blocks with that much shared memory fit on GPU `number`."""
    if not sizes:
        return ()
    names = driver.CUfunction_attribute
    with device.current(number):
        # Never unloaded, since unloading waits for all work on the GPU.
        module = device.checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        function = device.checked(driver.cuModuleGetFunction(module, b"empty"))
        settings = {
            names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: shared_bytes,
            names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1,
        }
        for name, value in settings.items():
            device.checked(driver.cuFuncSetAttribute(function, name, value))
        return tuple((size, _clusters(function, size, shared_bytes)) for size in sizes)
