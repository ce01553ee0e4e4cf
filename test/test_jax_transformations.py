"""What `vmap` launches, and what `remat` policies can keep."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from oracle import F32
from sharded import assert_same, collectives, mesh_of, quick_compiles  # noqa: F401

import fusemm
from fusemm.backends.host import evaluator
from fusemm.backends.xla import programs

pytestmark = pytest.mark.usefixtures("quick_compiles")
policies = jax.checkpoint_policies
BOTH_NAMES = ["fusemm_pre_activation", "fusemm_small_residuals"]


@pytest.fixture
def passes(monkeypatch):
    """The programs that the host back end runs."""
    programs, run = [], evaluator.run
    monkeypatch.setattr(evaluator, "run", lambda program, *rest: (programs.append(program), run(program, *rest)))
    with jax.default_device(jax.devices("cpu")[0]):
        yield programs


def case(layer, tokens=(3, 5)):
    arrays, _ = plain.inputs(layer, F32, tokens, hidden=16, inner=8)
    weights = {name: arrays.pop(name) for name in list(arrays) if name.startswith("w")}
    return lambda weights, per_token: getattr(fusemm, layer)(**weights, **per_token), weights, arrays


def gradients(layer):
    def loss(weights, per_token):
        return jnp.square(layer(weights, per_token)).sum()

    return lambda weights, per_token: jax.grad(lambda w, x: loss(w, per_token | {"x": x}), (0, 1))(
        weights, per_token["x"]
    )


@pytest.mark.parametrize("name", ["linear", "mlp", "moe"])
def test_vmap_over_tokens_is_one_pass_each_way(passes, name):
    layer, weights, per_token = case(name)
    found = jax.block_until_ready(jax.jit(gradients(jax.vmap(layer, (None, 0))))(weights, per_token))
    assert len(passes) == 2
    assert_same(found, gradients(layer)(weights, per_token), 0)


def test_nested_vmaps_over_other_axes_with_shared_choices(passes):
    layer, weights, per_token = case("moe", tokens=(2, 3, 5))
    choices = {name: per_token[name][0, 0] for name in ("expert_ids", "expert_weights")}
    mapped = jax.vmap(jax.vmap(lambda x: layer(weights, choices | {"x": x}), 1, 1))
    found = mapped(per_token["x"].swapaxes(1, 2)).swapaxes(1, 2).block_until_ready()
    assert len(passes) == 1
    repeated = {name: np.broadcast_to(array, (2, 3, 5, 3)) for name, array in choices.items()}
    np.testing.assert_array_equal(found, layer(weights, repeated | {"x": per_token["x"]}))


def test_vmap_over_weights_or_groups_is_a_loop(passes):
    x, w = (np.random.default_rng(0).normal(size=shape).astype(F32) for shape in ((3, 5, 16), (3, 2, 8, 16)))
    ends = np.array([1, 4], np.int32)
    found = jax.vmap(partial(fusemm.linear, group_ends=ends), (0, None))(x, w[0])
    np.testing.assert_array_equal(found, [fusemm.linear(rows, w[0], group_ends=ends) for rows in x])
    np.testing.assert_array_equal(jax.vmap(fusemm.linear)(x, w[:, 0]), list(map(fusemm.linear, x, w[:, 0])))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_vmap_over_a_sharded_batch_gathers_nothing(passes, kind):
    layer, weights, per_token = case("moe", tokens=(4, 5))
    given = jax.device_put(per_token, jax.NamedSharding(mesh_of(kind, a=2), jax.P("a")))
    compiled = jax.jit(gradients(jax.vmap(layer, (None, 0)))).lower(weights, given).compile()
    assert {collective.kind for collective in collectives(compiled)} == {"all-reduce"}
    assert_same(compiled(weights, given), gradients(layer)(weights, per_token))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"])
def test_frozen_inputs_get_no_gradient(passes, transform):
    layer, weights, per_token = case("moe", tokens=(15,))

    def loss(w_down):
        return jnp.square(layer(weights | {"w_down": w_down}, jax.tree.map(jnp.asarray, per_token))).sum()

    found = jax.grad(transform(loss))(weights["w_down"]).block_until_ready()
    assert passes[-1].outputs == ["grad.w_down"]
    assert_same(found, gradients(layer)(weights, per_token)[0]["w_down"], 0)


def test_mapped_and_sharded_calls_run_with_jit_disabled(passes):
    x, w = (np.random.default_rng(0).normal(size=shape).astype(F32) for shape in ((2, 8), (4, 8)))
    sharded = jax.device_put(x, jax.NamedSharding(mesh_of(a=2), jax.P("a")))

    def choose(x):
        return fusemm.route(fusemm.linear(x, w), 2)

    with jax.disable_jit():
        np.testing.assert_equal(jax.device_get([choose(sharded), jax.vmap(choose)(x)]), [choose(x)] * 2)


def residual_shapes(function, *arguments):
    return sorted(leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(function, *arguments)[1])))


@pytest.mark.parametrize(("names", "forward_passes"), [(BOTH_NAMES[:1], 2), (BOTH_NAMES, 1)], ids=["one", "both"])
def test_a_policy_keeps_residuals_by_name(names, forward_passes):
    layer, weights, per_token = case("moe", tokens=(15,))

    def total(weights):
        return layer(weights, jax.tree.map(jnp.asarray, per_token)).sum()

    remat = jax.checkpoint(total, policy=policies.save_only_these_names(*names))
    assert (45, 16) in residual_shapes(remat, weights)
    assert (45, 16) not in residual_shapes(jax.checkpoint(total), weights)
    step = jax.jit(jax.value_and_grad(remat))
    assert str(step.trace(weights).jaxpr).count("moe.forward") == forward_passes
    assert_same(step(weights), jax.value_and_grad(total)(weights), 1e-6)


def test_a_policy_offloads_residuals_by_name(where):
    layer, weights, per_token = case("mlp", tokens=(15,))
    weights = jax.device_put(weights, jax.devices(where)[0])
    policy = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=BOTH_NAMES,
        offload_src="device",
        offload_dst="pinned_host",
    )
    gradient = jax.jit(gradients(jax.checkpoint(layer, policy=policy)))
    assert "f32<host>[15,16]" in str(gradient.trace(weights, per_token).jaxpr)
    assert_same(gradient(weights, per_token), jax.jit(gradients(layer))(weights, per_token), 1e-6)


@pytest.mark.parametrize(
    ("name", "kind", "forward_passes"), [("mlp", "Auto", 1), ("moe", "Explicit", 1), ("moe", "Auto", 2)]
)
def test_only_experts_on_an_automatic_mesh_repeat_their_forward_pass(passes, name, kind, forward_passes):
    layer, weights, per_token = case(name, tokens=(8,))
    given = jax.device_put(per_token, jax.NamedSharding(mesh_of(kind, a=2), jax.P("a")))
    jax.block_until_ready(jax.jit(gradients(layer))(weights, given))
    assert len(passes) == 2 * (forward_passes + 1)


def test_vmap_of_the_router_is_one_launch_unless_its_bias_is_mapped(passes):
    logits, bias = (np.random.default_rng(0).normal(size=shape).astype(F32) for shape in ((3, 8), (3, 8)))
    found = jax.block_until_ready(jax.vmap(partial(fusemm.route, top_k=2))(logits))
    assert len(passes) == 1
    np.testing.assert_equal(jax.device_get(found), fusemm.route(logits, 2))
    _, ids = jax.vmap(lambda bias: fusemm.route(jnp.asarray(logits), 2, bias=bias))(bias)
    np.testing.assert_array_equal(ids, [fusemm.route(logits, 2, bias=row)[1] for row in bias])


def test_asking_for_types_compiles_no_kernel(monkeypatch):
    monkeypatch.setattr(programs, "_first_gpu", lambda: SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(programs, "lower_for_device", lambda *_: pytest.fail("lowered for a GPU"))
    layer, weights, per_token = case("moe", tokens=(7, 7))
    assert jax.eval_shape(gradients(layer), weights, per_token)[1].shape == (7, 7, 16)
