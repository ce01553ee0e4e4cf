"""Instructions that make warps wait for each other. One that returns True has to wait, and is tried again later."""

import numpy as np

from .machine import MemoryBarrier, Warp
from .parsing import Address, Instruction
from .registers import ALL_LANES, U32, WARP


def arrive_in_block(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    """At a numbered barrier, which opens for a given count of threads, or else for the whole block."""
    block = warp.block
    number, *count = map(warp.registers.number, instruction.operands)
    block.arrivals[number] += WARP
    if block.arrivals[number] == (count[0] if count else block.launch.threads):
        block.arrivals[number] = 0
        block.openings[number] += 1


def sync_block(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> bool:
    number = warp.registers.number(instruction.operands[0])
    if warp.awaited_opening is None:
        warp.awaited_opening = warp.block.openings[number] + 1
        arrive_in_block(warp, instruction, lanes)
    if warp.block.openings[number] < warp.awaited_opening:
        return True
    warp.awaited_opening = None
    return False


def arrive_in_cluster(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    warp.cluster_arrivals += 1


def await_cluster(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> bool:
    running = [other for block in warp.block.cluster for other in block.warps if other.paths]
    return any(other.cluster_arrivals < warp.cluster_arrivals for other in running)


def _each_lane(warp: Warp, lanes: np.ndarray, barrier: Address, number: str = "1") -> list[tuple[int, int]]:
    """A barrier's address and the operand after it, which is a count of one if it is left out."""
    addresses = warp.registers.address(barrier)[lanes].tolist()
    return list(zip(addresses, warp.registers.read(number, U32)[lanes].tolist(), strict=True))


def initialize(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    for address, count in _each_lane(warp, lanes, *instruction.operands):
        warp.block.shared.read(np.array([address]), 8)  # Checks the address. The state is kept outside that memory.
        warp.block.memory_barriers[address] = MemoryBarrier(count)


def arrive(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    for address, count in _each_lane(warp, lanes, *instruction.operands[1:]):
        warp.block.barrier(address).signal(arrivals=count)


def arrive_and_expect(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    for address, byte_count in _each_lane(warp, lanes, *instruction.operands[1:]):
        warp.block.barrier(address).signal(arrivals=1, announced=byte_count)


def arrive_after_copies(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> None:
    for address, count in _each_lane(warp, lanes, *instruction.operands):
        warp.block.barrier(address).signal(arrivals=count)


def await_phase(warp: Warp, instruction: Instruction, lanes: np.ndarray) -> bool:
    """`try_wait` never gives up here. A loop round it would look like progress, and hide a deadlock."""
    succeeded, barrier, parity = instruction.operands
    awaited = set(_each_lane(warp, lanes, barrier, parity))
    if any(warp.block.barrier(address).parity == phase for address, phase in awaited):
        return True
    warp.registers.write(succeeded, ALL_LANES, lanes)
    return False
