"""Lays out shared memory for the mainloops that load by TMA.

In order: the stages, the epilogue's slots, the barriers, a decoder's table, and each stage's scales.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..core.constants import CONSUMER_WARPS, CONTROL_BYTES, MAX_STAGES, SHARED_BYTES
from ..epilogue.plan import SLOT_BYTES, EpiloguePlan, Staging

_USEFUL_SLOTS = 4


class StageLayout(NamedTuple):
    operand_bytes: int
    scale_bytes: int = 0  # They lie apart, so that the stages stay aligned for their swizzle.
    table_bytes: int = 0  # One for all stages.


@dataclass(frozen=True)
class SharedMemory:
    layout: StageLayout
    epilogue: EpiloguePlan
    least_staging: Staging
    most_stages: int = MAX_STAGES
    pairs_runs: bool = False  # Stores take two runs at a time, where the formula and the room allow it.

    def _stages_beside(self, staging: Staging) -> int:
        fixed = CONTROL_BYTES + self.layout.table_bytes + staging.total_bytes(self.epilogue, CONSUMER_WARPS)
        return (SHARED_BYTES - fixed) // (self.layout.operand_bytes + self.layout.scale_bytes)

    @cached_property
    def stages(self) -> int:
        return min(self._stages_beside(self.least_staging), self.most_stages)

    @cached_property
    def staging(self) -> Staging:
        """TMA's time goes by the line, so lines of two runs halve it."""
        staging = self._slots
        can_pair = self.epilogue.can_store_two_runs and staging.stores >= 2 and not staging.rolled
        return replace(staging, together=2) if self.pairs_runs and can_pair else staging

    @cached_property
    def _slots(self) -> Staging:
        """Whatever the stages leave lets more stores drain behind the next tile's MMAs."""
        if self.least_staging.in_stage:
            all_slots = CONSUMER_WARPS * (self.epilogue.slot_bytes or SLOT_BYTES)
            return replace(self.least_staging, stores=self.layout.operand_bytes // all_slots)
        counts = range(max(_USEFUL_SLOTS, self.least_staging.stores), 0, -1)
        options = (replace(self.least_staging, stores=stores) for stores in counts)
        return next(staging for staging in options if self._stages_beside(staging) >= self.stages)

    @property
    def epilogue_offset(self) -> int:
        return self.stages * self.layout.operand_bytes

    @property
    def control_offset(self) -> int:
        return self.epilogue_offset + self.staging.total_bytes(self.epilogue, CONSUMER_WARPS)

    @property
    def table_offset(self) -> int:
        return self.control_offset + CONTROL_BYTES

    @property
    def scales_offset(self) -> int:
        return self.table_offset + self.layout.table_bytes

    @property
    def total_bytes(self) -> int:
        return self.scales_offset + self.stages * self.layout.scale_bytes
