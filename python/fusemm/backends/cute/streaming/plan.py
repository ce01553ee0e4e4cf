"""Decides whether a product streams, and in which config. The thresholds come from sweeps on an H200."""

import math
from dataclasses import replace
from typing import NamedTuple

from ....formats.dtypes import BITS, HALF
from ....formats.layouts import COLUMNS, ROWS, Atoms, GroupTransposed
from ....program.steps import FusedStep
from ....runtime.targets import HOPPER, Target
from ..core.constants import LINE_BYTES, PIECE_BYTES, STEP
from ..core.kernel import blocks_that_fit
from ..core.order import Order, busy_groups, rows_per_group
from ..epilogue.plan import EpiloguePlan
from ..operands.product import Chosen, Product
from ..small.few_choices import MOST_EXPERTS
from ..spec import Choice
from .config import NARROW, NARROW_AND_DEEP, SHORT_LINES, THIN, THINNEST, USUAL, WIDE, Config, Reordering
from .kernel import StreamingGemm
from .multiplying import MMA_TOKENS

_MOST_WARPS = 16  # On an SM, which leaves each thread 128 registers.
_LEAST_ROOMY_BYTES = 160 * 1024  # With less shared memory, only the smallest blocks can share an SM.
# Groups vary about their mean, and one that overflows its tile decodes its weights twice.
_MOST_FILL = 0.68
_MOST_SPLIT = 8
_LEAST_SPLIT_STAGES = 5  # Of each part, in whole lines.
_LONG_ROW_BYTES = 4096

# Loads are in warps for each SM, if every warp takes 32 rows of weights. About 12 run at once.
_WARP_ROWS = 32
_STARVED = 2
_SPLIT_UNTIL = 5
_ONE_WAVE = 12
_MANY_WAVES = 36


