"""Fills one operand's part of a stage.

A stage holds swizzled 128-byte lines. A depth-major operand has one line per row. The other major comes in panels of 64
rows, with one line per step of depth.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from ...formats.dtypes import BITS
from . import instructions as isa
from .dsl import Scalar, Var, branches, least, select
from .plan import LINE_BYTES, Source
from .scheduler import Tile
from .tma import Box, TensorMap

PANEL = 64
PANEL_BYTES = PANEL * LINE_BYTES
GATHER_THREADS = 128
_FAR = 2**30

# Starts the copies for the stage at a shared address, from that far into the tile's depth, to complete a barrier.
Issue = Callable[[Scalar, Scalar, Scalar], None]


@dataclass(frozen=True)
class Loader(ABC):
    name: str
    source: Source
    extent: int  # Rows of the operand in a tile.
    halves: bool  # The second half of those rows lies `columns` further on.
    ragged_depth: bool
    cluster: int
    plane: str = "address"  # The argument that holds its address.

    @property
    def bits(self) -> int:
        return BITS[self.source.dtype]

    def tensor_maps(self, args: Mapping[str, Any]) -> dict[str, TensorMap]:
        return {}

    @abstractmethod
    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, shared: Scalar, rank: Scalar) -> Issue:
        """For the tile whose first row in this operand is `first`. If `shared`, the other block needs it too."""

    def _pieces(self, first: Scalar, args: Mapping[str, Any]) -> list[tuple[int, Scalar]]:
        """The tile's contiguous pieces: where each goes in the stage, and its first row in the operand."""
        half, size = self.extent // 2, self._piece_rows
        rows = range(0, self.extent, size)
        far = Int32(args["columns"]) - half
        return [(row * LINE_BYTES, first + row + (far if self.halves and row >= half else 0)) for row in rows]

    @property
    def _piece_rows(self) -> int:
        return self.extent // (1 + self.halves) if self.source.depth_major else PANEL


class TmaLoader(Loader):
    def _boxes(self) -> dict[str, Box]:
        width, lines = LINE_BYTES * 8 // self.bits, self._piece_rows
        boxes = {"own": Box("load", self.bits, width, lines)}
        if self.cluster > 1:
            boxes["shared"] = Box("multicast", self.bits, width, lines // 2)
        return boxes

    def _base(self, args: Mapping[str, Any]) -> Scalar:
        return args[f"{self.name}.{self.plane}"] & -16

    def tensor_maps(self, args: Mapping[str, Any]) -> dict[str, TensorMap]:
        rows, stride = args[f"{self.name}.rows"], args[f"{self.name}.stride"]
        extents = [args["depth"], rows] if self.source.depth_major else [rows, args["depth"]]
        if self.ragged_depth:
            # Depth d of a group of length n that ends at e has the coordinates (FAR - n + d, FAR, e). That is out of
            # bounds, and reads zero, exactly from the group's end on. The surplus in the address wraps to nothing.
            extents, strides = [rows, _FAR, _FAR + 1, 2**31 - 1], [stride, 2**34 - stride, stride]
        elif self.source.indirect:
            # Two axes together span all addresses, so one descriptor serves every expert's pointer.
            extents, strides = [*extents, _FAR, _FAR], [stride, 128 // self.bits, 2**37 // self.bits]
        else:
            extents, strides = [*extents, args[f"{self.name}.groups"]], [stride, args[f"{self.name}.between"]]
        return {
            f"{self.name}.{self.plane}.{key}": box.map(self._base(args), extents, strides)
            for key, box in self._boxes().items()
        }

    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, shared: Scalar, rank: Scalar) -> Issue:
        depth_start, outer = Int32(0), []
        if self.ragged_depth:
            depth_start, outer = _FAR - (tile.depth_end - tile.depth_start), [Int32(_FAR), tile.depth_end]
        elif self.source.indirect:
            distance = isa.load(args[f"{self.name}.{self.plane}"] + Int64(tile.group) * 8, 64) - self._base(args)
            outer = [Int32(distance >> shift) & (_FAR - 1) for shift in (4, 34)]
        else:
            outer = [least(tile.group, Int32(args[f"{self.name}.groups"]) - 1)]

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for multicast in branches(shared) if self.cluster > 1 else [False]:
                key = "shared" if multicast else "own"
                box = self._boxes()[key]
                line = rank * box.shape[1] if multicast else 0
                for offset, row in self._pieces(first, args):
                    k = depth_start + depth
                    corner = (k, row + line) if self.source.depth_major else (row, k + line)
                    box.copy(
                        args[f"{self.name}.{self.plane}.{key}"],
                        (*corner, *outer),
                        stage + offset + line * LINE_BYTES,
                        barrier,
                    )

        return issue


class GatherLoader(Loader):
    """Reads lines through an index, which Hopper's TMA cannot do. Eight threads copy each line."""

    def begin(self, args: Mapping[str, Any], tile: Tile, first: Scalar, shared: Scalar, rank: Scalar) -> Issue:
        thread, per_pass = isa.thread_index(), GATHER_THREADS // 8
        line, element = thread >> 3, (thread & 7) * (128 // self.bits)
        target = isa.swizzled(thread * 16, LINE_BYTES)
        line_bytes = Int32(args[f"{self.name}.stride"]) * (self.bits // 8)

        def lookup(position: Scalar, end: Scalar) -> Scalar:
            return isa.load(args[f"{self.name}.gather"] + Int64(position) * 4, live=position < end)

        def address(index: Scalar, along: Scalar) -> Scalar:
            return (
                args[f"{self.name}.{self.plane}"] + Int64(along * (self.bits // 8)) + Int64(index) * Int64(line_bytes)
            )

        if self.source.depth_major:
            rows = [lookup(first + line + row, tile.row_end) for row in range(0, self.extent, per_pass)]

            def issue_rows(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
                for number, index in enumerate(rows):
                    live = (depth + element < tile.depth_end) & (first + line + number * per_pass < tile.row_end)
                    isa.copy_async(
                        stage + target + number * per_pass * LINE_BYTES, address(index, depth + element), live
                    )

            return issue_rows

        # Indices change with every stage, so each is fetched one stage ahead.
        steps = range(0, PANEL, per_pass)
        ahead = [Var(lookup(tile.depth_start + line + step, tile.depth_end)) for step in steps]

        def issue_depth(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for step, index in zip(steps, ahead, strict=True):
                position = tile.depth_start + depth + line + step
                end = select(position < tile.depth_end, Int32(args[f"{self.name}.rows"]), 0)
                for offset, row in self._pieces(first + element, args):
                    isa.copy_async(stage + target + offset + step * LINE_BYTES, address(index.get(), row), row < end)
                index.set(lookup(position + PANEL, tile.depth_end))

        return issue_depth
