"""Blackwell's MMA into tensor memory, over one stage of shared memory. UNVERIFIED: compiled, but never run."""

from cutlass import Float32, Int32

from ....formats.dtypes import BF16, E4M3, E5M2, E8M0, F16, F32, FP4
from ..core.constants import LINE_BYTES
from ..epilogue.fragments import Fragment, from_accumulator
from ..isa import instructions as isa
from ..isa.dsl import Scalar, ptx, registers
from ..operands.descriptors import MMAS_PER_LINE, descriptor, descriptor_step
from .layout import COLUMNS_PER_ATOM, TENSOR_MEMORY_COLUMNS, TILE_ROWS, TileLayout

_KINDS = {F16: ("f16", 0), BF16: ("f16", 1), F32: ("tf32", 2), E4M3: ("f8f6f4", 0), E5M2: ("f8f6f4", 1), FP4: ("", 1)}
# Upper words of descriptors: the distance between groups of eight lines, the version bit, and the swizzle.
_OPERAND_HIGH = (1024 >> 4) | (1 << 14) | (2 << 29)
_SCALES_HIGH = (128 >> 4) | (1 << 14)
# Flags of an instruction descriptor.
_FLOAT32_ACCUMULATOR = 1 << 4
_A_TRANSPOSED = 1 << 15
_B_TRANSPOSED = 1 << 16
_E8M0_SCALES = 1 << 23


def allocate(shared: Scalar) -> None:
    """All of tensor memory, whose address is written to `shared`. A whole warp calls this, and `free`."""
    ptx(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {TENSOR_MEMORY_COLUMNS};", shared)
    ptx("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Scalar) -> None:
    ptx(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {TENSOR_MEMORY_COLUMNS};", address)


def fence(side: str) -> None:
    """Orders tensor memory "before" or "after" a synchronisation of threads."""
    ptx(f"tcgen05.fence::{side}_thread_sync;")


def commit(barrier: Scalar, blocks: int = 1) -> None:
    """Arrives once this thread's MMAs so far are done, on that barrier of each of the cluster's first `blocks`."""
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        ptx(f"{text}.b64 [$0];", barrier)
    else:
        ptx(f"{{ .reg .b16 m; mov.b16 m, {2**blocks - 1}; {text}.multicast::cluster.b64 [$0], m; }}", barrier)


def copy_scales(target: Scalar, shared: Scalar) -> None:
    """One atom, into four columns. It runs in order with the MMAs."""
    text = "{ .reg .b64 d; mov.b64 d, {$1, $2}; tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], d; }"
    ptx(text, target, (shared & 0x3FFFF) >> 4, Int32(_SCALES_HIGH))


def instruction_descriptor(layout: TileLayout, first_scale: int = 0) -> int:
    a = layout.spec.a
    code = _KINDS[a.dtype][1]
    bits = code << 7 | code << 10 | (layout.tile_n >> 3) << 17 | (TILE_ROWS >> 4) << 24
    if not a.depth_major:
        bits |= _A_TRANSPOSED
    if not layout.spec.b.depth_major:
        bits |= _B_TRANSPOSED
    if not a.scales:
        return bits | _FLOAT32_ACCUMULATOR
    if a.scales.dtype == E8M0:
        bits |= _E8M0_SCALES
    return bits | first_scale << 4 | first_scale << 29


def multiply(layout: TileLayout, accumulator: Scalar, stage: Scalar, scales: Scalar, adds: Scalar) -> None:
    """One thread issues a stage's MMAs. `scales` is where `copy_scales` put, for each atom in depth, A's then B's."""
    a = layout.spec.a
    sides = ((a, stage), (layout.spec.b, stage + TILE_ROWS * LINE_BYTES))
    for step in range(MMAS_PER_LINE):
        starts = [descriptor(address, spec) + step * descriptor_step(spec) for spec, address in sides]
        kind = _KINDS[a.dtype][0]
        scale_operands = ""
        scale_places = []
        first_scale = 0
        if a.scales:
            scales_per_step = layout.shape.depth // MMAS_PER_LINE // a.scales.block
            atom, first_scale = divmod(step * scales_per_step, 4)
            kind = f"{'mxf4nvf4' if a.bits == 4 else 'mxf8f6f4'}.block_scale.block{a.scales.block}"
            a_scales = scales + atom * COLUMNS_PER_ATOM * layout.atoms_across
            scale_operands = "[$6], [$7], "
            scale_places = [a_scales, a_scales + COLUMNS_PER_ATOM]
        text = (
            "{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {$1, $3}; mov.b64 b, {$2, $3}; setp.ne.s32 p, $5, 0;"
            f" tcgen05.mma.cta_group::1.kind::{kind} [$0], a, b, $4, {scale_operands}p; }}"
        )
        settings = Int32(_OPERAND_HIGH), Int32(instruction_descriptor(layout, first_scale))
        ptx(text, accumulator, *starts, *settings, True if step else adds, *scale_places)


def load(address: Scalar) -> Fragment:
    """16 lanes by 32 columns, which arrive in the order of an `mma.sync` accumulator."""
    text = f"tcgen05.ld.sync.aligned.16x256b.x4.b32 {registers(0, 16)}, [$16]; tcgen05.wait::ld.sync.aligned;"
    isa.sync_warp()
    return from_accumulator(ptx(text, address, out=(Float32,) * 16))
