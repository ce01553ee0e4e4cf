"""The choices that Hopper's mainloop has. They change its speed and never its result."""

from dataclasses import dataclass

from ....formats.layouts import COLUMNS, ROWS
from ..core.constants import MAX_STAGES, MMA_ROWS


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    pingpong: bool  # Each warpgroup takes every other tile; otherwise the two share each tile.
    cluster: int = 2
    walk: int = ROWS  # The axis along which a cluster's two tiles usually lie.
    swapped: bool = False  # The weights are the MMA's rows; `tile_m` still counts tokens.
    stages: int = MAX_STAGES  # At most.
    lends: bool = False  # A stage to each epilogue, for a tile whose stages leave no room to store through.
    store_slots: int = 1  # At least, for each warp. More come out of the stages' room.

    @property
    def name(self) -> str:
        style = "s" if self.swapped else "p" if self.pingpong else ""
        slots = f"+{self.store_slots}" if self.store_slots > 1 else ""
        return f"{self.tile_m}x{self.tile_n}{style}{slots}"

    @property
    def decodes(self) -> bool:
        """Whether it can read quantised weights at their stored size."""
        return self.swapped

    @property
    def warpgroups_per_tile(self) -> int:
        return 1 if self.pingpong else 2

    @property
    def mmas(self) -> int:
        """How many a warpgroup stacks to cover its rows."""
        return self.tile_m // (self.warpgroups_per_tile * MMA_ROWS)

    @property
    def accumulators(self) -> int:
        """Registers of each thread."""
        return self.mmas * self.tile_n // 2


def _swapped(tokens: int, weights: int, cluster: int) -> Config:
    return Config(tokens, weights, pingpong=False, cluster=cluster, walk=COLUMNS, swapped=True)


# For products with few columns, such as an adapter's.
NARROW = (Config(128, 32, pingpong=True, cluster=1), Config(256, 64, pingpong=False, cluster=1))
# For the weight gradients of small groups, whose time goes to their stores.
SHALLOW = (Config(128, 192, pingpong=True, store_slots=8), Config(192, 128, pingpong=True, walk=COLUMNS, store_slots=8))

CONFIGS = (
    Config(128, 192, pingpong=True),
    Config(192, 128, pingpong=True, walk=COLUMNS),
    Config(128, 128, pingpong=True),
    Config(64, 256, pingpong=True),
    Config(64, 128, pingpong=True),
    Config(64, 64, pingpong=True),
    Config(256, 192, pingpong=False, lends=True),
    Config(128, 256, pingpong=False),
    Config(128, 192, pingpong=False),
    Config(128, 128, pingpong=False),
    *NARROW,
    *SHALLOW,
    _swapped(16, 128, cluster=1),
    _swapped(16, 256, cluster=1),
    _swapped(32, 128, cluster=1),
    _swapped(32, 256, cluster=1),
    _swapped(64, 128, cluster=2),
    _swapped(64, 256, cluster=2),
    _swapped(128, 256, cluster=2),
)
