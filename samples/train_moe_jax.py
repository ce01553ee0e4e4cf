"""Trains a small mixture of experts, router included, in JAX, with the whole loop under `jit`."""

import jax
import jax.numpy as jnp

import fusemm

hidden = 32
inner = 64
experts = 4
top_k = 2
shapes = {"router": (experts, hidden), "w_up": (experts, 2 * inner, hidden), "w_down": (experts, hidden, inner)}
weights = {
    name: jax.random.normal(jax.random.key(seed), shape) / shape[-1] ** 0.5
    for seed, (name, shape) in enumerate(shapes.items())
}


def loss_of(weights, x):
    scores, ids = jax.lax.top_k(x @ weights["router"].T, top_k)
    operands = (array.astype(jnp.bfloat16) for array in (x, weights["w_up"], weights["w_down"]))
    return jnp.square(fusemm.moe(*operands, ids, jax.nn.softmax(scores)) - x * jnp.roll(x, 1, 1)).mean()


def step(weights, key):
    loss, gradients = jax.value_and_grad(loss_of)(weights, jax.random.normal(key, (256, hidden)))
    return jax.tree.map(lambda w, g: w - 1e-2 * g / jnp.sqrt(jnp.square(g).mean()), weights, gradients), loss


_, losses = jax.jit(lambda weights: jax.lax.scan(step, weights, jax.random.split(jax.random.key(9), 200)))(weights)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {jax.default_backend()}")
raise SystemExit(int(not losses[-1] < losses[0] / 4))
