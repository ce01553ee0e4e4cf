"""Hands the layers to JAX. A pass is a primitive, with rules for derivatives, for `vmap` and for several devices."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from ..backends.xla import partitioning
from ..backends.xla.manual_axes import varying_like
from ..backends.xla.primitives import Arrays, flat, is_plain, mapped_and_shared, result_names, result_types
from ..backends.xla.sharding import mesh_of, replicated
from . import jax_automatic, jax_explicit
from .jax_passes import JaxPass, per_token_inputs
from .layer import Layer, Options, gradient_name

# What `remat` policies know the saved arrays by.
PRE_ACTIVATION = "fusemm_pre_activation"
SMALL_RESIDUALS = "fusemm_small_residuals"

_pass = Primitive("fusemm")
_pass.multiple_results = True


def _run(whole: JaxPass, arrays: Arrays) -> Arrays:
    """What the primitive stands for."""
    return _run_on_explicit_mesh(whole, arrays) if whole.on_explicit_mesh else whole.run(arrays)


def _apply(whole: JaxPass, arrays: Arrays) -> Any:
    return _bind(whole, varying_like(arrays, arrays))["y"]


def _output_names(whole: JaxPass, arrays: Arrays) -> tuple[str, ...]:
    if whole.wanted:
        return tuple(map(gradient_name, whole.wanted))
    return result_names(whole.run, arrays) if whole.save else ("y",)


def _bind(whole: JaxPass, arrays: Arrays) -> Arrays:
    if all(map(is_plain, arrays.values())):
        return whole.run(arrays)
    outputs = _output_names(whole, arrays)
    results = _pass.bind(*arrays.values(), whole=whole, names=tuple(arrays), outputs=outputs)
    return dict(zip(outputs, results, strict=True))


def _evaluate(*arrays: Any, whole: JaxPass, names: tuple[str, ...], outputs: tuple[str, ...]) -> list[Any]:
    given = [jnp.asarray(array) for array in arrays]
    if all(map(is_plain, given)):
        return flat(whole.run, names, outputs)(*given)
    return xla.apply_primitive(_pass, *given, whole=whole, names=names, outputs=outputs)


def _result_types(*types: Any, whole: JaxPass, names: tuple[str, ...], outputs: tuple[str, ...]) -> list[Any]:
    return result_types(flat(partial(_run, whole), names, outputs), types)


def _lower(context: Any, *operands: Any, whole: JaxPass, names: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    if whole.on_explicit_mesh or not partitioning.can_partition(context):
        return mlir.lower_fun(flat(partial(_run, whole), names, outputs))(context, *operands)
    run = partial(jax_automatic.run_partitioned, context, whole, dict(zip(outputs, context.avals_out, strict=True)))
    return partitioning.lower(context, flat(run, names, outputs), operands)


_run_on_explicit_mesh = jax.jit(partial(jax_explicit.run_on_mesh, _apply), static_argnums=0)
_pass.def_impl(_evaluate)
_pass.def_abstract_eval(_result_types)
mlir.register_lowering(_pass, _lower)


# Derivatives. `vmap` meets the primitive before this rule does, so that `grad` of a `vmap` is one pass each way.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradients(whole: JaxPass, arrays: Arrays) -> Arrays:
    return _bind(whole, arrays)


def _is_automatic(arrays: Arrays) -> bool:
    mesh = mesh_of(arrays)
    return mesh.size > 1 and bool(mesh.auto_axes) and not mesh.manual_axes


class _Kept(NamedTuple):
    """For the backward pass."""

    trained: Arrays  # The inputs that get a gradient.
    others: Arrays  # The other inputs, and what the forward pass saved.


def _forward(whole: JaxPass, primals: Mapping[str, CustomVJPPrimal]) -> tuple[Arrays, _Kept]:
    arrays = {name: primal.value for name, primal in primals.items()}
    trained = tuple(name for name in whole.layer.trainable(whole.options) if name in arrays and primals[name].perturbed)
    saved = _bind(whole._replace(save=True, trained=trained), arrays)
    result = {"y": saved.pop("y")}
    others = {name: array for name, array in arrays.items() if name not in trained}
    for name, array in saved.items():
        others[name] = checkpoint_name(array, PRE_ACTIVATION if name == "pre" else SMALL_RESIDUALS)
    return result, _Kept({name: arrays[name] for name in trained}, others)


def _backward(whole: JaxPass, kept: _Kept, grad: Arrays) -> tuple[Arrays]:
    wanted = tuple(name for name in whole.layer.trainable(whole.options) if name in kept.trained)
    gradients = {}
    if wanted and not isinstance(grad["y"], SymbolicZero):
        gradients = _bind(whole._replace(wanted=wanted), {**kept.trained, **kept.others, "grad": grad["y"]})
    return ({name: gradients.get(gradient_name(name)) for name in whole.inputs},)


_with_gradients.defvjp(_forward, _backward, symbolic_zeros=True)


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, whole: JaxPass, names: tuple[str, ...], outputs: tuple[str, ...]
) -> Any:
    arrays = dict(zip(names, primals, strict=True))
    moved = {name: tangent for name, tangent in zip(names, tangents, strict=True) if not isinstance(tangent, ad.Zero)}
    if whole.only_gives_result and not whole.on_explicit_mesh:
        run = partial(_with_gradients, whole._replace(portable=_is_automatic(arrays)))
    else:
        run = partial(_run, whole)  # This binds the primitive for each shard, or says why it has no derivative.
    by_position = flat(run, names, outputs)
    return jax.jvp(
        lambda varied: by_position(*(arrays | varied).values()), ({name: arrays[name] for name in moved},), (moved,)
    )


ad.primitive_jvps[_pass] = _differentiate


# vmap


@partial(jax.jit, static_argnums=0)
def _one_after_another(whole: JaxPass, mapped: Arrays, shared: Arrays) -> Arrays:
    elements = {name: replicated(array, dims=[0]) for name, array in mapped.items()}
    return jax.lax.map(lambda element: _bind(whole, shared | element), elements)


def _as_more_tokens(whole: JaxPass, mapped: Arrays, shared: Arrays) -> Arrays:
    size = len(next(iter(mapped.values())))
    repeated = {
        name: jax.lax.broadcast(shared[name], (size,)) for name in per_token_inputs(whole.layer) if name in shared
    }
    return _bind(whole, shared | repeated | mapped)


def _is_grouped(layer: Layer, names: Collection[str]) -> bool:
    """Whether a token's result depends on the number of its row."""
    return any(name in names for name in layer.group_ends)


