"""PTX instructions that the mainloops share. Global addresses are Int64, shared ones Int32."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from . import compat
from .dsl import Scalar, as_bits, as_float, ptx, registers, select, when

WARP = 32
BASELINE = ContextVar("baseline", default=False)  # While tracing: use only what SM80 has.
_FIRST_REGISTERS = 168
_ACCESS = {8: "u8", 16: "u16", 32: "b32"}


def thread_index() -> Scalar:
    return cute.arch.thread_idx()[0]


def lane_index() -> Scalar:
    return thread_index() & (WARP - 1)


def warp_index() -> Scalar:
    return settled(thread_index() >> 5)


def settled(value: Scalar) -> Scalar:
    """Through a shuffle: the compiler then knows that the warp agrees, and cannot work it out again inside a loop."""
    return shuffle(value, 0)


def shuffle(value: Scalar, lane: Scalar, mode: str = "idx") -> Scalar:
    """`value` from another lane: `lane` itself (idx), that many below (up), or at that xor distance (bfly)."""
    if isinstance(value, Float32):
        return as_float(shuffle(as_bits(value), lane, mode))
    if isinstance(value, Int64):
        low, high = (Int64(shuffle(Int32(value >> shift), lane, mode)) for shift in (0, 32))
        return (high << 32) | (low & 0xFFFFFFFF)
    return ptx(f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, -1;", value, lane, out=Int32)


def scan(value: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """Each lane's value combined with those of all lower lanes."""
    for distance in (1, 2, 4, 8, 16):
        value = select(lane_index() >= distance, combine(value, shuffle(value, distance, "up")), value)
    return value


def warp_reduce(operation: str, value: Scalar) -> Scalar:
    """The "add", "min" or "max" of all lanes' signed integers."""
    return ptx(f"redux.sync.{operation}.s32 $0, $1, -1;", value, out=Int32)


def ballot(condition: Scalar) -> Scalar:
    return ptx("{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }", condition, out=Int32)


def lanes_with_same(value: Scalar) -> Scalar:
    """As a mask, which includes this lane."""
    return ptx("match.any.sync.b32 $0, $1, -1;", value, out=Int32)


def count_bits(word: Scalar) -> Scalar:
    return ptx("popc.b32 $0, $1;", word, out=Int32, pure=True)


def elected() -> Scalar:
    """True in one lane, the same one each time."""
    return ptx("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", out=Int32) != 0


def sync_warp() -> None:
    ptx("bar.warp.sync -1;")


def sync_threads(barrier: Scalar, threads: int, live: Scalar = True) -> None:
    ptx(guarded(f"bar.sync $0, {threads};", 1), barrier, live)


def sync_warpgroup(warp: Scalar) -> None:
    """The four consumer warps that include this one, on barrier 1 or 2."""
    sync_threads(1 + (warp >> 2), 4 * WARP)


def sync_cluster(blocks: int) -> None:
    ptx("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" if blocks > 1 else "bar.sync 0;")


def publish_barriers(blocks: int) -> None:
    """Lighter than `sync_cluster`: of other blocks' writes it orders only what `fence.mbarrier_init` released."""
    ptx("bar.sync 0;")
    if blocks > 1:
        ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")


def publish_shared(blocks: int) -> None:
    """Lighter than `sync_cluster` too: it orders only the writes to each block's own shared memory."""
    if blocks == 1:
        return ptx("bar.sync 0;")
    ptx("fence.release.sync_restrict::shared::cta.cluster;")
    ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
    ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


def set_registers(count: int) -> None:
    """For a whole warpgroup of a block of three."""
    ptx(f"setmaxnreg.{'inc' if count > _FIRST_REGISTERS else 'dec'}.sync.aligned.u32 {count};")


def arrive_threads(barrier: Scalar, threads: int, live: Scalar = True) -> None:
    ptx(guarded(f"bar.arrive $0, {threads};", 1), barrier, live)


def guarded(instruction: str, condition_operand: int) -> str:
    return f"{{ .reg .pred p; setp.ne.s32 p, ${condition_operand}, 0; @p {instruction} }}"


def by_one_lane(instruction: str) -> str:
    return f"{{ .reg .pred p; elect.sync _|p, -1; @p {instruction} }}"


def _load(operation: str, address: Scalar, bits: int, live: Scalar, otherwise: Scalar) -> Scalar:
    if bits == 64:
        return ptx(f"{operation}.b64 $0, [$1];", address, out=Int64)
    return ptx(guarded(f"{operation}.{_ACCESS[bits]} $0, [$1];", 2), address, live, update=[Int32(otherwise)])[0]


def load(address: Scalar, bits: int = 32, live: Scalar = True, otherwise: Scalar = 0) -> Scalar:
    """Zero-extended bits from global memory. Nothing is read unless `live`."""
    return _load("ld.global", address, bits, live, otherwise)


def peek(address: Scalar, bits: int = 32, live: Scalar = True) -> Scalar:
    """Like `load`, for memory that an earlier kernel may still be writing. It leaves nothing stale in L1."""
    return _load("ld.relaxed.gpu.global", address, bits, live, otherwise=0)


