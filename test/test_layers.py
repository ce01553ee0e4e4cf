"""`linear`, `mlp` and `moe`, forward and backward, against plain torch autograd and plain JAX."""

import doctest
import inspect
import re
import types
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
import torch
from cases import Maker
from libraries import bits, library
from oracle import BF16, F32
from plain import INTEGERS, assert_close
from processes import ROOT
from torch.utils.flop_counter import FlopCounterMode

import fusemm

every_case = pytest.mark.parametrize("label", list(plain.CASES))
PLAIN_JAX = types.SimpleNamespace(**vars(jnp), erf=jax.scipy.special.erf)


def build(label, **changes):
    layer, settings = plain.CASES[label]
    return layer, *plain.inputs(layer, **settings | changes)


def ours(layer, options):
    activation = options.get("activation")
    options = options | ({"activation": fusemm.Activation(*activation)} if isinstance(activation, tuple) else {})
    return lambda **arrays: getattr(fusemm, layer)(**arrays, **options)


def cotangent(y):
    return Maker(7).normal(tuple(y.shape), BF16).astype(F32)


def in_torch(function, tensors, frozen=()):
    for name, tensor in tensors.items():
        tensor.requires_grad_(name not in (*INTEGERS, *frozen))
    y = function(**tensors)
    y.backward(torch.from_numpy(cotangent(y)).to(y))
    return {"y": y.detach()} | {name: tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}


def in_jax(function, arrays):
    def run(floats, integers):
        y, pullback = jax.vjp(lambda floats: function(**floats, **integers), floats)
        return {"y": y} | pullback(jnp.asarray(cotangent(y), y.dtype))[0]

    return run, *({name: x for name, x in arrays.items() if (name in INTEGERS) == kind} for kind in (False, True))


def expected(layer, arrays, options):
    tensors = {name: torch.from_numpy(x if name in INTEGERS else x.astype(np.float64)) for name, x in arrays.items()}
    return in_torch(lambda **given: getattr(plain, layer)(torch, **given, **options), tensors)


def results(lib, function, arrays):
    given = {name: lib.array(x) for name, x in arrays.items()}
    if lib.functional:
        run, *split = in_jax(function, given)
        return {name: np.asarray(x) for name, x in jax.jit(run)(*split).items()}
    return {name: lib.numpy(x) for name, x in in_torch(function, given).items()}


def compare(found, wanted, dtype):
    assert set(found) == set(wanted)
    for name in wanted:
        assert_close(name, found[name], wanted[name], 2e-4 if dtype == F32 else 1e-2)


@every_case
def test_outputs_and_gradients_match_torch_autograd(framework, label):
    layer, arrays, options = build(label)
    found = results(framework, ours(layer, options), arrays)
    compare(found, expected(layer, arrays, options), arrays["x"].dtype)
    assert all(found[name].dtype == arrays.get(name, arrays["x"]).dtype for name in found)


@pytest.mark.parametrize("label", ["linear-grouped", "mlp", "moe", "moe-gpt_oss"])
def test_outputs_and_gradients_match_plain_jax(where, label):
    layer, arrays, options = build(label)
    wide = {name: x if name in INTEGERS else jnp.asarray(x, jnp.float32) for name, x in arrays.items()}
    with jax.default_matmul_precision("highest"):
        run, *split = in_jax(lambda **given: getattr(plain, layer)(PLAIN_JAX, **given, **options), wide)
        wanted = jax.jit(lambda floats: run(floats, split[1]))(split[0])
    compare(results(library(f"jax-{where}"), ours(layer, options), arrays), wanted, BF16)


@every_case
def test_numpy_runs_the_forward_pass(label):
    layer, arrays, options = build(label)
    compare({"y": ours(layer, options)(**arrays)}, {"y": expected(layer, arrays, options)["y"]}, arrays["x"].dtype)


