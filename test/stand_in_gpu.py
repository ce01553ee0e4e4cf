"""Runs the guarded arrays of `verify` and the stress checks without a GPU: their driver hands out host memory."""

import ctypes
from contextlib import contextmanager

import numpy as np
from cuda.bindings.driver import CUresult

from fusemm.tensor_adapter import Device, register
from fusemm.tools import guarded


class StandIn:
    def __init__(self):
        self.sizes = []  # Of every allocation so far.
        self._memory = {}
        self.adapter = guarded.GpuCopyAdapter(0)

    def cuMemAlloc(self, size):
        memory = np.zeros(size, np.uint8)
        self.sizes.append(size)
        self._memory[memory.ctypes.data] = memory
        return CUresult.CUDA_SUCCESS, memory.ctypes.data

    def cuMemFree(self, address):
        del self._memory[address]
        return (CUresult.CUDA_SUCCESS,)

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)
        return (CUresult.CUDA_SUCCESS,)

    cuMemcpyDtoH = cuMemcpyHtoD

    def write_byte(self, address):
        ctypes.memset(address, 0, 1)


@contextmanager
def stand_in_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(guarded, "Device", lambda kind, index=None: Device("cpu"))
        gpu = StandIn()
        patch.setattr(guarded, "driver", gpu)
        register(gpu.adapter)
        yield gpu
