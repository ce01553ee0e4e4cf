"""Random parts of quantised weights, as checkpoints store them, and their values. Nothing here uses the package."""

import numpy as np
from oracle import BF16, E4M3, E8M0, F32

NAMES = ("mxfp8", "mxfp4", "nvfp4", "fp8_block", "fp8_channel", "int4")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALE_DTYPES = {"mxfp8": E8M0, "mxfp4": E8M0, "nvfp4": E4M3, "fp8_block": F32, "fp8_channel": F32, "int4": BF16}


def block_of(name, depth, group_size):
    """How many elements share a scale, along N and along K."""
    return {
        "mxfp8": (1, 32),
        "mxfp4": (1, 32),
        "nvfp4": (1, 16),
        "fp8_block": (128, 128),
        "fp8_channel": (1, depth),
        "int4": (1, group_size),
        "e5m2_16x64": (16, 64),
    }[name]


def random_parts(name, shape, group_size=32, scale_dtype=None, zero_points=False, tensor_scale=None, seed=0):
    """Keyword arguments of `from_parts`, in NumPy. `tensor_scale` is that part's shape."""
    random = np.random.default_rng(seed)
    *stack, rows, depth = shape
    if name.endswith("4"):
        parts = {"values": random.integers(0, 256, (*stack, rows, depth // 2), np.uint8)}
    else:
        parts = {"values": (random.standard_normal(shape) * 4).astype(E4M3)}
    block_rows, block_depth = block_of(name, depth, group_size)
    grid = (*stack, -(-rows // block_rows), -(-depth // block_depth))
    scales = 2.0 ** random.uniform(-6, -3, grid)
    dtype = scale_dtype or SCALE_DTYPES[name]
    parts["scales"] = scales.astype(E8M0).view(np.uint8) if dtype == np.uint8 else scales.astype(dtype)
    if zero_points:
        parts["zero_points"] = random.integers(0, 16, grid, np.uint8)
    if tensor_scale is not None:
        parts["tensor_scale"] = np.asarray(2.0 ** random.uniform(-3, 1, tensor_scale), F32)
    if name == "int4" and depth % group_size:
        parts["group_size"] = group_size
    return parts


def decode(name, values, scales, zero_points=None, tensor_scale=None, group_size=None):
    """The weight, in float64."""
    if values.dtype == np.uint8:
        codes = np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1)
        weight = codes.astype(np.float64) if name == "int4" else E2M1[codes]
    else:
        weight = values.astype(np.float64)
    rows, depth = weight.shape[-2:]
    block_rows, block_depth = block_of(name, depth, int(group_size or depth // scales.shape[-1]))

    def at_each_element(grid):
        return grid[..., np.arange(rows)[:, None] // block_rows, np.arange(depth) // block_depth].astype(np.float64)

    if name == "int4":
        weight = weight - (8 if zero_points is None else at_each_element(zero_points))
    weight = weight * (2.0 ** (at_each_element(scales) - 127) if scales.dtype == np.uint8 else at_each_element(scales))
    if tensor_scale is None:
        return weight
    if tensor_scale.ndim == weight.ndim - 1:
        return weight * tensor_scale.repeat(rows // 2, -1)[..., None]
    return weight * tensor_scale[..., None, None]


def placed(lib, parts):
    """The parts in one of `libraries`."""
    return {
        name: lib.array(part.reshape(-1)).reshape(part.shape) if isinstance(part, np.ndarray) else part
        for name, part in parts.items()
    }


def on_host(lib, parts):
    """The inverse of `placed`."""
    return {name: lib.numpy(part.reshape(-1)).reshape(tuple(part.shape)) for name, part in parts.items()}
