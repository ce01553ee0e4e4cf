"""A 2-D kernel of one's own with a backward pass, trained in torch and in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from cutlass import cute

import fusemm


def gain_on_host(y, x, gains):
    y[...] = x * gains


def gain_backward_on_host(grad_gains, grad_y, x):
    grad_gains[...] = x * grad_y


@fusemm.kernel(outputs=["y"], host=gain_on_host)
def gain(at, y: cute.Tensor, x: cute.Tensor, gains: cute.Tensor):
    y[at] = x[at] * gains[at]


def gain_backward(at, grad_gains: cute.Tensor, grad_y: cute.Tensor, x: cute.Tensor):
    grad_gains[at] = x[at] * grad_y[at]


gain.backward(gain_backward, host=gain_backward_on_host)


def loss(gains, x, y):
    return ((gain(y, x, gains, thread_count=x.shape) - 3 * x) ** 2).sum()


image = np.random.default_rng(0).uniform(0.7, 1.0, (45, 70)).astype(np.float32)

x = torch.tensor(image, device="cuda" if torch.cuda.is_available() else "cpu")
gains = torch.zeros_like(x, requires_grad=True)
optimiser = torch.optim.SGD([gains], lr=0.5)
for _ in range(20):
    optimiser.zero_grad()
    loss(gains, x, torch.empty_like(x)).backward()
    optimiser.step()
np.testing.assert_allclose(gains.detach().cpu(), 3, rtol=1e-4)

step = jax.jit(lambda gains, x: gains - 0.5 * jax.grad(loss)(gains, x, jnp.zeros_like(x)))
gains = jnp.zeros_like(image)
for _ in range(20):
    gains = step(gains, image)
np.testing.assert_allclose(gains, 3, rtol=1e-4)
print(f"both learnt the gain: torch on {x.device}, JAX on {jax.default_backend()}")
