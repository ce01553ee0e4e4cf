"""Kernels that give each thread one piece of work."""

from typing import Any

from cutlass import Int64, cute

from ....formats.layouts import ceil_div
from ..core.constants import PIECE_BYTES
from ..core.kernel import Geometry, TensorMaps
from ..isa import instructions as isa
from ..isa.dsl import Scalar

THREADS = 256  # In a block.


def global_thread() -> Scalar:
    return Int64(cute.arch.block_idx()[0]) * THREADS + Int64(isa.thread_index())


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def load_piece(address: Scalar, size: int, live: Scalar = True) -> list[Scalar]:
    """The words of 16 bytes, or the code of one element of that `size`."""
    return isa.load_vector(address, live) if size == PIECE_BYTES else [isa.load(address, 8 * size, live)]


class Flat:
    """One that needs no preparation. Its arguments have a field `blocks`."""

    def prepare(self, args: Any) -> tuple[Geometry, TensorMaps]:
        return Geometry(args.blocks, THREADS), {}
