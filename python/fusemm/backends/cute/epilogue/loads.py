"""Brings an epilogue's tile inputs into a warp's own slots of shared memory, a few patches ahead of their use."""

from collections.abc import Mapping
from typing import Any

from cutlass import Int32

from ....formula.record import Part
from ..core import barriers
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, least, ptx, remainder, when
from ..plan import STRIP, EpiloguePlan
from .fragments import Fragment
from .tensor_io import Patch, TensorIO, patch_box

Tensors = Mapping[str, TensorIO]
Loaded = dict[tuple[str, Part], Fragment]


class CopiedLoads:
    """By `cp.async`, which any GPU has. Each patch that is requested must be received, in order."""

    def __init__(self, plan: EpiloguePlan, slots: Scalar, depth: int) -> None:
        self._plan, self._slots, self.depth = plan, slots, depth

    def _panels(self, number: Scalar) -> list[tuple[str, Part, Scalar]]:
        panel, panels = self._slots + remainder(number, self.depth) * self._plan.load_bytes, []
        for name, part in self._plan.staged_loads:
            panels.append((name, part, panel))
            panel = panel + self._plan.access[name].panel_bytes
        return panels

    def _read(self, tensors: Tensors, number: Scalar) -> Loaded:
        return {(name, part): tensors[name].read_panel(panel) for name, part, panel in self._panels(number)}

    def request(self, tensors: Tensors, number: Scalar, patch: Patch, wanted: Scalar) -> None:
        with when(wanted):
            for name, part, panel in self._panels(number):
                tensors[name].request_panel(part, patch, panel)
        isa.commit_copies()

    def receive(self, tensors: Tensors, number: Scalar) -> Loaded:
        isa.await_copies(self.depth - 1)
        isa.sync_warp()
        loaded = self._read(tensors, number)
        isa.sync_warp()
        return loaded


class TmaLoads(CopiedLoads):
    """The hardware counts `cp.async` groups and TMA stores together, so that waiting for a store would drain the loads.

    These have a barrier for each slot instead. Past a group's end they bring other rows, and not zeros.
    """

    def __init__(
        self, plan: EpiloguePlan, slots: Scalar, depth: int, arrivals: Scalar, args: Mapping[str, Any]
    ) -> None:
        super().__init__(plan, slots, depth)
        self._arrivals, self._args, self._parities = arrivals, args, Var(0)
        with when(isa.lane_index() < depth):
            barriers.initialize(arrivals + isa.lane_index() * 8, 1)
        ptx("fence.proxy.async.shared::cta;")
        isa.sync_warp()

    def request(self, tensors: Tensors, number: Scalar, patch: Patch, wanted: Scalar) -> None:
        panels, barrier = self._panels(number), self._arrivals + remainder(number, self.depth) * 8
        with when(wanted):
            barriers.expect(barrier, sum(STRIP * tensors[name].line_bytes for name, _, _ in panels))
            for name, part, panel in panels:
                group = least(patch.tile.group, Int32(self._args[f"{name}.groups"]) - 1)
                corner = (tensors[name].first_column(part, patch), patch.row, group)
                patch_box("load", tensors[name].bits).copy(self._args[f"{name}.load"], corner, panel, barrier)

    def receive(self, tensors: Tensors, number: Scalar) -> Loaded:
        slot = remainder(number, self.depth)
        barriers.wait(self._arrivals + slot * 8, (self._parities.get() >> slot) & 1)
        self._parities.set(self._parities.get() ^ (Int32(1) << slot))
        loaded = self._read(tensors, number)
        ptx("fence.proxy.async.shared::cta;")
        isa.sync_warp()
        return loaded
