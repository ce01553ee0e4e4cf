"""A weight quantised once for several calls with `precision="fp8"`, and how a layer takes that copy."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._optional import when_imported
from .._typing import Array
from ..engine.operation import Operation
from ..formats import arrays, trees
from ..formats.dtypes import E4M3, F32, WIDE
from ..formats.format import Encoding
from ..formats.tensor import QuantizedTensor
from ..program.call import Call
from ..program.quantized import argument_names, read_quantized, stack_view
from ..program.steps import QuantizeSquares
from .layer import PAIR_TYPES, Input, Layer, Options, Role, second_half

_ENCODING = Encoding("fp8_block")


class Fp8Copy(NamedTuple):
    """A weight's values in FP8 at the time of `fp8_copy`. It is a pytree in torch and JAX.

    Attributes:
        weight: The weight as "fp8_block".
        transposed: The same with its last two axes swapped, since FP8 tensor cores read only along the depth.
    """

    weight: QuantizedTensor
    transposed: QuantizedTensor


when_imported("torch", lambda: trees.register_tuple_with_torch(Fp8Copy))


@Operation
def _fp8_copy(call: Call) -> None:
    shape = call.array("w", WIDE).shape
    source = stack_view(call, "w")
    for name, stored_shape in zip(Fp8Copy._fields, (shape, (*shape[:-2], shape[-1], shape[-2])), strict=True):
        scales = argument_names(name)["scales"]
        call.allocate(name, E4M3, stored_shape)
        call.allocate(scales, F32, _ENCODING.grid(stored_shape))
        call.output(name)
        call.output(scales)
    weight, transposed = (read_quantized(call, name, _ENCODING) for name in Fp8Copy._fields)
    call.program.steps.append(QuantizeSquares(source, (weight, transposed.transposed())))


def fp8_copy(w: Array) -> Fp8Copy:
    """Quantises a weight once, in one pass, for the layers' `fp8_copies`. Results are the same as without it.

    The copy does not follow the weight: make a new one after each step of the optimiser. Under autocast, copy the
    weight in autocast's dtype to get the same bits.

    Args:
        w: `(N, K)` or `(E, N, K)` in bf16, fp16 or float32, as it is given to the layer.

    Raises:
        ValueError: If `w` is no such array.

    Example:
        >>> import fusemm, numpy
        >>> x, w = numpy.ones((1, 4), "float32"), numpy.full((2, 4), 448, "float32")
        >>> copy = fusemm.fp8_copy(w)
        >>> fusemm.linear(448 * x, w, precision="fp8", fp8_copies={"w": copy}).tolist()
        [[802816.0, 802816.0]]
    """
    results = _fp8_copy({"w": arrays.as_constant(w)})
    stored = [{"values": results[name], "scales": results[argument_names(name)["scales"]]} for name in Fp8Copy._fields]
    return Fp8Copy(*(QuantizedTensor.from_stored(_ENCODING, parts) for parts in stored))


def copy_name(weight: str, backward: bool) -> str:
    """What the copy for that pass is called among a layer's inputs. `weight` may name the second of a pair."""
    name, bracket, half = weight.partition("[")
    return f"{name}.{'fp8_transposed' if backward else 'fp8'}{bracket}{half}"


def copy_inputs(weight: Input) -> Iterator[Input]:
    """Declares both layouts of a weight's copy. Neither depends on `Options.transposed`."""
    experts, width, depth = weight.axes.split()
    yield Input(copy_name(weight.name, False), Role.FP8_COPY, f"{experts} {width} {depth}", weight.may_be_pair)
    yield Input(copy_name(weight.name, True), Role.FP8_COPY, f"{experts} {depth} {width}", weight.may_be_pair)


def as_inputs(layer: Layer, copies: Any, given: Mapping[str, Any], options: Options) -> dict[str, QuantizedTensor]:
    """A user's `fp8_copies` by their declared names. `given` holds the other inputs, with pairs already split."""
    if not isinstance(copies, Mapping):
        raise ValueError(f"fp8_copies must map names of weights to their copies, got {type(copies).__name__}")
    if not options.precision:
        raise ValueError("fp8_copies needs precision='fp8'")
    found = {}
    for name, copy in copies.items():
        if name not in layer.weights or name not in given or options.encoding(name):
            raise ValueError(f"fp8_copies names {name!r}, which is not a weight of this layer that needs quantising")
        halves = [name, second_half(name)] if second_half(name) in given else [name]
        members = copy if type(copy) in PAIR_TYPES else [copy]
        if len(members) != len(halves) or not all(map(_is_copy, members)):
            wanted = "a pair of results" if len(halves) == 2 else "a result"
            raise ValueError(f"fp8_copies[{name!r}] must be {wanted} of fusemm.fp8_copy")
        for half, member in zip(halves, members, strict=True):
            found[copy_name(half, backward=options.transposed)] = member.weight
            found[copy_name(half, backward=not options.transposed)] = member.transposed
    return found


def _is_copy(copy: Any) -> bool:
    if not isinstance(copy, Fp8Copy):
        return False
    return all(isinstance(layout, QuantizedTensor) and layout.encoding == _ENCODING for layout in copy)
