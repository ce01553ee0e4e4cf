"""Takes pairs and quantised weights apart into named arrays, and runs a layer in the framework that holds them."""

from collections.abc import Mapping
from typing import Any

from .._typing import Array
from ..formats.tensor import QuantizedTensor
from ..program.quantized import as_arguments
from ..tensor_adapter import is_jax_array, is_torch_tensor
from . import fp8
from .fp8 import Fp8Copy
from .layer import PAIR_TYPES, Layer, Options, Packing, second_half

Fp8Copies = Mapping[str, Fp8Copy | tuple[Fp8Copy, Fp8Copy]] | None


def _split_pair(
    layer: Layer, name: str, arrays: dict[str, Array], accumulate_grads: Mapping[str, Array] | None
) -> Mapping[str, Array] | None:
    """Gives gate and up a name each among `arrays`. Returns `accumulate_grads` with the same done to their buffers."""
    if isinstance(arrays[name], Fp8Copy):
        raise ValueError(f"{name} is a result of fp8_copy: pass that in fp8_copies, or its .weight here")
    if not layer.inputs[name].may_be_pair:
        raise ValueError(f"{name} must be one array; only the first projection may be a pair (gate, up)")
    if len(arrays[name]) != 2 or any(half is None for half in arrays[name]):
        raise ValueError(f"{name} must be one array, or the pair (gate, up)")
    arrays[name], arrays[second_half(name)] = arrays[name]
    if not isinstance(accumulate_grads, Mapping) or name not in accumulate_grads:
        return accumulate_grads
    buffers = accumulate_grads[name]
    if not isinstance(buffers, PAIR_TYPES) or len(buffers) != 2:
        raise ValueError(f"accumulate_grads[{name!r}] must be a pair of buffers, as {name} is a pair")
    return {**accumulate_grads, name: buffers[0], second_half(name): buffers[1]}


def _add_quantized(arrays: dict[str, Array], options: Options, name: str, weight: QuantizedTensor) -> Options:
    arrays.update(as_arguments(name, weight.stored()))
    return options._replace(packings=(*options.packings, Packing(name, weight.encoding)))


def _run_into(layer: Layer, arrays: dict[str, Array], options: Options, out: Array) -> Array:
    first = arrays.get(layer.first)
    if is_jax_array(first) or is_jax_array(out):
        raise ValueError("out must be None with JAX arrays, which are immutable")
    if is_torch_tensor(first):
        import fusemm.layers.torch_out as torch_out

        torch_out.apply(layer, arrays, options, out)
    else:
        layer.run_into(arrays, options, out)
    return out


def run(
    layer: Layer,
    inputs: dict[str, Array],
    options: Options,
    accumulate_grads: Mapping[str, Array] | None = None,
    fp8_copies: Fp8Copies = None,
    out: Array | None = None,
) -> Any:
    """Runs a layer in the framework of its first input. Inputs go by their declared names, and tokens are a matrix."""
    arrays = {name: array for name, array in inputs.items() if array is not None}
    for name in layer.weights:
        weight = arrays.get(name)
        if isinstance(weight, PAIR_TYPES):
            accumulate_grads = _split_pair(layer, name, arrays, accumulate_grads)
            weight = arrays[name]
        if isinstance(weight, QuantizedTensor):
            options = _add_quantized(arrays, options, name, weight)
    if fp8_copies is not None:
        for name, copy in fp8.as_inputs(layer, fp8_copies, arrays, options).items():
            options = _add_quantized(arrays, options, name, copy)
    if out is not None:
        if accumulate_grads:
            raise ValueError("out must be None with accumulate_grads, as it can have no gradient")
        return _run_into(layer, arrays, options, out)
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
