"""Runs our kernels' PTX on host arrays, where there is no GPU. CONTRIBUTING.md says what that can and cannot show.

`programs` compiles a call's kernels and launches them. `parsing` reads their PTX, `scheduler` gives each warp its
turns, and `instructions` finds the function that does an instruction, for all 32 lanes at once. Those functions are in
`arithmetic`, `transfers`, `tma`, `barriers` and `tensor_cores`. What they change is in `machine`, `registers` and
`memory`.
"""

from .memory import Fault
from .programs import TARGETS, interpreting

__all__ = ["TARGETS", "Fault", "interpreting"]
