"""Chooses Blackwell's tile and cluster. It follows the caller's hints as far as layouts and the GPU allow."""

from collections.abc import Iterator

from ....formats.dtypes import HALF, byte_size
from ....formats.layouts import ATOM_BLOCKS, ATOM_ROWS, COLUMNS, ROWS, round_up
from ....program.steps import FusedStep, Hints, Operand
from ....runtime.targets import Target
from ..core.order import Order, band
from ..epilogue.plan import EpiloguePlan
from ..operands.copies import OperandPlan, has_usual_atoms
from ..operands.product import Chosen, Product, operands_of
from .kernel import MOST_BLOCKS, BlackwellGemm
from .layout import TILE_ROWS, TileLayout

# A descriptor that declares this many bytes or more may fault over a smaller allocation, by the driver's known issues.
_LEAST_OVERSTATED_BYTES = 128 * 1024


def _takes_scales(step: FusedStep, operand: Operand) -> bool:
    """Tiles must start on the scales' atoms, which ragged groups do not, and no atom may hold padding along K."""
    if step.problem.kind != "dense" or step.pairing == "halves" or step.hints.tile[1] % ATOM_ROWS:
        return False
    if operand.scales is None or not has_usual_atoms(operand) or operand.values.indirect:
        return False
    fills_atoms = step.problem.depth % (ATOM_BLOCKS * operand.scales.layout.block[COLUMNS]) == 0
    return fills_atoms and bool(operand.values.strides[2]) == bool(operand.scales.strides[2])


def _overstates_small_array(step: FusedStep, plan: OperandPlan) -> bool:
    """Descriptors for a ragged depth, and for pointers, declare vast extents."""
    shape = plan.operand.values.shape
    overstates = step.problem.kind == "ragged_depth" or plan.spec.indirect
    return overstates and byte_size(plan.dtype, shape[ROWS] * shape[COLUMNS]) < _LEAST_OVERSTATED_BYTES


def _layouts(product: Product) -> Iterator[TileLayout]:
    """From the most wanted. Widths are rounded up as the operands need."""
    hinted = product.step.hints.tile[1]
    for epilogue in EpiloguePlan.of(product.step).ever_smaller():
        spec = product.spec(epilogue)
        layouts = (TileLayout(spec, round_up(hinted, multiple)) for multiple in (1, 64, 128))
        yield next(layout for layout in layouts if not layout.shape.unsupported_reason(spec.b))
        yield TileLayout(spec, 128)


def _cluster(hints: Hints, target: Target) -> tuple[int, int]:
    """An MMA tile of 256 rows is two blocks of one cluster."""
    down = max(hints.cluster[0], hints.tile[0] // TILE_ROWS)
    across = min(hints.cluster[1], MOST_BLOCKS // down)
    while not target.clusters_at_once(down * across):
        if down > across:
            down //= 2
        else:
            across //= 2
    return down, across


def choose(step: FusedStep, target: Target) -> Chosen | None:
    """None for a product that TMA cannot load, or not safely, and for weights that must be decoded on their way."""
    a, b = operands_of(step)
    product = Product.plain(step, has_tma=True)
    if a.values.dtype in HALF and product.must_decode:
        return None
    if _takes_scales(step, a) and _takes_scales(step, b):
        product = Product(step, OperandPlan.packed(a), OperandPlan.packed(b))
    if a.gather or b.gather or _overstates_small_array(step, product.a) or _overstates_small_array(step, product.b):
        return None
    layout = next(layout for layout in _layouts(product) if layout.memory.stages >= 2)
    kernel = BlackwellGemm(layout, _cluster(step.hints, target))
    return Chosen(kernel, product, Order(band(step.problem, TILE_ROWS), dynamic=False))
