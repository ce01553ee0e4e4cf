"""Carries the NumPy arguments of `cases` into each array library and device, and results back."""

import functools
import inspect

import ml_dtypes
import numpy as np
from oracle import FP4

import fusemm

ATOM_VIEW, ATOM_STORED = (3, 4, 1, 5, 2, 0), (5, 2, 4, 0, 1, 3)


def pack(x):
    """Two FP4 codes a byte along the contiguous axis, the first in the low nibble."""
    axis = min((a for a in range(x.ndim) if x.shape[a] > 1), key=lambda a: x.strides[a])
    codes = np.moveaxis(x.view(np.uint8), axis, 0)
    packed = np.empty_like(codes[::2])
    packed[...] = codes[::2] | codes[1::2] << 4
    return np.moveaxis(packed, 0, axis)


def unpack(packed, axis):
    codes = np.stack([packed & 15, packed >> 4], axis + 1)
    return codes.reshape(*packed.shape[:axis], -1, *packed.shape[axis + 1 :]).view(FP4)


def bits(x):
    return x.view(f"uint{8 * x.itemsize}")


class Numpy:
    name, on_gpu, functional = "numpy", False, False

    def array(self, x):
        return pack(x) if x.dtype == FP4 else x.copy(order="K")

    def numpy(self, x):
        return x

    def pointers(self, arrays):
        return self.array(np.array([x.ctypes.data for x in arrays], np.int64))

    def spell(self, fusion, name, x, arguments):
        return x

    def unspell(self, fusion, key, x, arguments):
        return x

    def arguments(self, fusion, arguments):
        """Also returns the targets of each pointer array, which must outlive the call."""
        targets = {
            name: [self.target(x) for x in value] for name, value in arguments.items() if isinstance(value, list)
        }
        converted = {
            name: self.array(self.spell(fusion, name, value, arguments)) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
        }
        return converted | {name: self.pointers(arrays) for name, arrays in targets.items()}, targets

    def target(self, x):
        return self.array(np.ascontiguousarray(x.transpose(ATOM_STORED) if x.ndim == 6 else x))

    def results(self, fusion, arguments, results, targets):
        host = {
            key: None if x is None else self.unspell(fusion, key, self.numpy(x), arguments)
            for key, x in results.items()
        }
        for key, x in host.items():
            if x is not None and x.dtype == np.uint8 and "scales" not in key:
                host[key] = unpack(x, min(x.ndim - 1, 1))
        if "wgrad_ptrs" in targets:
            host["wgrad_tensor"] = np.stack([self.read_target(x) for x in targets["wgrad_ptrs"]])
        return host

    def read_target(self, x):
        return self.numpy(x)

    def call(self, function, arguments):
        return function(**arguments)

    def run(self, fusion, arguments):
        converted, targets = self.arguments(fusion, arguments)
        return self.results(
            fusion, arguments, self.call(getattr(fusemm, f"{fusion}_wrapper_sm100"), converted), targets
        )


class Torch(Numpy):
    def __init__(self, device):
        import torch

        self.torch, self.device, self.name, self.on_gpu = torch, device, f"torch-{device}", device == "cuda"

    def array(self, x):
        dtype = getattr(self.torch, "float4_e2m1fn_x2" if x.dtype == FP4 else x.dtype.name)
        x = super().array(x)
        return self.torch.from_numpy(x.view(f"int{8 * x.itemsize}")).to(self.device, copy=True).view(dtype)

    def numpy(self, x):
        name = str(x.dtype).removeprefix("torch.")
        raw = x.detach().view(getattr(self.torch, f"int{8 * x.element_size()}")).cpu().numpy()
        return raw.view(np.uint8 if "float4" in name else getattr(ml_dtypes, name, name))

    def pointers(self, arrays):
        return self.array(np.array([x.data_ptr() for x in arrays], np.int64))


class Jax(Numpy):
    """Uses the row-major spelling of each layout, and calls under `jit`."""

    functional = True

    def __init__(self, device):
        import jax

        self.jax, self.device, self.name, self.on_gpu = jax, jax.devices(device)[0], f"jax-{device}", device == "cuda"

    def array(self, x):
        return self.jax.device_put(
            np.array(pack(x) if x.dtype == FP4 else x, order="C"), self.device
        ).block_until_ready()

    def numpy(self, x):
        return np.asarray(x)

    def read_target(self, x):
        return np.asarray(self.jax.numpy.copy(x))  # XLA does not know that it changed, and may hold a stale host copy.

    def pointers(self, arrays):
        return self.array(np.array([x.unsafe_buffer_pointer() for x in arrays], np.int64).view(np.uint8))

    def spell(self, fusion, name, x, arguments):
        if x.ndim == 6:
            return x.transpose(ATOM_STORED)
        if fusion == "grouped_gemm_wgrad":
            return x.T if name == "b_tensor" and x.dtype == FP4 else x
        if name == "bias_tensor":
            return x.T
        if name == "b_tensor" and arguments.get("b_major") == "n":
            return x.transpose(2, 1, 0)
        return x.transpose(2, 0, 1) if x.ndim == 3 and x.shape[2] > 1 else x

    def unspell(self, fusion, key, x, arguments):
        if x.ndim == 6:
            return x.transpose(ATOM_VIEW)
        batched = "a_tensor" in arguments and arguments["a_tensor"].shape[2:] > (1,)
        return x.transpose(1, 2, 0) if batched and key != "amax_tensor" else x

    def call(self, function, arguments):
        arrays = {name: x for name, x in arguments.items() if isinstance(x, self.jax.Array)}
        return self.jax.block_until_ready(self.jax.jit(lambda traced: function(**arguments | traced))(arrays))


@functools.cache
def library(name):
    kind, _, device = name.partition("-")
    return Numpy() if kind == "numpy" else {"torch": Torch, "jax": Jax}[kind](device)


def class_of(fusion, arguments):
    if fusion == "gemm_proj_rope_mxfp8":
        return fusemm.GemmProjRopeMxfp8Mxfp8InSm100 if "x_scale" in arguments else fusemm.GemmProjRopeMxfp8Bf16InSm100
    return getattr(fusemm, fusion.title().replace("_", "") + "Sm100")


def construct(cls, values):
    """Builds a class from `values`, which are named as for a wrapper. Also returns the arguments of `execute`."""

    def pick(function):
        chosen = {}
        for name, parameter in inspect.signature(function).parameters.items():
            short = name.removeprefix("sample_")
            spellings = [name] if short == name else [f"{short}_tensor", short]
            found = [key for key in [*spellings, short.removesuffix("_code")] if key in values]
            if found or parameter.default is parameter.empty:
                chosen[name] = values[found[0]] if found else None
        return chosen

    op = cls(**pick(cls))
    return op, pick(op.execute)
