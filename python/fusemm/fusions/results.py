"""Results that several fusions have in common: plain tiles, block-quantised tiles and maxima."""

from collections.abc import Sequence
from dataclasses import replace

from ..formats.dtypes import F32, FP4, FP8, WIDE
from ..formats.layouts import ATOM_ROWS, COLUMNS, ROWS, GroupAtoms, round_up
from ..formula import blocks
from ..formula.values import Value
from ..program.call import GROUPS, Call, padded_depth
from ..program.epilogue import Epilogue, is_wide
from ..program.steps import View
from .products import Scaling
from .spellings import atom_scales

ANY_OUTPUT = (*WIDE, *FP8, FP4)
RESULT_SCALES = ("sfd_row_tensor", "sfd_col_tensor")  # Of a grouped fusion's main result, in both directions.


def _major(call: Call) -> str:
    """Each wrapper has one of three names for the option."""
    for option in ("cd_major", "c_major", "d_major"):
        if call.has(option):
            return call.choice(option, ("n", "m"))
    return "n"


def store_result(e: Epilogue, name: str, dtype: str, value: Value) -> None:
    """Declares a result as large as the problem, and stores the value in it."""
    e.store(e.output_view(name, dtype, is_wide(value), _major(e.call)), value)


def scales_view(e: Epilogue, name: str, scaling: Scaling, axis: int, wide: bool) -> View:
    """The scales of a result's blocks along `axis`. The view includes the atoms' unused columns, which become zero."""
    call = e.call
    rows, width, groups = e.shape(wide)
    shape = (rows, width, groups) if axis == COLUMNS else (width, rows, groups)
    call.allocate_scales(name, scaling.allocated, shape, scaling.block)
    view = atom_scales(call, name, scaling.stored, scaling.dtype, shape, scaling.block)
    call.output(name)
    if axis == COLUMNS:
        return replace(view, shape=(rows, padded_depth(width, scaling.block), groups))
    view = replace(view.transposed(), shape=(rows, round_up(width, ATOM_ROWS), groups))
    if call.flag("discrete_col_sfd"):
        return replace(view, strides=(view.shape[1], 1, 0), layout=GroupAtoms((scaling.block, 1)))
    return view


def store_quantized(
    e: Epilogue, name: str, scales: str, dtype: str, value: Value, scaling: Scaling, axis: int, norm: Value
) -> None:
    """Stores the value as `dtype` in blocks along `axis`, and the blocks' scales in the array named `scales`."""
    codes, scale = blocks.quantize(e.masked(value), dtype, scaling.dtype, axis, scaling.block, norm)
    store_result(e, name, dtype, codes)
    e.store(scales_view(e, scales, scaling, axis, is_wide(value)), scale)


def quantizes(e: Epilogue, scales: Sequence[str], in_wrapper: bool, *, drops_norm: bool = False) -> bool:
    """Whether the result is block-quantised.

    A class quantises when it is given the `scales` and `norm_const`. A wrapper does so if `in_wrapper`, and otherwise
    refuses a `norm_const` unless it `drops_norm`.
    """
    call = e.call
    if not call.allocating:
        names = [*scales, "norm_const_tensor"]
        missing = [name for name in names if not call.has(name)]
        if missing and missing != names:
            call.fail(missing[0], f"is required: {', '.join(names)} go together")
        return not missing
    if in_wrapper and not call.has("norm_const_tensor"):
        call.fail("norm_const_tensor", "is required when FP8 inputs are used, or an output is block-quantised")
    if not in_wrapper and not drops_norm:
        call.forbid(["norm_const_tensor"], "as no output is quantised")
    return in_wrapper


def store_both_ways(
    e: Epilogue, name: str, dtype: str, value: Value, scaling: Scaling | None, quantized: bool, has_d_col: bool
) -> None:
    """A grouped fusion's main result: as it is, or quantised once along rows and once along columns."""
    if quantized and scaling:
        norm = e.single("norm_const_tensor")
        store_quantized(e, name, "sfd_row_tensor", dtype, value, scaling, COLUMNS, norm)
        store_quantized(e, "d_col_tensor", "sfd_col_tensor", dtype, value, scaling, ROWS, norm)
        return
    store_result(e, name, dtype, value)
    # Nothing is written to it, but a wrapper's callers expect the key to hold an array.
    if has_d_col and e.call.allocating and not e.call.flag("omits_unused"):
        fill = 0 if e.call.functional else None
        e.call.allocate_matrix("d_col_tensor", dtype, e.shape(is_wide(value)), fill=fill)
        e.call.output("d_col_tensor")


def store_amax(
    e: Epilogue,
    value: Value,
    shape: Sequence[int],
    in_wrapper: bool,
    *,
    name: str = "amax_tensor",
    start: float = float("-inf"),
) -> None:
    """Raises an array to the value's largest magnitude.

    A wrapper makes the array if `in_wrapper`. `shape` is (groups, sides of the value, ...), or all ones for a single
    maximum.
    """
    call = e.call
    if in_wrapper:
        call.allocate(name, F32, shape, fill=start)
    if call.has(name):
        e.raise_amax(call.vector(name, (F32,), (GROUPS, shape[0]), (COLUMNS, len(value.parts))), value)
        call.output(name)


def reject_scaled_options(e: Epilogue) -> None:
    """Refuses the arguments that mean nothing with 16-bit inputs."""
    names = ("d_col_tensor", "sfd_row_tensor", "sfd_col_tensor", "amax_tensor", "norm_const_tensor")
    e.call.forbid(names, "with 16-bit inputs")
    if e.call.flag("discrete_col_sfd"):
        e.call.fail("discrete_col_sfd", "needs FP8 or FP4 inputs")
