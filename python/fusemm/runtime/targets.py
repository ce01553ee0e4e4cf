"""The GPU architectures that we compile for, and the mainloops that each can run."""

from typing import NamedTuple

PORTABLE, HOPPER, BLACKWELL = "portable", "hopper", "blackwell"
UNVERIFIED = (BLACKWELL,)  # Compiled, but never run by us. Off until `python -m fusemm verify` passes on the GPU.


class Architecture(NamedTuple):
    capability: tuple[int, int]
    shared_kib: int  # The most that one block may have.
    mainloops: tuple[str, ...] = (PORTABLE,)  # Fastest first.


ARCHITECTURES = {
    "sm_80": Architecture((8, 0), 163),
    "sm_86": Architecture((8, 6), 99),
    "sm_87": Architecture((8, 7), 163),
    "sm_89": Architecture((8, 9), 99),
    "sm_90a": Architecture((9, 0), 227, (HOPPER, PORTABLE)),
    "sm_100a": Architecture((10, 0), 227, (BLACKWELL, PORTABLE)),
    "sm_103a": Architecture((10, 3), 227, (BLACKWELL, PORTABLE)),
    "sm_110a": Architecture((11, 0), 227),
    "sm_120a": Architecture((12, 0), 99),
    "sm_121a": Architecture((12, 1), 99),
}


class Target(NamedTuple):
    """What lowering and compiling need to know of a GPU."""

    arch: str
    sm_count: int
    mainloop: str = HOPPER

    @property
    def shared_bytes(self) -> int:
        return ARCHITECTURES[self.arch].shared_kib * 1024
