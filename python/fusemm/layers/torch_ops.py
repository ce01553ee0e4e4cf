"""The layers as `torch.library` operators, `fusemm::<layer>` and `fusemm::<layer>_backward`, for `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats.format import Encoding
from ..tensor_adapter.torch_adapter import torch_dtype
from .dense import LINEAR, MLP, OUTER
from .experts import MOE
from .layer import Layer, Options, Packing, is_column_major

_SETTINGS = "str words, int[] integers, float[] numbers"


def _encode(options: Options) -> tuple[str, list[int], list[float]]:
    """Options in the types that an operator's schema has."""
    words = [options.activation, options.gate_layout, options.out_dtype]
    integers, numbers = [int(options.transposed), int(options.has_start), options.idle_sms], list(options.constants)
    for packing in options.packings:
        words += [packing.weight, packing.encoding.format]
        integers += [packing.encoding.group_size or 0, *[0, *packing.shape][-3:]]
        numbers.append(packing.encoding.norm_const)
    return ",".join(words), integers, numbers


def _decode(text: str, integers: Sequence[int], numbers: Sequence[float]) -> Options:
    activation, gate_layout, out_dtype, *names = text.split(",")
    shapes = [tuple(integers[first + (not integers[first]) : first + 3]) for first in range(4, len(integers), 4)]
    encodings = map(Encoding, names[1::2], [size or None for size in integers[3::4]], numbers[3:])
    packings = tuple(map(Packing, names[::2], encodings, shapes))
    constants = numbers[0], numbers[1], numbers[2]
    return Options(
        activation, constants, gate_layout, bool(integers[0]), out_dtype, bool(integers[1]), integers[2], packings
    )


def call(name: str, tensors: list[Any], options: Options, save: bool) -> Any:
    return getattr(torch.ops.fusemm, name)(*tensors, *_encode(options), save)[0]


def _register(layer: Layer) -> None:
    count, inputs = len(layer.inputs), ", ".join(f"Tensor? {name}" for name in layer.inputs)

    def unpack(arguments: Sequence[Any]) -> tuple[dict[str, Any], Options]:
        return dict(zip(layer.inputs, arguments, strict=False)), _decode(*arguments[count : count + 3])

    def declared(arrays: dict[str, Any], options: Options, save: bool) -> Any:
        return layer.results({name: x.shape for name, x in arrays.items() if x is not None}, options, save)

    def forward(*arguments: Any) -> list[Any]:
        return list(layer.run_forward(*unpack(arguments), save=arguments[-1]).values())

    def fake_forward(*arguments: Any) -> list[Any]:
        results = declared(*unpack(arguments), arguments[-1]).values()
        return [arguments[0].new_empty(shape, dtype=dtype and torch_dtype(dtype)) for shape, dtype in results]

    def backward(*arguments: Any) -> list[Any]:
        (arrays, options), (saved, grad, needed) = unpack(arguments), arguments[-3:]
        wanted = tuple(name for name, wants in zip(layer.inputs, needed, strict=True) if wants)
        arrays |= dict(zip(declared(arrays, options, True), [None, *saved], strict=True), grad=grad)
        gradients = layer.run_backward(arrays, options, wanted)
        return [gradients[f"grad.{name}"] for name in wanted]

    def fake_backward(*arguments: Any) -> list[Any]:
        return [
            x.new_empty(x.mT.shape).mT if name[0] == "w" and is_column_major(x.stride()) else x.new_empty(x.shape)
            for name, x, wants in zip(layer.inputs, arguments, arguments[-1], strict=False)
            if wants
        ]

    def keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.settings, ctx.was_saved = inputs[count:-1], inputs[-1]
        ctx.save_for_backward(*inputs[:count], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        tensors, needed = ctx.saved_tensors, list(ctx.needs_input_grad[:count])
        saved = tensors[count:] if ctx.was_saved else forward_op(*tensors[:count], *ctx.settings, True)[1:]
        gradients = iter(backward_op(*tensors[:count], *ctx.settings, list(saved), grads[0], needed))
        return *(next(gradients) if wants else None for wants in needed), None, None, None, None

    forward_op = torch.library.custom_op(
        f"fusemm::{layer.name}", forward, mutates_args=(), schema=f"({inputs}, {_SETTINGS}, bool save) -> Tensor[]"
    )
    backward_op = torch.library.custom_op(
        f"fusemm::{layer.name}_backward",
        backward,
        mutates_args=(),
        schema=f"({inputs}, {_SETTINGS}, Tensor[] saved, Tensor grad, bool[] needed) -> Tensor[]",
    )
    forward_op.register_fake(fake_forward)
    backward_op.register_fake(fake_backward)
    forward_op.register_autograd(differentiate, setup_context=keep)


for _layer in (LINEAR, MLP, MOE, OUTER):
    _register(_layer)
