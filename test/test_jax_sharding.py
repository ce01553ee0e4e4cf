"""The layers on sharded JAX arrays: the values of whole ones, and nothing gathered where a split exists."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from oracle import F32
from sharded import adapter, assert_same, collectives, mesh_of, quick_compiles, with_gradients  # noqa: F401

import fusemm

P = jax.P
pytestmark = [
    pytest.mark.filterwarnings("error::fusemm.jax.ShardingWarning"),
    pytest.mark.usefixtures("quick_compiles"),
]
each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
SIZES = [5, 0, 9, 3]  # With seven rows after the last group, so that groups straddle the shards.


def case(layer, pair=False, **changes):
    settings = {"tokens": (24,), "hidden": 16, "inner": 8, "experts": 4, "bias": not pair} | changes
    arrays, options = plain.inputs(layer, F32, **settings)
    if pair:
        arrays["w_up"] = tuple(np.split(arrays["w_up"], 2, axis=-2))
    return partial(getattr(fusemm, layer), **options), arrays


def shardings(mesh, arrays, specs):
    return {name: jax.tree.map(partial(jax.NamedSharding, mesh), specs.get(name, P())) for name in arrays}


def on_one_device(run, arrays):
    return run(jax.device_put(arrays, jax.devices("cpu")[0]))


def check(run, arrays, mesh, specs, tolerance=1e-4):
    """Returns the results and the collectives of the sharded call, once its values are known to be right."""
    given = jax.device_put(arrays, shardings(mesh, arrays, specs))
    compiled = jax.jit(run).lower(given).compile()
    found = compiled(given)
    assert_same(found, on_one_device(run, arrays), tolerance)
    return found, collectives(compiled)


def assert_sharded(array, spec):
    assert array.sharding.is_equivalent_to(jax.NamedSharding(array.sharding.mesh, spec), array.ndim), array.sharding


def kinds(found):
    return {collective.kind for collective in found}


def of(spec, *names):
    return dict.fromkeys(names, spec)


TOKENS = of(P("a"), "x", "expert_ids", "expert_weights")
EXPERTS = of(P("b"), "w", "bias", "w_up", "w_down", "bias_up", "bias_down")
# The call, its inputs' specs, and that of its result. Axis "a" comes to tokens, and "b" to what else is split.
TABLE = {
    "columns": (case("linear", activation="gelu"), of(P("b"), "w", "bias"), P("a", "b")),
    "gated columns": (case("linear", activation="reglu", gate_layout="pairs"), of(P("b"), "w", "bias"), P("a", "b")),
    "depth": (case("linear", transposed=True), {"x": P("a", "b"), "w": P("b")}, P("a")),
    "groups": (case("linear", sizes=SIZES, activation="silu"), EXPERTS, P("a")),
    "inner of a pair": (case("mlp", pair=True), {"w_up": P("b"), "w_down": P(None, "b")}, P("a")),
    "groups of mlp": (case("mlp", sizes=SIZES), EXPERTS, P("a")),
    "experts": (case("moe"), EXPERTS, P("a")),
    "inner of experts": (
        case("moe", gate_layout="pairs"),
        {"w_up": P(None, "b"), "bias_up": P(None, "b"), "w_down": P(None, None, "b")},
        P("a"),
    ),
    "batch and sequence": (case("moe", tokens=(4, 6)), of(P("a", "b"), *TOKENS), P("a", "b")),
}


@each_kind
@pytest.mark.parametrize("row", TABLE)
def test_tokens_and_one_more_split_gather_nothing(row, kind):
    (layer, arrays), specs, result_spec = TABLE[row]
    specs = TOKENS | specs
    found, sent = check(with_gradients(layer), arrays, mesh_of(kind, a=2, b=2), specs)
    assert kinds(sent) == {"all-reduce"}
    assert_sharded(found.pop("y"), result_spec)
    for name, gradient in found.items():
        for array in jax.tree.leaves(gradient):
            assert_sharded(array, specs.get(name, P()))


@each_kind
@pytest.mark.parametrize(
    ("row", "devices", "sums"), [("tokens", 4, 0), ("columns", 2, 0), ("inner of a pair", 2, 1), ("experts", 4, 1)]
)
def test_the_forward_pass_sums_its_result_once_or_not_at_all(row, devices, sums, kind):
    (layer, arrays), specs, _ = TABLE.get(row, (case("moe"), of(P("b"), *TOKENS), None))
    y, sent = check(lambda arrays: layer(**arrays), arrays, mesh_of(kind, b=devices), specs)
    assert sent == [("all-reduce", "f32", y.shape)] * sums


@each_kind
def test_the_drop_in_follows_rows_and_groups(kind):
    arrays = case("linear", sizes=SIZES, transposed=True)[1]
    arrays = {"lhs": arrays["x"], "rhs": arrays["w"], "group_sizes": np.array([2, *SIZES], np.int32)}
    run = with_gradients(partial(fusemm.jax.ragged_dot, group_offset=1))
    _, sent = check(run, arrays, mesh_of(kind, a=2, b=2), {"lhs": P("a"), "rhs": P("b")})
    assert kinds(sent) == {"all-reduce"}


@pytest.mark.parametrize(
    ("kind", "spec", "gathers"),
    [
        ("Auto", P("a", "b"), False),
        ("Explicit", P("a", "b"), False),
        (["Explicit", "Auto"], P("a", None, "b"), True),
        ("Explicit", P("a", None, "b"), True),
    ],
    ids=str,
)
def test_the_router_follows_its_tokens_under_vmap(kind, spec, gathers):
    logits = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(F32)
    route = jax.vmap(lambda logits: fusemm.route(logits, 2, bias=np.arange(8, dtype=F32) / 64)[0])
    _, sent = check(
        with_gradients(lambda logits: route(logits)), {"logits": logits}, mesh_of(kind, a=2, b=2), {"logits": spec}
    )
    assert bool(sent) == gathers


OTHERWISE = {
    "gate apart from up": (case("mlp"), {"w_up": P("b"), "w_down": P(None, "b"), "x": P("a")}),
    "depth under an activation": (case("linear", activation="relu"), of(P(None, ("b", "a")), "x", "w")),
    "weights on the tokens' axis": (case("moe"), of(P("a"), *TOKENS, *EXPERTS) | {"w_down": P("a", "b")}),
    "group ends": (case("linear", sizes=SIZES), {"group_ends": P("a")}),
}


@each_kind
@pytest.mark.parametrize("name", OTHERWISE)
def test_any_other_sharding_is_redistributed(name, kind):
    (layer, arrays), specs = OTHERWISE[name]
    found, _ = check(with_gradients(layer), arrays, mesh_of(kind, a=2, b=2), specs)
    if kind == "Explicit":
        assert found["y"].sharding.spec[0] == (*specs.get("x", ()), None)[0]


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("row", TABLE)
def test_each_row_on_the_gpus_that_there_are(row, kind):
    (layer, arrays), specs, _ = TABLE[row]
    count = len(jax.devices("cuda"))
    mesh = mesh_of(kind, "cuda", a=2 if count >= 4 else 1, b=min(count, 2))
    check(with_gradients(layer), arrays, mesh, TOKENS | specs, tolerance=1e-3)


def test_a_mesh_with_axes_of_both_kinds():
    (layer, arrays), specs, _ = TABLE["experts"]
    _, sent = check(with_gradients(layer), arrays, mesh_of(["Explicit", "Auto"], a=2, b=2), TOKENS | specs)
    assert kinds(sent) == {"all-reduce"}


def test_shardings_that_only_jit_is_told_of():
    (layer, arrays), specs, _ = TABLE["experts"]
    run = with_gradients(layer)
    declared = shardings(mesh_of(a=2, b=2), arrays, TOKENS | specs)
    compiled = jax.jit(run, in_shardings=(declared,)).lower(arrays).compile()
    assert_same(compiled(arrays), on_one_device(run, arrays))
    assert kinds(collectives(compiled)) == {"all-reduce"}


@each_kind
def test_eager_calls_and_their_gradients_stay_sharded(kind):
    (layer, arrays), specs, result_spec = TABLE["columns"]
    run = with_gradients(layer)
    found = run(jax.device_put(arrays, shardings(mesh_of(kind, a=2, b=2), arrays, TOKENS | specs)))
    assert_same(found, on_one_device(run, arrays))
    assert_sharded(found["y"], result_spec)


def test_a_sharded_cotangent_meets_a_forward_pass_on_one_device():
    layer, arrays = case("moe")
    with jax.default_device(jax.devices("cpu")[0]):
        y, pullback = jax.vjp(lambda x: layer(**arrays | {"x": x}), jnp.asarray(arrays["x"]))
        assert_same(pullback(jax.device_put(y, jax.NamedSharding(mesh_of(a=4), P("a")))), pullback(y))


@pytest.mark.parametrize("tokens", [10, 2], ids=["uneven", "empty"])
def test_shards_that_xla_pads_on_a_second_mesh(tokens):
    layer, arrays = case("mlp", tokens=(tokens,))
    rows = jax.NamedSharding(mesh_of(rows=4), P("rows"))

    def gradients(arrays, constrain=lambda x: x):
        # The padding of the logarithm is not finite.
        found = with_gradients(layer)(arrays | {"x": jnp.log(jnp.abs(constrain(arrays["x"])))})
        return {name: found[name] for name in ("w_up", "bias_down")}

    given = jax.device_put(arrays, jax.NamedSharding(mesh_of(a=2, b=2), P()))
    run = partial(gradients, constrain=partial(jax.lax.with_sharding_constraint, shardings=rows))
    compiled = jax.jit(run).lower(given).compile()
    assert_same(compiled(given), on_one_device(gradients, arrays))
    assert kinds(collectives(compiled)) == {"all-reduce"}


def test_a_mesh_axis_that_is_no_power_of_two():
    from fusemm.backends.xla.partitioning import _axes_that_count

    three_then_two = np.arange(6) // 2
    assert _axes_that_count(three_then_two, {"p": 3, "q": 2}) == ("p",)
    assert _axes_that_count(three_then_two, {"p": 2, "q": 3}) == ()
    assert _axes_that_count(np.array([0, 3, 1, 4, 2, 5]), {"p": 3, "q": 2}) == ("q", "p")


@each_kind
def test_errors_speak_of_the_whole_arrays(kind):
    layer, arrays = case("linear")
    arrays["w"] = arrays["w"][:, :12]
    given = jax.device_put(arrays, shardings(mesh_of(kind, a=2), arrays, of(P(None, "a"), "x", "w")))
    with pytest.raises(ValueError, match=r"^w shape mismatch.*16.*\(8, 12\)"):
        layer(**given)


@each_kind
def test_a_shard_map_over_some_axes_is_right_and_reported(kind):
    layer, arrays = case("linear", bias=False)
    mesh = mesh_of(kind, a=2, b=2)
    by_rows = jax.shard_map(layer, mesh=mesh, axis_names={"a"}, in_specs=(P("a"), P()), out_specs=P("a"))
    given = jax.device_put(arrays, shardings(mesh, arrays, {"x": P("a"), "w": P("b")}))
    with warnings.catch_warnings(record=True, action="always") as issued, jax.set_mesh(mesh):
        found = jax.jit(with_gradients(lambda x, w: by_rows(x, w)))(given)
    assert fusemm.jax.ShardingWarning in [warning.category for warning in issued]
    assert_same(found, on_one_device(with_gradients(layer), arrays))


# Adapters and quantised weights

BY_WIDTH, BY_DEPTH = (P(), P("b")), (P(None, "b"), P())
ADAPTED = {
    "columns": ({"lora": adapter(0, 8, 16)}, {"lora": BY_WIDTH}),
    "depth": ({"lora": adapter(0, 8, 16)}, {"lora": BY_DEPTH}),
    "inner of a pair": (
        {"lora_up": (adapter(0, 8, 16),) * 2, "lora_down": adapter(0, 16, 8)},
        {"lora_up": (BY_WIDTH, BY_WIDTH), "lora_down": BY_DEPTH},
    ),
    "experts": ({"lora_up": adapter(4, 16, 16), "lora_down": adapter(4, 16, 8)}, of(P("b"), "lora_up", "lora_down")),
}


@pytest.mark.parametrize(
    ("row", "kind"), [("columns", "Auto"), ("depth", "Explicit"), ("inner of a pair", "Auto"), ("experts", "Explicit")]
)
def test_adapters_shard_like_their_weights(row, kind):
    (layer, arrays), specs, _ = TABLE[row]
    adapters, adapter_specs = ADAPTED[row]
    run = with_gradients(partial(layer, lora_scale=0.5))
    _, sent = check(run, arrays | adapters, mesh_of(kind, a=2, b=2), TOKENS | specs | adapter_specs)
    assert kinds(sent) == {"all-reduce"}


@pytest.mark.parametrize(("inner", "gathers"), [(256, False), (128, True)])
def test_fp8_rounds_the_same_blocks_as_on_one_device(inner, gathers):
    layer, arrays = case("mlp", pair=True, tokens=(4,), hidden=128, inner=inner)
    _, sent = check(with_gradients(partial(layer, precision="fp8")), arrays, mesh_of(b=2), INNER)
    assert ("all-gather" in kinds(sent)) == gathers


def quantized_mlp(format, inner=256):
    layer, arrays = case("mlp", pair=True, tokens=(4,), hidden=128, inner=inner)
    with jax.default_device(jax.devices("cpu")[0]):
        weights = {name: jax.tree.map(partial(fusemm.quantize, format=format), arrays[name]) for name in INNER}
    return layer, arrays | weights


INNER = {"w_up": P("b"), "w_down": P(None, "b")}


def inner_specs(arrays, mesh):
    def is_weight(leaf):
        return isinstance(leaf, fusemm.QuantizedTensor)

    return {
        name: jax.tree.map(partial(fusemm.jax.quantized_specs, spec=spec, mesh=mesh), arrays[name], is_leaf=is_weight)
        for name, spec in INNER.items()
    }


@pytest.mark.parametrize(
    ("format", "kind"),
    [("mxfp4", "Auto"), ("nvfp4", "Explicit"), ("fp8_block", "Explicit"), ("fp8_channel", "Auto"), ("int4", "Auto")],
)
def test_quantised_weights_shard_like_plain_ones(format, kind):
    layer, arrays = quantized_mlp(format)
    mesh = mesh_of(kind, b=2)
    _, sent = check(with_gradients(layer), arrays, mesh, inner_specs(arrays, mesh))
    assert sent == [("all-reduce", "f32", (4, 128))] * 2


def test_quantised_weights_in_shard_map():
    layer, arrays = quantized_mlp("nvfp4")
    mesh = mesh_of(b=2)
    specs = inner_specs(arrays, mesh) | {"x": P()}
    run = jax.shard_map(lambda arrays: jax.lax.psum(layer(**arrays), "b"), mesh=mesh, in_specs=(specs,), out_specs=P())
    assert_same(jax.jit(run)(arrays), layer(**arrays))


@each_kind
def test_shards_that_would_part_a_block_of_scales(kind):
    layer, arrays = quantized_mlp("fp8_block", inner=192)
    mesh = mesh_of(kind, b=2)
    with pytest.raises(ValueError, match=r"^spec cuts N = 192 into 2 shards.*multiples of 128"):
        inner_specs(arrays, mesh)
    check(lambda arrays: layer(**arrays), arrays, mesh, INNER)  # Both arrays of a weight can be halved, but not alike.
