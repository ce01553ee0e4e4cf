"""Checks the arguments of a layer that are no arrays, and gathers them as `Options`."""

import math
from numbers import Real

from .._typing import ActivationName, Array, DType, GateLayout, Precision
from ..formats.dtypes import WIDE, dtype_name
from .activation import Activation, resolve
from .layer import Options
from .lora import adapter_arrays

Adapter = tuple[Array, Array]  # (A, B)
Adapters = Adapter | tuple[Adapter | None, Adapter | None] | None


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


def with_batch_invariance(options: Options, batch_invariant: bool) -> Options:
    """`options`, with that promise kept or given up."""
    if batch_invariant is True:
        return options
    if batch_invariant is not False:
        raise ValueError(f"batch_invariant must be True or False, got {batch_invariant!r}")
    return options._replace(batch_invariant=False)


def with_adapters(options: Options, lora_scale: float, inputs: dict[str, Array], **adapters: Adapters) -> Options:
    """`options` with the scale. The matrices of `adapters`, which go by their arguments' names, join `inputs`."""
    is_number = isinstance(lora_scale, Real) and not isinstance(lora_scale, bool)
    if not (is_number and abs(lora_scale) < math.inf):  # torch.compile cannot trace `math.isfinite` of a symbol.
        raise ValueError(f"lora_scale must be a finite Python number, got {lora_scale!r}")
    for argument, given in adapters.items():
        if given is not None:
            inputs.update(adapter_arrays(argument, given, inputs[argument.replace("lora", "w")]))
    return options._replace(lora_scale=float(lora_scale))
