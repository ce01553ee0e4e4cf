"""A MoE block in Flax, trained on a mesh of data by experts. It is saved, and resumed on half as many devices.

It runs on every GPU, or on four devices forced on the CPU.
"""

import math
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import fusemm

jax.config.update("jax_num_cpu_devices", 4)

HIDDEN = 32
STEPS = 20  # Before the checkpoint, and after it.


class MoEBlock(nnx.Module):
    """A router, and gated experts that are sharded along the mesh axis "experts"."""

    def __init__(self, hidden, inner, experts, top_k, *, rngs):
        # Each expert starts as a dense layer of its shape would.
        initial = nnx.initializers.lecun_uniform(in_axis=-1, out_axis=-2, batch_axis=0)
        by_expert = jax.P("experts")
        self.top_k = top_k
        self.router = nnx.Linear(hidden, experts, use_bias=False, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)
        self.w_up = nnx.Param(initial(rngs.params(), (experts, 2 * inner, hidden), out_sharding=by_expert))
        self.w_down = nnx.Param(initial(rngs.params(), (experts, hidden, inner), out_sharding=by_expert))

    def __call__(self, x):
        """The result, and a load-balancing loss, which is 1 if the experts are used evenly."""
        logits = self.router(x)
        weights, ids = fusemm.route(logits, self.top_k)
        operands = (array.astype(jnp.bfloat16) for array in (x, self.w_up[...], self.w_down[...]))
        y = fusemm.moe(*operands, ids, weights)

        experts = logits.shape[-1]
        share_of_choices = (ids[..., None] == jnp.arange(experts)).mean(axis=(0, 1))
        share_of_scores = jax.nn.softmax(logits).mean(axis=0)
        return y.astype(x.dtype), experts * (share_of_choices * share_of_scores).sum()


def mesh_on(devices):
    along_experts = math.gcd(len(devices), 2)
    shape = (len(devices) // along_experts, along_experts)
    return jax.make_mesh(shape, ("data", "experts"), (jax.sharding.AxisType.Explicit,) * 2, devices=devices)


@nnx.jit
def new_training():
    block = MoEBlock(HIDDEN, inner=64, experts=4, top_k=2, rngs=nnx.Rngs(0))
    return block, nnx.Optimizer(block, optax.adam(2e-2), wrt=nnx.Param)


@nnx.jit
def step(block, optimizer, x):
    def loss_of(block):
        y, imbalance = block(x)
        return jnp.square(y - x * x[:, ::-1]).mean() + 0.01 * imbalance

    loss, gradients = nnx.value_and_grad(loss_of)(block)
    optimizer.update(block, gradients)
    return loss


def train(block, optimizer):
    losses = []
    for _ in range(STEPS):
        batch = np.random.default_rng(int(optimizer.step[...])).normal(size=(384, HIDDEN)).astype(np.float32)
        losses.append(float(step(block, optimizer, jax.device_put(batch, jax.P("data")))))
    return losses


many = mesh_on(jax.devices())
few = mesh_on(jax.devices()[: max(many.size // 2, 1)])

with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    path = Path(folder) / "checkpoint"
    with jax.set_mesh(many):
        training = new_training()
        before = train(*training)
        checkpointer.save(path, nnx.state(training))
        checkpointer.wait_until_finished()
        uninterrupted = train(*training)

    with jax.set_mesh(few):
        training = new_training()  # Its arrays tell Orbax how to shard what it reads.
        nnx.update(training, checkpointer.restore(path, nnx.state(training)))
        resumed = train(*training)

print(f"loss {before[0]:.3f} -> {before[-1]:.3f} on {many.size} {jax.default_backend()} devices")
print(f"resumed on {few.size}: {resumed[-1]:.3f}, against {uninterrupted[-1]:.3f} without a break")
np.testing.assert_allclose(resumed, uninterrupted, rtol=2e-2)
raise SystemExit(int(not resumed[-1] < before[0] / 2))
