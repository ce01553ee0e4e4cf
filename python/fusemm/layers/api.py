"""The layers as users call them. This module flattens the leading axes and picks the framework; nothing more."""

import math
from collections.abc import Mapping
from typing import Any

from .._typing import ActivationName, Array, ArrayT, DType, GateLayout, Precision
from ..formats.dtypes import WIDE, dtype_name
from ..formats.tensor import QuantizedTensor
from ..program.quantized import as_arguments
from ..tensor_adapter import is_jax_array, is_torch_tensor
from .activation import Activation, resolve
from .dense import LINEAR, MLP
from .experts import MOE
from .layer import Layer, Options, Packing, second_half

_PAIR_TYPES = (tuple, list)


def make_options(
    activation: ActivationName | Activation | None, gate_layout: GateLayout, transposed: bool, idle_sms: int
) -> Options:
    """The options that all layers share, from a user's arguments."""
    if not isinstance(idle_sms, int) or idle_sms < 0:
        raise ValueError(f"idle_sms must be a whole number, got {idle_sms!r}")
    if activation is None:
        return Options(gate_layout=gate_layout, transposed=bool(transposed), idle_sms=idle_sms)
    name, constants = resolve(activation)
    return Options(name, constants, gate_layout, bool(transposed), idle_sms=idle_sms)


def with_out_dtype(options: Options, out_dtype: DType) -> Options:
    """`options`, with the result's dtype if one is given."""
    if out_dtype is None:
        return options
    name = str(out_dtype).removeprefix("torch.")  # torch.compile can trace this, and not `dtype_name`.
    if name not in WIDE:
        name = dtype_name(out_dtype) or name
    if name not in WIDE:
        raise ValueError(f"out_dtype must be one of {', '.join(WIDE)}; got {out_dtype!r}")
    return options._replace(out_dtype=name)


def check_precision(precision: Precision | None) -> None:
    """Raises unless it is one that we have."""
    if precision is not None and precision != "fp8":
        raise ValueError(f"precision must be 'fp8' or None, got {precision!r}")


def with_precision(options: Options, precision: Precision | None) -> Options:
    """`options`, with the precision if one is given."""
    if precision is None:
        return options
    check_precision(precision)
    return options._replace(precision=precision)


def expert_count(w_up: Array) -> int:
    """The number of experts in a stack of weights, or in a pair of them."""
    if isinstance(w_up, _PAIR_TYPES) and w_up:
        w_up = w_up[0]
    if len(getattr(w_up, "shape", ())) != 3:
        raise ValueError(f"w_up shape mismatch: must be (experts, N, K), got {getattr(w_up, 'shape', type(w_up))}")
    return w_up.shape[0]


def check_choices(x: Array, expert_ids: Array, expert_weights: Array) -> None:
    """Checks the shapes that flattening would hide, or a collective spread to other ranks."""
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


def _is_matrix(array: Array) -> bool:
    return getattr(array, "ndim", None) == 2


def _check_unless_compact(name: str, array: Array) -> None:
    """Sends a torch tensor through the gate early, unless reshaping it is sure to read nothing."""
    if not is_torch_tensor(array):
        return
    try:
        is_compact = not array.is_nested and array.is_contiguous()
    except RuntimeError:  # Some sparse layouts will not say.
        is_compact = False
    if not is_compact:
        from ..tensor_adapter import torch_gate

        torch_gate.check(name, array)


def _as_matrix(name: str, array: Array) -> Array:
    """Folds the leading axes into one."""
    if _is_matrix(array):
        return array
    _check_unless_compact(name, array)
    shape = getattr(array, "shape", None)
    if shape is None or len(shape) == 2 or not hasattr(array, "reshape"):
        return array  # The definition refuses it, if it is no matrix of a registered library.
    if not len(shape):
        raise ValueError(f"{name} shape mismatch: must have at least one axis")
    return array.reshape(math.prod(shape[:-1]), shape[-1])


def _with_leading_axes(y: Array, x: Array, rows: Array) -> Array:
    """Undoes `rows = _as_matrix(x)`."""
    return y if rows is x else y.reshape(*x.shape[:-1], y.shape[-1])


def _required(activation: ActivationName | Activation | None) -> ActivationName | Activation:
    if activation is None:
        raise ValueError("activation is required between the two projections")
    return activation


def _split_pair(
    layer: Layer, name: str, arrays: dict[str, Array], accumulate_grads: Mapping[str, Array] | None
) -> Mapping[str, Array] | None:
    """Gives gate and up a name each among `arrays`. Returns `accumulate_grads` with the same done to their buffers."""
    if not layer.inputs[name].may_be_pair:
        raise ValueError(f"{name} must be one array; only the first projection may be a pair (gate, up)")
    if len(arrays[name]) != 2 or any(half is None for half in arrays[name]):
        raise ValueError(f"{name} must be one array, or the pair (gate, up)")
    arrays[name], arrays[second_half(name)] = arrays[name]
    if not isinstance(accumulate_grads, Mapping) or name not in accumulate_grads:
        return accumulate_grads
    buffers = accumulate_grads[name]
    if not isinstance(buffers, _PAIR_TYPES) or len(buffers) != 2:
        raise ValueError(f"accumulate_grads[{name!r}] must be a pair of buffers, as {name} is a pair")
    return {**accumulate_grads, name: buffers[0], second_half(name): buffers[1]}


