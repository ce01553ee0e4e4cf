"""Inside `jax.jit`, with the row-major spelling of the weights: (experts, N, K)."""

import jax
import jax.numpy as jnp
import numpy as np

import fusemm

sizes = np.array([100, 0, 37, 300])
n = 512
k = 128
rows = sizes.sum()
experts = len(sizes)
a = jax.random.normal(jax.random.key(0), (rows, k), jnp.bfloat16)
weights = jax.random.normal(jax.random.key(1), (experts, n, k), jnp.bfloat16) / k**0.5


@jax.jit
def experts_glu(a, weights, sizes):
    d, _ = fusemm.grouped_gemm_glu_jax_sm100(a, sizes.cumsum(), jnp.ones(experts), weights, n, jnp.ones(rows))
    return d


z = np.einsum("mk,mnk->mn", np.float32(a), np.float32(weights)[np.repeat(range(experts), sizes)])
gate, up = np.moveaxis(z.reshape(rows, -1, 2, 32), 2, 0)
expected = (gate / (1 + np.exp(-gate)) * up).reshape(rows, -1)
np.testing.assert_allclose(np.float32(experts_glu(a, weights, sizes)), expected, rtol=1e-2, atol=1e-4)
print(f"grouped_gemm_glu_jax_sm100 matches NumPy on {jax.default_backend()}")
