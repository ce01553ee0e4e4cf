"""One call's arguments, as a fusion's definition reads them. Every check names the argument at fault."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from ..formats.dtypes import FP4, I64, U8, byte_size, dtype_name
from ..formats.layouts import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    ATOM_SHAPE,
    ATOM_VIEW,
    ATOM_VIEW_INVERSE,
    COLUMNS,
    ROWS,
    Atoms,
    atom_counts,
    round_up,
)
from ..tensor_adapter.protocol import ArrayInfo, row_major_strides
from .steps import Buffer, Fill, Hints, Program, Triple, View

GROUPS = 2  # A view's axis after ROWS and COLUMNS.
MAX_EXTENT = 2**30  # Kernels count along an axis in 32 bits, and need room to round up.
UNUSED_STRIDE = 256  # For an axis of one element: aligned, so that it changes no choice of kernel.
_POINTER_BYTES = 8

Sizes = tuple[int | None, int | None, int | None]  # (rows, columns, groups). None stands for any extent.


class RuntimeFloat:
    """Stands for a float argument, whose value may differ from call to call of one program."""

    def __repr__(self) -> str:
        return "a float"


RUNTIME_FLOAT = RuntimeFloat()


class Call:
    """Collects the program as the definition reads inputs and declares outputs.

    Args:
        arguments: By name, with an `ArrayInfo` for each array and `RUNTIME_FLOAT` for each float.
        framework: The name of the arrays' library.
        allocating: Whether the call makes the outputs that were not given.
        functional: Whether arrays are immutable and row-major, as JAX's are.
        label: Turns an argument's name into the one that the user knows it by.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        framework: str,
        *,
        allocating: bool,
        functional: bool = False,
        label: Callable[[str], str] = str,
    ) -> None:
        self._arguments = dict(arguments)
        self._label = label
        self.framework = framework
        self.allocating = allocating
        self.functional = functional
        self.program = Program()
        self.hints = Hints()
        # How stacks of matrices are spelled. See `set_spelling`.
        self.rank = 3
        self.groups_first = functional

    def fail(self, name: str, problem: str, kind: type[Exception] = ValueError) -> NoReturn:
        """Refuses the call because of this argument."""
        raise kind(f"{self._label(name)} {problem}")

    # Arguments of any kind.

    def has(self, name: str) -> bool:
        """Whether the argument was given, and is not None."""
        return self._arguments.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        """The argument, unchecked."""
        return self._arguments[name] if self.has(name) else default

    def choice(self, name: str, options: Sequence[Any], default: Any = None) -> Any:
        """An argument that must be one of `options`."""
        value = self.get(name, default)
        if value not in options:
            self.fail(name, f"must be one of {', '.join(map(repr, options))}; got {value!r}")
        return value

    def flag(self, name: str) -> bool:
        """A boolean, which is False by default."""
        return bool(self.choice(name, (False, True), False))

    def integer(self, name: str) -> int:
        """A positive integer."""
        value = self.get(name)
        if not hasattr(value, "__index__") or value < 1:
            self.fail(name, f"must be a positive integer, got {value!r}")
        return int(value)

    def dtype(self, name: str, allowed: Sequence[str], default: str) -> str:
        """The name of a dtype argument. uint8 means packed FP4, unless it is allowed itself."""
        found = dtype_name(self.get(name, default))
        if found == U8 and U8 not in allowed:
            found = FP4
        if found is None or found not in allowed:
            self.fail(name, f"must be one of {', '.join(allowed)}; got {self.get(name)!r}")
        return found

    def forbid(self, names: Sequence[str], reason: str) -> None:
        """Refuses arguments that would otherwise be ignored."""
        for name in names:
            if self.has(name):
                self.fail(name, f"must be None {reason}")

    # Arrays that the call reads.

    def array(self, name: str, dtypes: Sequence[str] | None = None) -> ArrayInfo:
        """Describes a required array, without recording any use of it."""
        info = self.get(name)
        if info is None:
            self.fail(name, "is required")
        if not isinstance(info, ArrayInfo):
            self.fail(name, f"must be an array. Unsupported tensor framework 'unknown' ({type(info).__name__})")
        if dtypes is not None and info.dtype not in dtypes:
            self.fail(name, f"dtype mismatch: must be {' or '.join(dtypes)}, got {info.dtype}")
        return info

    def use(self, name: str, *traits: Any) -> None:
        """Records that the program touches this array, and what a class's later calls must keep about it."""
        if name not in self.program.allocations and name not in self.program.traits:
            self.program.given.append(name)
            self.program.traits[name] = (self.array(name).dtype, *traits)

    def set_spelling(self, first: str) -> None:
        """Lets the first matrix decide how many axes the results have, and whether groups are an array's first axis."""
        self.rank = len(self.array(first).shape)
        self.groups_first = self.functional or self.rank == 2

    def matrix(
        self,
        name: str,
        dtypes: Sequence[str],
        shape: Sizes = (None, None, None),
        *,
        transposed: bool = False,
        nibbles: bool = False,
    ) -> View:
        """A batch of matrices with one contiguous axis.

        With `transposed`, the array has columns before rows. With `nibbles`, the shape of an FP4 array counts its
        elements and not its bytes.
        """
        info = self.array(name, [*dtypes, U8] if FP4 in dtypes else dtypes)
        dtype = FP4 if info.dtype == U8 and U8 not in dtypes else info.dtype
        axes = self._matrix_axes(name, shape[GROUPS], transposed)
        sizes = [(*info.shape, 1)[axis] for axis in axes]
        strides = [(*info.strides, 1)[axis] for axis in axes]
        contiguous = _contiguous_axes(sizes, strides)
        if dtype == FP4 and not nibbles:
            sizes[COLUMNS] *= 2
            strides[ROWS] *= 2
            strides[GROUPS] *= 2

        if not _matches(sizes, shape):
            shown_axes = len(info.shape) if shape[GROUPS] == 1 else 3
            expected = _spelled([shape[axes.index(axis)] for axis in range(shown_axes)])
            unit = " FP4 elements" if dtype == FP4 else ""
            self.fail(name, f"shape mismatch: expected {expected}{unit}, got {info.shape}")
        if not contiguous or min(strides) < 0 or (dtype == FP4 and COLUMNS not in contiguous):
            wanted_axis = "its packed axis" if dtype == FP4 else "one axis of each matrix"
            self.fail(name, f"stride mismatch: {wanted_axis} must be contiguous, got strides {info.strides}")
        if max(sizes) >= MAX_EXTENT:
            self.fail(name, f"shape mismatch: no axis may reach 2^30, got {info.shape}")
        if not info.aligned and all(sizes):
            self.fail(name, "must start on a 16-byte aligned address")

        # An axis of one element may have any stride, which must not change the kernel.
        inner = contiguous[0]
        outer = ROWS if inner == COLUMNS else COLUMNS
        strides[inner] = 1
        if sizes[outer] <= 1:
            strides[outer] = UNUSED_STRIDE
        if sizes[GROUPS] <= 1:
            strides[GROUPS] = 0
        self.use(name, f"contiguous along {'rows' if inner == ROWS else 'columns'}")
        return View(name, dtype, _triple(sizes), _triple(strides))

    def _matrix_axes(self, name: str, groups: int | None, transposed: bool) -> Triple:
        """Which of the array's axes hold the rows, the columns and the groups. A missing third counts as 1."""
        shape = self.array(name).shape
        if len(shape) not in (2, 3):
            self.fail(name, f"shape mismatch: must have 2 or 3 axes, got {shape}")
        # Even where groups come first, a single matrix may be spelled (rows, columns, 1).
        if len(shape) == 3 and self.groups_first and (shape[2] != 1 or groups not in (None, 1)):
            return (2, 1, 0) if transposed else (1, 2, 0)
        return (1, 0, 2) if transposed else (0, 1, 2)

    def vector(self, name: str, dtypes: Sequence[str], *axes: tuple[int, int]) -> View:
        """Values along the given (axis, size) pairs, in that order. Axes of one element may be added or left out."""
        info = self.array(name, dtypes)
        wanted = tuple(size for _, size in axes)
        if [size for size in info.shape if size != 1] != [size for size in wanted if size != 1]:
            self.fail(name, f"shape mismatch: expected {wanted or (1,)}, got {info.shape}")
        given_strides = [stride for size, stride in zip(info.shape, info.strides, strict=True) if size != 1]
        sizes = [1, 1, 1]
        strides = [0, 0, 0]
        for axis, size in axes:
            sizes[axis] = size
            if size != 1:
                strides[axis] = given_strides.pop(0)
            elif axis != GROUPS:
                strides[axis] = 1  # A stride of 0 would make it another kernel than a longer vector's.
        self.use(name)
        return View(name, info.dtype, _triple(sizes), _triple(strides), aligned=False)

    def compact(self, name: str, dtypes: Sequence[str], shape: Sequence[int] | None = None) -> ArrayInfo:
        """A contiguous array, which the definition lays out as it likes."""
        info = self.array(name, dtypes)
        if shape is not None and info.shape != tuple(shape):
            self.fail(name, f"shape mismatch: expected {tuple(shape)}, got {info.shape}")
        if not _has_strides(info, row_major_strides(info.shape)):
            self.fail(name, f"stride mismatch: must be contiguous, got strides {info.strides}")
        self.use(name)
        return info

    def pointers(self, name: str, count: int) -> None:
        """A vector of addresses. Outside torch it may be their bytes, since JAX has no int64 by default."""
        info = self.array(name)
        allows_bytes = self.framework != "torch"
        packed = allows_bytes and info.dtype == U8
        if len(info.shape) != 1:
            self.fail(name, f"must be 1-D, got shape {info.shape}")
        if info.dtype != I64 and not packed:
            self.fail(name, f"must be {'int64 or packed uint8' if allows_bytes else 'int64'}, got {info.dtype}")
        length = info.shape[0]
        if packed and length % _POINTER_BYTES:
            self.fail(name, f"packed uint8 length must be a multiple of 8, got {length}")
        found = length // _POINTER_BYTES if packed else length
        if found != count:
            self.fail(name, f"length mismatch: expected {count} pointers, got {found}")
        if not _has_strides(info, (1,)) or (packed and not info.aligned):
            self.fail(name, f"must be contiguous and aligned, got stride {info.strides[0]}")
        self.use(name)
        self.program.traits[name] = (I64,)

    def scales(self, name: str, dtypes: Sequence[str], read_as: str, shape: Triple, block: int) -> View:
        """The scale factors of a (rows, depth, groups) operand, as the atom view or the contiguous form."""
        info = self.array(name, dtypes)
        stored = _scale_shape(shape, block)
        stored_strides = row_major_strides(stored)
        view = _as_atom_view(stored)
        view_strides = _as_atom_view(stored_strides)
        if info.shape not in (stored, view):
            self.fail(name, f"shape mismatch: expected the atom view {view} or contiguous {stored}, got {info.shape}")
        if not _has_strides(info, view_strides if info.shape == view else stored_strides):
            self.fail(
                name,
                f"stride mismatch: expected the atom view {view} with strides {view_strides}, "
                f"or contiguous {stored}; got strides {info.strides}",
            )
        self.use(name)
        return replace(scale_view(name, read_as, shape, block), aligned=info.aligned)

    # Arrays that the call writes.

    def temporary(
        self, name: str, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None, fill: float | None = None
    ) -> None:
        """Makes an array. `order` lists its axes outermost first. `fill` is 0, or any number for a float32 array."""
        if order is None or self.functional:
            order = range(len(shape))
        buffer = Buffer(dtype, tuple(shape), tuple(order))
        self.program.allocations[name] = buffer
        self._arguments[name] = ArrayInfo(dtype, buffer.shape, buffer.strides, None)
        if fill is not None:
            (word,) = struct.unpack("I", struct.pack("f", fill))
            size = byte_size(U8 if dtype == FP4 else dtype, math.prod(shape))  # The shape of packed FP4 counts bytes.
            self.program.steps.append(Fill(name, count=size, unit_bytes=1, word=word))

    def allocate(
        self, name: str, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None, fill: float | None = None
    ) -> None:
        """Makes an output, unless it was given or this call makes none."""
        if self.allocating and not self.has(name):
            self.temporary(name, dtype, shape, order, fill)

    def allocate_matrix(
        self, name: str, dtype: str, shape: Triple, major: str = "n", fill: float | None = None
    ) -> None:
        """Makes an output of (rows, columns, groups) in the call's spelling. `major` names its contiguous axis."""
        rows, columns, groups = shape
        if dtype == FP4:
            if columns % 2 or major != "n":
                self.fail(name, f"in FP4 must be N-major and of even width, got major {major!r} and width {columns}")
            columns //= 2
        order = (ROWS, COLUMNS) if major == "n" else (COLUMNS, ROWS)
        if self.rank == 2:
            self.allocate(name, dtype, (rows, columns), order, fill)
        elif self.groups_first and groups != 1:
            self.allocate(name, dtype, (groups, rows, columns), None, fill)
        else:
            self.allocate(name, dtype, (rows, columns, groups), (GROUPS, *order), fill)

    def allocate_scales(self, name: str, dtype: str, shape: Triple, block: int) -> None:
        """Makes the scale factors of a (rows, depth, groups) result, with zeros in their padding."""
        stored = _scale_shape(shape, block)
        if self.groups_first:
            self.allocate(name, dtype, stored, fill=0)
        else:
            self.allocate(name, dtype, _as_atom_view(stored), order=ATOM_VIEW_INVERSE, fill=0)

    def output(self, name: str) -> None:
        """Declares an array as a result."""
        info = self.array(name)
        if not info.writable:
            self.fail(name, "is read-only")
        if _may_overlap(info):
            self.fail(name, f"stride mismatch: elements of an output must not overlap, got strides {info.strides}")
        if name not in self.program.outputs:
            self.program.outputs.append(name)