def run(
    layer: Layer, inputs: dict[str, Array], options: Options, accumulate_grads: Mapping[str, Array] | None = None
) -> Any:
    """Runs a layer in the framework of its first input. Inputs go by their declared names, and tokens are a matrix."""
    arrays = {name: array for name, array in inputs.items() if array is not None}
    for name in layer.weights:
        weight = arrays.get(name)
        if isinstance(weight, _PAIR_TYPES):
            accumulate_grads = _split_pair(layer, name, arrays, accumulate_grads)
            weight = arrays[name]
        if isinstance(weight, QuantizedTensor):
            arrays.update(as_arguments(name, weight.stored()))
            options = options._replace(packings=(*options.packings, Packing(name, weight.encoding)))
    first = inputs[layer.first]
    if is_torch_tensor(first):
        import fusemm.layers.torch_autograd as torch_autograd  # A relative import takes three times as long.

        return torch_autograd.apply(layer, arrays, options, accumulate_grads)
    if accumulate_grads:
        raise ValueError("accumulate_grads needs torch tensors: only their backward pass can write into a buffer")
    if is_jax_array(first):
        from .jax_vjp import differentiable

        return differentiable(layer, arrays, options)
    return layer.run_forward(arrays, options, save=False)["y"]


def linear(
    x: ArrayT,
    w: Array | tuple[Array, Array],
    *,
    bias: Array | None = None,
    activation: ActivationName | Activation | None = None,
    gate_layout: GateLayout = "halves",
    group_ends: Array | None = None,
    out_dtype: DType | None = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
    precision: Precision | None = None,
) -> ArrayT:
    """`activation(x @ w.T + bias)` in one kernel, with one weight or one for each group of rows.

    Args:
        x: `(..., K)` in bf16, fp16 or float32, from NumPy, torch or JAX.
        w: `(N, K)`, or `(E, N, K)` with `group_ends`. Of the dtype of `x`, or quantised.
            Its two halves may be given as the pair `(gate, up)`.
        bias: `(N,)`, or `(E, N)` with `group_ends`.
        activation: A name, or an `Activation` with constants. A gated one halves the width.
        gate_layout: Where gate and up lie along N.
        group_ends: `(E,)`, the running total of rows per expert. Rows past the last end give zeros.
        out_dtype: The result's dtype, if not that of `x`.
        transposed: Whether `w` is `(K, N)` or `(E, K, N)`.
        idle_sms: How many SMs to leave free, for communication.
        accumulate_grads: In torch, `{"w": buffer}`: a float32 buffer that gets what `w.grad` otherwise would.
        precision: "fp8" rounds tokens to FP8 in the forward pass. Weights must be "fp8_block" or "fp8_channel".

    Returns:
        `(..., N)`, or `(..., N / 2)` with a gate, in the library and on the device of `x`.

    Raises:
        ValueError: Naming the argument that is wrong. Nothing has been launched.

    Example:
        >>> import fusemm, numpy
        >>> x = numpy.array([[1, 2], [3, 4]], "float32")
        >>> w = numpy.array([[1, 1], [1, -1]], "float32")
        >>> fusemm.linear(x, w, activation="relu").tolist()
        [[3.0, 0.0], [7.0, 0.0]]
    """
    options = with_out_dtype(make_options(activation, gate_layout, transposed, idle_sms), out_dtype)
    options = with_precision(options, precision)
    rows = _as_matrix("x", x)
    y = run(LINEAR, {"x": rows, "w": w, "bias": bias, "group_ends": group_ends}, options, accumulate_grads)
    return _with_leading_axes(y, x, rows)