class _Work(NamedTuple):
    """What the choice depends on."""

    tile_m: int  # That holds most groups whole.
    load: float
    bits: int  # Of the weights.
    row_bytes: int
    by_words: bool
    scales_each_step: bool
    may_split: bool

    @classmethod
    def of(cls, product: Product, target: Target) -> "_Work":
        step = product.step
        problem = step.problem
        rows = rows_per_group(problem) / (_MOST_FILL if problem.kind == "ragged_rows" else 1)
        tile_m = MMA_TOKENS * 2 ** (math.ceil(rows / MMA_TOKENS) - 1).bit_length()
        weight_rows = step.product_columns * busy_groups(problem)
        bits = BITS[product.b.dtype]
        may_split = not step.batch_invariant and target.mainloop == HOPPER
        load = weight_rows / _WARP_ROWS / target.sm_count
        by_words = _reordering(product, target) is Reordering.BY_WORDS
        scales = product.b.spec.scales
        scales_each_step = scales is not None and scales.varies and scales.block == STEP
        return cls(tile_m, load, bits, problem.depth * bits // 8, by_words, scales_each_step, may_split)

    @property
    def split(self) -> int:
        if not self.may_split or (self.bits == 16 and self.load >= _STARVED):  # More stages then do as well.
            return 1
        split = 1
        most = min(self.row_bytes // (_LEAST_SPLIT_STAGES * LINE_BYTES), _MOST_SPLIT)
        while self.load * split < _SPLIT_UNTIL and 2 * split <= most:
            split *= 2
        return split

    @property
    def beats_wgmma(self) -> bool:
        """Each eight tokens more cost `mma.sync` a quarter more time, and Hopper's own MMAs almost none."""
        if self.tile_m == MMA_TOKENS:  # Where memory alone sets the time, the last few long tiles would leave it idle.
            return self.bits == 4 or self.load < 2 * _ONE_WAVE or self.row_bytes < _LONG_ROW_BYTES
        if self.tile_m == 2 * MMA_TOKENS:
            return not self.may_split if self.load < _STARVED else self.by_words and not self.scales_each_step
        return False


def _reordering(product: Product, target: Target) -> Reordering:
    weights = product.b.spec
    is_free = weights.bits == 4 and not product.step.batch_invariant
    varying = [numbers for numbers in (weights.scales, weights.zero_points) if numbers and numbers.varies]
    # Only a word of an atom brings the numbers of both steps.
    if is_free and all(numbers.in_atoms or numbers.block % (2 * STEP) == 0 for numbers in varying):
        return Reordering.BY_WORDS
    # Older GPUs add eight products at a time, so there even the order within a step shows.
    if is_free or (weights.bits < 16 and target.mainloop == HOPPER):
        return Reordering.IN_STEPS
    return Reordering.NONE


def _config(work: _Work, product: Product) -> Config:
    if work.load * work.split < _STARVED:
        return THINNEST if product.step.pairing == "single" else THIN
    if work.bits == 16:
        return NARROW if work.split > 1 else NARROW_AND_DEEP
    if work.scales_each_step:  # So many scales fill the registers.
        return SHORT_LINES
    if work.by_words and work.load > _MANY_WAVES:
        return WIDE
    if work.split == _MOST_SPLIT or (work.split == 1 and work.load < _ONE_WAVE):
        return NARROW
    return USUAL


def _product(step: FusedStep, target: Target) -> Product | None:
    """As the streaming kernel would read it, if it can."""
    problem = step.problem
    if problem.kind == "ragged_depth" or step.addends or step.reach != problem.columns or problem.groups > MOST_EXPERTS:
        return None
    # FP8 operands that the GPU multiplies as they are would give other bits here.
    plain = Product.plain(step, has_tma=target.mainloop == HOPPER, scales_sums=True)
    if plain.two_planes or plain.a.dtype not in HALF or plain.a.axis != COLUMNS:
        return None
    if plain.a.operand.values.shape[ROWS] < problem.rows and not plain.a.operand.gather:  # The rest read as zeros.
        return None
    product = plain.decoding() or plain
    weights = product.b
    if weights.copied or weights.axis != COLUMNS or weights.spec.indirect or weights.spec.piece_bytes < PIECE_BYTES:
        return None
    scales = [half.operand.scales for half in weights.halves() if half.operand.scales]
    if any(isinstance(view.layout, Atoms) and not view.aligned for view in scales):
        return None
    return product if problem.depth * BITS[weights.dtype] % (8 * PIECE_BYTES) == 0 else None


def _kernel(product: Product, config: Config, target: Target) -> StreamingGemm | None:
    *_, epilogue = EpiloguePlan.of(product.step).ever_smaller()  # It stages no input.
    needs_whole_groups = any(isinstance(access.layout, GroupTransposed) for _, access in epilogue.tensors)
    # A sum along a row would change its bits with the SMs that are left free.
    if epilogue.mixes_rows or epilogue.fp8_sinks or epilogue.formula.sums() or needs_whole_groups:
        return None
    if config.split > 1 and (product.step.batch_invariant or target.mainloop != HOPPER):
        return None
    kernel = StreamingGemm(product.spec(epilogue), config, _reordering(product, target))
    layout = kernel.layout
    if layout.shape.unsupported_reason() or not all(numbers.is_supported for numbers in layout.numbers.values()):
        return None
    by_memory = blocks_that_fit(kernel.shared_bytes, target.shared_bytes)
    return replace(kernel, blocks_per_sm=min(by_memory, _MOST_WARPS // config.warps)) if by_memory else None


def _default(product: Product, target: Target) -> StreamingGemm | None:
    work = _Work.of(product, target)
    if not (work.beats_wgmma if target.mainloop == HOPPER else work.tile_m <= 2 * MMA_TOKENS):
        return None
    first = _config(work, product) if target.shared_bytes >= _LEAST_ROOMY_BYTES else SHORT_LINES
    configs = (replace(config, tile_m=work.tile_m, split=work.split) for config in (first, NARROW))
    return next(filter(None, (_kernel(product, config, target) for config in configs)), None)


def choose(step: FusedStep, target: Target, wanted: Choice | None) -> Chosen | None:
    """None if another kernel should run the step. This one has a block for each tile, and so cannot spare an SM."""
    if target.reserves_sms or (wanted and not isinstance(wanted.config, Config)):
        return None
    product = _product(step, target)
    if product is None:
        return None
    kernel = (wanted and _kernel(product, wanted.config, target)) or _default(product, target)
    return Chosen(kernel, product, Order(band=1, dynamic=False)) if kernel else None
