"""Experts spread over a mesh axis: over every GPU, or over four devices forced on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import fusemm

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices(), ("experts",))
split = PartitionSpec("experts")
tokens = 48 * mesh.size
hidden = 64
inner = 32
experts = 4 * mesh.size
top_k = 2
shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner), (tokens, experts)
x, w_up, w_down, scores = (
    jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) / 4 for i, shape in enumerate(shapes)
)
weights, ids = jax.lax.top_k(jax.nn.softmax(scores), top_k)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
def layer(x, w_up, w_down, ids, weights):
    return fusemm.jax.expert_parallel_moe(x, w_up, w_down, ids, weights, axis_name="experts")


arrays = jax.device_put((x, w_up, w_down, ids, weights), NamedSharding(mesh, split))
gradient = jax.grad(lambda w: layer(arrays[0], w, *arrays[2:]).astype(jnp.float32).sum())(arrays[1])

expected = fusemm.moe(x, w_up, w_down, ids, weights)
np.testing.assert_allclose(np.float32(layer(*arrays)), np.float32(expected), rtol=2e-2, atol=1e-3)
norm = np.linalg.norm(np.float32(gradient))
print(f"{mesh.size} {jax.default_backend()} devices: matches one; gradient norm {norm:.1f}")
