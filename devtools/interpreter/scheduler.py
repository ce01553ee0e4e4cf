"""Runs a launch, one cluster after another. A cluster's warps take turns of varied length, in a shuffled order."""

import random

import numpy as np

from .instructions import handler, needs_whole_warp
from .machine import Block, Launch, Warp
from .memory import Fault
from .parsing import Instruction
from .registers import ALL_LANES, PRED

_TURN_LENGTHS = (2, 10, 1000)  # In stretches between branches.
_BRANCHES = {"bra", "bra.uni"}
_ENDS = {"ret", "exit"}


def run(launch: Launch) -> None:
    if launch.blocks < 1 or launch.blocks % launch.cluster:
        raise Fault(f"the driver would refuse {launch.blocks} blocks in clusters of {launch.cluster}")
    chance = random.Random(0)
    with np.errstate(all="ignore"):
        for first in range(0, launch.blocks, launch.cluster):
            cluster: list[Block] = []
            cluster += [Block(launch, first + rank, cluster) for rank in range(launch.cluster)]
            _run_warps([warp for block in cluster for warp in block.warps], chance)


def _run_warps(warps: list[Warp], chance: random.Random) -> None:
    while warps:
        chance.shuffle(warps)
        moved = [_take_turn(warp, chance.choice(_TURN_LENGTHS)) for warp in warps]
        if not any(moved):
            places = [_place(warp, position) for warp in warps for position in warp.paths]
            raise Fault("\n".join(["deadlock:", *sorted(places)]))
        warps = [warp for warp in warps if warp.paths]


def _place(warp: Warp, position: int) -> str:
    instruction = warp.block.launch.code.instructions[position]
    return f"block {warp.block.index}, warp {warp.index}, instruction {position}: {instruction.text}"


def _take_turn(warp: Warp, length: int) -> bool:
    """Says whether any lane moved. The lanes that are furthest behind go first, so that parted lanes meet again."""
    for count in range(length):
        if not any(_advance(warp, position) for position in sorted(warp.paths)):
            return count > 0
    return True


def _advance(warp: Warp, start: int) -> bool:
    """Runs the lanes at `start` until they branch, have to wait, or meet other lanes. Says whether they moved."""
    instructions = warp.block.launch.code.instructions
    lanes = warp.paths.pop(start)
    position = start
    try:
        while position not in warp.paths:
            instruction = instructions[position]
            opcode = instruction.opcode
            active = _guarded(warp, instruction.guard, lanes) if instruction.guard else lanes
            if opcode in _BRANCHES or opcode in _ENDS:
                _branch(warp, instruction, active)
                _put(warp, position + 1, lanes if active is None else _mask(lanes & ~active))
                return True
            if active is not None:
                awaits_lanes = lanes is not ALL_LANES and needs_whole_warp(opcode) and lanes.sum() < warp.live_lanes
                if awaits_lanes or handler(opcode)(warp, instruction, active):
                    break
            position += 1
    except Exception as error:
        error.add_note(f"in {_place(warp, position)}")
        raise
    _put(warp, position, lanes)
    return position != start


def _mask(lanes: np.ndarray) -> np.ndarray | None:
    """`ALL_LANES` for all of them, and None for none."""
    count = np.count_nonzero(lanes)
    if count == len(lanes):
        return ALL_LANES
    return lanes if count else None


def _guarded(warp: Warp, guard: str, lanes: np.ndarray) -> np.ndarray | None:
    return _mask(lanes & warp.registers.read(guard, PRED))


def _branch(warp: Warp, instruction: Instruction, lanes: np.ndarray | None) -> None:
    if instruction.opcode in _BRANCHES:
        _put(warp, warp.block.launch.code.labels[instruction.operands[0]], lanes)
    elif lanes is not None:
        warp.live_lanes -= int(lanes.sum())


def _put(warp: Warp, position: int, lanes: np.ndarray | None) -> None:
    """Leaves lanes at an instruction, with any that are already there."""
    if lanes is None:
        return
    if position in warp.paths:
        lanes = lanes | warp.paths[position]
    warp.paths[position] = ALL_LANES if lanes is ALL_LANES or lanes.all() else lanes
