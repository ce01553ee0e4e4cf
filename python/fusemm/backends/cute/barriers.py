"""The two rings in shared memory that join a producer to its consumers: operand stages, and tile records."""

from collections.abc import Iterator

from cutlass import Int32

from . import instructions as isa
from .dsl import Scalar, Var, loop, ptx, quotient, repeat_while, select, when
from .plan import CONTROL_BYTES, MAX_STAGES
from .scheduler import Tile

_RECORDS = 16
_RECORD_BYTES = 32
# Every tile takes a stage, so the producer leads the slower consumer by at most the stages and three tiles.
# The record ring is longer than that, and so needs no "empty" barriers.
assert MAX_STAGES + 3 < _RECORDS and _RECORDS * (_RECORD_BYTES + 8) + MAX_STAGES * 16 <= CONTROL_BYTES


def _initialize(barrier: Scalar, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def _wait(barrier: Scalar, parity: Scalar) -> None:
    ptx("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra W; }", barrier, parity)


class Records:
    """Hands tiles from the warp that schedules to the consumers. A negative group ends the work."""

    bytes = _RECORDS * (_RECORD_BYTES + 8)

    def __init__(self, address: Scalar, publishing_thread: int = 0) -> None:
        self._address, self._publisher = address, publishing_thread
        self.count = Var(0)

    def initialize(self) -> None:
        with when(isa.lane_index() < _RECORDS):
            _initialize(self._barrier(isa.lane_index()), 1)

    def _barrier(self, slot: Scalar) -> Scalar:
        return self._address + _RECORDS * _RECORD_BYTES + slot * 8

    def _slot(self) -> tuple[Scalar, Scalar]:
        slot = self.count.get() & (_RECORDS - 1)
        return self._address + slot * _RECORD_BYTES, self._barrier(slot)

    def publish(self, tile: Tile | None) -> None:
        record, barrier = self._slot()
        fields = [-1] * 8 if tile is None else [*tile, 0]
        with when(isa.thread_index() == self._publisher):
            isa.store_shared(record, fields[:4])
            isa.store_shared(record + 16, fields[4:])
            ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)
        self._advance()

    def each(self) -> Iterator[Tile]:
        """A consumer's run-time loop over the tiles."""
        for _ in repeat_while(self._has_next):
            yield self._read()
            self._advance()

    def _has_next(self) -> Scalar:
        record, barrier = self._slot()
        _wait(barrier, quotient(self.count.get(), _RECORDS) & 1)
        return isa.shuffle(isa.load_shared(record)[0], 0) >= 0

    def _read(self) -> Tile:
        record, _ = self._slot()
        fields = isa.load_shared(record, count=4) + isa.load_shared(record + 16, count=4)
        return Tile(*(isa.shuffle(field, 0) for field in fields[:7]))

    def _advance(self) -> None:
        self.count.set(self.count.get() + 1)


class Stages:
    """One role's position in the ring of operand stages, each of which has a "full" and an "empty" barrier."""

    def __init__(self, address: Scalar, count: int, cluster: int) -> None:
        self._address, self.count, self._cluster = address, count, cluster
        self.index, self._parity = Var(0), Var(0)

    def initialize(self, producers: int, consumers: int) -> None:
        with when(isa.lane_index() < self.count):
            _initialize(self._address + isa.lane_index() * 16, producers)
            _initialize(self._address + isa.lane_index() * 16 + 8, consumers * self._cluster)

    @property
    def full(self) -> Scalar:
        return self._address + self.index.get() * 16

    @property
    def empty(self) -> Scalar:
        return self.full + 8

    def drain(self) -> None:
        """The other blocks' consumers signal our barriers, so a producer must outlive them."""
        for _ in loop(0, self.count):
            self.await_empty()
            self.advance()

    def await_empty(self) -> None:
        _wait(self.empty, self._parity.get() ^ 1)

    def await_full(self) -> None:
        _wait(self.full, self._parity.get())

    def expect(self, byte_count: int) -> None:
        arrive = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {byte_count};"
        ptx(f"{{ .reg .pred p; elect.sync _|p, -1; @p {arrive} }}", self.full)

    def arrive_after_copies(self) -> None:
        ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.full)

    def release(self, index: Scalar, wanted: Scalar = True) -> None:
        """Tells each producer of the cluster, since either may write this stage next."""
        lane = isa.lane_index()
        if self._cluster == 1:
            arrive = "@p mbarrier.arrive.shared::cta.b64 _, [$0];"
        else:
            arrive = "mapa.shared::cluster.u32 r, $0, $1; @p mbarrier.arrive.shared::cluster.b64 _, [r];"
        text = f"{{ .reg .pred p; .reg .b32 r; setp.ne.s32 p, $2, 0; {arrive} }}"
        ptx(text, self._address + index * 16 + 8, lane & 1, (lane < self._cluster) & wanted)

    def advance(self) -> None:
        index = self.index.get() + 1
        self._parity.set(self._parity.get() ^ Int32(index == self.count))
        self.index.set(select(index == self.count, 0, index))

    def skip(self, stages: Scalar) -> None:
        total = self.index.get() + stages
        laps = quotient(total, self.count)
        self._parity.set(self._parity.get() ^ (laps & 1))
        self.index.set(total - laps * self.count)
