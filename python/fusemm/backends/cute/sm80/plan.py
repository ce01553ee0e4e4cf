"""Chooses the portable mainloop's tile."""

from ....formats.layouts import ceil_div
from ....program.steps import FusedStep, Problem
from ....runtime.targets import Target
from ..core.order import Order, band, row_tiles
from ..epilogue.plan import EpiloguePlan
from ..operands.product import Chosen, Product
from ..spec import Choice
from .config import CONFIGS
from .kernel import PortableGemm

_LOADING_ROWS = 48  # A tile pays for its own rows, and for about this many more in loading B.


def _cost(kernel: PortableGemm, problem: Problem, sm_count: int) -> float:
    rows = problem.rows / problem.groups if problem.kind == "ragged_rows" else problem.rows
    down = row_tiles(problem, rows, kernel.shape.m)
    across = ceil_div(problem.columns, kernel.shape.columns)
    waves = ceil_div(int(down * across * problem.groups), sm_count)
    return waves * (kernel.shape.m + _LOADING_ROWS)


def choose(step: FusedStep, target: Target, wanted: Choice | None) -> Chosen:
    product = Product.plain(step, has_tma=False)
    for epilogue in EpiloguePlan.of(step).ever_smaller():
        kernels = (PortableGemm.within(product.spec(epilogue), config, target.shared_bytes) for config in CONFIGS)
        if fitting := list(filter(None, kernels)):
            break
    wished = [kernel for kernel in fitting if wanted and kernel.config == wanted.config]
    kernel = min(wished or fitting, key=lambda kernel: _cost(kernel, step.problem, target.sm_count))
    usual = Order(band(step.problem, kernel.shape.m), dynamic=False)
    return Chosen(kernel, product, wanted.order if wanted and wished and wanted.order else usual)
