"""`route` against its definition, written out a token at a time in float64."""

import math
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from libraries import library
from oracle import BF16
from stand_in_gpu import stand_in_gpu
from test_architectures import TARGETS, compiled_ptx
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusemm import route
from fusemm.runtime import device
from fusemm.tools.precompile import launches_of
from stress import router as stress_router

GROUPED = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
# Experts, top_k, the logits' dtype, whether there is a bias, and options. The last three do not fit in registers.
CASES = {
    "qwen3": (128, 8, BF16, False, {}),
    "qwen2": (60, 4, "float16", False, {"normalize": False}),
    "deepseek_v3": (256, 8, "float32", True, GROUPED),
    "deepseek_v2": (160, 6, "float32", False, {"groups": 8, "top_groups": 3, "normalize": False, "scale": 16}),
    "llama4": (16, 1, BF16, False, {"score": "sigmoid", "normalize": False}),
    "odd_groups": (21, 5, BF16, True, {"groups": 3, "top_groups": 2}),
    "every_expert": (5, 5, "float32", True, {"groups": 5, "top_groups": 5}),
    "many_experts": (1100, 3, BF16, False, {}),
    "many_choices": (70, 40, "float32", True, {"score": "sigmoid"}),
    "many_groups": (120, 7, "float32", True, GROUPED | {"groups": 40}),
}
every_case = pytest.mark.parametrize("label", CASES)


def build(label, tokens=11):
    """Logits are quarters, so that many tie, and no two different scores are within a rounding of each other."""
    experts, top_k, dtype, has_bias, options = CASES[label]
    rng = np.random.default_rng(experts)
    arrays = {"logits": (rng.integers(-12, 13, (tokens, experts)) / 4).astype(dtype)}
    if has_bias:
        arrays["bias"] = rng.uniform(-0.6, 0.2, experts).astype("float32")
    return arrays, {"top_k": top_k, **options}


def plain_scores(logits, score="softmax", **_):
    return logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()


def plain_ids(scores, top_k, bias=None, groups=1, top_groups=1, **_):
    biased = scores.tolist() if bias is None else (scores + bias).tolist()
    size = len(biased) // groups
    members = [range(group * size, (group + 1) * size) for group in range(groups)]
    counted = 1 if bias is None else 2
    members.sort(key=lambda group: -sum(sorted(biased[expert] for expert in group)[-counted:]))
    allowed = [expert for group in members[:top_groups] for expert in group]
    return sorted(allowed, key=lambda expert: (-biased[expert], expert))[:top_k]


def plain_route(logits, normalize=True, scale=1.0, **options):
    scores = plain_scores(logits, **options)
    ids = torch.tensor([plain_ids(row, **options) for row in scores])
    weights = scores.gather(1, ids)
    return scale * (weights / weights.sum(1, keepdim=True) if normalize else weights), ids


def as_double(arrays):
    return {name: torch.from_numpy(array.astype("float64")) for name, array in arrays.items()}


def routed(lib, arrays, **options):
    results = lib.call(partial(route, **options), {name: lib.array(array) for name, array in arrays.items()})
    return [lib.numpy(result) for result in results]


@every_case
def test_weights_and_ids_are_those_of_the_definition(lib, label):
    arrays, options = build(label)
    weights, ids = routed(lib, arrays, **options)
    wanted_weights, wanted_ids = plain_route(**as_double(arrays), **options)
    assert (weights.dtype, ids.dtype) == ("float32", "int32")
    np.testing.assert_array_equal(ids, wanted_ids)
    np.testing.assert_allclose(weights, wanted_weights, rtol=1e-5)


@pytest.mark.parametrize("label", ["qwen3", "qwen2", "deepseek_v3", "deepseek_v2", "llama4", "many_choices"])
def test_the_gradient_is_that_of_the_definition(framework, label):
    arrays, options = build(label)
    cotangent = np.random.default_rng(1).standard_normal((11, options["top_k"]), "float32")
    exact = as_double(arrays)
    exact["logits"].requires_grad_()
    plain_route(**exact, **options)[0].backward(torch.from_numpy(cotangent))
    incoming, logits, *bias = map(framework.array, [cotangent, *arrays.values()])

    def loss(logits):
        return (route(logits, bias=bias[0] if bias else None, **options)[0] * incoming).sum()

    if framework.functional:
        found = jax.jit(jax.grad(loss))(logits)
    else:
        (found,) = torch.autograd.grad(loss(logits.requires_grad_()), logits)
    assert found.dtype == logits.dtype
    tolerance = 1e-4 if arrays["logits"].dtype == "float32" else 5e-3
    np.testing.assert_allclose(framework.numpy(found).astype("float64"), exact["logits"].grad, tolerance, 1e-6)


