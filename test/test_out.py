"""The layers' `out=`."""

import numpy as np
import pytest
import torch
from libraries import bits, library
from oracle import BF16
from test_layers import build, ours

import fusemm


def prepared(lib, label):
    layer, arrays, options = build(label)
    return ours(layer, options), {name: lib.array(x) for name, x in arrays.items()}


@pytest.mark.parametrize("label", ["linear", "linear-grouped", "mlp-grouped-odd", "moe"])
def test_it_gets_the_result_and_zeros_past_the_groups(mutable, label):
    layer, arrays = prepared(mutable, label)
    wanted = mutable.numpy(layer(**arrays))
    out = mutable.array(np.full_like(wanted, np.nan))
    assert layer(**arrays, out=out) is out
    np.testing.assert_array_equal(bits(mutable.numpy(out)), bits(wanted))


@pytest.mark.parametrize("label", ["mlp-grouped-odd", "moe"])
def test_two_projections_may_overwrite_their_tokens(mutable, label):
    layer, arrays = prepared(mutable, label)
    wanted = mutable.numpy(layer(**arrays))
    layer(**arrays, out=arrays["x"])
    np.testing.assert_array_equal(bits(mutable.numpy(arrays["x"])), bits(wanted))


def test_wrong_ones_are_refused_and_left_alone(mutable):
    def ones(*shape, dtype=BF16):
        return mutable.array(np.ones(shape, dtype))

    x, w = ones(2, 4, 8), ones(8, 8)
    for out, message in [
        (x, "out must not overlap x"),
        (w.reshape(2, 4, 8), "out must not overlap w"),
        (ones(4, 2, 8), "out shape mismatch"),
        (ones(2, 4, 16), "out shape mismatch"),
        (ones(2, 4, 16)[..., :8], "out stride mismatch"),
        (ones(2, 4, 8, dtype="float32"), "out dtype mismatch"),
        (ones(65)[1:].reshape(2, 4, 8), "out must start on a 16-byte"),
    ]:
        with pytest.raises(ValueError, match=message):
            fusemm.linear(x, w, out=out)
        assert (mutable.numpy(out) == 1).all()


def test_it_is_refused_where_a_gradient_is_required_and_in_jax():
    x, out = torch.ones(4, 8), torch.zeros(4, 8)
    w = torch.ones(8, 8, requires_grad=True)
    with pytest.raises(ValueError, match="out must be None where a gradient is required"):
        fusemm.linear(x, w, out=out)
    with torch.no_grad():
        assert (fusemm.linear(x, w, out=out) == 8).all() and out._version == 1
    square = library("jax-cpu").array(np.ones((8, 8), BF16))
    with pytest.raises(ValueError, match="out must be None with JAX arrays"):
        fusemm.linear(square, square, out=square)


def test_it_compiles_in_one_graph(where):
    x, out = torch.ones(2, 4, 8, device=where), torch.zeros(2, 4, 3, device=where)
    layer = torch.compile(lambda x, out: fusemm.linear(x, x[0, :3], out=out), fullgraph=True, backend="aot_eager")
    layer(x, out)
    assert (out == 8).all()
