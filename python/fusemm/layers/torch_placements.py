"""Chooses the split that each axis of a `DeviceMesh` follows, and the placements that a call's DTensors need for it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..formats.layouts import ceil_div
from . import sharding
from .layer import Layer, Options, Shapes
from .sharding import Cut, Split

Range = tuple[int, int]


class Share(NamedTuple):
    """A split, and the axes of the mesh that follow it. Each cuts the ranges of the one before."""

    split: Split
    mesh: Any
    mesh_dims: tuple[int, ...] = ()

    def ranges(self, length: int) -> list[Range]:
        """Every device's range of a dimension of that length, as `Shard` makes them."""
        ranges = [(0, length)]
        for mesh_dim in self.mesh_dims:
            ranges = [chunk for whole in ranges for chunk in _chunks(whole, self.mesh.size(mesh_dim))]
        return ranges

    @property
    def position(self) -> int:
        """This device's place among those that share the work."""
        position = 0
        for mesh_dim in self.mesh_dims:
            position = position * self.mesh.size(mesh_dim) + self.mesh.get_coordinate()[mesh_dim]
        return position

    @property
    def own(self) -> Range:
        """This device's range of the split's axis."""
        return self.ranges(self.split.extent)[self.position]

    @property
    def is_possible(self) -> bool:
        """Whether no range begins within a block."""
        return self.split.multiple == 1 or self.split.allows(start for start, _ in self.ranges(self.split.extent))

    def placement(self, name: str, tensor: DTensor) -> Placement | None:
        """The placement that gives every device its own part of an array. None if the whole array is needed."""
        cut = self.split.cuts.get(name)
        if cut is None:
            return None
        if cut.halved:
            held = tensor.placements[self.mesh_dims[0]]
            is_even = len(self.mesh_dims) == 1 and self.split.extent % self.mesh.size(self.mesh_dims[0]) == 0
            return held if is_even and _shards_each_half(held, cut) else None
        if cut.step != 1:
            needed = [(cut.index_at(start), cut.index_at(stop)) for start, stop in self.ranges(self.split.extent)]
            if needed != self.ranges(tensor.shape[cut.dim]):
                return None
        return Shard(cut.dim)


def _chunks(whole: Range, count: int) -> list[Range]:
    """As `torch.chunk`, with empty ranges at the end."""
    start, stop = whole
    size = ceil_div(stop - start, count)
    return [(min(start + index * size, stop), min(start + (index + 1) * size, stop)) for index in range(count)]


def _shards_each_half(placement: Any, cut: Cut) -> bool:
    """Whether this is the strided shard that puts gate and up of a column on one device."""
    return cut.halved and getattr(placement, "split_factor", 1) == 2 and placement.dim == cut.dim


def choose_shares(layer: Layer, tensors: Mapping[str, DTensor], shapes: Shapes, options: Options) -> list[Share]:
    """How the devices share a call. `shapes` are those that the layer sees, with the tokens on one axis."""
    mesh = tensors[layer.first].device_mesh
    folded = sharding.splits(layer, shapes, options).values()
    shares = [Share(split, mesh) for each in folded for split in _unfolded(each, layer, tensors)]
    for mesh_dim in range(mesh.ndim):
        held = {name: tensor.placements[mesh_dim] for name, tensor in tensors.items()}
        sharded_dims = {name: placement.dim for name, placement in held.items() if hasattr(placement, "dim")}
        widened = [share._replace(mesh_dims=(*share.mesh_dims, mesh_dim)) for share in shares]
        offers = {index: _as_held(share.split, held) for index, share in enumerate(widened) if share.is_possible}
        best = sharding.cheapest(offers.values(), sharded_dims, shapes)
        shares = [widened[index] if best and offers.get(index) is best else share for index, share in enumerate(shares)]
    return [share for share in shares if share.mesh_dims]


def _as_held(split: Split, held: Mapping[str, Placement]) -> Split:
    """A halved array whose halves are sharded one by one can stay where it is, like any other."""
    cuts = {name: Cut(cut.dim) if _shards_each_half(held[name], cut) else cut for name, cut in split.cuts.items()}
    return split._replace(cuts=cuts)


def _unfolded(split: Split, layer: Layer, tensors: Mapping[str, DTensor]) -> Iterator[Split]:
    """A split in terms of tensors whose tokens lie on any number of leading axes. Each of those can be cut."""
    leading = tensors[layer.first].shape[:-1]
    if split.axis == sharding.TOKENS:
        # Groups are ranges of rows, and only a cut of the outermost axis gives each device a range of rows.
        for dim, extent in enumerate(leading[:1] if split.group_ends else leading):
            result_dim = None if split.result_dim is None else dim
            yield split._replace(extent=extent, cuts=dict.fromkeys(split.cuts, Cut(dim)), result_dim=result_dim)
        return
    cuts = {name: cut._replace(dim=len(leading)) for name, cut in split.cuts.items() if name in layer_tokens(layer)}
    result_dim = None if split.result_dim is None else split.result_dim + len(leading) - 1
    yield split._replace(cuts={**split.cuts, **cuts}, result_dim=result_dim)


def layer_tokens(layer: Layer) -> list[str]:
    """The inputs that have a row for each token."""
    return [name for name, declared in layer.inputs.items() if declared.is_per_token]


def input_placements(name: str, tensor: DTensor, shares: Sequence[Share]) -> tuple[list[Placement], list[Placement]]:
    """How an input must be placed, and how its gradient then is."""
    placements: list[Placement] = [Replicate()] * tensor.device_mesh.ndim
    of_gradient = placements.copy()
    for share in shares:
        placement = share.placement(name, tensor)
        for mesh_dim in share.mesh_dims:
            placements[mesh_dim] = placement or Replicate()
            of_gradient[mesh_dim] = placement or Partial()
    return placements, of_gradient


def result_placements(mesh: Any, shares: Sequence[Share]) -> list[Placement]:
    """How the devices' results make up the whole."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for share in shares:
        for mesh_dim in share.mesh_dims:
            placements[mesh_dim] = Partial() if share.split.result_dim is None else Shard(share.split.result_dim)
    return placements
