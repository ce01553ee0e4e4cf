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
random = np.random.default_rng(0)
x, w_up, w_down, logits = ((random.normal(size=shape) / 4).astype(jnp.bfloat16) for shape in shapes)
weights, ids = fusemm.route(logits, top_k)


@jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
def layer(x, w_up, w_down, ids, weights):
    return fusemm.jax.expert_parallel_moe(x, w_up, w_down, ids, weights, axis_name="experts")


arrays = jax.device_put((x, w_up, w_down, ids, weights), NamedSharding(mesh, split))


def total(w_up):
    y = layer(arrays[0], w_up, *arrays[2:])
    return y.astype(jnp.float32).sum(), y


gradient, y = jax.jit(jax.grad(total, has_aux=True))(arrays[1])

expected = fusemm.moe(x, w_up, w_down, ids, weights)
np.testing.assert_allclose(np.float32(y), np.float32(expected), rtol=2e-2, atol=1e-3)
norm = np.linalg.norm(np.float32(gradient))
print(f"{mesh.size} {jax.default_backend()} devices: matches one; gradient norm {norm:.1f}")
