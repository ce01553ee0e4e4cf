"""The choices that the portable mainloop has. They change its speed and never its result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int

    @property
    def name(self) -> str:
        return f"{self.tile_m}x{self.tile_n}"


CONFIGS = (Config(256, 128), Config(128, 128), Config(64, 128))
