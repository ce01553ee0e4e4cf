"""Runs a layer on DTensors: each device runs it on its own shards, and DTensor moves whatever has to move.

Every step here is one that autograd follows, and each device takes the same ones. So the backward passes of all
devices run the same collectives, even where a shard is empty.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..engine import torch_rules, torch_settings
from ..engine.torch_operator import declared_program
from ..tensor_adapter import torch_gate
from ..tensor_adapter.protocol import row_major_strides
from . import sharding, torch_ops
from .layer import Layer, Options, Shape
from .torch_placements import Share, choose_shares, input_placements, layer_tokens, result_placements

Tensors = dict[str, Any]


def apply(layer: Layer, tensors: Tensors, options: Options, save: bool) -> DTensor:
    """The layer's result, where some of `tensors` are DTensors. The tokens may have any leading axes."""
    if options.exchange:  # That call does its own sending, and takes each rank's own tensors.
        for name, tensor in tensors.items():
            torch_gate.check(name, tensor)
    torch_gate.check_one_mesh(tensors)
    request = torch_ops.Request(tuple(tensors), options, save)
    return _run(layer.name, [*tensors.values()], *torch_settings.encode(request))


@torch.compiler.allow_in_graph  # Only its operations on tensors end up in the graph, and not how they were chosen.
def _run(layer_name: str, given: list[DTensor], *settings: Any) -> DTensor:
    layer = torch_ops.LAYERS[layer_name]
    tensors, request = torch_ops.unpack(given, settings)
    options = request.options
    mesh = tensors[layer.first].device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"{layer.first} is on {mesh}, which this rank is no part of")
    shapes = _check_whole_call(layer, tensors, options)
    shares = choose_shares(layer, tensors, shapes, options)

    local = {name: _own_part(name, tensor, shares) for name, tensor in tensors.items()}
    for share in shares:
        options = _see_from_own_range(share, local, options, rows_per_index=math.prod(local[layer.first].shape[1:-1]))
    local_leading = local[layer.first].shape[:-1]
    for name in local.keys() & layer_tokens(layer):
        local[name] = local[name].reshape(_folded(local[name].shape))
    y = torch_ops.forward(layer, local, options, request.save)["y"]

    shape = layer.results(shapes, request.options, False)["y"].shape
    if sharding.result_axes(layer)[0] == sharding.TOKENS:
        shape = (*tensors[layer.first].shape[:-1], shape[-1])
        y = y.view(*local_leading, y.shape[-1])
    placements = result_placements(mesh, shares)
    return DTensor.from_local(y, mesh, placements, shape=torch.Size(shape), stride=row_major_strides(shape))


def _folded(shape: Shape) -> Shape:
    """With the leading axes as one."""
    return (math.prod(shape[:-1]), shape[-1])


def _check_whole_call(layer: Layer, tensors: Tensors, options: Options) -> dict[str, Shape]:
    """Refuses on every rank what the layer would refuse of whole tensors. Returns their shapes, as it sees them."""
    shapes = {}
    described: dict[str, Any] = {"options": options, "save": False}
    leading = tensors[layer.first].shape[:-1]
    for name, tensor in tensors.items():
        torch_gate.check_shard(name, tensor)
        shapes[name] = tuple(tensor.shape)
        info = torch_rules.estimate(tensor)
        shape = info.shape
        if name in layer_tokens(layer):
            if not shape or tensor.shape[:-1] != leading:
                raise ValueError(f"{name} shape mismatch: expected {(*leading, '*')}, got {shape}")
            shapes[name] = _folded(tensor.shape)
            shape = _folded(shape)
        described[name] = info._replace(shape=shape, strides=row_major_strides(shape))
    declared_program(layer.forward, described, True)
    return shapes


def _own_part(name: str, tensor: DTensor, shares: Sequence[Share]) -> torch.Tensor:
    """What this device needs of an input."""
    placements, of_gradient = input_placements(name, tensor, shares)
    picking = [share for share in shares if name in share.split.cuts and share.placement(name, tensor) is None]
    if tuple(placements) == tensor.placements:
        local = tensor.to_local(grad_placements=of_gradient)
    elif tensor.element_size() == 1:  # Not every back end sends FP8.
        local = _as_bytes(tensor).redistribute(placements=placements).to_local().view(tensor.dtype)
    else:
        local = tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)
    for share in picking:
        cut = share.split.cuts[name]
        start, stop = map(cut.index_at, share.own)
        halves = local.unflatten(cut.dim, (2, local.shape[cut.dim] // 2)).unbind(cut.dim) if cut.halved else [local]
        local = torch.cat([half.narrow(cut.dim, start, stop - start) for half in halves], cut.dim)
    return local


def _as_bytes(tensor: DTensor) -> DTensor:
    local = tensor.to_local().view(torch.uint8)
    return DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def _see_from_own_range(share: Share, local: Tensors, options: Options, rows_per_index: int) -> Options:
    """Changes `local` into a call of this device's own, and returns that call's options."""
    split = share.split
    start, stop = share.own
    for name in split.added_once:  # Masked rather than left out, so that it gets a gradient on every device.
        local[name] = torch.where(local[name].new_full((), share.position == 0, dtype=torch.bool), local[name], 0)
    if split.axis == sharding.EXPERTS:
        return _see_from_own_experts(split, start, stop, local, options)
    for name in split.group_ends:
        local[name] = local[name].clamp(start * rows_per_index, stop * rows_per_index) - start * rows_per_index
    return options


def _see_from_own_experts(split: sharding.Split, start: int, stop: int, local: Tensors, options: Options) -> Options:
    is_empty = start == stop
    if is_empty:  # A layer needs an expert, so this device gets one of zeros that no token goes to.
        for name in split.cuts:
            local[name] = torch.cat([local[name], local[name].new_zeros(1, *local[name].shape[1:])])
    for name in split.expert_ids:
        local[name] = torch.full_like(local[name], -1) if is_empty else local[name] - start
        options = options._replace(total_experts=options.total_experts or split.extent)
    for name in split.group_ends:
        bounds = torch.nn.functional.pad(local[name], (1, 0)).cummax(0).values  # As the kernels read ends that fall.
        local[name] = bounds.new_zeros(2) if is_empty else bounds[start : stop + 1].clone()
        options = options._replace(has_start=True)
    return options
