"""Chooses the portable mainloop's kernel and tile."""

from dataclasses import replace
from typing import NamedTuple

from ....formats.layouts import ceil_div
from ....program.steps import FusedStep
from ....runtime.targets import ARCHITECTURES, Target
from ..core.order import Order, band, busy_groups, row_tiles, rows_per_group
from ..epilogue.plan import EpiloguePlan
from ..operands.copies import rows_sharing_numbers
from ..operands.product import Chosen, Product
from ..spec import Choice
from .config import CONFIGS, Config
from .decoding import DecodingGemm
from .kernel import PortableGemm
from .turned import TurnedGemm

_FIRST_WITH_FP8 = (8, 9)
# Costs are in the time that one row of a tile takes.
_LOADING_ROWS = 48  # What a tile pays for loading B.
_DECODING_ROWS = 48  # What it pays for loading and decoding quantised weights.
_DECODING_SLOWDOWN = 1.15  # Each warp of a decoding tile reads all of its tokens.
_EXPANDING_ROWS = 270  # What a copy of a tile's weights costs.


class Plan(NamedTuple):
    kernel: PortableGemm | DecodingGemm
    product: Product

    def cost(self, sm_count: int) -> float:
        problem = self.product.step.problem
        shape = self.kernel.shape
        across = ceil_div(problem.columns, shape.columns)
        down = row_tiles(problem, rows_per_group(problem), shape.m)
        waves = ceil_div(max(int(down * across * busy_groups(problem)), 1), sm_count)
        if self.kernel.config.decodes:
            return waves * (shape.m * _DECODING_SLOWDOWN + _DECODING_ROWS)
        expanding = _EXPANDING_ROWS * across * problem.groups / sm_count if self.product.b.expands else 0
        return waves * (shape.m + _LOADING_ROWS) + expanding


def _plan(plain: Product, epilogue: EpiloguePlan, config: Config, target: Target) -> Plan | None:
    product = plain.decoding() if config.decodes else plain
    if product is None:
        return None
    spec = product.spec(epilogue)
    kind = TurnedGemm if spec.b.is_turned else DecodingGemm if config.decodes else PortableGemm
    kernel = kind.within(spec, config, target.shared_bytes)
    if isinstance(kernel, TurnedGemm):
        kernel = replace(kernel, block_rows=rows_sharing_numbers(product.b.operand))
    return Plan(kernel, product) if kernel else None


def choose(step: FusedStep, target: Target, wanted: Choice | None) -> Chosen:
    has_fp8_mma = ARCHITECTURES[target.arch].capability >= _FIRST_WITH_FP8
    plain = Product.plain(step, has_tma=False, scales_sums=has_fp8_mma)
    for epilogue in EpiloguePlan.of(step).ever_smaller():
        if fitting := list(filter(None, (_plan(plain, epilogue, config, target) for config in CONFIGS))):
            break
    wished = [plan for plan in fitting if wanted and plan.kernel.config == wanted.config]
    spares_memory = plain.must_decode
    best = min(
        wished or fitting, key=lambda plan: (spares_memory and plan.product.b.copied, plan.cost(target.sm_count))
    )
    usual = Order(band(step.problem, best.kernel.shape.m), dynamic=False)
    return Chosen(best.kernel, best.product, wanted.order if wanted and wished and wanted.order else usual)
