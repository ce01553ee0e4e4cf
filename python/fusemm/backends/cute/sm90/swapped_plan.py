"""The plan of a GEMM whose weights pass through registers: what it can read, and its shared memory."""

from dataclasses import dataclass, replace

from ....formats.dtypes import BITS, FP4, HALF
from ....formats.layouts import ATOM_BLOCKS, ATOM_ROWS, ceil_div
from ....formula.record import RUN
from ..plan import ATOM, CONTROL_BYTES, LINE_BYTES, GemmPlan, Staging


@dataclass(frozen=True)
class SwappedPlan(GemmPlan):
    """A stage holds panels of tokens, 64 deep, then a line for each weight row. The rest follows the barriers."""

    @property
    def line_bytes(self) -> int:
        """A whole line of narrow weights beside many tokens would leave too few stages."""
        bits = BITS[self.b.dtype]
        return LINE_BYTES // 2 if bits < 16 and self.config.tile_m >= 16 * bits else LINE_BYTES

    @property
    def tile_depth(self) -> int:
        return self.line_bytes * 8 // BITS[self.b.dtype]

    @property
    def panels(self) -> int:
        return self.tile_depth // 64

    @property
    def weight_atoms(self) -> int:
        """MMAs that a warpgroup stacks to cover its weights."""
        return self.config.tile_n // (2 * ATOM)

    @property
    def scale_atoms(self) -> tuple[int, int]:
        """Of two halves, the first lies within one atom's rows, and the second may start anywhere."""
        if not self.b.scales:
            return 0, 0
        across = 3 if self.pairing == "halves" else self.config.tile_n // ATOM_ROWS
        return across, ceil_div(self.tile_depth, ATOM_BLOCKS * self.b.scales.block)

    @property
    def table_bytes(self) -> int:
        """For FP4: the two values of each byte, once for each lane."""
        return 256 * LINE_BYTES if self.b.dtype == FP4 else 0

    @property
    def table_offset(self) -> int:
        return self.control_offset + CONTROL_BYTES

    @property
    def scales_offset(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def stage_bytes(self) -> int:
        return self.panels * self.config.tile_m * LINE_BYTES + self.config.tile_n * self.line_bytes

    @property
    def bytes_per_stage(self) -> int:
        return self.stage_bytes + self.scale_bytes

    @property
    def shared_bytes(self) -> int:
        return self.scales_offset + self.stages * self.scale_bytes

    def _spare_bytes(self, staging: Staging) -> int:
        return super()._spare_bytes(staging) - self.table_bytes

    def _staging(self, stores: int) -> Staging:
        """A warp covers half of the tile's columns. A loop over just two runs costs more than it saves."""
        rolled = self.epilogue.heavy and self.tile_columns > 4 * RUN
        return replace(super()._staging(stores), rolled=rolled, least_store_bytes=min(self.config.tile_m, ATOM) * 64)

    def objection(self) -> str | None:
        config = self.config
        if self.kind == "ragged_depth" or self.split or self.a.dtype not in HALF or not self.a.depth_major:
            return "only rows of 16-bit tokens can be swapped"
        if config.tile_m < 32 and self.epilogue.exchanges:
            return "a block of scales is taller than the tile"
        if config.pingpong or not 0 < self.weight_atoms * config.tile_m // 2 <= 128:
            return "the warpgroups must share a tile, whose accumulator fits in registers"
        return "fewer than three stages fit in shared memory" if self.stages < 3 else self.layout_objection()