def shape_mismatch(shape: tuple[int, ...], wanted: Sequence[int | None]) -> str | None:
    """What to tell the caller, if anything. None in `wanted` stands for any extent."""
    if _matches(shape, wanted):
        return None
    return f"shape mismatch: expected {_spelled(wanted)}, got {shape}"


def scale_view(buffer: str, dtype: str, shape: Triple, block: int, indirect: bool = False) -> View:
    """The scale factors of a (rows, depth, groups) operand, in atoms."""
    rows, depth, groups = shape
    down, across = atom_counts(rows, depth, block)
    between = down * across * ATOM_BYTES if groups > 1 and not indirect else 0
    return View(buffer, dtype, shape, (across * ATOM_BYTES, ATOM_BYTES, between), Atoms((1, block)), indirect)


def padded_depth(depth: int, block: int) -> int:
    """The depth that whole atoms of scales cover."""
    return round_up(depth, ATOM_BLOCKS * block)


def _scale_shape(shape: Triple, block: int) -> tuple[int, ...]:
    rows, depth, groups = shape
    return (groups, *atom_counts(rows, depth, block), *ATOM_SHAPE)


def _as_atom_view(of_contiguous_form: Sequence[int]) -> tuple[int, ...]:
    return tuple(of_contiguous_form[axis] for axis in ATOM_VIEW)


