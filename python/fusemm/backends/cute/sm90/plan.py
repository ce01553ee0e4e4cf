"""Chooses Hopper's K-loop, config and tile order: a pure function of a step and the GPU."""

import math
from dataclasses import replace
from typing import NamedTuple

from ....formats.dtypes import FP8
from ....formats.layouts import FP8_BLOCK, ROWS
from ....program.steps import FusedStep
from ....runtime.targets import Target
from ..core.order import THINNEST_BAND, Order, band
from ..epilogue.plan import EpiloguePlan
from ..operands.copies import has_usual_atoms, rows_sharing_numbers
from ..operands.product import Chosen, Product
from ..spec import Choice
from . import cost_model
from .config import CONFIGS, NARROW, SHALLOW, Config
from .k_loops.overlapped import Overlapped
from .k_loops.promoting import Promoting
from .k_loops.protocol import KLoop
from .k_loops.register_weights import RegisterWeights
from .k_loops.scaling import Scaling
from .k_loops.staged_scales import suit_tma
from .k_loops.turned_weights import TurnedWeights
from .kernel import HopperGemm

# From which claiming tiles gains more than clearing its counter costs. 200,000 are about 0.1 ms.
_LEAST_UNEVEN_CYCLES = 200_000
_LEAST_EVEN_CYCLES = 1_000_000  # Equal tiles drift apart only slowly, until they no longer share operands in L2.
_LEAST_GATHERED_DEPTH = 1024  # Of a group. With less, a producer that gathers along it has no time to claim.
_WIDEST_NARROW = 3072  # Rows of an operand. Thin bands gain 1 to 3% up to here on an H200, and little at 3,584.


class Plan(NamedTuple):
    k_loop: KLoop
    product: Product
    sm_count: int

    def cycles(self, costs: cost_model.Costs = cost_model.COSTS) -> float:
        return cost_model.cycles(self.k_loop, self.product, self.sm_count, costs)

    @property
    def order(self) -> Order:
        config = self.k_loop.config
        problem = self.product.step.problem
        tile_length = config.tile_m if config.walk == ROWS else config.tile_n
        tiles = THINNEST_BAND if self._is_narrow else band(problem, tile_length, config.walk)
        return Order(tiles, self._claims_tiles)

    @property
    def _is_narrow(self) -> bool:
        """Whether a wave of tiles can span all of a dense product across the walk.

        Most waves would then lie in two of the usual bands, and read the operand of both.
        """
        config = self.k_loop.config
        step = self.product.step
        across = step.product_columns if config.walk == ROWS else step.problem.rows
        return step.problem.kind == "dense" and not config.swapped and across <= _WIDEST_NARROW

    @property
    def _claims_tiles(self) -> bool:
        problem = self.product.step.problem
        gathers_depth = problem.kind == "ragged_depth" and self.k_loop.spec.gathers
        if gathers_depth and problem.depth < _LEAST_GATHERED_DEPTH * problem.groups:
            return False
        return self.cycles() > (_LEAST_EVEN_CYCLES if problem.kind == "dense" else _LEAST_UNEVEN_CYCLES)


def _rows_in_one_block(step: FusedStep, config: Config) -> int:
    """How many of a tile's adjacent weight rows are sure to share a scale."""
    if step.pairing != "halves":
        return math.gcd(FP8_BLOCK, config.tile_n)
    second_start = 0 if step.b and step.b.second_half else step.problem.columns
    return math.gcd(FP8_BLOCK, config.tile_n // 2, second_start)


def _suits(step: FusedStep, config: Config) -> bool:
    """Special configs are kept from other products, so that warming up does not compile them for all."""
    if config in NARROW:
        return step.pairing == "single" and step.problem.columns <= config.tile_n
    return config not in SHALLOW or step.problem.kind == "ragged_depth"


def _plan(plain: Product, epilogue: EpiloguePlan, config: Config, target: Target) -> Plan:
    if not target.clusters_at_once(config.cluster):
        config = replace(config, cluster=1)
    product = plain
    if config.swapped and (decoding := plain.decoding()):
        product = decoding._replace(a=plain.a.beside(decoding.b))
    spec = product.spec(epilogue)
    k_loop: KLoop
    if spec.b.is_turned:
        k_loop = TurnedWeights(spec, config, block_rows=rows_sharing_numbers(product.b.operand))
    elif config.swapped:
        k_loop = RegisterWeights(spec, config, stages_atoms=not product.b.copied and has_usual_atoms(product.b.operand))
    elif spec.a.scales:
        # TMA also brings the scales of rows past a group's end, whose results must then go nowhere.
        by_tma = suit_tma(product.a.operand) and not epilogue.mixes_rows
        k_loop = Scaling(spec, config, _rows_in_one_block(plain.step, config), by_tma)
    elif spec.a.dtype in FP8:
        k_loop = Promoting(spec, config)
    else:
        k_loop = Overlapped(spec, config)
    return Plan(k_loop, product, target.sm_count)


def plans(step: FusedStep, target: Target) -> list[Plan]:
    """Those that can run, from the one that the cost model thinks fastest."""
    plain = Product.plain(step, has_tma=True, scales_sums=True)
    for epilogue in EpiloguePlan.of(step).ever_smaller():
        candidates = (_plan(plain, epilogue, config, target) for config in CONFIGS if _suits(step, config))
        if legal := [plan for plan in candidates if not plan.k_loop.unsupported_reason()]:
            break
    spares_memory = plain.must_decode
    return sorted(legal, key=lambda plan: (spares_memory and plan.product.b.copied, plan.cycles()))


def choose_exactly(step: FusedStep, target: Target, wanted: Choice) -> Chosen | None:
    """None if the step cannot run in that config."""
    if not (isinstance(wanted.config, Config) and _suits(step, wanted.config)):
        return None
    plan = _plan(Product.plain(step, has_tma=True, scales_sums=True), EpiloguePlan.of(step), wanted.config, target)
    if plan.k_loop.unsupported_reason():
        return None
    return Chosen(HopperGemm(plan.k_loop), plan.product, wanted.order or plan.order)


def choose(step: FusedStep, target: Target, wanted: Choice | None) -> Chosen:
    if wanted and (chosen := choose_exactly(step, target, wanted)):
        return chosen
    best = plans(step, target)[0]
    return Chosen(HopperGemm(best.k_loop), best.product, best.order)
