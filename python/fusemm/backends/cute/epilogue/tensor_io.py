"""Moves a warp's fragments between registers and a global tensor.

Tensors with aligned rows go through a swizzled panel of shared memory, so that global accesses are 16 bytes wide. Any
other layout is reached element by element.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....formats.layouts import COLUMNS, ROWS, STRIDED, Position
from ....formula.record import RUN, Part
from ..core.arguments import TileArgs
from ..core.constants import STRIP
from ..core.kernel import TensorMaps
from ..core.scheduler import Tile
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, as_bits, as_float, select
from ..isa.tma import Box
from . import fragments
from .fragments import COLUMN_STEPS, ROW_STEPS, Fragment, lane_column, lane_row
from .plan import Access, EpiloguePlan


class Subtile(NamedTuple):
    """A warp's 16 rows by 32 columns of a tile, by its first element."""

    tile: Tile
    row: Scalar
    column: Scalar


def subtile_box(op: str, bits: int, runs: int = 1) -> Box:
    return Box(op, bits, runs * RUN, STRIP)


def subtile_maps(op: str, plan: EpiloguePlan, args: TileArgs, runs: int = 1) -> TensorMaps:
    """Descriptors for the tensors that TMA can "load" or "store". The driver uses those that it finds."""
    names = [name for name, _ in plan.staged_loads] if op == "load" else [sink.tensor for sink in plan.staged_stores]
    maps: TensorMaps = {}
    for name in dict.fromkeys(names):
        access = plan.access[name]
        if BITS[access.dtype] >= 8 and not access.indirect and access.layout == STRIDED:
            tensor = args.tensors[name]
            extents = (tensor.width, args.problem.rows, tensor.groups)
            group_stride = tensor.group_stride + 16 * Int64(tensor.groups == 1)  # TMA takes no stride of zero.
            box = subtile_box(op, BITS[access.dtype], runs)
            maps[op, name] = box.map(tensor.address, extents, (tensor.row_stride, group_stride))
    return maps


