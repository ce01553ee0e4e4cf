"""The layers as users call them. This module flattens the leading axes and picks the framework; nothing more."""

import math
from collections.abc import Mapping
from typing import Any

from ..formats.dtypes import WIDE, dtype_name
from ..program.quantized import as_arguments
from ..quantization import QuantizedTensor
from ..tensor_adapter import is_jax_array, is_torch_tensor
from .activation import Activation
from .dense import LINEAR, MLP
from .experts import MOE
from .layer import Layer, Options, Packing

Array = Any


def make_options(activation: str | Activation | None, gate_layout: str, transposed: bool, idle_sms: int) -> Options:
    if not isinstance(idle_sms, int) or idle_sms < 0:
        raise ValueError(f"idle_sms must be a whole number, got {idle_sms!r}")
    options = Options(gate_layout=gate_layout, transposed=bool(transposed), idle_sms=idle_sms)
    if activation is None:
        return options
    chosen = activation if isinstance(activation, Activation) else Activation(activation)
    return options._replace(activation=chosen.name, constants=chosen.constants)


def with_out_dtype(options: Options, out_dtype: Any) -> Options:
    if out_dtype is None:
        return options
    name = str(out_dtype).removeprefix("torch.")
    name = name if name in WIDE else dtype_name(out_dtype) or name
    if name not in WIDE:
        raise ValueError(f"out_dtype must be one of {', '.join(WIDE)}; got {out_dtype!r}")
    return options._replace(out_dtype=name)


def expert_count(w_up: Array) -> int:
    if len(getattr(w_up, "shape", ())) != 3:
        raise ValueError(f"w_up shape mismatch: must be (experts, N, K), got {getattr(w_up, 'shape', type(w_up))}")
    return w_up.shape[0]


def check_choices(x: Array, expert_ids: Array, expert_weights: Array) -> None:
    """What flattening would hide, or a collective spread to other ranks, is checked before either."""
    if not all(hasattr(array, "shape") for array in (x, expert_ids, expert_weights)):
        return
    if expert_ids.shape[:-1] != x.shape[:-1] or not len(expert_ids.shape):
        raise ValueError(
            f"expert_ids shape mismatch: expected {(*x.shape[:-1], 'top_k')}, got {tuple(expert_ids.shape)}"
        )
    if expert_weights.shape != expert_ids.shape:
        raise ValueError(
            f"expert_weights shape mismatch: expected {tuple(expert_ids.shape)}, got {tuple(expert_weights.shape)}"
        )


def _flat(name: str, array: Array) -> Array:
    shape = getattr(array, "shape", None)
    if shape is None and not hasattr(array, "__dlpack__"):
        raise ValueError(f"{name} must be an array. Unsupported tensor framework 'unknown' ({type(array).__name__})")
    if shape is not None and not len(shape):
        raise ValueError(f"{name} shape mismatch: must have at least one axis")
    return array if shape is None or len(shape) == 2 else array.reshape(math.prod(shape[:-1]), shape[-1])


def run(
    layer: Layer, arrays: dict[str, Array], options: Options, accumulators: Mapping[str, Array] | None = None
) -> Array:
    """Takes flat arrays by the layer's names for them."""
    for name in [name for name, array in arrays.items() if isinstance(array, QuantizedTensor) and name[0] == "w"]:
        q = arrays[name]
        arrays |= as_arguments(name, q.stored())
        options = options._replace(packings=(*options.packings, Packing(name, q.encoding, q.shape)))
    first = arrays[layer.inputs[0]]
    if is_torch_tensor(first):
        from .torch_autograd import apply

        return apply(layer, arrays, options, accumulators)
    if accumulators:
        raise ValueError("accumulate_grads needs torch tensors: only their backward pass can write into a buffer")
    if is_jax_array(first):
        from .jax_vjp import differentiable

        return differentiable(layer, arrays, options)
    return layer.run_forward(arrays, options, save=False)["y"]


def _restored(y: Array, x: Array) -> Array:
    return y if len(getattr(x, "shape", "xy")) == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


def _required(activation: str | Activation | None) -> str | Activation:
    if activation is None:
        raise ValueError("activation is required between the two projections")
    return activation


def linear(
    x: Array,
    w: Array,
    *,
    bias: Array = None,
    activation: str | Activation | None = None,
    gate_layout: str = "halves",
    group_ends: Array = None,
    out_dtype: Any = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
) -> Array:
    """`activation(x @ w.T + bias)`, for `x` of shape `(..., K)` and `w` of `(N, K)`; `(K, N)` if `transposed`.

    With `group_ends`, the running total of rows per expert, `w` is `(E, N, K)` and `bias` is `(E, N)`. Rows past the
    last end give zeros. `idle_sms` leaves that many SMs free, and `accumulate_grads={"w": buffer}` adds the weight's
    gradient to a float32 buffer instead of returning it.
    """
    options = with_out_dtype(make_options(activation, gate_layout, transposed, idle_sms), out_dtype)
    arrays = {"x": _flat("x", x), "w": w, "bias": bias, "group_ends": group_ends}
    return _restored(run(LINEAR, arrays, options, accumulate_grads), x)


def mlp(
    x: Array,
    w_up: Array,
    w_down: Array,
    *,
    activation: str | Activation = "swiglu",
    gate_layout: str = "halves",
    group_ends: Array = None,
    bias_up: Array = None,
    bias_down: Array = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
) -> Array:
    """Two `linear` layers with an activation between them, keeping only the pre-activation for the backward pass."""
    options = make_options(_required(activation), gate_layout, transposed, idle_sms)
    arrays = {"x": _flat("x", x), "w_up": w_up, "w_down": w_down, "bias_up": bias_up, "bias_down": bias_down}
    return _restored(run(MLP, {**arrays, "group_ends": group_ends}, options, accumulate_grads), x)


def moe(
    x: Array,
    w_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str | Activation = "swiglu",
    gate_layout: str = "halves",
    bias_up: Array = None,
    bias_down: Array = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
) -> Array:
    """For each token, the sum over its `top_k` choices of `expert_weights * mlp(x)` by the expert in `expert_ids`.

    An id outside `[0, E)` is an expert held elsewhere: it adds nothing, and its weight's gradient is zero.
    """
    options = make_options(_required(activation), gate_layout, transposed, idle_sms)
    arrays = {"x": _flat("x", x), "w_up": w_up, "w_down": w_down, "bias_up": bias_up, "bias_down": bias_down}
    check_choices(x, expert_ids, expert_weights)
    arrays |= {"expert_ids": _flat("expert_ids", expert_ids), "expert_weights": _flat("expert_weights", expert_weights)}
    return _restored(run(MOE, arrays, options, accumulate_grads), x)
