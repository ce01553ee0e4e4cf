"""One call's arguments, as a fusion's definition reads them. Every check names the argument at fault."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from ..formats.dtypes import FP4, I64, U8, byte_size, dtype_name
from ..formats.layouts import ATOM_BYTES, COLUMNS, ROWS, Atoms, atom_counts, round_up
from ..tensor_adapter.protocol import ArrayInfo, row_major_strides
from .steps import Buffer, Fill, Hints, Program, Triple, View

GROUPS = 2
MAX_EXTENT = 2**30
Sizes = tuple[int | None, int | None, int | None]
_ATOM_VIEW = (3, 4, 1, 5, 2, 0)  # The axes of the contiguous form, in the order that the atom view has them.
UNUSED_STRIDE = 256  # For an axis of one element: aligned, so that it changes no choice of kernel.


class RuntimeFloat:
    """Stands for a float argument, whose value may differ from call to call of one program."""

    def __repr__(self) -> str:
        return "a float"


RUNTIME_FLOAT = RuntimeFloat()


class Call:
    """Collects the program as the definition reads inputs and declares outputs.

    `allocating` calls make the outputs that were not given. `functional` ones have immutable, row-major arrays.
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
        self._arguments, self._label = dict(arguments), label
        self.framework, self.allocating, self.functional = framework, allocating, functional
        self.program, self.hints = Program(), Hints()
        self.rank = 3  # Of the first matrix, which sets the spelling of the others.
        self.groups_first = functional

    def fail(self, name: str, problem: str, kind: type[Exception] = ValueError) -> NoReturn:
        raise kind(f"{self._label(name)} {problem}")

    def has(self, name: str) -> bool:
        return self._arguments.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self._arguments[name] if self.has(name) else default

    def choice(self, name: str, options: Sequence[Any], default: Any = None) -> Any:
        value = self.get(name, default)
        if value not in options:
            self.fail(name, f"must be one of {', '.join(map(repr, options))}; got {value!r}")
        return value

    def flag(self, name: str) -> bool:
        return bool(self.choice(name, (False, True), False))

    def integer(self, name: str) -> int:
        value = self.get(name)
        if not hasattr(value, "__index__") or value < 1:
            self.fail(name, f"must be a positive integer, got {value!r}")
        return int(value)

    def dtype(self, name: str, allowed: Sequence[str], default: str) -> str:
        found = dtype_name(self.get(name, default))
        found = FP4 if found == U8 and U8 not in allowed else found
        if found is None or found not in allowed:
            self.fail(name, f"must be one of {', '.join(allowed)}; got {self.get(name)!r}")
        return found

    def forbid(self, names: Sequence[str], reason: str) -> None:
        for name in filter(self.has, names):
            self.fail(name, f"must be None {reason}")

    def array(self, name: str, dtypes: Sequence[str] | None = None) -> ArrayInfo:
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

    def allocate(
        self, name: str, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None, fill: float | None = None
    ) -> None:
        """Makes an output, unless it was given or this call makes none."""
        if self.allocating and not self.has(name):
            self.temporary(name, dtype, shape, order, fill)

    def temporary(
        self, name: str, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None, fill: float | None = None
    ) -> None:
        """Makes an array. `order` lists its axes outermost first. `fill` is 0, or any number for a float32 array."""
        order = range(len(shape)) if order is None or self.functional else order
        buffer = self.program.allocations[name] = Buffer(dtype, tuple(shape), tuple(order))
        self._arguments[name] = ArrayInfo(dtype, buffer.shape, buffer.strides, None)
        if fill is not None:
            word = struct.unpack("I", struct.pack("f", fill))[0]
            self.program.steps.append(Fill(name, byte_size(U8 if dtype == FP4 else dtype, math.prod(shape)), 1, word))

    def output(self, name: str) -> None:
        """Declares an array as a result."""
        info = self.array(name)
        if not info.writable:
            self.fail(name, "is read-only")
        extent = 1
        for stride, size in sorted(zip(map(abs, info.strides), info.shape, strict=True)):
            if size > 1 and stride < extent and all(info.shape):
                self.fail(name, f"stride mismatch: elements of an output must not overlap, got strides {info.strides}")
            extent += stride * (size - 1)
        if name not in self.program.outputs:
            self.program.outputs.append(name)

    def set_spelling(self, first: str) -> None:
        shape = self.array(first).shape
        self.rank, self.groups_first = len(shape), self.functional or len(shape) == 2

    def allocate_matrix(
        self, name: str, dtype: str, shape: Triple, major: str = "n", fill: float | None = None
    ) -> None:
        rows, columns, groups = shape
        if dtype == FP4:
            if columns % 2 or major != "n":
                self.fail(name, f"in FP4 must be N-major and of even width, got major {major!r} and width {columns}")
            columns //= 2
        order = (0, 1) if major == "n" else (1, 0)
        if self.rank == 2:
            self.allocate(name, dtype, (rows, columns), order, fill)
        elif self.groups_first and groups != 1:
            self.allocate(name, dtype, (groups, rows, columns), None, fill)
        else:
            self.allocate(name, dtype, (rows, columns, groups), (2, *order), fill)

    def matrix(
        self,
        name: str,
        dtypes: Sequence[str],
        shape: Sizes = (None, None, None),
        *,
        transposed: bool = False,
        nibbles: bool = False,
    ) -> View:
        """A batch of matrices with one contiguous axis. With `nibbles`, the shape of an FP4 array counts elements."""
        info = self.array(name, [*dtypes, U8] if FP4 in dtypes else dtypes)
        dtype, rank = FP4 if info.dtype == U8 and U8 not in dtypes else info.dtype, len(info.shape)
        if rank not in (2, 3):
            self.fail(name, f"shape mismatch: must have 2 or 3 axes, got {info.shape}")
        first = rank == 3 and self.groups_first and (info.shape[2] != 1 or shape[GROUPS] not in (None, 1))
        axes = [1, 2, 0] if first else [0, 1, 2]
        axes[:2] = axes[1::-1] if transposed else axes[:2]
        sizes, strides = ([(*values, 1)[axis] for axis in axes] for values in (info.shape, info.strides))
        contiguous = [axis for axis in (COLUMNS, ROWS) if strides[axis] == 1 and sizes[axis] > 1]
        contiguous += [axis for axis in (COLUMNS, ROWS) if sizes[axis] <= 1 or not all(sizes)]
        if dtype == FP4 and not nibbles:
            sizes[COLUMNS], strides[ROWS], strides[GROUPS] = 2 * sizes[COLUMNS], 2 * strides[ROWS], 2 * strides[GROUPS]
        if any(want is not None and want != size for want, size in zip(shape, sizes, strict=True)):
            wanted = ["*" if size is None else size for size in shape]
            spelled = ", ".join(str(wanted[axes.index(axis)]) for axis in range(3 if shape[GROUPS] != 1 else rank))
            self.fail(name, f"shape mismatch: expected ({spelled}){' FP4 elements' * (dtype == FP4)}, got {info.shape}")
        if not contiguous or min(strides) < 0 or (dtype == FP4 and COLUMNS not in contiguous):
            wanted_axis = "its packed axis" if dtype == FP4 else "one axis of each matrix"
            self.fail(name, f"stride mismatch: {wanted_axis} must be contiguous, got strides {info.strides}")
        if max(sizes) >= 2**30:
            self.fail(name, f"shape mismatch: no axis may reach 2^30, got {info.shape}")
        if not info.aligned and all(sizes):
            self.fail(name, "must start on a 16-byte aligned address")
        major = contiguous[0]
        strides[major] = 1
        if sizes[1 - major] <= 1:
            strides[1 - major] = UNUSED_STRIDE
        self.use(name, f"contiguous along {('rows', 'columns')[major]}")
        return View(name, dtype, _triple(sizes), (strides[0], strides[1], strides[2] * (sizes[2] > 1)))

    def vector(self, name: str, dtypes: Sequence[str], *axes: tuple[int, int]) -> View:
        """Values along the given (axis, size) pairs, in that order. Axes of one element may be added or left out."""
        info = self.array(name, dtypes)
        found = [(size, stride) for size, stride in zip(info.shape, info.strides, strict=True) if size != 1]
        if [size for size, _ in found] != [size for _, size in axes if size != 1]:
            self.fail(name, f"shape mismatch: expected {tuple(size for _, size in axes) or (1,)}, got {info.shape}")
        sizes, strides = [1, 1, 1], [0, 0, 0]
        for axis, size in axes:
            sizes[axis], strides[axis] = size, found.pop(0)[1] if size != 1 else int(axis != GROUPS)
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
        info = self.array(name)
        packed = info.dtype == U8 and self.framework != "torch"
        if len(info.shape) != 1:
            self.fail(name, f"must be 1-D, got shape {info.shape}")
        if info.dtype != I64 and not packed:
            self.fail(name, f"must be int64{'' if self.framework == 'torch' else ' or packed uint8'}, got {info.dtype}")
        if packed and info.shape[0] % 8:
            self.fail(name, f"packed uint8 length must be a multiple of 8, got {info.shape[0]}")
        if info.shape[0] != count * (8 if packed else 1):
            self.fail(name, f"length mismatch: expected {count} pointers, got {info.shape[0] // (8 if packed else 1)}")
        if not _has_strides(info, (1,)) or (packed and not info.aligned):
            self.fail(name, f"must be contiguous and aligned, got stride {info.strides[0]}")
        self.use(name)
        self.program.traits[name] = (I64,)

    def allocate_scales(self, name: str, dtype: str, shape: Triple, block: int) -> None:
        stored = _scale_shape(shape, block)
        if self.groups_first:
            self.allocate(name, dtype, stored, fill=0)
        else:
            self.allocate(name, dtype, [stored[axis] for axis in _ATOM_VIEW], [*map(_ATOM_VIEW.index, range(6))], 0)

    def scales(self, name: str, dtypes: Sequence[str], read_as: str, shape: Triple, block: int) -> View:
        """The scale factors of a (rows, depth, groups) operand, as the atom view or the contiguous form."""
        info, stored = self.array(name, dtypes), _scale_shape(shape, block)
        view, view_strides = (
            tuple(values[axis] for axis in _ATOM_VIEW) for values in (stored, row_major_strides(stored))
        )
        if info.shape not in (stored, view):
            self.fail(name, f"shape mismatch: expected the atom view {view} or contiguous {stored}, got {info.shape}")
        if not any(
            info.shape == s and _has_strides(info, t)
            for s, t in ((view, view_strides), (stored, row_major_strides(stored)))
        ):
            self.fail(
                name,
                f"stride mismatch: expected the atom view {view} with strides {view_strides}, "
                f"or contiguous {stored}; got strides {info.strides}",
            )
        self.use(name)
        return replace(scale_view(name, read_as, shape, block), aligned=info.aligned)


