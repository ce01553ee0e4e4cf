"""A tile's passes over the depth. Each has a loader for every part of a stage, and most products have just one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ....formats.layouts import COLUMNS, ROWS
from ..core.arguments import TileArgs
from ..core.constants import LINE_BYTES
from ..core.kernel import TensorMaps
from ..core.scheduler import Tile
from ..isa.dsl import Scalar, greatest, quotient
from ..spec import GemmSpec, TileShape
from .loaders import Issue, Loader, Sharing

Pass = tuple[Loader, ...]  # A's loader comes first.
MakeLoader = Callable[..., Loader]
_ALONE = Sharing()


def make_passes(spec: GemmSpec, shape: TileShape, make_a: MakeLoader, make_b: MakeLoader) -> list[Pass]:
    """A stage holds A's rows, 128 bytes at a time, and then B's."""
    a_bytes = shape.m * LINE_BYTES * (shape.depth // spec.a.line_depth)
    a = make_a(is_b=False, spec=spec.a, extent=shape.m, offset=0)
    b = make_b(is_b=True, spec=spec.b, extent=shape.n, offset=a_bytes, line_bytes=shape.depth * spec.b.bits // 8)
    if spec.kind == "ragged_rows":
        a = replace(a, ragged=ROWS)
    elif spec.kind == "ragged_depth":
        a = replace(a, ragged=COLUMNS)
        b = replace(b, ragged=COLUMNS)
    if spec.b.apart:
        first = replace(b, extent=shape.columns)
        b_loaders = [first, replace(first, second_half=True, offset=b.offset + first.extent * b.line_bytes)]
    else:
        b_loaders = [replace(b, halves=spec.pairing == "halves")]
    if not spec.two_planes:
        return [(a, *b_loaders)]
    low_a = replace(a, low_plane=True)
    low_b = [replace(loader, low_plane=True) for loader in b_loaders]
    # The small products come first, so that they are not lost in the sum.
    return [(low_a, *b_loaders), (a, *low_b), (a, *b_loaders)]


def tensor_maps(passes: Sequence[Pass], args: TileArgs) -> TensorMaps:
    maps: TensorMaps = {}
    for loader in dict.fromkeys(loader for loaders in passes for loader in loaders):
        maps |= loader.tensor_maps(args)
    return maps


def stages_per_pass(shape: TileShape, tile: Tile) -> Scalar:
    """An empty group still takes one stage, all zeros."""
    return greatest(quotient(tile.depth_end - tile.depth_start + (shape.depth - 1), shape.depth), 1)


def begin_pass(
    shape: TileShape,
    loaders: Pass,
    args: TileArgs,
    tile: Tile,
    a_sharing: Sharing = _ALONE,
    b_sharing: Sharing = _ALONE,
) -> list[tuple[Loader, Issue]]:
    """Each loader, with the function that starts its copies for a stage."""
    first_b_row = shape.first_b_row(tile.column)
    a, *rest = loaders
    begun = [(a, a.begin(args, tile, tile.row, a_sharing))]
    return begun + [(b, b.begin(args, tile, first_b_row, b_sharing)) for b in rest]
