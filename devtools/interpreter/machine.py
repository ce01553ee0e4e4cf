"""The state of a running kernel: its launch, a cluster's blocks, and their warps."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .memory import SHARED_START, Fault, GlobalMemory, shared_memory
from .parsing import Code, Instruction
from .registers import ALL_LANES, LANES, U32, U64, WARP, Registers

# In a cluster's address, the bits from here up hold one more than a block's rank. Zero is the block that asks.
RANK_SHIFT = 24
WITHIN_BLOCK = 2**RANK_SHIFT - 1


class TensorMap(NamedTuple):
    """A tensor as TMA sees it. The first axis is contiguous, and `strides` count the elements of the others."""

    address: int
    element_bytes: int
    extents: list[int]
    strides: list[int]
    box: tuple[int, int]  # Width and rows.


class Launch(NamedTuple):
    code: Code
    numbers: Sequence[int]  # The bits of the first parameters.
    maps: Sequence[TensorMap]
    memory: GlobalMemory
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@dataclass
class MemoryBarrier:
    """An `mbarrier`. A phase ends once all have arrived, and all the bytes that were announced have too."""

    expected: int
    arrived: int = 0
    missing_bytes: int = 0
    parity: int = 0

    def signal(self, arrivals: int = 0, announced: int = 0, delivered: int = 0) -> None:
        self.arrived += arrivals
        self.missing_bytes += announced - delivered
        if self.arrived > self.expected:
            raise Fault(f"{self.arrived} arrivals at a barrier that expects {self.expected}")
        if self.arrived == self.expected and not self.missing_bytes:
            self.arrived = 0
            self.parity ^= 1


class Block:
    def __init__(self, launch: Launch, index: int, cluster: list["Block"]) -> None:
        self.launch = launch
        self.index = index
        self.cluster = cluster
        self.shared = shared_memory(launch.shared_bytes)
        self.memory_barriers: dict[int, MemoryBarrier] = {}  # By address.
        self.arrivals: Counter[int] = Counter()  # Threads that have reached each numbered barrier, since it opened.
        self.openings: Counter[int] = Counter()
        values = _first_registers(launch, index)
        self.warps = [Warp(self, number, values) for number in range(launch.threads // WARP)]

    def peer(self, rank: int) -> "Block":
        block = self.cluster[rank]
        if block is not self and not any(warp.paths for warp in block.warps):
            raise Fault(f"access to the shared memory of block {block.index}, which has ended")
        return block

    def owner(self, address: int) -> "Block":
        """The block whose shared memory has this address."""
        return self.peer((address >> RANK_SHIFT) - 1) if address >> RANK_SHIFT else self

    def barrier(self, address: int) -> MemoryBarrier:
        barrier = self.owner(address).memory_barriers.get(address & WITHIN_BLOCK)
        if barrier is None:
            raise Fault(f"no barrier was initialised at {address:#x}")
        return barrier


class Warp:
    def __init__(self, block: Block, index: int, values: dict[str, np.ndarray]) -> None:
        self.block = block
        self.index = index
        self.registers = Registers(values | {"%tid.x": (WARP * index + LANES).astype(U32)})
        self.paths = {0: ALL_LANES}  # The lanes that stand at each instruction. Those that have ended are in none.
        self.live_lanes = WARP
        self.awaited_opening: int | None = None  # Of the numbered barrier that it waits at.
        self.cluster_arrivals = 0


def _first_registers(launch: Launch, block: int) -> dict[str, np.ndarray]:
    """Parameters are registers too. That of a tensor map holds the map's index."""
    special = {"%ctaid.x": block, "%nctaid.x": launch.blocks, "%ntid.x": launch.threads, "%laneid": LANES}
    symbols = {"__dynamic_shmem__0": SHARED_START}
    symbols |= {f"param_{index}": bits % 2**64 for index, bits in enumerate(launch.numbers)}
    symbols |= {name: index for index, name in enumerate(launch.code.map_parameters)}
    values = {name: np.full(WARP, value, U32) for name, value in special.items()}
    return values | {name: np.full(WARP, value, U64) for name, value in symbols.items()}


# Does an instruction for the lanes of a mask. It returns True if they must wait, and is then called again later.
Handler = Callable[[Warp, Instruction, np.ndarray], Any]
