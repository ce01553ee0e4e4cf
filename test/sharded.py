"""Reads the collectives out of compiled JAX programs, and runs a layer with its gradients."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest

BYTES = {"pred": 1, "u8": 1, "f8e4m3fn": 1, "bf16": 2, "f16": 2, "u16": 2, "f32": 4, "s32": 4, "u32": 4}
KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"


@pytest.fixture
def quick_compiles():
    """These programs are tiny, so nearly all of a test's time would go into optimising machine code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


class Collective(NamedTuple):
    kind: str
    dtype: str
    shape: tuple

    @property
    def nbytes(self):
        return BYTES[self.dtype] * math.prod(self.shape)


def collectives(compiled):
    """One for each array that a collective returns."""
    found = []
    for arrays, kind in re.findall(rf" = (.*?) ({KINDS})(?:-start)?\(", compiled.as_text()):
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", arrays):
            found.append(Collective(kind, dtype, tuple(int(size) for size in shape.split(",") if size)))
    return found


def mesh_of(kind="Auto", device="cpu", **sizes):
    """`kind` is that of all axes, or of each."""
    kinds = [kind] * len(sizes) if isinstance(kind, str) else kind
    devices = np.reshape(jax.devices(device)[: math.prod(sizes.values())], tuple(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=tuple(jax.sharding.AxisType[name] for name in kinds))


def adapter(experts, width, depth, rank=2):
    """(A, B), without an axis of experts if there are none."""
    random, stack = np.random.default_rng(width), (experts,) if experts else ()
    return tuple(
        random.normal(size=(*stack, *shape)).astype(np.float32) / 4 for shape in ((rank, depth), (width, rank))
    )


def is_trained(value):
    if isinstance(value, tuple):
        return all(map(is_trained, value))
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def with_gradients(function):
    """From `function(**arrays)`, one that also returns the gradients of half its result's squared norm."""

    def run(arrays):
        trained = {name: value for name, value in arrays.items() if is_trained(value)}
        y, pullback = jax.vjp(lambda trained: function(**arrays | trained), trained)
        return {"y": y} | pullback(y)[0]

    return run


def assert_same(found, wanted, tolerance=1e-4):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        assert one.dtype == other.dtype
        plain.assert_close(jax.tree_util.keystr(path), one, other, tolerance)