def _map(
    batched: Sequence[Any], dims: Sequence[Any], *, whole: JaxPass, names: tuple[str, ...], outputs: tuple[str, ...]
) -> Any:
    mapped, shared = mapped_and_shared(names, batched, dims)
    only_tokens_differ = all(name in per_token_inputs(whole.layer) for name in mapped)
    merges = only_tokens_differ and whole.only_gives_result and not _is_grouped(whole.layer, names)
    results = (_as_more_tokens if merges else _one_after_another)(whole, mapped, shared)
    return [results[name] for name in outputs], [0] * len(outputs)


batching.primitive_batchers[_pass] = _map


def _with_token_axes(layer: Layer, arrays: Arrays) -> Arrays:
    """The inputs with a row for each token, all with the same leading axes. Groups need there to be just one."""
    tokens = arrays[layer.first]
    shape = tokens.shape[:-1]
    if not shape or _is_grouped(layer, arrays):
        shape = (math.prod(shape),)
    return {
        name: arrays[name].reshape(*shape, arrays[name].shape[-1]) for name in per_token_inputs(layer) if name in arrays
    }


def _is_eager(array: Any) -> bool:
    """Whether it has values on one device, even if `grad` is following them."""
    return is_plain(array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array)


def differentiable(layer: Layer, arrays: Arrays, options: Options) -> Any:
    """The layer's result, with rules for JAX's transformations. `arrays` holds the inputs that were given."""
    given = {}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | jax.Array | jax.core.Tracer):
            raise ValueError(f"{name} must be a JAX array, as {layer.first} is; got {type(array).__name__}")
        given[name] = jnp.asarray(array) if isinstance(array, np.ndarray) else array
        if name in layer.group_ends and jnp.issubdtype(array.dtype, jnp.integer):
            given[name] = given[name].astype(jnp.int32)
    token_shape = given[layer.first].shape[:-1]
    if len(token_shape) != 1:
        given |= _with_token_axes(layer, given)
    whole = JaxPass(layer, options, tuple(given))
    if all(map(is_plain, given.values())):
        y = whole.run(given)["y"]
    elif all(map(_is_eager, given.values())):  # Going through the primitive would slow an eager `grad` down.
        y = _with_gradients(whole, given)["y"]
    else:
        y = _apply(whole._replace(on_explicit_mesh=bool(mesh_of(given).explicit_axes)), given)
    return y.reshape(*token_shape, y.shape[-1])