@pytest.mark.parametrize("label", ["mlp", "moe", "moe-gpt_oss"])
def test_results_repeat_bit_for_bit_in_both_frameworks(where, label):
    layer, arrays, options = build(label)
    runs = [results(library(f"{name}-{where}"), ours(layer, options), arrays) for name in ("torch", "torch", "jax")]
    for other in runs[1:]:
        np.testing.assert_equal({k: bits(x) for k, x in other.items()}, {k: bits(x) for k, x in runs[0].items()})


@pytest.mark.parametrize("layer", ["mlp", "moe"])
def test_a_token_does_not_depend_on_its_batch(where, layer):
    lib, (arrays, _) = library(f"torch-{where}"), plain.inputs(layer, tokens=(3000,), hidden=512, inner=256)
    tensors = {name: lib.array(x) for name, x in arrays.items()}
    whole = getattr(fusemm, layer)(**tensors)
    for chosen in (slice(17, 18), slice(100, 140), slice(1, None, 3)):
        part = {name: x if name.startswith("w_") else x[chosen] for name, x in tensors.items()}
        assert torch.equal(getattr(fusemm, layer)(**part), whole[chosen])


def test_a_choice_of_no_expert_gets_a_zero_gradient(framework):
    layer, arrays, options = build("moe")
    arrays["expert_weights"][arrays["expert_ids"] < 0] = np.nan
    found = results(framework, ours(layer, options), arrays)
    assert not found["expert_weights"][(arrays["expert_ids"] < 0) | (arrays["expert_ids"] >= 5)].any()
    assert all(np.isfinite(x.astype(F32)).all() for x in found.values())


