"""The rings in shared memory that join a cluster's roles: operand stages, tile records, and claims on work."""

from collections.abc import Iterator, Mapping

from cutlass import Int32, cute

from . import compat
from . import instructions as isa
from .dsl import Scalar, Var, loop, ptx, quotient, repeat_while, select, when
from .plan import CONTROL_BYTES, MAX_STAGES
from .scheduler import Tile

_RECORDS = 16
_RECORD_BYTES = 32
# Every tile takes a stage, so the producer leads the slower consumer by at most the stages and three tiles.
# The other rings are longer than that, and so need no "empty" barriers.
assert MAX_STAGES + 3 < _RECORDS and _RECORDS * (_RECORD_BYTES + 8 + 12) + MAX_STAGES * 16 <= CONTROL_BYTES


def initialize(barrier: Scalar, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def wait(barrier: Scalar, parity: Scalar, pause: str = "") -> None:
    test = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
    ptx(f"{{ .reg .pred p; W: {test} {pause} @!p bra W; }}", barrier, parity)


def expect(barrier: Scalar, byte_count: int) -> None:
    """A whole warp calls this, for one arrival."""
    arrive = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {byte_count};"
    ptx(f"{{ .reg .pred p; elect.sync _|p, -1; @p {arrive} }}", barrier)


class Records:
    """Hands tiles from the warp that schedules to the consumers. A negative group ends the work."""

    bytes = _RECORDS * (_RECORD_BYTES + 8)

    def __init__(self, address: Scalar, publishing_thread: int = 0) -> None:
        self._address, self._publisher = address, publishing_thread
        self.count = Var(0)

    def initialize(self) -> None:
        with when(isa.lane_index() < _RECORDS):
            initialize(self._barrier(isa.lane_index()), 1)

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
        wait(barrier, quotient(self.count.get(), _RECORDS) & 1, "@!p nanosleep.u32 32;")  # Spinning costs power.
        return isa.shuffle(isa.load_shared(record)[0], 0) >= 0

    def _read(self) -> Tile:
        record, _ = self._slot()
        fields = isa.load_shared(record, count=4) + isa.load_shared(record + 16, count=4)
        return Tile(*(isa.shuffle(field, 0) for field in fields[:7]))

    def _advance(self) -> None:
        self.count.set(self.count.get() + 1)


class Tickets:
    """Numbers a cluster's next piece of work: a fixed stride on, or, if `dynamic`, the first that nobody has claimed.

    Claiming evens out unequal tiles, and keeps neighbouring ones close in time, so that they share operands in L2.
    """

    bytes = _RECORDS * 12

    def __init__(self, address: Scalar, cluster: int, args: Mapping[str, Scalar]) -> None:
        self._address, self._cluster = address, cluster
        self._counter, self._dynamic = args["counter"], args["dynamic"] != 0
        self._leads = (isa.thread_index() == 0) & ((cute.arch.block_idx()[0] & (cluster - 1)) == 0)
        self._count, self._claimed = Var(0), Var(0)

    def initialize(self) -> None:
        with when(isa.lane_index() < _RECORDS):
            initialize(self._address + isa.lane_index() * 8, 1)

    def claim(self) -> None:
        with when(self._dynamic & self._leads):
            self._claimed.set(compat.atomic_increment(self._counter))

    def after(self, work: Scalar) -> Scalar:
        earlier, slot = Var(work), self._count.get() & (_RECORDS - 1)
        with when(self._dynamic):
            barrier, word = self._address + slot * 8, self._address + _RECORDS * 8 + slot * 4
            self._share(barrier, word)
            wait(barrier, quotient(self._count.get(), _RECORDS) & 1)
            earlier.set(isa.shuffle(isa.load_shared(word)[0], 0))
            self._count.set(self._count.get() + 1)
        return earlier.get() + quotient(cute.arch.grid_dim()[0], self._cluster)

    def _share(self, barrier: Scalar, word: Scalar) -> None:
        with when(self._leads):
            isa.store_shared(word, [self._claimed.get()])
            ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)
            for rank in range(1, self._cluster):
                places = f"mapa.shared::cluster.u32 w, $0, {rank}; mapa.shared::cluster.u32 b, $1, {rank};"
                send = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [w], $2, [b];"
                ptx(f"{{ .reg .b32 w, b; {places} {send} }}", word, barrier, self._claimed.get())
        with when((isa.thread_index() == 0) & ~self._leads):
            ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 4;", barrier)


class Stages:
    """One role's position in the ring of operand stages, each of which has a "full" and an "empty" barrier."""

    def __init__(self, address: Scalar, count: int, cluster: int) -> None:
        self._address, self.count, self._cluster = address, count, cluster
        self.index, self._parity = Var(0), Var(0)

    def initialize(self, producers: int, consumers: int) -> None:
        with when(isa.lane_index() < self.count):
            initialize(self._address + isa.lane_index() * 16, producers)
            initialize(self._address + isa.lane_index() * 16 + 8, consumers * self._cluster)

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
        wait(self.empty, self._parity.get() ^ 1)

    def await_full(self) -> None:
        wait(self.full, self._parity.get())

    def expect(self, byte_count: int) -> None:
        expect(self.full, byte_count)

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
