"""How tiles pass between a cluster's roles: from the counter to the warps that schedule, and from those to the rest."""

from collections.abc import Iterator

from cutlass import cute

from ..isa import compat
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, ptx, quotient, repeat_while, when
from .arguments import OrderArgs
from .barriers import BARRIER_BYTES, STAGE_CONTROL_BYTES, Stages, arrive, initialize, wait
from .constants import CONTROL_BYTES, MAX_STAGES
from .scheduler import Tile

_RECORDS = 8
_RECORD_BYTES = 32
_CLAIMS = 16
_PRODUCER_BARRIER = 3


class TileQueue:
    """Hands tiles from the warp that schedules to those that work on them. A negative group ends the work.

    An arrival orders only its own thread's accesses, so one lane of each warp both reads a record and frees it.
    """

    bytes = _RECORDS * (_RECORD_BYTES + STAGE_CONTROL_BYTES)

    def __init__(self, address: Scalar, readers: int, publishing_warp: int = 0) -> None:
        self._address = address
        self._readers = readers
        self._publisher = publishing_warp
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

    def publish(self, tile: Tile | None, note: Scalar = 0) -> None:
        """`note` is a word for the readers that take `each_with_note`."""
        fields = [-1] * 8 if tile is None else [*tile, note]
        with when(isa.warp_index() == self._publisher):  # One thread alone would make all that follows divergent.
            self._ring.await_empty()
        with when(isa.thread_index() == self._publisher * isa.WARP):
            isa.store_shared(self._record, fields[:4])
            isa.store_shared(self._record + 16, fields[4:])
            arrive(self._ring.full)
        self._ring.advance()

    def each(self) -> Iterator[Tile]:
        """A reader's run-time loop over the tiles."""
        for words in self._each_record(len(Tile._fields)):
            yield Tile(*words)

    def each_with_note(self) -> Iterator[tuple[Tile, Scalar]]:
        for *words, note in self._each_record(len(Tile._fields) + 1):
            yield Tile(*words), note

    def _each_record(self, length: int) -> Iterator[list[Scalar]]:
        fields = [Var(0) for _ in range(length)]

        def receive() -> Scalar:
            self._ring.await_full(pause="@!p nanosleep.u32 32;")  # This wait can be long, and spinning costs power.
            with when(isa.lane_index() == 0):
                words = isa.load_shared(self._record, count=4) + isa.load_shared(self._record + 16, count=4)
                for field, word in zip(fields, words, strict=False):
                    field.set(word)
                arrive(self._ring.empty)
            return isa.settled(fields[0].get()) >= 0

        for _ in repeat_while(receive):
            yield [isa.settled(field.get()) for field in fields]
            for field in fields:  # Or the other lanes would keep them in registers for ever.
                field.set(0)
            self._ring.advance()


class TileCounter:
    """Numbers a cluster's next piece of work: a fixed stride on, or, if `dynamic`, the first that nobody has claimed.

    Claiming evens out unequal tiles, and keeps neighbouring ones close in time, so that they share operands in L2.
    """

    bytes = _CLAIMS * (BARRIER_BYTES + 4)

    def __init__(self, address: Scalar, cluster: int, warps: range, order: OrderArgs) -> None:
        """All of `warps` schedule, in step."""
        self._address = address
        self._cluster = cluster
        self._threads = len(warps) * isa.WARP
        self._is_first_thread = isa.thread_index() == warps.start * isa.WARP
        self._counter = order.counters + order.counter * 4
        self._dynamic = order.dynamic != 0
        self._leads = self._is_first_thread & ((cute.arch.block_idx()[0] & (cluster - 1)) == 0)
        self._count = Var(0)
        self._claimed = Var(0)

    def initialize(self) -> None:
        with when(isa.lane_index() < _CLAIMS):
            initialize(self._address + isa.lane_index() * BARRIER_BYTES, 1)

    def claim(self) -> None:
        with when(self._dynamic & self._leads):
            self._claimed.set(compat.atomic_increment(self._counter))

    def after(self, work: Scalar) -> Scalar:
        earlier = Var(work)
        slot = self._count.get() & (_CLAIMS - 1)
        with when(self._dynamic):
            barrier = self._address + slot * BARRIER_BYTES
            word = self._address + _CLAIMS * BARRIER_BYTES + slot * 4
            self._share(barrier, word)
            wait(barrier, quotient(self._count.get(), _CLAIMS) & 1)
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
        with when(self._is_first_thread & ~self._leads):
            ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 4;", barrier)


# Every tile takes a stage, so one block's scheduler leads the other's by at most the stages and two tiles.
# The ring of claims is longer than that, and so needs no "empty" barriers.
assert MAX_STAGES + 2 < _CLAIMS
assert TileQueue.bytes + TileCounter.bytes + MAX_STAGES * STAGE_CONTROL_BYTES <= CONTROL_BYTES