def _matches(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    if len(shape) != len(wanted):
        return False
    return all(want is None or want == size for want, size in zip(wanted, shape, strict=True))


def _spelled(shape: Sequence[int | None]) -> str:
    return f"({', '.join('*' if size is None else str(size) for size in shape)})"


def _contiguous_axes(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Those of a matrix, best first: the ones that really are, and then the ones whose stride is never used."""
    is_empty = not all(sizes)
    really = [axis for axis in (COLUMNS, ROWS) if strides[axis] == 1 and sizes[axis] > 1]
    trivially = [axis for axis in (COLUMNS, ROWS) if sizes[axis] <= 1 or is_empty]
    return really + trivially


def _has_strides(info: ArrayInfo, wanted: Sequence[int]) -> bool:
    """As far as they are ever used."""
    if not all(info.shape):
        return True
    return all(size == 1 or found == want for size, found, want in zip(info.shape, info.strides, wanted, strict=True))


def _may_overlap(info: ArrayInfo) -> bool:
    """Elements are surely apart if each axis steps over all that the axes with smaller strides span."""
    if not all(info.shape):
        return False
    span = 1
    for stride, size in sorted(zip(map(abs, info.strides), info.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _triple(values: Sequence[int]) -> Triple:
    return values[0], values[1], values[2]
