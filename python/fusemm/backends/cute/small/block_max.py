"""The largest magnitude in each block of a matrix, for blocks of any size."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.dtypes import BITS, F32
from ....program.steps import BlockMax
from ..core.arguments import Size, StackArgs
from ..core.launch import Launch
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Var, greatest, least, loop, when
from ..isa.instructions import WARP
from .flat import Flat, blocks_for, global_thread

_IN_FLIGHT = 4  # Loads that each thread issues before it uses the first.


@dataclass(frozen=True)
class BlockMaxArgs:
    source: StackArgs
    target: StackArgs
    block_rows: Size
    block_columns: Size
    blocks: Size


@dataclass(frozen=True)
class FindBlockMax(Flat):
    """A warp takes each block."""

    source_dtype: str

    Args = BlockMaxArgs

    def run(self, args: BlockMaxArgs) -> None:
        isa.await_earlier_kernels()
        source = args.source
        target = args.target
        number = global_thread() >> 5
        line = number // target.columns
        across = number - line * target.columns
        group = line // target.rows
        down = line - group * target.rows
        with when(group < target.groups):
            first_row = Int32(down * args.block_rows)
            first_column = Int32(across * args.block_columns)
            row_end = least(first_row + Int32(args.block_rows), Int32(source.rows))
            column_end = least(first_column + Int32(args.block_columns), Int32(source.columns))
            largest = Var(0)
            for row in loop(first_row, row_end):
                for start in loop(first_column, column_end, _IN_FLIGHT * WARP):
                    columns = [start + turn * WARP + isa.lane_index() for turn in range(_IN_FLIGHT)]
                    codes = []
                    for column in columns:
                        place = source.place(Int64(row), Int64(column), group, self.source_dtype)
                        codes.append(isa.load(place, BITS[self.source_dtype], live=column < column_end))
                    for code in codes:
                        magnitude = convert.magnitude_bits(convert.decode(code, self.source_dtype))
                        largest.set(greatest(largest.get(), magnitude))
            found = isa.warp_reduce("max", largest.get())
            isa.store(target.place(down, across, group, F32), found, live=isa.lane_index() == 0)


def launch_block_max(step: BlockMax) -> Launch:
    down, across, groups = step.target.shape
    blocks = blocks_for(down * across * groups * WARP)
    args = BlockMaxArgs(StackArgs.of(step.source), StackArgs.of(step.target), *step.block, blocks)
    return Launch(FindBlockMax(step.source.dtype), args, {step.target.buffer})
