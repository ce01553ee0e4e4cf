"""The layers as users call them."""

from collections.abc import Mapping
from typing import Any

from .._typing import ActivationName, Array, ArrayT, DType, GateLayout, Precision
from .activation import Activation
from .dense import LINEAR, MLP
from .dispatch import Fp8Copies, run
from .experts import MOE
from .layer import PAIR_TYPES, Layer, Options
from .leading_axes import as_matrix, check_unless_compact, is_matrix, out_as_matrix, with_leading_axes
from .options import Adapters, make_options, with_adapters, with_batch_invariance, with_out_dtype, with_precision


def expert_count(w_up: Array) -> int:
    """The number of experts in a stack of weights, or in a pair of them."""
    if isinstance(w_up, PAIR_TYPES) and w_up:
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


def _required(activation: ActivationName | Activation | None) -> ActivationName | Activation:
    if activation is None:
        raise ValueError("activation is required between the two projections")
    return activation


def _run_on_rows(
    layer: Layer,
    x: Array,
    inputs: dict[str, Array],
    options: Options,
    accumulate_grads: Mapping[str, Array] | None,
    fp8_copies: Fp8Copies,
    out: Array | None,
) -> Any:
    """`run`, where `inputs` holds `x` as a matrix. The result has the leading axes of `x` again."""
    rows = inputs["x"]
    if out is not None:
        run(layer, inputs, options, accumulate_grads, fp8_copies, out_as_matrix(out, x, rows))
        return out
    return with_leading_axes(run(layer, inputs, options, accumulate_grads, fp8_copies), x, rows)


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
    lora: Adapters = None,
    lora_scale: float = 1.0,
    fp8_copies: Fp8Copies = None,
    batch_invariant: bool = True,
    out: ArrayT | None = None,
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
        precision: "fp8" multiplies in FP8, forward and for the gradient of `x`. It rounds tokens and weights.
        lora: `(A, B)`, which makes the weight `w + lora_scale * B @ A`. A is `(r, K)` and B is `(N, r)`, each with the
            weight's axis of experts, in any float dtype. A pair of weights may have a pair of these.
        lora_scale: Multiplies `B @ A`.
        fp8_copies: With `precision`, the `fp8_copy` of weights by their names, which saves quantising them again.
        batch_invariant: False allows faster kernels for few tokens, whose rounding depends on how many there are.
        out: A contiguous array to write the result into. No gradient can then be taken. Not in JAX.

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
    options = with_batch_invariance(with_precision(options, precision), batch_invariant)
    rows = as_matrix("x", x)
    inputs = {"x": rows, "w": w, "bias": bias, "group_ends": group_ends}
    if lora is not None:
        options = with_adapters(options, lora_scale, inputs, lora=lora)
    return _run_on_rows(LINEAR, x, inputs, options, accumulate_grads, fp8_copies, out)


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
    lora_up: Adapters = None,
    lora_down: Adapters = None,
    lora_scale: float = 1.0,
    fp8_copies: Fp8Copies = None,
    batch_invariant: bool = True,
    out: ArrayT | None = None,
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
        precision: "fp8" multiplies in FP8, forward and for the gradient of `x`. It rounds tokens and weights.
        lora_up: `(A, B)`, which makes the weight `w_up + lora_scale * B @ A`. A is `(r, K)` and B has r columns, each
            with the weight's axis of experts, in any float dtype. A pair of weights may have a pair of these.
        lora_down: The same for `w_down`.
        lora_scale: Multiplies `B @ A`.
        fp8_copies: With `precision`, the `fp8_copy` of weights by their names, which saves quantising them again.
        batch_invariant: False allows faster kernels for few tokens, whose rounding depends on how many there are.
        out: A contiguous array to write the result into. No gradient can then be taken. Not in JAX.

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
    options = with_batch_invariance(options, batch_invariant)
    rows = as_matrix("x", x)
    inputs = {
        "x": rows,
        "w_up": w_up,
        "w_down": w_down,
        "bias_up": bias_up,
        "bias_down": bias_down,
        "group_ends": group_ends,
    }
    if lora_up is not None or lora_down is not None:
        options = with_adapters(options, lora_scale, inputs, lora_up=lora_up, lora_down=lora_down)
    return _run_on_rows(MLP, x, inputs, options, accumulate_grads, fp8_copies, out)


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
    lora_up: Adapters = None,
    lora_down: Adapters = None,
    lora_scale: float = 1.0,
    fp8_copies: Fp8Copies = None,
    batch_invariant: bool = True,
    out: ArrayT | None = None,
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
        precision: "fp8" multiplies in FP8, forward and for the gradient of `x`. It rounds tokens and weights.
        total_experts: How many experts the router chose among, if some are held elsewhere. Kernels are then picked for
            the share of the choices that is likely to land here. It changes no result.
        lora_up: `(A, B)`, which makes the weight `w_up + lora_scale * B @ A`. A is `(r, K)` and B has r columns, each
            with the weight's axis of experts, in any float dtype. A pair of weights may have a pair of these.
        lora_down: The same for `w_down`.
        lora_scale: Multiplies `B @ A`.
        fp8_copies: With `precision`, the `fp8_copy` of weights by their names, which saves quantising them again.
        batch_invariant: False allows faster kernels for few tokens, whose rounding depends on how many there are.
        out: A contiguous array to write the result into. No gradient can then be taken. Not in JAX.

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
    options = with_batch_invariance(options, batch_invariant)
    rows = as_matrix("x", x)
    inputs = {
        "x": rows,
        "w_up": w_up,
        "w_down": w_down,
        "bias_up": bias_up,
        "bias_down": bias_down,
        "expert_ids": as_matrix("expert_ids", expert_ids),
        "expert_weights": as_matrix("expert_weights", expert_weights),
    }
    if total_experts is not None:
        if not isinstance(total_experts, int) or total_experts < 1:
            raise ValueError(f"total_experts must be a positive integer, got {total_experts!r}")
        options = options._replace(total_experts=total_experts)
    if not (is_matrix(x) and is_matrix(expert_ids) and is_matrix(expert_weights)):
        for name in ("x", "expert_ids", "expert_weights"):
            check_unless_compact(name, inputs[name])  # A nested tensor has no shape to compare.
        check_choices(x, expert_ids, expert_weights)
    if lora_up is not None or lora_down is not None:
        options = with_adapters(options, lora_scale, inputs, lora_up=lora_up, lora_down=lora_down)
    return _run_on_rows(MOE, x, inputs, options, accumulate_grads, fp8_copies, out)
