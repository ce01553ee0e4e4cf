"""The main job: a gate/up projection and SwiGLU as one kernel, on the GPU if there is one."""

from importlib.util import find_spec

import ml_dtypes
import numpy as np

import fusemm
from fusemm.runtime import device

rng = np.random.default_rng(0)
tokens = 512
hidden = 1024
intermediate = 3072
x = rng.standard_normal((tokens, hidden)).astype(ml_dtypes.bfloat16)
w = (rng.standard_normal((2 * intermediate, hidden)) / hidden**0.5).astype(ml_dtypes.bfloat16)  # Gate, then up.


def in_torch(on_gpu):
    import torch

    place = "cuda" if on_gpu else "cpu"
    tensors = [torch.from_numpy(array.astype(np.float32)).to(place, torch.bfloat16) for array in (x, w)]
    return fusemm.linear(*tensors, activation="swiglu").float().cpu().numpy()


def in_jax(on_gpu):
    import jax

    arrays = jax.device_put((x, w), jax.devices("gpu" if on_gpu else "cpu")[0])
    return np.asarray(jax.jit(lambda x, w: fusemm.linear(x, w, activation="swiglu"))(*arrays))


def in_numpy(on_gpu):
    return fusemm.linear(x, w, activation="swiglu")


def sees_gpu(framework):
    if not device.count() or device.facts(0).capability not in device.ARCHITECTURES:
        return False
    module = __import__(framework)
    return module.cuda.is_available() if framework == "torch" else module.default_backend() == "gpu"


installed = [name for name in ("torch", "jax") if find_spec(name)]
with_gpu = next(filter(sees_gpu, installed), None)
on_gpu = with_gpu is not None
framework = with_gpu or next(iter(installed), "numpy")
run = {"torch": in_torch, "jax": in_jax, "numpy": in_numpy}[framework]
y = run(on_gpu).astype(np.float64)

gate, up = np.split(x.astype(np.float64) @ w.astype(np.float64).T, 2, axis=1)
exact = gate / (1 + np.exp(-gate)) * up
error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
back_end = f"the GPU ({device.facts(0).name})" if on_gpu else "the host back end"
print(f"SwiGLU GEMM {tokens} x {hidden} -> {intermediate} from {framework}, on {back_end}")
print(f"relative error against float64: {error:.2e} (rounding the result to bf16 alone gives about 1.7e-03)")
raise SystemExit(int(not error < 3e-3))
