"""A program: the steps of one call over named buffers. It holds sizes and strides, but no data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..formats.dtypes import BITS
from ..formats.layouts import COLUMNS, STRIDED, Layout, Periodic
from ..formula.record import Formula, Pairing, Part

Kind = Literal["dense", "ragged_rows", "ragged_depth"]
Triple = tuple[int, int, int]

_VECTOR_BITS = 128


@dataclass(frozen=True)
class View:
    """A buffer seen as (rows, columns, groups). A stride of 0 repeats it along that axis."""

    buffer: str
    dtype: str
    shape: Triple
    strides: Triple
    layout: Layout = STRIDED
    indirect: bool = False  # The buffer holds one address per group.
    aligned: bool = True  # The first element lies on a 16-byte boundary.

    def transposed(self) -> "View":
        """The same memory, with rows and columns swapped."""
        rows, columns, groups = self.shape
        down, across, between = self.strides
        layout = self.layout.transposed()
        return replace(self, shape=(columns, rows, groups), strides=(across, down, between), layout=layout)

    def vectorizes(self, axis: int) -> bool:
        """Whether every line along `axis` is contiguous and starts on a 16-byte boundary."""
        has_lines = self.layout == STRIDED or (isinstance(self.layout, Periodic) and axis == COLUMNS)
        others = [stride for other, stride in enumerate(self.strides) if other != axis]
        lines_stay_aligned = all(stride >= 0 and stride * BITS[self.dtype] % _VECTOR_BITS == 0 for stride in others)
        return has_lines and self.strides[axis] == 1 and self.aligned and lines_stay_aligned


@dataclass(frozen=True)
class Operand:
    """One side of a product, as (rows or columns, depth, groups).

    An element is `(value - zero point) * scale * tensor scale`. Each part is a view of the operand's own shape, whose
    layout says how many elements share one stored number.
    """

    values: View
    scales: View | None = None
    gather: str | None = None  # Buffer of int32: where each position on the ragged axis is found in `values`.
    zero_points: View | None = None
    zero_point: int = 0  # Of every element, if there are no `zero_points`.
    tensor_scale: View | None = None
    # Up's weights, where gate's and up's are two arrays of one shape. Only for `b`, with the pairing "halves".
    second_half: "Operand | None" = None
    places: str | None = None  # The inverse of `gather`, as `Spread` takes it. A GPU may then copy instead.

    @property
    def parts(self) -> dict[str, View]:
        """The views that it has, by field name. Those of `second_half` are not among them."""
        views = {name: getattr(self, name) for name in ("values", "scales", "zero_points", "tensor_scale")}
        return {name: view for name, view in views.items() if view}

    def transposed(self) -> "Operand":
        """With its depth for rows, as the gradient of a product's other side needs it."""
        assert self.second_half is None, "halves cannot lie along the depth"
        turned: dict[str, Any] = {name: view.transposed() for name, view in self.parts.items()}
        return replace(self, **turned)


class Problem(NamedTuple):
    """The space that a formula runs over. `ends` names the running totals that split the ragged axis."""

    kind: Kind
    rows: int
    columns: int
    groups: int = 1
    depth: int = 0
    ends: str | None = None
    has_start: bool = False  # `ends` has one more entry in front: where the first group starts.
    expected_rows: int | None = None  # If the groups will probably end sooner. It only guides the choice of kernel.

    @property
    def is_empty(self) -> bool:
        """Whether a product over it multiplies nothing."""
        return not (self.rows and self.columns and self.groups and self.depth)

    @property
    def busy_rows(self) -> int:
        """The rows that groups are likely to hold."""
        return self.rows if self.expected_rows is None else min(max(self.expected_rows, 1), self.rows)


class Hints(NamedTuple):
    """`mma_tiler_mn` and `cluster_shape_mn`, which only Blackwell's mainloop follows."""

    tile: tuple[int, int] = (128, 256)
    cluster: tuple[int, int] = (1, 1)


class Addend(NamedTuple):
    """A further product `a @ b.T` of 16-bit operands, which joins the accumulator as more depth."""

    a: Operand
    b: Operand
    side: int | None = None  # Of a wide product, if it adds to only one.


class EarlyScale(NamedTuple):
    """A number for each column, which multiplies one side of a step's own product before any addend joins it."""

    side: int
    tensor: str  # Among the step's views.
    part: Part


