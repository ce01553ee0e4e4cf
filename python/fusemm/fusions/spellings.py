"""Tells apart the ways in which a caller may lay out an operand, each by its own shape and strides.

cuDNN frontend's first layouts have the experts as their last axis. The *natural* ones are row-major, experts first.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..formats.layouts import ATOM_BYTES, atom_counts
from ..program.call import Call, scale_view
from ..program.steps import Triple, View
from ..tensor_adapter.protocol import ArrayInfo


@contextmanager
def groups_first(call: Call, wanted: bool) -> Iterator[None]:
    """Reads some arrays in another spelling than the one that the call's first matrix has set."""
    usual = call.groups_first
    call.groups_first = wanted
    try:
        yield
    finally:
        call.groups_first = usual


def is_row_major_stack(weights: ArrayInfo) -> bool:
    """Whether it has three axes, of which the last is contiguous."""
    return len(weights.shape) == 3 and min(weights.shape[1:]) > 1 and weights.strides[2] == 1


def weights_are_natural(call: Call, experts: int) -> bool:
    """Whether the experts are the first axis of `b_tensor`."""
    weights = call.array("b_tensor")
    if call.functional or len(weights.shape) != 3:
        return call.groups_first
    first_fits = weights.shape[0] == experts
    last_fits = weights.shape[2] == experts
    if first_fits != last_fits:
        return first_fits
    if not first_fits:
        return call.groups_first  # It will be refused, and the message should use the tokens' spelling.
    if is_row_major_stack(weights):
        return True
    first_stride, _, last_stride = weights.strides
    last_is_outermost = last_stride == 0 or 0 < first_stride < last_stride
    return call.groups_first and not last_is_outermost


def bias_is_natural(call: Call, name: str, columns: int, experts: int) -> bool:
    """Whether the bias is `(L, N)` rather than `(N, L)`."""
    bias = call.array(name)
    long_axes = [axis for axis, size in enumerate(bias.shape) if size != 1]
    sizes = [bias.shape[axis] for axis in long_axes]
    if sorted(sizes) != sorted([columns, experts]):
        return call.groups_first
    if columns != experts:
        return sizes[0] == experts
    return call.groups_first and bias.strides[long_axes[0]] != 1


def is_atom_view(scales: ArrayInfo) -> bool:
    """Whether it has the six axes of the atom view: `(32, 4, down, 4, across, groups)`."""
    return len(scales.shape) == 6 and scales.shape[:2] == (32, 4) and scales.shape[3] == 4


def flat_scales(call: Call, name: str, dtypes: Sequence[str], count: int) -> ArrayInfo:
    """A contiguous array of any shape that holds whole atoms of `count` scales in all."""
    scales = call.array(name, dtypes)
    if math.prod(scales.shape) != count:
        call.fail(name, f"shape mismatch: its atoms need exactly {count} elements, got shape {scales.shape}")
    if is_atom_view(scales) and count:
        call.fail(name, f"shape mismatch: must be the atoms' bytes in order, got the atom view {scales.shape}")
    return call.compact(name, dtypes)


def atom_scales(call: Call, name: str, dtypes: Sequence[str], read_as: str, shape: Triple, block: int) -> View:
    """The scales of a (rows, depth, groups) tensor: the atom view, or the same bytes in any contiguous shape."""
    # A contiguous copy of the view has its bytes in another order, so that shape must keep the view's strides.
    if is_atom_view(call.array(name, dtypes)):
        return call.scales(name, dtypes, read_as, shape, block)
    rows, depth, groups = shape
    down, across = atom_counts(rows, depth, block)
    aligned = flat_scales(call, name, dtypes, groups * down * across * ATOM_BYTES).aligned
    return replace(scale_view(name, read_as, shape, block), aligned=aligned)
