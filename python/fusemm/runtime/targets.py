"""The GPU architectures that we compile for, and the mainloops that each can run."""

from typing import NamedTuple

PORTABLE, HOPPER, BLACKWELL = "portable", "hopper", "blackwell"
UNVERIFIED = (BLACKWELL,)  # Compiled, but never run by us. Off until `python -m fusemm verify` passes on the GPU.
CLUSTER_SIZES = {PORTABLE: (), HOPPER: (2,), BLACKWELL: (2, 4, 8, 16)}  # Those above one that each may use.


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
    reserves_sms: bool = False  # `sm_count` leaves some of the GPU's SMs to other work.
    # How many clusters of each size fit at once, by the driver. A cluster cannot span two of the GPU's SM groups.
    cluster_capacity: tuple[tuple[int, int], ...] = ()

    def clusters_at_once(self, size: int) -> int:
        by_count = max(self.sm_count // size, 1)
        return min(by_count, dict(self.cluster_capacity).get(size, by_count))

    @property
    def shared_bytes(self) -> int:
        return ARCHITECTURES[self.arch].shared_kib * 1024