@dataclass(frozen=True)
class FusedStep:
    """Evaluates a formula at every element, after the product `a @ b.T` if there is one."""

    problem: Problem
    formula: Formula
    views: Mapping[str, View]
    scalars: Mapping[str, float | None] = field(default_factory=dict)  # None: the argument's value at each call.
    a: Operand | None = None
    b: Operand | None = None
    pairing: Pairing = "single"  # How the rows of `b` pair up.
    tf32: bool = False  # A GPU may keep only 10 bits of float32 operands, rather than 16.
    hints: Hints = field(default_factory=Hints)
    batch_invariant: bool = True  # Otherwise a GPU may split the depth, and so round a row by the size of its batch.
    spares_memory: bool = False  # A GPU should not expand quantised weights into scratch, even if that is faster.
    is_addend: bool = False  # It only stores its product, which the next step that is none adds to its own.
    addends: tuple[Addend, ...] = ()  # Only a GPU lowering makes them, from such steps.
    early_scales: tuple[EarlyScale, ...] = ()  # And these, from the formula.

    @property
    def product_columns(self) -> int:
        """One for each row of `b`: twice the problem's where those pair up."""
        return self.problem.columns * (1 if self.pairing == "single" else 2)

    @property
    def reach(self) -> int:
        """The columns to visit: scale tensors have padding to clear past the problem's last one."""
        reach = self.problem.columns
        for sink in self.formula.sinks:
            if sink.kind == "store":
                width = self.views[sink.tensor].shape[COLUMNS]
                reach = max(reach, width if sink.part.pairing == "single" else width // 2)
        return reach


@dataclass(frozen=True)
class Fill:
    """Sets `count` units of a compact buffer to a repeated 32-bit word.

    With `ends`, the units before the last end may be skipped, so a fill must precede the step that writes them.
    """

    buffer: str
    count: int
    unit_bytes: int
    word: int = 0
    ends: str | None = None
    groups: int = 0


@dataclass(frozen=True)
class BlockMax:
    """`target[i, j, g]` becomes the largest magnitude in block (i, j) of group g of `source`, or NaN if it holds one.

    `target` is float32 and has one element a block. The last blocks may be cut short; an empty one gives zero.
    """

    source: View  # Of plain strides, in bf16, fp16 or float32.
    block: tuple[int, int]
    target: View


@dataclass(frozen=True)
class QuantizeRows:
    """Rounds a matrix to E4M3, with a float32 scale for each row's blocks of `FP8_BLOCK` columns.

    A scale is `max(largest * (1 / 448), 2^-126)`, and a value is `element * (1 / scale)`, all in float32.
    """

    source: View
    values: View  # Its rows start on 16-byte boundaries, and may be written up to the next one.
    scales: View
    source_is_spare: bool = False  # The step before stores it, and nothing else reads it.
    gather: str | None = None  # Buffer of int32: the row of `source` that each row of `values` is made from.


class RouterRule(NamedTuple):
    """How logits become choices. The fields are the arguments of `fusemm.route`."""

    top_k: int
    score: str
    normalize: bool
    groups: int  # 1 if all of them may be chosen from.
    top_groups: int
    scale: float


@dataclass(frozen=True)
class ChooseExperts:
    """Fills `ids` and `weights`, compact buffers of `top_k` for each row of `logits`. NaN counts as the best score."""

    rule: RouterRule
    logits: View
    bias: View | None  # One row.
    ids: str
    weights: str


@dataclass(frozen=True)
class LogitGradient:
    """Takes the gradient of the weights of `ChooseExperts` to `target`, a compact buffer of the logits' dtype."""

    rule: RouterRule
    logits: View
    ids: View
    grad: View
    target: str


@dataclass(frozen=True)
class QuantizeSquares:
    """Rounds a stack of matrices to "fp8_block" as `quantize` does, into one or more targets of its shape.

    A square block is its own transpose, so a target may have either major.
    """

    source: View
    targets: tuple[Operand, ...]


@dataclass(frozen=True)
class ConvertRows:
    """Rounds a quantised operand to E4M3, under one float32 scale for each row. Its tensor scale is left out.

    That scale is the least power of two, from 2^-126 on, that brings the row within 448. So MX values stay exact, but
    for those that fall below E4M3's range. A row that is not finite gets a scale of NaN.
    """

    source: Operand
    values: View  # Its rows start on 16-byte boundaries.
    scales: View  # If it has several for a row, they are all the same.


@dataclass(frozen=True)
class Route:
    """Sorts `tokens * top_k` choices by expert, stably. Those of no expert here go last, past the last end."""

    ids: View
    weights: View
    experts: int
    ends: str
    sources: str  # The token of each sorted row.
    sorted_weights: str
    places: str  # The sorted row of each choice, or -1.


@dataclass(frozen=True)
class Combine:
    """Row i of `target` becomes the sum, in order, of the rows `places[i, :count]` of `source`; -1 adds nothing."""

    source: View
    places: str
    count: int
    target: View


@dataclass(frozen=True)
class Spread:
    """Row i of `source` is copied to the rows `places[i, :count]` of `target`, but for -1. Both are compact."""

    source: View
    places: str
    count: int
    target: View


@dataclass(frozen=True)
class Custom:
    """A user's kernel. `host`, if there is one, takes `arrays`, `scalars` and `others` in the kernel's order."""

    kernel: Any
    arrays: Mapping[str, Any]  # Each one's `ArrayInfo`.
    outputs: tuple[str, ...]
    sizes: dict[str, int]
    scalars: Mapping[str, float | None]
    others: Mapping[str, Any]
    host: Callable[..., None] | None


Quantizing = QuantizeRows | QuantizeSquares | ConvertRows
Routing = ChooseExperts | LogitGradient | Route | Combine | Spread
Step = FusedStep | Fill | BlockMax | Quantizing | Routing | Custom


class Buffer(NamedTuple):
    """An array that a call allocates. `order` lists its axes from outermost to innermost in memory."""

    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        strides = [0] * len(self.shape)
        step = 1
        for axis in reversed(self.order):
            strides[axis] = step
            step *= max(self.shape[axis], 1)
        return tuple(strides)


@dataclass
class Program:
    """The steps of one call in order, and the buffers that they name."""

    steps: list[Step] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # The caller's arrays that it uses, outputs included.
    allocations: dict[str, Buffer] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)  # Allocated or given.
    # Given arrays that a runner may take out of its arguments, so that they can be freed after their last use.
    spent: list[str] = field(default_factory=list)
    idle_sms: int = 0
    batch_invariant: bool = True  # This and the next are for each `FusedStep` that is added.
    spares_memory: bool = False
    positive_scalars: list[str] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)  # What a class's samples pin down, per array.

    def indirect_views(self) -> list[View]:
        """Those whose buffer holds an address for each group."""
        views: list[View] = []
        for step in self.steps:
            if isinstance(step, FusedStep):
                views += step.views.values()
                views += step.b.parts.values() if step.b else ()
            elif isinstance(step, ConvertRows):
                views += step.source.parts.values()
        return [view for view in views if view.indirect]
