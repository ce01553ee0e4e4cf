"""Quantises tokens for the FP8 K-loop, in one pass over memory."""

from dataclasses import dataclass, replace

from cutlass import Int64

from ....formats.dtypes import BITS, F32, HALF
from ....formats.layouts import COLUMNS, FP8_BLOCK, ceil_div
from ....formula.record import RUN, Formula, Part
from ....program.steps import FusedStep, QuantizeRows
from ..core.arguments import Address, BlockArgs, Size
from ..core.constants import PIECE_BYTES
from ..core.launch import Launch
from ..epilogue.fragments import fold
from ..isa import convert, fp8_blocks
from ..isa import instructions as isa
from ..isa.dsl import Scalar, as_bits
from .flat import Flat, blocks_for, global_thread

_ELEMENTS = PIECE_BYTES  # That a thread takes.
_LANES = FP8_BLOCK // _ELEMENTS  # That share a block.


@dataclass(frozen=True)
class QuantizeArgs:
    source: Address
    gather: Address
    values: Address
    scales: BlockArgs
    rows: Size
    columns: Size
    blocks_in_row: Size
    source_row_stride: Size
    source_column_stride: Size
    values_row_stride: Size
    blocks: Size


@dataclass(frozen=True)
class QuantizeBlocks(Flat):
    dtype: str
    in_vectors: bool  # The source's rows are whole, aligned pieces.

    Args = QuantizeArgs

    def run(self, args: QuantizeArgs) -> None:
        isa.await_earlier_kernels()
        number = global_thread() >> (_LANES.bit_length() - 1)
        row = number // args.blocks_in_row
        block = number - row * args.blocks_in_row
        column = block * FP8_BLOCK + Int64(isa.lane_index() & (_LANES - 1)) * _ELEMENTS
        values = self._read(args, row, column)
        largest = fold([convert.absolute(value) for value in values], convert.larger)
        for distance in (1, 2, 4):
            largest = convert.larger(largest, isa.shuffle(largest, distance, "bfly"))
        scale, inverse = fp8_blocks.scale_and_inverse(largest)
        words = fp8_blocks.encode_words(values, inverse)
        isa.store_vector(
            args.values + row * args.values_row_stride + column, words, (row < args.rows) & (column < args.columns)
        )
        place = args.scales.address + (row * args.scales.row_stride + block * args.scales.column_stride) * 4
        isa.store(place, as_bits(scale), live=(row < args.rows) & (column == block * FP8_BLOCK))

    def _read(self, args: QuantizeArgs, row: Scalar, first: Scalar) -> list[Scalar]:
        """Zeros past the matrix's edges."""
        size = BITS[self.dtype] // 8
        at_once = PIECE_BYTES // size if self.in_vectors else 1
        column_stride = 1 if self.in_vectors else args.source_column_stride
        source_row = row if args.gather is None else Int64(isa.load(args.gather + row * 4, live=row < args.rows))
        words = []
        for column in (first + skipped for skipped in range(0, _ELEMENTS, at_once)):
            address = args.source + (source_row * args.source_row_stride + column * column_stride) * size
            live = (row < args.rows) & (column < args.columns)
            words += isa.load_vector(address, live) if self.in_vectors else [isa.load(address, 8 * size, live)]
        return convert.decode_words(words, self.dtype, _ELEMENTS)


def launch_quantize(step: QuantizeRows) -> Launch:
    source = step.source
    rows, columns, _ = step.values.shape
    scales = BlockArgs.of(step.scales)
    assert scales and step.scales.dtype == F32
    blocks_in_row = ceil_div(columns, FP8_BLOCK)
    args = QuantizeArgs(
        source=source.buffer,
        gather=step.gather,
        values=step.values.buffer,
        scales=scales,
        rows=rows,
        columns=columns,
        blocks_in_row=blocks_in_row,
        source_row_stride=source.strides[0],
        source_column_stride=source.strides[1],
        values_row_stride=step.values.strides[0],
        blocks=blocks_for(rows * blocks_in_row * _LANES),
    )
    in_vectors = source.vectorizes(COLUMNS) and columns * BITS[source.dtype] % (8 * PIECE_BYTES) == 0
    return Launch(QuantizeBlocks(source.dtype, in_vectors), args, {step.values.buffer, step.scales.buffer})


def merged(step: FusedStep, following: QuantizeRows) -> FusedStep | None:
    """The step with its store of the spare source turned into FP8 sinks, if an epilogue could run those."""
    source = following.source
    stores = [sink for sink in step.formula.sinks if step.views[sink.tensor] == source]
    if not following.source_is_spare or source.dtype not in HALF or source.shape[COLUMNS] % RUN:
        return None
    if len(stores) != 1 or stores[0].part != Part():
        return None
    (store,) = stores
    fp8_values = store._replace(kind="fp8_values", through=source.dtype)
    fp8_scales = fp8_values._replace(kind="fp8_scales", tensor=f"{store.tensor}_scales")
    others = [sink for sink in step.formula.sinks if sink != store]
    views = {**step.views, fp8_values.tensor: following.values, fp8_scales.tensor: following.scales}
    return replace(step, formula=Formula(step.formula.instructions, (*others, fp8_values, fp8_scales)), views=views)