def test_a_negative_biased_score_cannot_lose_to_a_group_that_is_left_out(lib):
    """https://github.com/sgl-project/sglang/pull/3705. The second group wins, by its best score or by its best two."""
    logits = np.array([[0, 0, 0, 0, 0, math.log(3), 0, -math.log(3)]], "float32")
    bias = np.array([-0.9, -3, -3, -3, -2, -1, -2, -0.75], "float32")
    weights, ids = routed(lib, {"logits": logits, "bias": bias}, top_k=2, score="sigmoid", groups=2, scale=2.5)
    assert ids.tolist() == [[5, 7]] and weights[0].tolist() == pytest.approx([1.875, 0.625], rel=1e-5)


@every_case
def test_ids_are_distinct_and_in_range_whatever_the_logits_hold(mutable, label):
    arrays, options = build(label, tokens=24)
    logits = arrays["logits"]
    rng = np.random.default_rng(2)
    extremes = [np.nan, -np.nan, np.inf, -np.inf, -6e4, 6e4]
    logits[:6] = np.array(extremes)[:, None]
    logits[6:] = np.where(rng.random(logits[6:].shape) < 0.5, rng.choice(extremes, logits[6:].shape), logits[6:])
    for spoil_bias in (False, True):
        if spoil_bias:
            arrays["bias"] = rng.choice(extremes, logits.shape[1]).astype("float32")
        for row in routed(mutable, arrays, **options)[1].tolist():
            assert len(set(row)) == options["top_k"] and min(row) >= 0 and max(row) < logits.shape[1]


def test_nan_is_not_hidden_and_scores_that_vanish_give_zeros(mutable):
    logits = np.array([[1, 2, np.nan, 0], [-200, -300, -np.inf, -150], [-np.inf, 0, -np.inf, -np.inf]], "float32")
    weights, ids = routed(mutable, {"logits": logits}, top_k=2, score="sigmoid")
    assert ids.tolist() == [[2, 1], [0, 1], [1, 0]]
    np.testing.assert_allclose(weights, [[np.nan, np.nan], [0, 0], [1, 0]], rtol=1e-6)


def test_leading_axes_strides_and_no_tokens(where):
    logits = library(f"torch-{where}").array(build("qwen3", tokens=6)[0]["logits"])
    wanted = route(logits, 3)
    spread = torch.zeros(6, 257, dtype=logits.dtype, device=where)[:, 1::2].copy_(logits)
    for other in (logits.T.contiguous().T, spread):
        assert all(map(torch.equal, route(other, 3), wanted))
    assert all(map(torch.equal, route(logits.view(2, 3, 128), 3), [x.view(2, 3, 3) for x in wanted]))
    assert all(map(torch.equal, route(logits[4], 3), [x[4] for x in wanted]))
    empty = logits[:0].requires_grad_()
    weights, ids = route(empty, 3)
    assert weights.shape == ids.shape == (0, 3) and torch.autograd.grad(weights.sum(), empty)[0].shape == (0, 128)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("top_k must be a positive integer", {"top_k": 0}),
        ("top_k must be a positive integer", {"top_k": 2.0}),
        ("top_k must be at most the 8 experts", {"top_k": 9}),
        ("top_k must be at most the 2 experts of the top_groups", {"top_k": 3, "groups": 4}),
        ("groups must divide", {"groups": 3}),
        ("groups must hold two", {"groups": 8, "top_groups": 2, "bias": np.zeros(8, "float32")}),
        ("top_groups must be at most groups", {"top_groups": 2}),
        ("score must be", {"score": "tanh"}),
        ("normalize must be", {"normalize": "no"}),
        ("scale must be finite", {"scale": math.nan}),
        ("scale must be a number", {"scale": np.ones(2)}),
        ("bias shape mismatch", {"bias": np.zeros(7, "float32")}),
        ("bias is a torch array", {"bias": torch.zeros(8)}),
        ("logits dtype mismatch", {"logits": np.zeros((3, 8), "int32")}),
        ("logits must be an array", {"logits": [[0.0, 1.0]]}),
    ],
)
def test_a_wrong_argument_is_named(message, changes):
    good = {"logits": np.zeros((3, 8), "float32"), "top_k": 2}
    route(**good)
    with pytest.raises(ValueError, match=message):
        route(**good | changes)


def grouped(logits, bias):
    return route(logits, 8, bias=bias, **GROUPED)


def loss_of(logits, bias):
    return grouped(logits, bias)[0].square().sum()


