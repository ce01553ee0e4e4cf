"""Blackwell's tile, and where its parts lie in shared memory and in tensor memory."""

from dataclasses import dataclass
from functools import cached_property

from ....formats.layouts import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, round_up
from ..core.constants import LINE_BYTES
from ..epilogue.plan import LOADS_IN_FLIGHT, Staging
from ..operands.shared_memory import SharedMemory, StageLayout
from ..spec import GemmSpec, TileShape

TILE_ROWS = 128  # Of one MMA: the lanes of tensor memory.
TENSOR_MEMORY_COLUMNS = 512  # Each 32 bits wide.
COLUMNS_PER_ATOM = 4


@dataclass(frozen=True)
class TileLayout:
    """A stage holds A's lines, B's lines, and then any atoms of scales."""

    spec: GemmSpec
    tile_n: int

    @property
    def shape(self) -> TileShape:
        return TileShape(TILE_ROWS, self.tile_n, self.spec.a.line_depth, self.spec.pairing)

    @property
    def value_bytes(self) -> int:
        return (TILE_ROWS + self.tile_n) * LINE_BYTES

    @property
    def atoms_across(self) -> int:
        """Of A and B together."""
        return 1 + self.tile_n // ATOM_ROWS

    @property
    def atoms_deep(self) -> int:
        scales = self.spec.a.scales
        return self.shape.depth // (ATOM_BLOCKS * scales.block) if scales else 0

    @property
    def atoms(self) -> int:
        return self.atoms_across * self.atoms_deep

    @property
    def filled_bytes(self) -> int:
        return self.value_bytes + self.atoms * ATOM_BYTES

    @property
    def stage_bytes(self) -> int:
        return round_up(self.filled_bytes, 1024)

    @cached_property
    def memory(self) -> SharedMemory:
        staging = Staging(LOADS_IN_FLIGHT, stores=1, rolled=self.spec.epilogue.heavy)
        return SharedMemory(StageLayout(self.stage_bytes), self.spec.epilogue, staging)

    @property
    def accumulators(self) -> int:
        """With two, the epilogue of one tile runs beside the MMAs of the next."""
        return min((TENSOR_MEMORY_COLUMNS - COLUMNS_PER_ATOM * self.atoms) // self.tile_n, 2)
