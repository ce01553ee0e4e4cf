"""Sets a buffer to a repeated word."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.layouts import ceil_div
from ....program.steps import Fill
from ..core.arguments import Address, Size
from ..core.launch import Launch
from ..core.scheduler import read_end
from ..isa import instructions as isa
from ..isa.dsl import loop
from .flat import THREADS, Flat, blocks_for, global_thread

_BLOCKS_PER_SM = 4


@dataclass(frozen=True)
class FillArgs:
    target: Address
    ends: Address  # If given, the units before the last end are left alone.
    count: Size
    unit_bytes: Size
    word: Size
    groups: Size
    has_start: Size
    blocks: Size


@dataclass(frozen=True)
class FillWords(Flat):
    Args = FillArgs

    def run(self, args: FillArgs) -> None:
        isa.await_earlier_kernels()
        size = args.count * args.unit_bytes
        word = Int32(args.word)
        start = Int64(0)
        if args.ends is not None:
            units = read_end(args, Int32(args.groups) - 1, 0, Int32(args.count))
            start = (Int64(units) * args.unit_bytes) & -16
        for offset in loop(start + global_thread() * 16, size & -16, args.blocks * (THREADS * 16)):
            isa.store_vector(args.target + offset, [word] * 4)
        last = (size & -16) + global_thread()  # The bytes after the last whole piece.
        isa.store(args.target + last, word >> ((Int32(last) & 3) * 8), 8, last < size)


def launch_fill(step: Fill, sm_count: int) -> Launch:
    pieces = ceil_div(step.count * step.unit_bytes, 16)
    blocks = min(blocks_for(pieces), _BLOCKS_PER_SM * sm_count)
    args = FillArgs(step.buffer, step.ends, step.count, step.unit_bytes, step.word, step.groups, 0, blocks)
    return Launch(FillWords(), args, {step.buffer})
