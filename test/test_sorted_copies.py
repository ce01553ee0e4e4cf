"""Copies of the tokens in place of gathers, and the memory that a backward pass holds."""

from functools import partial

import numpy as np
import plain
import pytest
import torch
from cases import Maker
from libraries import bits, library
from oracle import BF16
from test_layers import results
from test_limits import H100, L4
from test_streaming import Kernels

import fusemm
from fusemm.backends.cute.lowering import Lowering
from fusemm.backends.cute.rewriting import sorted_copies
from fusemm.backends.cute.sm90.config import Config
from fusemm.backends.cute.spec import Choice
from fusemm.engine import operation
from fusemm.tools.forcing import forcing
from fusemm.tools.precompile import launches_of

MIB = 2**20


def training_step(tokens, hidden, inner, device="cpu", experts=8, trains_weights=True):
    """A function that runs one, on uninitialised tensors."""
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
    x = empty(tokens, hidden, requires_grad=True)
    w_up = empty(experts, 2 * inner, hidden, requires_grad=trains_weights)
    w_down = empty(experts, hidden, inner, requires_grad=trains_weights)
    ids = torch.arange(tokens * 8, device=device).view(tokens, 8) % experts
    inputs = x, w_up, w_down, ids, empty(tokens, 8)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    grad = empty(tokens, hidden)
    return lambda: torch.autograd.grad(fusemm.moe(*inputs), leaves, grad)


@pytest.mark.parametrize(
    ("target", "tokens", "inner", "trains_weights", "copies", "gathers"),
    [
        (H100, 256, 1024, True, 2, 1),
        (H100, 256, 4096, True, 3, 0),
        (H100, 256, 512, True, 0, 4),
        (H100, 256, 1024, False, 0, 2),
        (H100, 200, 1024, True, 0, 4),
        (L4, 256, 4096, True, 0, 4),
    ],
)
def test_only_wide_products_of_many_rows_get_a_copy(target, tokens, inner, trains_weights, copies, gathers):
    with operation.recording() as programs:
        training_step(tokens, 16, inner, trains_weights=trains_weights)()
    launches = [launch for program in programs for launch in Lowering(program.steps, target).launches]
    assert sum("SpreadRows" in repr(launch.kernel) for launch in launches) == copies
    assert sum("sources" in launch.buffers.values() and "Gemm" in repr(launch.kernel) for launch in launches) == gathers


@pytest.mark.parametrize("where", ["sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_copy_changes_no_bit(where, monkeypatch):
    """Some choices name no expert, and so leave their rows of the copy unwritten."""
    kernels = Kernels(where)
    lib = library("torch-cuda" if where == "cuda" else "torch-cpu")
    arrays, _ = plain.inputs("moe", tokens=(90,), hidden=72, inner=40)
    arrays["expert_ids"][::3, 0] = -1

    def step():
        operation.forget_programs()
        with kernels.running(), forcing(Choice(Config(64, 64, pingpong=True))):
            return {name: bits(x) for name, x in results(lib, fusemm.moe, arrays).items()}

    gathered = step()
    for threshold in ("_LEAST_WIDTH", "_LEAST_ROWS", "_WIDTH_IN_TRAINING", "_WIDTH_OTHERWISE"):
        monkeypatch.setattr(sorted_copies, threshold, 1)
    assert any("SpreadRows" in repr(launch.kernel) for launch in launches_of(training_step(90, 72, 40), H100))
    np.testing.assert_equal(step(), gathered)


@pytest.mark.gpu
def test_the_pre_activation_is_freed_before_the_last_gradient_is_made():
    """It is 32 MiB, as is its gradient. Those of the weights are 64 and 32, and all else is small."""
    step = training_step(256, 128, 4096, "cuda", experts=32)
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    assert torch.cuda.max_memory_allocated() - before < (32 + 64 + 32 + 4) * MIB


def test_a_graph_that_is_retained_keeps_it(where):
    x, w_up, w_down = (torch.randn(shape, device=where, requires_grad=True) for shape in ((9, 8), (32, 8), (8, 16)))
    y = fusemm.mlp(x, w_up, w_down).sum()
    first, second = (torch.autograd.grad(y, w_up, retain_graph=retains)[0] for retains in (True, False))
    assert first.any() and torch.equal(first, second)


@pytest.mark.gpu
def test_a_large_step_has_the_same_bits_in_jax():
    """It is sorted in chunks, copies its tokens, and its products claim their tiles from counters in one buffer."""
    make = Maker(0)
    arrays = {
        "x": make.normal((2100, 1536), BF16),
        "w_up": make.normal((16, 2048, 1536), BF16, 0.03),
        "w_down": make.normal((16, 1536, 1024), BF16, 0.03),
        "expert_ids": np.random.default_rng(0).integers(-1, 16, (2100, 8), np.int32),
        "expert_weights": make.normal((2100, 8), BF16),
    }
    in_torch, in_jax = (results(library(name), fusemm.moe, arrays) for name in ("torch-cuda", "jax-cuda"))
    assert in_torch["w_up"].any()
    np.testing.assert_equal(*({name: bits(x) for name, x in found.items()} for found in (in_torch, in_jax)))
