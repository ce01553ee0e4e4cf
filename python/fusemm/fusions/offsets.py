"""Reads the running totals that split a ragged axis into groups."""

from typing import NamedTuple

from ..formats.dtypes import BITS, I32, I64, U4
from ..program.call import Call
from ..program.epilogue import Epilogue
from ..program.steps import Problem, View


class Ends(NamedTuple):
    """A buffer of int32 with each group's end."""

    buffer: str
    groups: int


def read_ends(call: Call, name: str) -> Ends:
    """Checks an array of running totals. A class's later calls must keep their number."""
    totals = call.compact(name, (I32, I64))
    if len(totals.shape) != 1 or not totals.shape[0]:
        call.fail(name, f"shape mismatch: must hold one running total per group, got shape {totals.shape}")
    (groups,) = totals.shape
    call.program.traits[name] += (f"L={groups}",)
    return Ends(name if totals.dtype == I32 else _narrowed(call, name, groups), groups)


def _narrowed(call: Call, name: str, groups: int) -> str:
    """Adds a step that copies the low word of each int64, as every kernel reads int32. Returns the copy's name."""
    narrow = f"{name}.int32"
    call.temporary(narrow, I32, (groups,))
    # A formula computes in float32, which holds no int32 exactly. So the words move as their hexadecimal digits.
    digits = BITS[I32] // BITS[U4]
    shape = (groups, digits, 1)
    step = Epilogue(call, Problem("dense", *shape))
    low_words = step.load(View(name, U4, shape, (2 * digits, 1, 0), aligned=False))
    step.store(View(narrow, U4, shape, (digits, 1, 0), aligned=False), low_words)
    step.finish()
    return narrow
