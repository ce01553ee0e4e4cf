"""The rings in shared memory that join a cluster's roles: operand stages, tile records, and claims on work."""

from collections.abc import Callable, Iterator, Mapping

from cutlass import Int32, cute

from ..isa import compat
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, loop, ptx, quotient, repeat_while, select, when
from ..plan import CONTROL_BYTES, MAX_STAGES
from .scheduler import Tile

_RECORDS, _RECORD_BYTES = 8, 32
_TICKETS = 16
_PRODUCER_BARRIER = 3
# Every tile takes a stage, so one block's producer leads the other's by at most the stages and a tile.
# The ring of tickets is longer than that, and so needs no "empty" barriers.
assert MAX_STAGES + 1 < _TICKETS and _RECORDS * (_RECORD_BYTES + 16) + _TICKETS * 12 + MAX_STAGES * 16 <= CONTROL_BYTES


def initialize(barrier: Scalar, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def wait(barrier: Scalar, parity: Scalar, pause: str = "") -> None:
    test = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
    ptx(f"{{ .reg .pred p; W: {test} {pause} @!p bra W; }}", barrier, parity)


def arrive(barrier: Scalar) -> None:
    ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def expect(barrier: Scalar, byte_count: int) -> None:
    """A whole warp calls this, for one arrival."""
    arrive = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {byte_count};"
    ptx(f"{{ .reg .pred p; elect.sync _|p, -1; @p {arrive} }}", barrier)


class Records:
    """Hands tiles from the warp that schedules to the consumers. A negative group ends the work.

    An arrival orders only its own thread's accesses, so one lane of each warp both reads a record and frees it.
    """

    bytes = _RECORDS * (_RECORD_BYTES + 16)

    def __init__(self, address: Scalar, readers: int, publishing_warp: int = 0) -> None:
        self._address, self._readers, self._publisher = address, readers, publishing_warp
        self._ring = Stages(address + _RECORDS * _RECORD_BYTES, _RECORDS, 1)

    def initialize(self) -> None:
        self._ring.initialize(producers=1, consumers=self._readers)

    @property
    def turn(self) -> Scalar:
        """0 and 1 for alternate tiles."""
        return self._ring.index.get() & 1

    @property
    def _record(self) -> Scalar:
        return self._address + self._ring.index.get() * _RECORD_BYTES

    def publish(self, tile: Tile | None) -> None:
        fields = [-1] * 8 if tile is None else [*tile, 0]
        with when(isa.warp_index() == self._publisher):  # One thread alone would make all that follows divergent.
            self._ring.await_empty()
        with when(isa.thread_index() == self._publisher * isa.WARP):
            isa.store_shared(self._record, fields[:4])
            isa.store_shared(self._record + 16, fields[4:])
            arrive(self._ring.full)
        self._ring.advance()

    def each(self) -> Iterator[Tile]:
        """A consumer's run-time loop over the tiles."""
        fields = [Var(0) for _ in Tile._fields]

        def receive() -> Scalar:
            self._ring.await_full(pause="@!p nanosleep.u32 32;")  # This wait can be long, and spinning costs power.
            with when(isa.lane_index() == 0):
                words = isa.load_shared(self._record, count=4) + isa.load_shared(self._record + 16, count=4)
                for field, word in zip(fields, words, strict=False):
                    field.set(word)
                arrive(self._ring.empty)
            return isa.settled(fields[0].get()) >= 0

        for _ in repeat_while(receive):
            yield Tile(*(isa.settled(field.get()) for field in fields))
            for field in fields:  # Or the other lanes would keep them in registers for ever.
                field.set(0)
            self._ring.advance()


class Tickets:
    """Numbers a cluster's next piece of work: a fixed stride on, or, if `dynamic`, the first that nobody has claimed.

    Claiming evens out unequal tiles, and keeps neighbouring ones close in time, so that they share operands in L2.
    """

    bytes = _TICKETS * 12

    def __init__(self, address: Scalar, cluster: int, threads: int, args: Mapping[str, Scalar]) -> None:
        self._address, self._cluster, self._threads = address, cluster, threads
        self._counter, self._dynamic = args["counter"], args["dynamic"] != 0
        self._leads = (isa.thread_index() == 0) & ((cute.arch.block_idx()[0] & (cluster - 1)) == 0)
        self._count, self._claimed = Var(0), Var(0)

    def initialize(self) -> None:
        with when(isa.lane_index() < _TICKETS):
            initialize(self._address + isa.lane_index() * 8, 1)

    def claim(self) -> None:
        with when(self._dynamic & self._leads):
            self._claimed.set(compat.atomic_increment(self._counter))

    def after(self, work: Scalar) -> Scalar:
        earlier, slot = Var(work), self._count.get() & (_TICKETS - 1)
        with when(self._dynamic):
            barrier, word = self._address + slot * 8, self._address + _TICKETS * 8 + slot * 4
            self._share(barrier, word)
            wait(barrier, quotient(self._count.get(), _TICKETS) & 1)
            earlier.set(isa.shuffle(isa.load_shared(word)[0], 0))
            isa.sync_threads(_PRODUCER_BARRIER, self._threads)  # All have read it before the leader writes again.
            self._count.set(self._count.get() + 1)
        return earlier.get() + quotient(cute.arch.grid_dim()[0], self._cluster)

    def _share(self, barrier: Scalar, word: Scalar) -> None:
        with when(self._leads):
            isa.store_shared(word, [self._claimed.get()])
            arrive(barrier)
            for rank in range(1, self._cluster):
                places = f"mapa.shared::cluster.u32 w, $0, {rank}; mapa.shared::cluster.u32 b, $1, {rank};"
                send = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [w], $2, [b];"
                ptx(f"{{ .reg .b32 w, b; {places} {send} }}", word, barrier, self._claimed.get())
        with when((isa.thread_index() == 0) & ~self._leads):
            ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 4;", barrier)


class Stages:
    """One role's position in a ring of stages, each of which has a "full" and an "empty" barrier.

    In a ring that `lends`, every lane frees a borrowed stage for itself. One lane still frees others, counting for 32.
    """

    def __init__(self, address: Scalar, count: int, cluster: int, lends: bool = False) -> None:
        self._address, self.count, self._cluster, self._weight = address, count, cluster, isa.WARP if lends else 1
        self.index, self._parity = Var(0), Var(0)

    def initialize(self, producers: int, consumers: int) -> None:
        with when(isa.lane_index() < self.count):
            initialize(self._address + isa.lane_index() * 16, producers)
            initialize(self._address + isa.lane_index() * 16 + 8, consumers * self._cluster * self._weight)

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

    def await_full(self, pause: str = "") -> None:
        wait(self.full, self._parity.get(), pause)

    def expect(self, byte_count: int) -> None:
        expect(self.full, byte_count)

    def arrive_after_copies(self) -> None:
        ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.full)

    def release(self, index: Scalar, wanted: Scalar = True) -> None:
        """Tells each producer of the cluster, since either may write this stage next."""
        lane = isa.lane_index()
        self._tell(index, lane & (self._cluster - 1), self._weight, (lane < self._cluster) & wanted)

    def release_borrowed(self, index: Scalar, wanted: Scalar) -> None:
        for block in range(self._cluster):
            self._tell(index, block, 1, wanted)

    def _tell(self, index: Scalar, block: Scalar, arrivals: int, live: Scalar) -> None:
        barrier, count = self._address + index * 16 + 8, f", {arrivals}" * (arrivals > 1)
        if self._cluster == 1:
            return ptx(isa.guarded(f"mbarrier.arrive.shared::cta.b64 _, [$0]{count};", 1), barrier, live)
        send = f"mapa.shared::cluster.u32 r, $0, $1; @p mbarrier.arrive.shared::cluster.b64 _, [r]{count};"
        ptx(f"{{ .reg .pred p; .reg .b32 r; setp.ne.s32 p, $2, 0; {send} }}", barrier, block, live)

    def advance(self) -> None:
        index = self.index.get() + 1
        self._parity.set(self._parity.get() ^ Int32(index == self.count))
        self.index.set(select(index == self.count, 0, index))

    def skip(self, stages: Scalar) -> None:
        total = self.index.get() + stages
        laps = quotient(total, self.count)
        self._parity.set(self._parity.get() ^ (laps & 1))
        self.index.set(total - laps * self.count)


class Loan:
    """A stage for the epilogue to store through. The producer hands it over unfilled, once all have read it."""

    def __init__(self, stages: Stages, await_stores: Callable[[Scalar], None]) -> None:
        self._stages, self._await_stores, self._index = stages, await_stores, Var(-1)

    def take(self) -> Scalar:
        self.give_back()
        self._stages.await_full()
        self._index.set(self._stages.index.get())
        self._stages.advance()
        return self._index.get()

    def give_back(self, due: Scalar = True) -> None:
        due = (self._index.get() >= 0) & due
        self._await_stores(due)
        self._stages.release_borrowed(self._index.get(), due)
        self._index.set(select(due, -1, self._index.get()))
