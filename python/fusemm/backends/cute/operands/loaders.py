"""Fills one operand's part of a stage, by TMA or by `cp.async`.

A stage holds swizzled lines, usually of 128 bytes. A depth-major operand has one line per row. The other major comes in
panels of 64 rows, with one line per step of depth.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Int64

from ....formats.layouts import COLUMNS, ROWS
from ..core.arguments import OperandArgs, TileArgs
from ..core.constants import LINE_BYTES, PIECE_BYTES, STEP
from ..core.kernel import TensorMaps
from ..core.scheduler import Tile
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, branches, least, select
from ..isa.tma import Box
from ..spec import PANEL, OperandSpec

PANEL_BYTES = PANEL * LINE_BYTES
_FAR = 2**30
_SWIZZLE_BYTES = 1024  # After which every swizzle repeats.

# Starts the copies for the stage at a shared address, from that far into the tile's depth, to complete a barrier.
Issue = Callable[[Scalar, Scalar, Scalar], None]


class Sharing(NamedTuple):
    """Whether other blocks of the cluster need an operand's tile too."""

    wanted: Scalar = False
    rank: Scalar = 0  # This block's number among those that do.
    mask: Scalar = 0  # Of them all.


def spanning_axes(bits: int) -> tuple[list[int], list[int]]:
    """Extents and strides that together reach any address, so that one descriptor serves every expert's pointer."""
    return [_FAR, _FAR], [128 // bits, 2**37 // bits]


def spanning_coordinates(pointers: Scalar, group: Scalar) -> list[Scalar]:
    """Of that group's pointer, in a descriptor whose base is `pointers & -16`."""
    distance = isa.load_pointer(pointers, group) - (pointers & -16)
    return [Int32(distance >> shift) & (_FAR - 1) for shift in (4, 34)]


@dataclass(frozen=True, kw_only=True)
class Loader(ABC):
    is_b: bool
    spec: OperandSpec
    extent: int  # Rows of the operand in a tile.
    offset: int  # Of its part of a stage.
    halves: bool = False  # The second half of those rows lies `columns` further on.
    second_half: bool = False  # It loads the second of two arrays.
    ragged: int | None = None  # The axis, of (rows, depth), along which all past a group's end must read as zero.
    low_plane: bool = False
    addend: str | None = None  # It loads an operand of the addend with that number.
    blank: bool = False  # It brings zeros: by TMA, from beyond the operand.
    line_bytes: int = LINE_BYTES
    sharers: int = 1  # Blocks, for TMA.
    threads: int = 0  # For `cp.async`.

    @property
    def bits(self) -> int:
        """Of what is moved as one element: 4-bit codes move in bytes."""
        return max(self.spec.bits, 8)

    @property
    def tma_bytes(self) -> int:
        """What a stage's barrier should expect of it."""
        return 0

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        return {}

    @abstractmethod
    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        """For the tile whose first row in this operand is `first`."""

    def _operand(self, args: TileArgs) -> OperandArgs:
        a, b = args.operands if self.addend is None else args.addends[self.addend].operands
        if self.second_half:
            assert b.second_half
            return b.second_half
        return b if self.is_b else a

    def _address(self, args: TileArgs) -> Scalar:
        operand = self._operand(args)
        return operand.low_plane if self.low_plane else operand.address

    def _stored(self, elements: Scalar) -> Scalar:
        return elements >> 1 if self.spec.bits == 4 else elements

    def _pieces(self, first: Scalar, args: TileArgs, size: int) -> list[tuple[int, Scalar]]:
        """The tile in pieces of `size` rows: where each goes in the stage, and its first row in the operand."""
        half = self.extent // 2
        gap = Int32(args.problem.columns) - half
        pieces = []
        for row in range(0, self.extent, size):
            skipped = gap if self.halves and row >= half else 0
            pieces.append((row * self.line_bytes, first + row + skipped))
        return pieces

    def _batch(self, args: TileArgs, tile: Tile) -> Scalar:
        return least(tile.group, Int32(self._operand(args).groups) - 1)


class TmaLoader(Loader):
    @property
    def _piece_rows(self) -> int:
        if not self.spec.depth_major:
            return PANEL
        return self.extent // 2 if self.halves else self.extent

    def _box(self, multicast: bool) -> Box:
        width = self.line_bytes * 8 // self.bits
        if multicast:
            return Box("multicast", self.bits, width, self._piece_rows // self.sharers)
        return Box("load", self.bits, width, self._piece_rows)

    @property
    def _can_multicast(self) -> bool:
        """Sharers split each piece between them, which must leave each the eight lines of a swizzle."""
        return self.sharers > 1 and self._piece_rows % (8 * self.sharers) == 0

    @property
    def tma_bytes(self) -> int:
        return self.extent * self.line_bytes

    @property
    def arriving_bytes(self) -> int:
        """What the boxes of all sharers really bring to one block's stage."""
        width, lines = self._box(self._can_multicast).shape
        senders = self.sharers if self._can_multicast else 1
        return self.extent // self._piece_rows * senders * width * lines * self.bits // 8

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        operand = self._operand(args)
        stride = self._stored(operand.line_stride)
        depth = args.problem.depth if self.addend is None else args.addends[self.addend].depth
        extents = [self._stored(depth), operand.rows] if self.spec.depth_major else [operand.rows, depth]
        if self.ragged is not None:
            # Line i of a group that ends at e has the coordinates (FAR - e + i, FAR, e). That is out of bounds, and
            # reads zero, exactly from the group's end on. The surplus in the address wraps to nothing.
            # Rows past the end could hold anything, but zeros cost no traffic, and little power to multiply.
            extents = [extents[0], _FAR, _FAR + 1, 2**31 - 1]
            strides = [stride, 2**34 - stride, stride]
        elif self.spec.indirect:
            far, apart = spanning_axes(self.bits)
            extents += far
            strides = [stride, *apart]
        else:
            extents.append(operand.groups)
            strides = [stride, self._stored(operand.group_stride)]
        kinds = (False, True) if self._can_multicast else (False,)
        return {(self, kind): self._box(kind).map(self._address(args) & -16, extents, strides) for kind in kinds}

    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        depth_start = Int32(0)
        if self.blank:
            first = Int32(_FAR)
        if self.ragged == ROWS:
            live = least(tile.row_end - first, self.extent)
            first, outer = _FAR - live, [Int32(_FAR), first + live]
        elif self.ragged == COLUMNS:
            depth_start = _FAR - tile.depth_end + tile.depth_start
            outer = [Int32(_FAR), tile.depth_end]
        elif self.spec.indirect:
            outer = spanning_coordinates(self._address(args), tile.group)
        else:
            outer = [self._batch(args, tile)]

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for multicast in branches(sharing.wanted) if self._can_multicast else [False]:
                k = depth_start + self._stored(depth)
                box = self._box(multicast)
                line = sharing.rank * box.shape[1] if multicast else 0
                for offset, row in self._pieces(first, args, self._piece_rows):
                    corner = (k, row + line) if self.spec.depth_major else (row, k + line)
                    target = stage + offset + line * self.line_bytes
                    box.copy(args.maps[self, multicast], (*corner, *outer), target, barrier, sharing.mask)

        return issue


class CopyLoader(Loader):
    """Copies with `cp.async`, eight threads to a line. Unlike TMA it can find each line through an index."""

    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        operand = self._operand(args)
        size = self.bits // 8
        lines_at_once = self.threads // 8
        thread = isa.thread_index()
        line = thread >> 3
        element = (thread & 7) * (16 // size)
        target = isa.swizzled(thread * 16, LINE_BYTES)
        extent = Int32(operand.rows)
        stride_bytes = Int32(operand.line_stride) * size
        base = self._address(args)
        if self.spec.indirect:
            base = isa.load_pointer(base, tile.group)
        elif not self.spec.gather:
            base = base + Int64(self._batch(args, tile)) * operand.group_stride * size

        def lookup(position: Scalar, end: Scalar) -> Scalar:
            if not self.spec.gather:
                return position
            return isa.load(operand.gather + Int64(position) * 4, live=position < end)

        def address(index: Scalar, along: Scalar) -> Scalar:
            return base + Int64(along * size) + Int64(index) * Int64(stride_bytes)

        if self.spec.depth_major:
            end = tile.row_end if self.spec.gather else extent
            rows = [(offset, row, lookup(row, end)) for offset, row in self._pieces(first + line, args, lines_at_once)]

            def issue_rows(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
                for offset, row, index in rows:
                    live = (depth + element < tile.depth_end) & (row < end)
                    isa.copy_async(stage + target + offset, address(index, depth + element), live)

            return issue_rows

        # Indices change with every stage, so each is fetched one stage ahead, and from L1.
        steps = range(0, PANEL, lines_at_once)
        line_of_indices = tile.depth_start + thread * 32
        if self.spec.gather:
            isa.prefetch(operand.gather + Int64(line_of_indices) * 4, line_of_indices < tile.depth_end)
        ahead = [Var(lookup(tile.depth_start + line + step, tile.depth_end)) for step in steps]

        def issue_depth(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            for step, index in zip(steps, ahead, strict=True):
                position = tile.depth_start + depth + line + step
                end = select(position < tile.depth_end, extent, 0)
                for offset, row in self._pieces(first + element, args, PANEL):
                    isa.copy_async(stage + target + offset + step * LINE_BYTES, address(index.get(), row), row < end)
                index.set(lookup(position + PANEL, tile.depth_end))

        return issue_depth


class PackedLoader(Loader):
    """Copies quantised weights with `cp.async`. Unlike TMA it can read lines off 16-byte boundaries."""

    def begin(self, args: TileArgs, tile: Tile, first: Scalar, sharing: Sharing) -> Issue:
        operand = self._operand(args)
        size = self.spec.piece_bytes
        threads_per_line = self.line_bytes // size
        thread = isa.thread_index()
        line = thread >> (threads_per_line.bit_length() - 1)
        byte = (thread & (threads_per_line - 1)) * size
        line_stride = self._stored(operand.line_stride)
        if self.spec.indirect:
            base = isa.load_pointer(operand.address, tile.group)
        else:
            base = operand.address + Int64(self._batch(args, tile)) * self._stored(operand.group_stride)
        own_row = first + line
        own_start = base + Int64(own_row) * line_stride + Int64(byte)
        rows_left = Int32(operand.rows) - own_row
        bytes_left = self._stored(tile.depth_end) - byte

        def issue(stage: Scalar, depth: Scalar, barrier: Scalar) -> None:
            start = own_start + Int64(self._stored(depth))
            live_rows = select(self._stored(depth) < bytes_left, rows_left, 0)
            for offset, below in self._pieces(0, args, self.threads // threads_per_line):
                place = isa.swizzled(thread * size + offset % _SWIZZLE_BYTES, self.line_bytes)
                target = stage + place + (offset - offset % _SWIZZLE_BYTES)
                source = start + Int64(Int32(below)) * Int64(Int32(line_stride))
                if size == PIECE_BYTES:
                    isa.copy_async(target, source, live_rows > below)
                else:
                    isa.copy_word_async(target, source, size, select(live_rows > below, size, 0))

        return issue


def read_strip(
    stage: Scalar, spec: OperandSpec, row: Scalar, step: Scalar, row_bit: int, line_bytes: int = LINE_BYTES
) -> list[Scalar]:
    """16 rows by 16 of depth. `row_bit` of the lane picks the lower eight rows, and its neighbour the further depth."""
    lane = isa.lane_index()
    lower, further = ((lane & bit) * 8 // bit for bit in (row_bit, row_bit ^ 24))
    if spec.depth_major:
        offset = (row + lower + (lane & 7)) * line_bytes + (STEP * step + further) * 2
    else:
        offset = (row >> 6) * PANEL_BYTES + (STEP * step + further + (lane & 7)) * LINE_BYTES + ((row & 63) + lower) * 2
    return isa.load_matrices(stage + isa.swizzled(offset, line_bytes), transposed=not spec.depth_major)
