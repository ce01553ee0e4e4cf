"""Kernels' arguments, as dataclasses.

Lowering fills them with buffers' names and with sizes. `flatten` lists those for the launch, and while the kernel is
traced, `rebuild` fills the same dataclasses with run-time values. A field that is None is no argument at all.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Integral
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from ....formats.dtypes import BITS
from ....formats.layouts import ATOM_BYTES, ROWS, Atoms
from ....program.steps import View

Address = Any  # A buffer's name while lowering, and an Int64 while tracing.
Size = Any  # An int while lowering, and an Int64 while tracing. Strides count elements.


class Float(NamedTuple):
    """While lowering, a float32 argument. Without a value it is taken from each call's arguments."""

    value: float | None


@dataclass(frozen=True)
class ProblemArgs:
    rows: Size
    columns: Size
    reach: Size  # The columns to visit, padding included.
    groups: Size
    depth: Size
    has_start: Size
    ends: Address = None


@dataclass(frozen=True)
class StackArgs:
    """Matrices of plain strides."""

    address: Address
    rows: Size
    columns: Size
    groups: Size
    row_stride: Size
    column_stride: Size
    group_stride: Size

    @classmethod
    def of(cls, view: View) -> "StackArgs":
        return cls(view.buffer, *view.shape, *view.strides)

    def offset(self, row: Size, column: Size, group: Size) -> Size:
        return row * self.row_stride + column * self.column_stride + group * self.group_stride

    def place(self, row: Size, column: Size, group: Size, dtype: str) -> Address:
        return self.address + self.offset(row, column, group) * (BITS[dtype] // 8)


@dataclass(frozen=True)
class BlockArgs:
    """An operand's scales or zero points. The strides are those of their layout."""

    address: Address
    row_stride: Size
    group_stride: Size
    column_stride: Size = None  # Atoms lie side by side, and need none unless they are seen transposed.

    @classmethod
    def of(cls, view: View | None) -> "BlockArgs | None":
        if view is None:
            return None
        down, across, between = view.strides
        side_by_side = isinstance(view.layout, Atoms) and view.layout.block[ROWS] == 1
        return cls(view.buffer, down, between, None if side_by_side else across)

    @property
    def strides(self) -> tuple[Size, Size, Size]:
        return self.row_stride, ATOM_BYTES if self.column_stride is None else self.column_stride, self.group_stride


@dataclass(frozen=True, kw_only=True)
class OperandArgs:
    scales: BlockArgs | None = None
    address: Address
    low_plane: Address = None
    gather: Address = None
    rows: Size
    line_stride: Size  # Along the axis that is not contiguous.
    groups: Size
    group_stride: Size
    zero_points: BlockArgs | None = None
    second_half: "OperandArgs | None" = None


@dataclass(frozen=True)
class AddendArgs:
    a: OperandArgs
    b: OperandArgs
    depth: Size

    @property
    def operands(self) -> tuple[OperandArgs, OperandArgs]:
        return self.a, self.b


@dataclass(frozen=True)
class OrderArgs:
    """How tiles are dealt. Only a mainloop that can use one of the optional fields is given it."""

    band: Size
    admits_next: Size = None  # Whether the next kernel may start while this one runs.
    dynamic: Size = None  # Whether tiles are claimed from a counter.
    counters: Address = None
    counter: Size = None  # Which word of those is this launch's.


@dataclass(frozen=True)
class TensorArgs:
    """One that the epilogue reads or writes."""

    address: Address
    row_stride: Size
    column_stride: Size
    group_stride: Size
    width: Size
    groups: Size


@dataclass(frozen=True, kw_only=True)
class TileArgs:
    """Of every kernel that runs a formula over tiles."""

    problem: ProblemArgs
    a: OperandArgs | None = None
    b: OperandArgs | None = None
    addends: Mapping[str, AddendArgs] = field(default_factory=dict)  # By their number.
    order: OrderArgs
    blocks: Size
    tensors: Mapping[str, TensorArgs]
    scalar: Mapping[str, Any]  # A `Float` for each of the formula's scalars.
    maps: Mapping[Hashable, Any] = field(default_factory=dict)  # TMA descriptors, which the kernel's host code makes.

    @property
    def operands(self) -> tuple[OperandArgs, OperandArgs]:
        assert self.a and self.b
        return self.a, self.b


def flatten(args: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each argument under its dotted name, in the order of the fields."""
    members = args if isinstance(args, Mapping) else vars(args)
    for name, value in members.items():
        if isinstance(value, str | Integral | Float):
            yield prefix + name, value
        elif value is not None:
            yield from flatten(value, f"{prefix}{name}.")


def rebuild(kind: Any, values: Mapping[str, Any]) -> Any:
    """Arguments of the type `kind`, from values by dotted name."""
    if get_origin(kind) is Mapping:
        names = dict.fromkeys(name.partition(".")[0] for name in values)
        return {name: _member(get_args(kind)[1], name, values) for name in names}
    hints = get_type_hints(kind)
    return kind(**{member.name: _member(hints[member.name], member.name, values) for member in fields(kind)})


def _member(kind: Any, name: str, values: Mapping[str, Any]) -> Any:
    if name in values:
        return values[name]
    inner = {key.removeprefix(f"{name}."): value for key, value in values.items() if key.startswith(f"{name}.")}
    if get_origin(kind) is Mapping:
        return rebuild(kind, inner)
    if not inner:
        return None
    (present,) = filter(is_dataclass, get_args(kind) or [kind])
    return rebuild(present, inner)