def mlp(
    x: ArrayT,
    w_up: Array | tuple[Array, Array],
    w_down: Array,
    *,
    activation: ActivationName | Activation = "swiglu",
    gate_layout: GateLayout = "halves",
    group_ends: Array | None = None,
    bias_up: Array | None = None,
    bias_down: Array | None = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
    precision: Precision | None = None,
) -> ArrayT:
    """Two `linear` layers with an activation between them, keeping only the pre-activation for the backward pass.

    With `group_ends`, weights and biases have a leading axis of E experts.

    Args:
        x: `(..., K)` in bf16, fp16 or float32, from NumPy, torch or JAX.
        w_up: `(2 * H, K)`, or `(H, K)` without a gate. Of the dtype of `x`, or quantised.
            Its two halves may be given as the pair `(gate, up)`.
        w_down: `(N, H)`, likewise.
        activation: A name, or an `Activation` with constants.
        gate_layout: Where gate and up lie along the rows of `w_up`.
        group_ends: `(E,)`, the running total of rows per expert. Rows past the last end give zeros.
        bias_up: One number for each row of `w_up`.
        bias_down: `(N,)`.
        transposed: Whether the last two axes of both weights are swapped.
        idle_sms: How many SMs to leave free, for communication.
        accumulate_grads: In torch, float32 buffers for "w_up" or "w_down" that get what `.grad` otherwise would.
        precision: "fp8" rounds tokens to FP8 in the forward pass. Weights must be "fp8_block" or "fp8_channel".

    Returns:
        `(..., N)`, in the library, dtype and device of `x`.

    Raises:
        ValueError: Naming the argument that is wrong. Nothing has been launched.

    Example:
        >>> import fusemm, numpy
        >>> x = numpy.array([[1, 2]], "float32")
        >>> w_up = numpy.array([[1, 1], [0, 2]], "float32")  # The gate's row, then up's.
        >>> w_down = numpy.array([[1], [-1]], "float32")
        >>> fusemm.mlp(x, w_up, w_down, activation="reglu").tolist()
        [[12.0, -12.0]]
    """
    options = with_precision(make_options(_required(activation), gate_layout, transposed, idle_sms), precision)
    rows = _as_matrix("x", x)
    inputs = {
        "x": rows,
        "w_up": w_up,
        "w_down": w_down,
        "bias_up": bias_up,
        "bias_down": bias_down,
        "group_ends": group_ends,
    }
    return _with_leading_axes(run(MLP, inputs, options, accumulate_grads), x, rows)


def moe(
    x: ArrayT,
    w_up: Array | tuple[Array, Array],
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: ActivationName | Activation = "swiglu",
    gate_layout: GateLayout = "halves",
    bias_up: Array | None = None,
    bias_down: Array | None = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, Array] | None = None,
    precision: Precision | None = None,
    total_experts: int | None = None,
) -> ArrayT:
    """A mixture of experts: for each token, the weighted sum of the `mlp` of each expert that it chose.

    Args:
        x: `(..., K)` in bf16, fp16 or float32, from NumPy, torch or JAX.
        w_up: `(E, 2 * H, K)`, or `(E, H, K)` without a gate. Of the dtype of `x`, or quantised.
            Its two halves may be given as the pair `(gate, up)`.
        w_down: `(E, N, H)`, likewise.
        expert_ids: `(..., top_k)` in int32 or int64. An id outside `[0, E)` is an expert held elsewhere: it adds
            nothing, and its weight's gradient is zero.
        expert_weights: `(..., top_k)`, the router's weight for each choice.
        activation: A name, or an `Activation` with constants.
        gate_layout: Where gate and up lie along the rows of `w_up`.
        bias_up: One number for each expert and row of `w_up`.
        bias_down: `(E, N)`.
        transposed: Whether the last two axes of both weights are swapped.
        idle_sms: How many SMs to leave free, for communication.
        accumulate_grads: In torch, float32 buffers for "w_up" or "w_down" that get what `.grad` otherwise would.
        precision: "fp8" rounds tokens to FP8 in the forward pass. Weights must be "fp8_block" or "fp8_channel".
        total_experts: How many experts the router chose among, if some are held elsewhere. Kernels are then picked for
            the share of the choices that is likely to land here. It changes no result.

    Returns:
        `(..., N)`, in the library, dtype and device of `x`.

    Raises:
        ValueError: Naming the argument that is wrong. Nothing has been launched.

    Example:
        >>> import fusemm, numpy
        >>> x = numpy.array([[1, 2]], "float32")
        >>> w_up = numpy.array([[[1, 0]], [[0, 1]]], "float32")  # Each of two experts reads one feature.
        >>> w_down = numpy.array([[[10]], [[100]]], "float32")
        >>> ids, weights = numpy.array([[0, 1]]), numpy.array([[0.5, 0.25]], "float32")
        >>> fusemm.moe(x, w_up, w_down, ids, weights, activation="relu").tolist()
        [[55.0]]
    """
    options = with_precision(make_options(_required(activation), gate_layout, transposed, idle_sms), precision)
    rows = _as_matrix("x", x)
    inputs = {
        "x": rows,
        "w_up": w_up,
        "w_down": w_down,
        "bias_up": bias_up,
        "bias_down": bias_down,
        "expert_ids": _as_matrix("expert_ids", expert_ids),
        "expert_weights": _as_matrix("expert_weights", expert_weights),
    }
    if total_experts is not None:
        if not isinstance(total_experts, int) or total_experts < 1:
            raise ValueError(f"total_experts must be a positive integer, got {total_experts!r}")
        options = options._replace(total_experts=total_experts)
    if not (_is_matrix(x) and _is_matrix(expert_ids) and _is_matrix(expert_weights)):
        for name in ("x", "expert_ids", "expert_weights"):
            _check_unless_compact(name, inputs[name])  # A nested tensor has no shape to compare.
        check_choices(x, expert_ids, expert_weights)
    return _with_leading_axes(run(MOE, inputs, options, accumulate_grads), x, rows)
