import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cases import Maker
from libraries import library
from oracle import BF16
from plain import assert_close

import fusemm

SPANS = [(0, 70), (70, 70), (70, 203)]
GROUPED_MM = {
    "rows": ((203, 40), (3, 40, 56), lambda a, b: torch.cat([a[s:e] @ b[g] for g, (s, e) in enumerate(SPANS)])),
    "depth": ((40, 203), (203, 56), lambda a, b: torch.stack([a[:, s:e] @ b[s:e] for s, e in SPANS])),
    "columns": (
        (3, 56, 40),
        (40, 203),
        lambda a, b: torch.cat([a[g] @ b[:, s:e] for g, (s, e) in enumerate(SPANS)], 1),
    ),
    "batch": ((3, 50, 40), (3, 40, 56), torch.bmm),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", list(GROUPED_MM))
def test_grouped_mm(where, mode, compiled):
    *shapes, plain = GROUPED_MM[mode]
    tensors = [library(f"torch-{where}").array(Maker(seed).normal(shape, BF16)) for seed, shape in enumerate(shapes)]
    offs = None if mode == "batch" else torch.tensor([end for _, end in SPANS], dtype=torch.int32, device=where)
    function = fusemm.torch.grouped_mm
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function

    def run(function, dtype):
        a, b = (x.detach().to(dtype).requires_grad_() for x in tensors)
        y = function(a, b)
        return [x.detach().double().cpu() for x in (y, *torch.autograd.grad(y.square().sum(), (a, b)))]

    ours = run(lambda a, b: function(a, b, offs=offs, out_dtype=torch.float32), torch.bfloat16)
    for name, found, wanted in zip("yab", ours, run(plain, torch.float64), strict=True):
        assert_close(name, found, wanted, 1e-2)


@pytest.mark.parametrize("offset", [None, 0, 2])
def test_ragged_dot(where, offset):
    lib, sizes = library(f"jax-{where}"), np.array([70, 3, 0, 133, 20], np.int32)
    lhs, rhs = (
        lib.array(Maker(0).normal((240, 40), BF16)),
        lib.array(Maker(1).normal((5 if offset is None else 2, 40, 56), BF16)),
    )

    def plain(lhs, rhs):
        whole = rhs if offset is None else jnp.zeros((5, 40, 56)).at[offset : offset + 2].set(rhs)
        owner = np.repeat(np.eye(5), sizes, axis=0)
        return jnp.einsum("mk,gkn,mg->mn", lhs, whole, np.pad(owner, ((0, 14), (0, 0))), precision="highest")

    def ours(lhs, rhs):
        first = None if offset is None else jnp.array([offset])
        return fusemm.jax.ragged_dot(lhs, rhs, sizes, preferred_element_type=jnp.float32, group_offset=first)

    def run(function, *operands):
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(y)

    found, wanted = (
        jax.jit(lambda *x: run(ours, *x))(lhs, rhs),
        run(plain, lhs.astype("float32"), rhs.astype("float32")),
    )
    assert found[0].dtype == jnp.float32
    for name, a, b in zip(("y", "lhs", "rhs"), found, wanted, strict=True):
        assert_close(name, a, b, 1e-2)
        assert not np.asarray(a)[np.asarray(b) == 0].any()
