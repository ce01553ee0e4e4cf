"""Fills the operands' parts of a stage.

A stage holds swizzled 128-byte lines. A depth-major operand has one line per row. The other major comes in panels of 64
rows, with one line per step of depth.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....formats.layouts import COLUMNS, ROWS
from ..core.scheduler import Tile
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, branches, greatest, least, quotient, select
from ..isa.tma import Box, TensorMap
from ..plan import LINE_BYTES, GemmPlan, Source

PANEL = 64
PANEL_BYTES = PANEL * LINE_BYTES
GATHER_THREADS = 128
_FAR = 2**30
_RAGGED_AXES = {"dense": (None, None), "ragged_rows": (ROWS, None), "ragged_depth": (COLUMNS, COLUMNS)}  # Of A and B.

# Starts the copies for the stage at a shared address, from that far into the tile's depth, to complete a barrier.
Issue = Callable[[Scalar, Scalar, Scalar], None]
# Whether other blocks of the cluster need this operand too, this block's number among them, and the mask of them all.
Sharing = tuple[Scalar, Scalar, Scalar]
_ALONE: Sharing = (False, 0, 0)


def spanning_axes(bits: int) -> tuple[list[int], list[int]]:
    """Extents and strides that together reach any address, so that one descriptor serves every expert's pointer."""
    return [_FAR, _FAR], [128 // bits, 2**37 // bits]


def spanning_coordinates(pointers: Scalar, group: Scalar) -> list[Scalar]:
    """Of that group's pointer, in a descriptor whose base is `pointers & -16`."""
    distance = isa.load_pointer(pointers, group) - (pointers & -16)
    return [Int32(distance >> shift) & (_FAR - 1) for shift in (4, 34)]


@dataclass(frozen=True)
class Loader(ABC):
    name: str
    source: Source
    extent: int  # Rows of the operand in a tile.
    halves: bool  # The second half of those rows lies `columns` further on.
    ragged: int | None  # The axis that groups cut, of (rows, depth).
    plane: str  # The argument that holds its address.
    sharers: int
    threads: int
    line_bytes: int = LINE_BYTES

    @property
    def bits(self) -> int:
        """Of what is moved as one element: FP4 moves in bytes."""
        return max(BITS[self.source.dtype], 8)

    def tensor_maps(self, args: Mapping[str, Any]) -> dict[str, TensorMap]:
        return {}

    @abstractmethod
    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        """For the tile whose first row in this operand is `first`."""

    def _rows(self, first: Scalar, args: Mapping[str, Any], size: int) -> list[tuple[int, Scalar]]:
        """The tile in pieces of `size` rows: where each goes in the stage, and its first row in the operand."""
        half = self.extent // 2
        far = Int32(args["columns"]) - half
        rows = range(0, self.extent, size)
        return [(row * self.line_bytes, first + row + (far if self.halves and row >= half else 0)) for row in rows]

    def _batch(self, args: Mapping[str, Any], tile: Tile) -> Scalar:
        return least(tile.group, Int32(args[f"{self.name}.groups"]) - 1)


class TmaLoader(Loader):
    @property
    def _piece_rows(self) -> int:
        return self.extent // (1 + self.halves) if self.source.depth_major else PANEL

    def _boxes(self) -> dict[str, Box]:
        """Sharers split each piece between them, if that leaves each the eight lines of a swizzle."""
        width, lines = self.line_bytes * 8 // self.bits, self._piece_rows
        boxes = {"own": Box("load", self.bits, width, lines)}
        if self.sharers > 1 and lines % (8 * self.sharers) == 0:
            boxes["shared"] = Box("multicast", self.bits, width, lines // self.sharers)
        return boxes

    @property
    def arriving_bytes(self) -> int:
        """What the boxes of all sharers bring to one block's stage."""
        key, box = [*self._boxes().items()][-1]
        senders = self.sharers if key == "shared" else 1
        return self.extent // self._piece_rows * senders * box.shape[0] * box.shape[1] * self.bits // 8

    def _base(self, args: Mapping[str, Any]) -> Scalar:
        return args[f"{self.name}.{self.plane}"] & -16

    def _stored(self, elements: Scalar) -> Scalar:
        return elements >> 1 if BITS[self.source.dtype] == 4 else elements

    def tensor_maps(self, args: Mapping[str, Any]) -> dict[str, TensorMap]:
        rows, stride = args[f"{self.name}.rows"], self._stored(args[f"{self.name}.stride"])
        extents = [self._stored(args["depth"]), rows] if self.source.depth_major else [rows, args["depth"]]
        if self.ragged is not None:
            # Line i of a group that ends at e has the coordinates (FAR - e + i, FAR, e). That is out of bounds, and
            # reads zero, exactly from the group's end on. The surplus in the address wraps to nothing.
            # Rows past the end could hold anything, but zeros cost no traffic, and little power to multiply.
            extents, strides = [extents[0], _FAR, _FAR + 1, 2**31 - 1], [stride, 2**34 - stride, stride]
        elif self.source.indirect:
            far, apart = spanning_axes(self.bits)
            extents, strides = [*extents, *far], [stride, *apart]
        else:
            extents = [*extents, args[f"{self.name}.groups"]]
            strides = [stride, self._stored(args[f"{self.name}.between"])]
        boxes = self._boxes().items()
        return {f"{self.name}.{self.plane}.{key}": box.map(self._base(args), extents, strides) for key, box in boxes}

    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        (shared, rank, mask), depth_start = sharing, Int32(0)
        if self.ragged == ROWS:
            live = least(tile.row_end - first, self.extent)
            first, outer = _FAR - live, [Int32(_FAR), first + live]
        elif self.ragged == COLUMNS:
            depth_start, outer = _FAR - tile.depth_end + tile.depth_start, [Int32(_FAR), tile.depth_end]
        elif self.source.indirect:
            outer = spanning_coordinates(args[f"{self.name}.{self.plane}"], tile.group)
        else:
            outer = [self._batch(args, tile)]

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for multicast in branches(shared) if "shared" in self._boxes() else [False]:
                key, k = "shared" if multicast else "own", depth_start + self._stored(depth)
                box, tensor_map = self._boxes()[key], args[f"{self.name}.{self.plane}.{key}"]
                line = rank * box.shape[1] if multicast else 0
                for offset, row in self._rows(first, args, self._piece_rows):
                    corner = (k, row + line) if self.source.depth_major else (row, k + line)
                    box.copy(tensor_map, (*corner, *outer), stage + offset + line * self.line_bytes, barrier, mask)

        return issue


class CopyLoader(Loader):
    """Copies with `cp.async`, eight threads to a line. Unlike TMA it can find each line through an index."""

    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        thread, per_pass, size = isa.thread_index(), self.threads // 8, self.bits // 8
        line, element = thread >> 3, (thread & 7) * (16 // size)
        target, extent = isa.swizzled(thread * 16, LINE_BYTES), Int32(args[f"{self.name}.rows"])
        line_bytes, base = Int32(args[f"{self.name}.stride"]) * size, args[f"{self.name}.{self.plane}"]
        if self.source.indirect:
            base = isa.load_pointer(base, tile.group)
        elif not self.source.gather:
            base = base + Int64(self._batch(args, tile)) * args[f"{self.name}.between"] * size

        def lookup(position: Scalar, end: Scalar) -> Scalar:
            if not self.source.gather:
                return position
            return isa.load(args[f"{self.name}.gather"] + Int64(position) * 4, live=position < end)

        def address(index: Scalar, along: Scalar) -> Scalar:
            return base + Int64(along * size) + Int64(index) * Int64(line_bytes)

        if self.source.depth_major:
            end = tile.row_end if self.source.gather else extent
            rows = [(offset, row, lookup(row, end)) for offset, row in self._rows(first + line, args, per_pass)]

            def issue_rows(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
                for offset, row, index in rows:
                    live = (depth + element < tile.depth_end) & (row < end)
                    isa.copy_async(stage + target + offset, address(index, depth + element), live)

            return issue_rows

        # Indices change with every stage, so each is fetched one stage ahead, and from L1.
        steps, line_of_indices = range(0, PANEL, per_pass), tile.depth_start + thread * 32
        if self.source.gather:
            isa.prefetch(args[f"{self.name}.gather"] + Int64(line_of_indices) * 4, line_of_indices < tile.depth_end)
        ahead = [Var(lookup(tile.depth_start + line + step, tile.depth_end)) for step in steps]

        def issue_depth(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for step, index in zip(steps, ahead, strict=True):
                position = tile.depth_start + depth + line + step
                end = select(position < tile.depth_end, extent, 0)
                for offset, row in self._rows(first + element, args, PANEL):
                    isa.copy_async(stage + target + offset + step * LINE_BYTES, address(index.get(), row), row < end)
                index.set(lookup(position + PANEL, tile.depth_end))

        return issue_depth


def read_strip(stage: Scalar, source: Source, row: Scalar, step: int, row_bit: int) -> list[Scalar]:
    """16 rows by 16 of depth. `row_bit` of the lane picks the lower eight rows, and its neighbour the further depth."""
    lane = isa.lane_index()
    lower, further = ((lane & bit) * 8 // bit for bit in (row_bit, row_bit ^ 24))
    if source.depth_major:
        offset = (row + lower + (lane & 7)) * LINE_BYTES + (16 * step + further) * 2
    else:
        offset = (row >> 6) * PANEL_BYTES + (16 * step + further + (lane & 7)) * LINE_BYTES + ((row & 63) + lower) * 2
    return isa.load_matrices(stage + isa.swizzled(offset, LINE_BYTES), transposed=not source.depth_major)


def make_passes(
    plan: GemmPlan,
    kind: Callable[[Source], Any],
    sharers: Sequence[int] = (1, 1),
    threads: int = GATHER_THREADS,
    clips_rows: bool = True,
) -> list[tuple[Loader, Loader]]:
    """The loaders of A and B for each pass over the depth. Small products come first, so that they are not lost."""
    config, ragged = plan.config, _RAGGED_AXES[plan.kind]
    if plan.kind == "ragged_rows" and not clips_rows:
        ragged = _RAGGED_AXES["dense"]
    return [
        (
            kind(plan.a)("a", plan.a, config.tile_m, False, ragged[0], a, sharers[0], threads),
            kind(plan.b)("b", plan.b, config.tile_n, plan.pairing == "halves", ragged[1], b, sharers[1], threads),
        )
        for a, b in [("low", "address"), ("address", "low")] * plan.split + [("address", "address")]
    ]


def tensor_maps(passes: Sequence[Sequence[Loader]], args: Mapping[str, Any]) -> dict[str, TensorMap]:
    loaders = dict.fromkeys(loader for pair in passes for loader in pair)
    return {name: value for loader in loaders for name, value in loader.tensor_maps(args).items()}


def pass_stages(plan: GemmPlan, tile: Tile) -> Scalar:
    """An empty group still takes one stage, all zeros."""
    return greatest(quotient(tile.depth_end - tile.depth_start + (plan.tile_depth - 1), plan.tile_depth), 1)


def begin_pass(
    plan: GemmPlan,
    loaders: Sequence[Loader],
    args: Mapping[str, Any],
    tile: Tile,
    sharing: Sequence[Sharing] = (_ALONE, _ALONE),
) -> list[tuple[Loader, Issue, int]]:
    """For A and for B: its loader, how to start a stage's copies, and where in the stage it lies."""
    sides = loaders, (tile.row, plan.first_b_row(tile.column)), sharing, (0, plan.config.tile_m * LINE_BYTES)
    return [(x, x.begin(args, tile, first, shared), offset) for x, first, shared, offset in zip(*sides, strict=True)]
