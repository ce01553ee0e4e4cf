"""The choices that the portable mainloop has. They change its speed and never its result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    decodes: bool = False  # Quantised weights are read at their stored size.

    @property
    def name(self) -> str:
        return f"{self.tile_m}x{self.tile_n}{'d' if self.decodes else ''}"


CONFIGS = (
    *(Config(rows, 128) for rows in (256, 128, 64)),
    *(Config(rows, 128, decodes=True) for rows in (128, 64, 32, 16)),
)