def load_pointer(table: Scalar, index: Scalar) -> Scalar:
    return load(table + Int64(index) * 8, 64)


def store(address: Scalar, value: Scalar, bits: int = 32, live: Scalar = True) -> None:
    ptx(guarded(f"st.global.{_ACCESS[bits]} [$0], $1;", 2), address, value, live)


def prefetch(address: Scalar, live: Scalar) -> None:
    ptx(guarded("prefetch.global.L1 [$0];", 1), address, live)


def prefetch_to_l2(address: Scalar, live: Scalar) -> None:
    ptx(guarded("prefetch.global.L2 [$0];", 1), address, live)


def prefetch_span(address: Scalar, size: Scalar) -> None:
    """Whole pieces of 16 bytes, into L2."""
    ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", address, size)


def load_vector(address: Scalar, live: Scalar = True, count: int = 4) -> list[Scalar]:
    text = guarded(f"ld.global.v{count}.b32 {registers(0, count)}, [${count}];", count + 1)
    return ptx(text, address, live, update=[Int32(0)] * count)


def store_vector(address: Scalar, words: Sequence[Scalar], live: Scalar = True) -> None:
    count = len(words)
    ptx(guarded(f"st.global.v{count}.b32 [$0], {registers(1, count)};", count + 1), address, *words, live)


def raise_maximum(address: Scalar, magnitude: Scalar) -> None:
    """Folds a warp's float32 magnitudes into memory. As signed integers they order above every negative float."""
    largest = warp_reduce("max", as_bits(magnitude))
    with when(lane_index() == 0):
        compat.atomic_max(address, largest)


def in_block(address: Scalar, rank: Scalar) -> Scalar:
    """The same place in the shared memory of another block of the cluster."""
    return ptx("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, out=Int32, pure=True)


def load_shared(address: Scalar, bits: int = 32, count: int = 1, remote: bool = False) -> list[Scalar]:
    """A `remote` address comes from `in_block`."""
    space = "shared::cluster" if remote else "shared"
    vector = f".v{count}" if count > 1 else ""
    text = f"ld.{space}{vector}.{_ACCESS[bits]} {registers(0, count)}, [${count}];"
    return ptx(text, address, out=(Int32,) * count)


def store_shared(address: Scalar, values: Sequence[Scalar], bits: int = 32, live: Scalar = True) -> None:
    vector = f".v{len(values)}" if len(values) > 1 else ""
    text = f"st.shared{vector}.{_ACCESS[bits]} [$0], {registers(1, len(values))};"
    if live is True:
        return ptx(text, address, *values)
    ptx(guarded(text, len(values) + 1), address, *values, live)


def load_matrices(address: Scalar, transposed: bool = False) -> list[Scalar]:
    modifier = ".trans" if transposed else ""
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {registers(0, 4)}, [$4];"
    return ptx(text, address, out=(Int32,) * 4)


def store_matrices(address: Scalar, words: Sequence[Scalar]) -> None:
    ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {registers(1, 4)};", address, *words)


def copy_async(shared: Scalar, source: Scalar, live: Scalar = True) -> None:
    """Starts a 16-byte copy to shared memory; of zeros, without a read, unless `live`."""
    ptx("cp.async.cg.shared.global [$0], [$1], 16, $2;", shared, source, Int32(live) * 16)


def copy_async_if(wanted: Scalar, shared: Scalar, source: Scalar, live: Scalar) -> None:
    """The same, but nothing at all is written unless it is `wanted`."""
    ptx(guarded("cp.async.cg.shared.global [$0], [$1], 16, $2;", 3), shared, source, Int32(live) * 16, wanted)


def copy_word_async(shared: Scalar, source: Scalar, size: int, live_bytes: Scalar) -> None:
    """The same for 4 or 8 bytes, of which all but the first `live_bytes` are zeros."""
    ptx(f"cp.async.ca.shared.global [$0], [$1], {size}, $2;", shared, source, live_bytes)


def copy_span(shared: Scalar, source: Scalar, size: Scalar, barrier: Scalar) -> None:
    """A whole warp calls this. TMA then brings whole pieces of 16 bytes, which the barrier counts."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx(by_one_lane(text), shared, source, size, barrier)


def commit_copies() -> None:
    ptx("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    ptx(f"cp.async.wait_group {pending};")


def swizzled(offset: Any, row_bytes: int) -> Any:
    """The hardware's shared-memory swizzle for rows of 16 to 128 bytes."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))


def admit_next(wanted: Scalar = True) -> None:
    """Once all our blocks have said so or ended, the next kernel's may take any free room, and wait there."""
    if BASELINE.get() or wanted is False:
        return
    if wanted is True:
        return ptx("griddepcontrol.launch_dependents;")
    ptx(guarded("griddepcontrol.launch_dependents;", 0), Int32(wanted))


def await_earlier_kernels(admits_next: Scalar = True) -> None:
    """Our launches overlap the end of the previous kernel, so this precedes every access to global memory."""
    admit_next(admits_next)
    if not BASELINE.get():
        ptx("griddepcontrol.wait;")