def shape_mismatch(shape: tuple[int, ...], wanted: Sequence[int | None]) -> str | None:
    """What to tell the caller, if anything. None in `wanted` stands for any extent."""
    if len(shape) == len(wanted) and all(n in (None, m) for n, m in zip(wanted, shape, strict=True)):
        return None
    return f"shape mismatch: expected ({', '.join('*' if size is None else str(size) for size in wanted)}), got {shape}"


def scale_view(buffer: str, dtype: str, shape: Triple, block: int, indirect: bool = False) -> View:
    down, across = atom_counts(shape[0], shape[1], block)
    between = down * across * ATOM_BYTES if shape[2] > 1 and not indirect else 0
    return View(buffer, dtype, shape, (across * ATOM_BYTES, ATOM_BYTES, between), Atoms((1, block)), indirect)


def padded_depth(depth: int, block: int) -> int:
    return round_up(depth, 4 * block)


def _scale_shape(shape: Triple, block: int) -> tuple[int, ...]:
    return (shape[2], *atom_counts(shape[0], shape[1], block), 32, 4, 4)


def _has_strides(info: ArrayInfo, wanted: Sequence[int]) -> bool:
    return not all(info.shape) or all(
        n == 1 or a == b for n, a, b in zip(info.shape, info.strides, wanted, strict=True)
    )


def _triple(values: Sequence[int]) -> Triple:
    return values[0], values[1], values[2]
