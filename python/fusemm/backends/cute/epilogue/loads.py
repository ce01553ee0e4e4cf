"""Brings an epilogue's tile inputs into a warp's own slots of shared memory, a few subtiles ahead of their use."""

from collections.abc import Mapping

from cutlass import Int32

from ....formula.record import Part
from ..core import barriers
from ..core.arguments import TileArgs
from ..core.constants import STRIP
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, least, ptx, remainder, when
from .fragments import Fragment
from .plan import EpiloguePlan
from .tensor_io import Subtile, TensorIO, subtile_box

Tensors = Mapping[str, TensorIO]
Loaded = dict[tuple[str, Part], Fragment]


class CopiedLoads:
    """By `cp.async`, which any GPU has. Each subtile that is requested must be received, in order."""

    def __init__(self, plan: EpiloguePlan, slots: Scalar, depth: int) -> None:
        self._plan = plan
        self._slots = slots
        self.depth = depth

    def _panels(self, number: Scalar) -> list[tuple[str, Part, Scalar]]:
        panel = self._slots + remainder(number, self.depth) * self._plan.load_bytes
        panels = []
        for name, part in self._plan.staged_loads:
            panels.append((name, part, panel))
            panel = panel + self._plan.access[name].panel_bytes
        return panels

    def _read(self, tensors: Tensors, number: Scalar) -> Loaded:
        return {(name, part): tensors[name].read_panel(panel) for name, part, panel in self._panels(number)}

    def request(self, tensors: Tensors, number: Scalar, subtile: Subtile, wanted: Scalar) -> None:
        with when(wanted):
            for name, part, panel in self._panels(number):
                tensors[name].request_panel(part, subtile, panel)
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

    def __init__(self, plan: EpiloguePlan, slots: Scalar, depth: int, arrivals: Scalar, args: TileArgs) -> None:
        super().__init__(plan, slots, depth)
        self._arrivals = arrivals
        self._args = args
        self._parities = Var(0)
        with when(isa.lane_index() < depth):
            barriers.initialize(arrivals + isa.lane_index() * barriers.BARRIER_BYTES, 1)
        ptx("fence.proxy.async.shared::cta;")
        isa.sync_warp()

    def request(self, tensors: Tensors, number: Scalar, subtile: Subtile, wanted: Scalar) -> None:
        panels = self._panels(number)
        barrier = self._arrivals + remainder(number, self.depth) * barriers.BARRIER_BYTES
        with when(wanted):
            barriers.expect(barrier, sum(STRIP * tensors[name].line_bytes for name, _, _ in panels))
            for name, part, panel in panels:
                group = least(subtile.tile.group, Int32(self._args.tensors[name].groups) - 1)
                corner = (tensors[name].first_column(part, subtile), subtile.row, group)
                subtile_box("load", tensors[name].bits).copy(self._args.maps["load", name], corner, panel, barrier)

    def receive(self, tensors: Tensors, number: Scalar) -> Loaded:
        slot = remainder(number, self.depth)
        barriers.wait(self._arrivals + slot * barriers.BARRIER_BYTES, (self._parities.get() >> slot) & 1)
        self._parities.set(self._parities.get() ^ (Int32(1) << slot))
        loaded = self._read(tensors, number)
        ptx("fence.proxy.async.shared::cta;")
        isa.sync_warp()
        return loaded