def tensors_on(where, tokens=6):
    return [library(f"torch-{where}").array(array) for array in build("deepseek_v3", tokens)[0].values()]


def test_dtensors_keep_the_sharding_of_their_tokens():
    """The group has no transport, so this sees rank 0's shard, and that nothing needs to be sent."""
    logits, bias = tensors_on("cpu")
    own = logits.view(2, 3, -1).requires_grad_()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        sharded = DTensor.from_local(own, mesh, [Shard(1)])
        shared = DTensor.from_local(bias, mesh, [Replicate()])
        for function in (grouped, torch.compile(grouped, fullgraph=True, backend="aot_eager")):
            found = function(DTensor.from_local(own, mesh, [Shard(1)]), shared)
            assert all(x.placements == (Shard(1),) and x.shape == (2, 6, 8) for x in found)
            assert all(map(torch.equal, [x.to_local() for x in found], grouped(own, bias)))
            gradients = [torch.autograd.grad(x, own) for x in (found[0].to_local().square().sum(), loss_of(own, bias))]
            assert torch.equal(*gradients[0], *gradients[1])
        for placement in (Shard(2), Partial()):
            weights, _ = route(DTensor.from_local(own, mesh, [placement]), 2)
            assert weights.placements == (Replicate(),) and weights.shape == (2, 3, 2)
        with pytest.raises(ValueError, match="logits is a DTensor, so bias must be one too"):
            grouped(sharded, bias)
    finally:
        dist.destroy_process_group()


def test_graphs_and_transforms_give_the_eager_results(where):
    logits, bias = tensors_on(where)
    wanted = grouped(logits, bias)
    for mode in ("real", "symbolic"):
        assert all(map(torch.equal, make_fx(grouped, tracing_mode=mode)(logits * 0, bias)(logits, bias), wanted))
    assert [x.shape for x in grouped(logits.to("meta"), bias.to("meta"))] == [(6, 8)] * 2
    with pytest.raises(ValueError, match="top_k must be at most"):
        route(logits.to("meta"), 300)
    batches = logits.view(2, 3, -1)
    for found in (torch.vmap(grouped, (0, None))(batches, bias), torch.vmap(grouped)(batches, bias.expand(2, -1))):
        assert all(map(torch.equal, [x.flatten(0, 1) for x in found], wanted))

    by_transform = torch.vmap(torch.func.grad(loss_of), (0, None))(batches, bias)
    loss_of(logits.requires_grad_(), bias.requires_grad_()).backward()
    assert torch.equal(by_transform.flatten(0, 1), logits.grad) and bias.grad is None
    with pytest.raises(NotImplementedError, match="second-order"):
        torch.autograd.grad(loss_of(logits, bias), logits, create_graph=True)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(partial(loss_of, bias=bias.detach()), (logits.detach(),), (logits.detach(),))


def test_one_compiled_graph_trains_on_any_number_of_tokens(where):
    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (5, 9):
            logits, bias = tensors_on(where, tokens)
            found, wanted = (torch.autograd.grad(f(logits.requires_grad_(), bias), logits) for f in (compiled, loss_of))
            assert torch.equal(*found, *wanted)


def test_jax_maps_over_batches_and_gives_the_bias_no_gradient(where):
    logits, bias = map(library(f"jax-{where}").array, build("deepseek_v3", 6)[0].values())
    _, ids = jax.vmap(grouped, (0, None))(logits.reshape(2, 3, -1), bias)
    np.testing.assert_array_equal(ids.reshape(6, 8), grouped(logits, bias)[1])
    assert not jax.grad(lambda bias: (grouped(logits, bias)[0] ** 2).sum())(bias).any()


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]], ids=lambda target: target.arch)
def test_each_pass_is_one_kernel_for_any_number_of_tokens_and_compiles(target, tmp_path):
    def train(label):
        for tokens in (1, 300):
            arrays, options = build(label, tokens)
            tensors = {name: library("torch-cpu").array(array).requires_grad_() for name, array in arrays.items()}
            route(**tensors, **options)[0].sum().backward()

    for label in ("qwen3", "deepseek_v3", "many_groups"):
        forward, backward = launches_of(partial(train, label), target)
        assert "redux.sync.max" in compiled_ptx(forward, target, tmp_path)
        assert "bar.warp.sync" in compiled_ptx(backward, target, tmp_path)


def test_the_stress_draws_pass_on_the_host(monkeypatch):
    monkeypatch.setattr(device, "current", nullcontext)
    with stand_in_gpu(monkeypatch):
        assert [outcome.fault for outcome in stress_router.draws(seed=0, count=6)] == [None] * 6