@pytest.mark.parametrize("format_name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("layer", ["linear", "moe"])
def test_quantised_weights_give_the_inputs_gradient(framework, layer, format_name):
    arrays, options = plain.inputs(layer)
    names = [name for name in arrays if name[0] == "w"]
    weights = {name: fusemm.quantize(framework.array(arrays.pop(name)), format_name, norm_const=96.0) for name in names}
    exact = {name: framework.numpy(fusemm.dequantize(q)) for name, q in weights.items()}
    wanted = {name: x for name, x in expected(layer, arrays | exact, options).items() if name not in names}
    compare(results(framework, lambda **given: ours(layer, options)(**given, **weights), arrays), wanted, BF16)


def test_any_stride_and_alignment(where):
    lib, (layer, arrays, options) = library(f"torch-{where}"), build("moe")

    def awkward(x):
        room = torch.zeros(*x.shape[:-1], 2 * x.shape[-1] + 1, dtype=x.dtype, device=x.device)[..., 1::2]
        return room.copy_(x)

    found = in_torch(ours(layer, options), {name: awkward(lib.array(x)) for name, x in arrays.items()})
    compare({name: lib.numpy(x.contiguous()) for name, x in found.items()}, expected(layer, arrays, options), BF16)


@pytest.mark.parametrize("frozen", [("x",), ("w_up", "w_down"), ("expert_weights", "bias_down", "w_up")])
def test_only_wanted_gradients_are_made(where, frozen, monkeypatch):
    from fusemm.layers.experts import MOE

    made, lib, (layer, arrays, options) = [], library(f"torch-{where}"), build("moe-gpt_oss")
    runner = MOE.backward.runner
    monkeypatch.setattr(MOE.backward, "runner", lambda *a: made.append(runner(*a)) or made[-1])
    found = in_torch(ours(layer, options), {name: lib.array(x) for name, x in arrays.items()}, frozen)
    wanted = {name: x for name, x in expected(layer, arrays, options).items() if name not in frozen}
    compare({name: lib.numpy(x) for name, x in found.items()}, wanted, BF16)
    assert not {f"grad.{name}" for name in frozen} & set(made[0].program.allocations)


def test_moe_keeps_only_the_pre_activation_and_its_routing(where):
    lib, arrays = library(f"torch-{where}"), build("moe")[1]
    tensors, kept = {name: lib.array(x).requires_grad_(name not in INTEGERS) for name, x in arrays.items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        fusemm.moe(**tensors)
    inputs = {x.data_ptr() for x in tensors.values()}
    assert sum(x.nbytes for x in kept if x.data_ptr() not in inputs) == 900 * (384 * 2 + 12) + 5 * 4


@pytest.mark.parametrize("label", ["linear-grouped", "mlp-blocks32", "moe"])
def test_torch_compile_takes_one_dynamic_graph(where, label):
    lib, (layer, arrays, options) = library(f"torch-{where}"), build(label)
    torch.compiler.reset()
    function = getattr(fusemm, layer)
    compiled = torch.compile(lambda **given: function(**given, **options) * 2, fullgraph=True, dynamic=True)
    for step, tokens in enumerate((33, 257)):
        arrays = build(label, tokens=(tokens,), **({"sizes": (tokens, 0, 5, 9, 1)} if "group_ends" in arrays else {}))[
            1
        ]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = results(lib, compiled, arrays)
        np.testing.assert_equal(found, results(lib, lambda **given: function(**given, **options) * 2, arrays))


@pytest.mark.parametrize("label", ["linear-grouped-pairs", "mlp-blocks32", "moe-gpt_oss"])
def test_opcheck(where, label, monkeypatch):
    from fusemm.layers import torch_ops

    calls, lib, (layer, arrays, options) = [], library(f"torch-{where}"), build(label)
    call = torch_ops.torch_rules.call
    monkeypatch.setattr(torch_ops.torch_rules, "call", lambda *given: calls.append(given) or call(*given))
    with FlopCounterMode(display=False):  # Any mode sends the layer through its operators.
        results(lib, ours(layer, options), arrays)
    monkeypatch.undo()
    assert [str(operator) for operator, *_ in calls] == [f"fusemm.{layer}", f"fusemm.{layer}_backward"]
    for (operator, named, *settings), differentiable in zip(calls, (True, False), strict=True):
        tensors = [x.detach().requires_grad_(differentiable and x.requires_grad) for x in named.values()]
        assert set(torch.library.opcheck(operator.default, (tensors, *settings)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(where, reentrant):
    lib, arrays = library(f"torch-{where}"), build("moe")[1]

    def checkpointed(**given):
        return torch.utils.checkpoint.checkpoint(fusemm.moe, *given.values(), use_reentrant=reentrant)

    np.testing.assert_equal(results(lib, checkpointed, arrays), results(lib, fusemm.moe, arrays))


def test_gradients_accumulate_into_a_float32_buffer(where):
    lib, (layer, arrays, options) = library(f"torch-{where}"), build("moe")
    buffers = {name: torch.ones(arrays[name].shape, device=where) for name in ("w_up", "w_down")}
    for _ in range(2):
        found = results(lib, ours(layer, {"accumulate_grads": buffers, "idle_sms": 1000}), arrays)
    wanted = expected(layer, arrays, options)
    assert set(found) == set(wanted) - set(buffers)
    for name, buffer in buffers.items():
        assert_close(name, (buffer.cpu() - 1) / 2, wanted[name], 1e-2)


def test_torch_compile_does_not_read_the_table_of_modules():
    """Another thread's import could change it meanwhile, which torch.compile does not survive."""
    torch.compiler.reset()
    guards = []
    options = {"guard_filter_fn": lambda entries: guards.extend(entries) or [True] * len(entries)}
    x, w = torch.randn(4, 16), torch.randn(8, 16)
    found = torch.compile(fusemm.linear, fullgraph=True, backend="eager", options=options)(x, w)
    assert torch.equal(found, fusemm.linear(x, w))
    assert guards and not [guard.name for guard in guards if re.search(r"sys\W+modules", guard.name)]


def jax_moe(where):
    _, arrays, _ = build("moe", tokens=(3, 40))
    given = {name: library(f"jax-{where}").array(x) for name, x in arrays.items()}

    def loss(weights, x, ids, probs):
        return fusemm.moe(x, *weights, ids, probs).astype(jnp.float32).sum()

    return loss, (given["w_up"], given["w_down"]), (given["x"], given["expert_ids"], given["expert_weights"])


@pytest.mark.parametrize("transform", ["vmap", "scan", "remat"])
def test_jax_transformations(where, transform):
    loss, weights, batch = jax_moe(where)
    step = jax.value_and_grad(loss, argnums=(0, 1))
    wanted = jax.tree.map(lambda *xs: jnp.stack(xs), *(step(weights, *(x[i] for x in batch)) for i in range(3)))
    if transform == "vmap":
        found = jax.jit(jax.vmap(step, (None, 0, 0, 0)))(weights, *batch)
    else:
        step = jax.value_and_grad(jax.checkpoint(loss), argnums=(0, 1)) if transform == "remat" else step
        found = jax.jit(lambda batch: jax.lax.scan(lambda _, xs: (None, step(weights, *xs)), None, batch)[1])(batch)
    np.testing.assert_allclose(found[0], wanted[0], rtol=1e-5)
    np.testing.assert_equal(*(jax.tree.map(lambda x: bits(np.asarray(x)), result[1]) for result in (found, wanted)))


def test_jax_differentiates_through_scan_and_vmap(where):
    loss, weights, batch = jax_moe(where)
    wanted = jax.grad(loss, argnums=1)(weights, *batch)
    for mapped in (jax.vmap(lambda xs: loss(weights, *xs)), lambda xs: jax.lax.map(lambda xs: loss(weights, *xs), xs)):
        found = jax.jit(jax.grad(lambda x, mapped=mapped: mapped((x, *batch[1:])).sum()))(batch[0])
        np.testing.assert_equal(bits(np.asarray(found)), bits(np.asarray(wanted)))


@pytest.mark.parametrize(
    ("up", "down", "weight", "incoming"),
    [(2.0**8, 2.0**-10, 2.0**4, 2.0**-6), (2.0**-14, 2.0**10, 2.0**-16, 2.0**10)],
    ids=["overflow", "underflow"],
)
def test_fp16_moe_keeps_the_range_of_the_plain_formula(framework, up, down, weight, incoming):
    """The activation times the router's weight lies outside fp16, and nothing that the formula forms does."""
    arrays = {name: np.full((1, 16, 16), value, np.float16) for name, value in (("w_up", up), ("w_down", down))}
    arrays |= {"x": np.ones((1, 16), np.float16), "expert_weights": np.full((1, 1), weight, F32)}
    given = {name: framework.array(x) for name, x in (arrays | {"expert_ids": np.zeros((1, 1), np.int32)}).items()}
    w_down, dy = given.pop("w_down"), framework.array(np.full((1, 16), incoming, np.float16))

    def layer(w_down):
        return fusemm.moe(**given, w_down=w_down, activation="relu")

    y, pullback = (jax.vjp if framework.functional else torch.func.vjp)(layer, w_down)
    assert (framework.numpy(y) == 16 * up * 16 * down * weight).all()
    assert (framework.numpy(pullback(dy)[0]) == 16 * up * weight * incoming).all()


def test_the_signatures_in_the_docs_are_the_real_ones():
    text = (ROOT / "docs/layers.md").read_text()
    shown = re.findall(r"(?<!= )fusemm\.([\w.]*(?:linear|mlp|moe|grouped_mm|ragged_dot))\(([^)]*)\)", text)
    assert len(shown) == 5
    for path, listed in shown:
        real = inspect.signature(attrgetter(path)(fusemm)).parameters.values()
        documented = inspect.signature(eval(f"lambda {' '.join(listed.split())}: None")).parameters.values()
        assert list(documented) == [parameter.replace(annotation=parameter.empty) for parameter in real], path


@pytest.mark.parametrize("name", ["linear", "mlp", "moe", "Activation", "torch.grouped_mm"])
def test_the_example_in_a_docstring_runs(name):
    example = doctest.DocTestParser().get_doctest(attrgetter(name)(fusemm).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
