"""Describes JAX arrays and tracers. Their work goes through XLA, in `fusemm.jax`, and never through addresses."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .numpy_adapter import stored_name
from .protocol import ArrayInfo, Device, Shape, TensorAdapter, row_major_strides


def as_device(device: Any) -> Device:
    """One of JAX's devices as ours."""
    return Device("cuda" if device.platform == "gpu" else device.platform, device.id)


class JaxAdapter(TensorAdapter):
    """Its arrays are immutable, so a call only returns new ones."""

    name = "jax"
    functional = True

    def matches(self, tensor: Any) -> bool:
        jax = sys.modules.get("jax")
        return jax is not None and isinstance(tensor, jax.Array | jax.core.Tracer)

    def describe(self, tensor: Any) -> ArrayInfo:
        device = None
        if not isinstance(tensor, sys.modules["jax"].core.Tracer) and tensor.committed:  # Others move when needed.
            device = as_device(min(tensor.devices(), key=lambda device: device.id))
        return ArrayInfo(stored_name(np.dtype(tensor.dtype)), tensor.shape, row_major_strides(tensor.shape), device)

    def address(self, tensor: Any) -> int:
        return tensor.unsafe_buffer_pointer()

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        import jax

        target = next(found for found in jax.local_devices(backend=device.type) if found.id == (device.index or 0))
        return lambda: jax.numpy.zeros(shape, dtype, device=target).block_until_ready()
