"""Blackwell's MMA into tensor memory, over one stage of shared memory. UNVERIFIED: compiled, but never run."""

from cutlass import Float32, Int32

from ....formats.dtypes import BF16, BITS, E4M3, E5M2, E8M0, F16, F32, FP4
from ..epilogue.fragments import Fragment, from_accumulator
from ..isa import instructions as isa
from ..isa.dsl import Scalar, ptx, registers
from ..plan import LINE_BYTES, GemmPlan
from ..sm90.wgmma import descriptor

ROWS = 128  # Of one MMA: the lanes of tensor memory.
COLUMNS = 512  # Of tensor memory, each 32 bits wide.
STEPS = 4  # MMAs along the depth of a stage.
_KINDS = {F16: ("f16", 0), BF16: ("f16", 1), F32: ("tf32", 2), E4M3: ("f8f6f4", 0), E5M2: ("f8f6f4", 1), FP4: ("", 1)}
# Upper words of descriptors: the distance between groups of eight lines, the version bit, and the swizzle.
_OPERAND_HIGH = (1024 >> 4) | (1 << 14) | (2 << 29)
_SCALES_HIGH = (128 >> 4) | (1 << 14)


def allocate(shared: Scalar) -> None:
    """All of tensor memory, whose address is written to `shared`. A whole warp calls this, and `free`."""
    ptx(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {COLUMNS};", shared)
    ptx("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Scalar) -> None:
    ptx(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {COLUMNS};", address)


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


def instruction_descriptor(plan: GemmPlan, first_scale: int = 0) -> int:
    code = _KINDS[plan.a.dtype][1]
    shape = code << 7 | code << 10 | (plan.config.tile_n >> 3) << 17 | (ROWS >> 4) << 24
    shape |= (not plan.a.depth_major) << 15 | (not plan.b.depth_major) << 16
    if not plan.a.scales:
        return shape | 1 << 4  # A float32 accumulator.
    return shape | (plan.a.scales.dtype == E8M0) << 23 | first_scale << 4 | first_scale << 29


def multiply(plan: GemmPlan, accumulator: Scalar, stage: Scalar, scales: Scalar, adds: Scalar) -> None:
    """One thread issues a stage's MMAs. `scales` is where `copy_scales` put, for each atom in depth, A's then B's."""
    sides = ((plan.a, stage), (plan.b, stage + ROWS * LINE_BYTES))
    depth = plan.tile_depth // STEPS
    for step in range(STEPS):
        starts = [
            descriptor(address, source)
            + (step * (LINE_BYTES // STEPS if source.depth_major else depth * LINE_BYTES) >> 4)
            for source, address in sides
        ]
        kind, operands, places, first_scale = _KINDS[plan.a.dtype][0], "", [], 0
        if plan.a.scales:
            per_step = depth // plan.a.scales.block
            atom, first_scale = divmod(step * per_step, 4)
            kind = f"{'mxf4nvf4' if BITS[plan.a.dtype] == 4 else 'mxf8f6f4'}.block_scale.block{plan.a.scales.block}"
            a_scales = scales + atom * 4 * plan.scale_atoms[0]
            operands, places = "[$6], [$7], ", [a_scales, a_scales + 4]
        text = (
            "{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {$1, $3}; mov.b64 b, {$2, $3}; setp.ne.s32 p, $5, 0;"
            f" tcgen05.mma.cta_group::1.kind::{kind} [$0], a, b, $4, {operands}p; }}"
        )
        settings = Int32(_OPERAND_HIGH), Int32(instruction_descriptor(plan, first_scale))
        ptx(text, accumulator, *starts, *settings, True if step else adds, *places)


def load(address: Scalar) -> Fragment:
    """16 lanes by 32 columns, which arrive in the order of an `mma.sync` accumulator."""
    text = f"tcgen05.ld.sync.aligned.16x256b.x4.b32 {registers(0, 16)}, [$16]; tcgen05.wait::ld.sync.aligned;"
    isa.sync_warp()
    return from_accumulator(ptx(text, address, out=(Float32,) * 16))