class TensorIO:
    """One tensor, for the duration of one tile."""

    def __init__(self, name: str, access: Access, args: TileArgs, tile: Tile) -> None:
        self.access = access
        self.bits = BITS[access.dtype]
        self._tile = tile
        self.width = Int32(args.tensors[name].width)
        self._columns = Int32(args.problem.columns)
        tensor = args.tensors[name]
        self._strides = (tensor.row_stride, 1 if access.staged else tensor.column_stride, tensor.group_stride)
        self._base = tensor.address
        if access.indirect:
            self._base = isa.load_pointer(self._base, tile.group)

    def first_column(self, part: Part, subtile: Subtile) -> Scalar:
        return part.column(subtile.column, self._columns)

    def _offset(self, row: Scalar, column: Scalar) -> Scalar:
        tile = self._tile
        at = (row, column, tile.group, tile.group_start, tile.row_end - tile.group_start)
        return self.access.layout.offset(Position(*map(Int64, at)), self._strides)

    def address(self, row: Scalar, column: Scalar) -> Scalar:
        return self._byte(self._offset(row, column))

    def _byte(self, offset: Scalar) -> Scalar:
        return self._base + (offset >> 1 if self.bits == 4 else offset * (self.bits // 8))

    def _poisoned(self, value: Scalar) -> Scalar:
        """NaN where a group starts inside a block of scales: the offsets are wrong, and only the device sees them."""
        multiple = self.access.layout.group_multiple
        return value if multiple == 1 else select((self._tile.group_start & (multiple - 1)) == 0, value, float("nan"))

    def _element(self, part: Part, subtile: Subtile, row: Scalar, column: Scalar) -> tuple[Scalar, Scalar]:
        """The offset of an element of the subtile, and whether it exists."""
        row = subtile.row + row if self.access.by_row else Int32(0)
        column = self.first_column(part, subtile) + column if self.access.by_column else Int32(0)
        return self._offset(row, column), (row < self._tile.row_end) & (column < part.limit(self.width))

    def prefetch_runs(self, part: Part, first: Subtile, runs: int) -> None:
        """Of a tensor with one row. Four lanes take each run, which is one for each sector of its widest dtype."""
        lane = isa.lane_index()
        run = first._replace(column=first.column + (lane >> 2) * RUN)
        offset, live = self._element(part, run, 0, (lane & 3) * (RUN // 4))
        isa.prefetch(self._byte(offset), live & (lane < 4 * runs))

    @property
    def is_one_row(self) -> bool:
        """Whether it has a number of its own for each column, and the same in every row."""
        access = self.access
        return access.by_column and not access.by_row and access.layout.block == (1, 1) and self.bits >= 8

    def load_lanes(self, part: Part, subtile: Subtile) -> Scalar:
        """Of a tensor that `is_one_row`, a column in each lane."""
        offset, live = self._element(part, subtile, 0, isa.lane_index())
        return convert.decode(isa.load(self._byte(offset), self.bits, live), self.access.dtype)

    def load_column(self, part: Part, column: Scalar) -> Scalar:
        """Of a tensor that is the same in every row: its number for that column of the problem."""
        offset, live = self._element(part, Subtile(self._tile, self._tile.row, column), 0, 0)
        return convert.decode(isa.load(self._byte(offset), self.bits, live), self.access.dtype)

    def load_elements(self, part: Part, subtile: Subtile) -> Fragment:
        if self.is_one_row:
            return fragments.from_lanes(self.load_lanes(part, subtile))
        # Subtiles start on a multiple of any power of two that matters here, except in a second half.
        block_rows, block_columns = (size & -size for size in self.access.layout.block)
        if part == Part("halves", 1):
            block_columns = 1
        loaded: dict[tuple[int, int], Scalar] = {}

        def element(r: int, c: int) -> Scalar:
            # Elements of one block share a scale, which is read at the block's first.
            steps = ROW_STEPS[r] & -block_rows, COLUMN_STEPS[c] & -block_columns
            if steps not in loaded:
                row = steps[0] + (lane_row() & -block_rows)
                column = steps[1] + (lane_column() & -block_columns)
                offset, live = self._element(part, subtile, row, column)
                code = isa.load(self._byte(offset), max(self.bits, 8), live)
                if self.bits == 4:
                    code = (code >> ((Int32(offset) & 1) * 4)) & 15
                loaded[steps] = self._poisoned(convert.decode(code, self.access.dtype))
            return loaded[steps]

        return fragments.build((2 if self.access.by_row else 1, 8 if self.access.by_column else 1), element)

    def store_elements(self, part: Part, subtile: Subtile, values: Fragment) -> None:
        block = list(self.access.layout.block)
        strip_row = subtile.row - self._tile.group_start

        def store(row: Scalar, column: Scalar, code: Scalar) -> None:
            leads = (((strip_row + row) & (block[ROWS] - 1)) | (column & (block[COLUMNS] - 1))) == 0
            offset, live = self._element(part, subtile, row, column)
            isa.store(self._byte(offset), code, max(self.bits, 8), live & leads)

        codes = fragments.each(lambda x: convert.encode(self._poisoned(x), self.access.dtype), values)
        if isinstance(codes, fragments.PerBlock) and codes.block == self.access.layout.block and self.bits >= 8:
            return store(*codes.corner, codes.value)
        codes = fragments.full(codes)
        if self.bits == 4:
            block[self.access.pack_axis] = 2
            codes = self._with_neighbours(codes)
        for r, row in enumerate(ROW_STEPS):
            for c, column in enumerate(COLUMN_STEPS):
                if row % block[ROWS] == 0 and column % block[COLUMNS] == 0:
                    store(lane_row() + row, lane_column() + column, codes[r, c])

    def _with_neighbours(self, codes: Fragment) -> Fragment:
        """Bytes of two 4-bit codes. Only those of even elements are stored."""
        if self.access.pack_axis == ROWS:
            neighbours = fragments.each(lambda code: isa.shuffle(code, 4, "bfly"), codes)
        else:
            neighbours = fragments.build(fragments.SHAPE, lambda r, c: codes[r, c ^ 1])
        return fragments.each(lambda low, high: low | (high << 4), codes, neighbours)

    @property
    def line_bytes(self) -> int:
        return RUN * self.bits // 8

    def _pieces(
        self, part: Part, subtile: Subtile, panel: Scalar, runs: int = 1
    ) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """This lane's 16-byte pieces of a panel: shared address, global address, and whether the piece exists."""
        lane = isa.lane_index()
        line_bytes = runs * self.line_bytes
        per_line = line_bytes // 16
        line = lane >> (per_line.bit_length() - 1)
        column = self.first_column(part, subtile) + (lane & (per_line - 1)) * (128 // self.bits)
        for step in range(0, STRIP, isa.WARP // per_line):
            row = subtile.row + line + step
            live = (row < self._tile.row_end) & (column < part.limit(self.width))
            if per_line == 1:
                live = live & (lane < STRIP)
            shared = panel + isa.swizzled(lane * 16 + step * line_bytes, line_bytes)
            yield shared, self.address(row, column), live

    def request_panel(self, part: Part, subtile: Subtile, panel: Scalar) -> None:
        for shared, address, live in self._pieces(part, subtile, panel):
            isa.copy_async(shared, address, live)

    def flush_panel(self, part: Part, subtile: Subtile, panel: Scalar, runs: int) -> None:
        for shared, address, live in self._pieces(part, subtile, panel, runs):
            isa.store_vector(address, isa.load_shared(shared, count=4), live)

    def _matrix_place(self, panel: Scalar, half: int, runs: int = 1) -> Scalar:
        """`half` counts halves of a run along the panel."""
        lane = isa.lane_index()
        line_bytes = runs * self.line_bytes
        return panel + isa.swizzled((lane & 15) * line_bytes + (lane & 16) + 32 * half, line_bytes)

    def _pair_place(self, panel: Scalar, r: int, pair: int) -> Scalar:
        byte = ((lane_column() + 8 * pair) * self.bits) >> 3
        return panel + isa.swizzled((lane_row() + ROW_STEPS[r]) * self.line_bytes + byte, self.line_bytes)

    def encode_panel(self, values: Fragment) -> list[Scalar]:
        """A word for each pair of elements, or two for float32."""
        values = fragments.full(values)
        pairs = [(values[r, 2 * pair], values[r, 2 * pair + 1]) for pair in range(4) for r in range(2)]
        if self.bits == 32:
            return [as_bits(value) for pair in pairs for value in pair]
        return [convert.encode_pair(low, high, self.access.dtype) for low, high in pairs]

    def write_panel(self, panel: Scalar, runs: Sequence[list[Scalar]]) -> None:
        """From the words of each run. Only 16-bit numbers on Hopper come several runs at a time."""
        if self.bits == 16 and not isa.BASELINE.get():
            halves = [words[first : first + 4] for words in runs for first in (0, 4)]
            for half, words in enumerate(halves):
                isa.store_matrices(self._matrix_place(panel, half, len(runs)), words)
            return
        (words,) = runs
        count = len(words) // 8
        for index in range(8):
            place = self._pair_place(panel, index % 2, index // 2)
            isa.store_shared(place, words[count * index :][:count], min(2 * self.bits, 32))

    def read_panel(self, panel: Scalar) -> Fragment:
        places = [(r, pair) for pair in range(4) for r in range(2)]
        if self.bits == 32:
            pairs = [[*map(as_float, isa.load_shared(self._pair_place(panel, *place), count=2))] for place in places]
        elif self.bits == 16:
            words = [word for half in range(2) for word in isa.load_matrices(self._matrix_place(panel, half))]
            pairs = [convert.decode_pair(word, self.access.dtype) for word in words]
        else:
            words = [isa.load_shared(self._pair_place(panel, *place), 2 * self.bits)[0] for place in places]
            pairs = [convert.decode_pair(word, self.access.dtype) for word in words]
        return fragments.from_accumulator([value for pair in pairs for value in pair])
