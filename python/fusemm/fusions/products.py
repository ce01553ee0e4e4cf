"""Reads the two operands of a fusion, in every input format and weight mode."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from .._typing import GateLayout
from ..formats.dtypes import E4M3, E5M3, E8M0, F16, F32, FP4, FP8, I8, U8
from ..formats.layouts import ATOM_BYTES, Layout, atom_counts, ceil_div
from ..formula.record import RUN
from ..program.call import Call, scale_view
from ..program.epilogue import Epilogue
from ..program.steps import Hints, Operand, Problem, View
from . import spellings
from .factors import CatalogueEpilogue
from .offsets import read_ends
from .precision import in_precision

NARROW = (*FP8, FP4)
E8M0_STORAGE = (E8M0, U8, I8)  # The dtypes in which power-of-two scales may come.

_MMA_TILES = [(m, n) for m in (64, 128, 256) for n in range(32, 257, 32)]
_CLUSTER_SHAPES = [(m, n) for m in (1, 2, 4, 8, 16) for n in (1, 2, 4, 8, 16) if m * n <= 16]
_HALF_MULTIPLE = 64  # Of block-scaled halves: both together then fill whole atoms of scales.
_SHORTEST_USUAL_DEPTH = 16  # What one tensor-core instruction multiplies.


class Scaling(NamedTuple):
    """The block scales of a call's inputs, which those of its outputs follow."""

    stored: tuple[str, ...]  # The dtypes that their arrays may have.
    dtype: str  # What they are read as.
    block: int

    @property
    def allocated(self) -> str:
        """The dtype of the scales that a wrapper makes."""
        return self.stored[0]


def check_hints(call: Call, accumulators: Sequence[str] = (F32,)) -> None:
    """Blackwell's tuning arguments are checked for sense on every GPU, and never change a result."""
    call.dtype("acc_dtype", accumulators, F32)
    tile = call.get("mma_tiler_mn", (128, 128))
    cluster = call.get("cluster_shape_mn", (1, 1))
    if tile not in _MMA_TILES:
        call.fail("mma_tiler_mn", f"must be (64, 128 or 256, a multiple of 32 up to 256), got {tile!r}")
    if cluster not in _CLUSTER_SHAPES:
        call.fail("cluster_shape_mn", f"must be two powers of two whose product is at most 16, got {cluster!r}")
    call.hints = Hints(tile, cluster)
    for name in filter(call.has, ("m_aligned", "ab12_stages")):
        call.integer(name)


def read_scaling(call: Call, narrow: bool, fp4: bool) -> Scaling | None:
    """How the inputs are scaled, which only `narrow` ones are."""
    override = call.choice("sf_fp8_dtype_override", (None, "e5m3"))
    if not narrow:
        scale_options = ("sfa_tensor", "sfb_tensor", "sfb_ptrs", "sf_fp8_dtype_override")
        call.forbid(scale_options, "unless the inputs are FP8 or FP4")
        call.choice("sf_vec_size", (16,), 16)
        return None
    stored = call.array("sfa_tensor", (E8M0, E4M3, U8, I8) if fp4 else E8M0_STORAGE).dtype
    if stored == E4M3:
        return Scaling((E4M3,), E5M3 if override else E4M3, call.choice("sf_vec_size", (16,)))
    block = call.choice("sf_vec_size", (16, 32) if fp4 else (32,))
    if override:
        needed = f"torch.{E4M3}" if call.framework == "torch" else E4M3
        call.fail("sf_fp8_dtype_override", f"'e5m3' requires {needed} scale-factor storage")
    return Scaling(E8M0_STORAGE, E8M0, block)


def _counts_nibbles(call: Call, block: int) -> bool:
    """cuDNN frontend lets a uint8 array of FP4 have the logical shape, its second half unused. The scales tell."""
    a = call.array("a_tensor")
    scales = call.array("sfa_tensor")
    if a.dtype != U8 or len(a.shape) != 3 or call.functional or call.flag("compact_sfa_sf_warp"):
        return False
    if len(scales.shape) == 6:
        atoms_across = scales.shape[4] if spellings.is_atom_view(scales) else scales.shape[2]
    else:
        atoms_down = atom_counts(a.shape[0], 1, block)[0] * a.shape[2]
        atoms_across = math.prod(scales.shape) // (max(atoms_down, 1) * ATOM_BYTES)

    def scales_fit(depth: int) -> bool:
        return atom_counts(1, depth, block)[1] == atoms_across

    if not scales_fit(a.shape[1]):
        return False
    if scales_fit(2 * a.shape[1]):  # Either reading fits, so cuDNN frontend's own rule decides.
        return call.framework == "torch" and call.has("b_tensor")
    return True


def _read_a(
    call: Call, dtypes: Sequence[str], scaled: bool, groups: int | None
) -> tuple[Operand, Scaling | None, bool]:
    call.set_spelling("a_tensor")
    stored = call.array("a_tensor", [*dtypes, U8] if FP4 in dtypes else dtypes).dtype
    scaling = read_scaling(call, scaled and stored in (*NARROW, U8), stored in (FP4, U8))
    nibbles = scaling is not None and _counts_nibbles(call, scaling.block)
    a = call.matrix("a_tensor", dtypes, (None, None, groups), nibbles=nibbles)
    if not call.flag("compact_sfa_sf_warp"):
        return Operand(a, _scales(call, "sfa_tensor", a, scaling)), scaling, nibbles
    if not scaling:
        call.fail("compact_sfa_sf_warp", "needs FP8 or FP4 inputs")
    return Operand(a, _row_major_scales(call, "sfa_tensor", a, scaling)), scaling, nibbles


def _row_major_scales(call: Call, name: str, values: View, scaling: Scaling) -> View:
    """Scales as a plain matrix with a column for each block, rather than in atoms."""
    rows, depth, _ = values.shape
    stored = call.matrix(name, scaling.stored, (rows, ceil_div(depth, scaling.block), 1))
    return View(name, scaling.dtype, values.shape, stored.strides, Layout((1, scaling.block)))


def _scales(call: Call, name: str, values: View, scaling: Scaling | None) -> View | None:
    return scaling and spellings.atom_scales(call, name, scaling.stored, scaling.dtype, values.shape, scaling.block)


def _columns(call: Call, name: str, weight_rows: int, gated: bool, wide_product: bool, gate_layout: GateLayout) -> int:
    """The problem's columns, each of which stands for two of a wide product."""
    sides = 2 if wide_product else 1
    multiple = sides * RUN if gated and gate_layout == "blocks32" else sides
    if weight_rows % multiple:
        call.fail(name, f"shape mismatch: N must be a multiple of {multiple} to hold gate and up; got {weight_rows}")
    return weight_rows // sides


def _pin(call: Call, name: str, **sizes: int) -> None:
    """A class's later calls must keep these sizes of the array."""
    call.program.traits[name] += tuple(f"{letter}={size}" for letter, size in sizes.items())


def _check_batch_comes_first(call: Call) -> None:
    """Arrays with strides are `(M, K, L)`, and JAX's `(L, M, K)`. Code that moves to JAX easily keeps the first.

    If `a` and `b` have one shape, both readings fit. The last axis is then in doubt if it is shorter than the first.
    """
    a_shape = call.array("a_tensor").shape
    b_shape = call.array("b_tensor").shape
    if len(a_shape) != 3 or a_shape[2] == 1 or a_shape[1:] != b_shape[1:]:
        return
    advice = "JAX operands have their batch first, as (L, M, K) and (L, N, K): use jnp.moveaxis(x, -1, 0)"
    if a_shape != b_shape:
        call.fail("a_tensor", f"shape mismatch: {a_shape} and b_tensor's {b_shape} differ in their batch. {advice}")
    first, _, last = a_shape
    scales_have_batch_first = call.has("sfa_tensor") and call.array("sfa_tensor").shape[:1] == (first,)
    if not 0 < last < first or scales_have_batch_first:
        return
    doubt = (
        f"of shape {a_shape} is ambiguous: its batch may be {first} or {last}. {advice}. If it is {first}, map "
        "over operands of two axes with jax.vmap"
    )
    if last < _SHORTEST_USUAL_DEPTH:
        call.fail("a_tensor", doubt)
    warnings.warn(f"a_tensor {doubt}. It is taken to be {first}", stacklevel=1)


def dense_product(
    call: Call,
    dtypes: Sequence[str],
    *,
    scaled: bool = True,
    gated: bool = False,
    gate_layout: GateLayout = "blocks32",
    has_precision: bool = True,
) -> tuple[Epilogue, Scaling | None]:
    """Reads `a_tensor` and `b_tensor`, of one of `dtypes`, and begins the epilogue of their batched product.

    Without `has_precision`, an argument named "precision" is not ours to read.
    """
    if call.groups_first:
        _check_batch_comes_first(call)
    a, scaling, nibbles = _read_a(call, dtypes, scaled, groups=None)
    allows_f16_sums = not scaling and a.values.dtype in (F16, *FP8)
    check_hints(call, (F32, F16) if allows_f16_sums else (F32,))
    rows, depth, batch = a.values.shape
    b_values = call.matrix("b_tensor", [a.values.dtype], (None, depth, batch), nibbles=nibbles)
    weight_rows = b_values.shape[0]
    _pin(call, "a_tensor", M=rows, K=depth, L=batch)
    _pin(call, "b_tensor", N=weight_rows)
    columns = _columns(call, "b_tensor", weight_rows, gated, gated, gate_layout)
    b = Operand(b_values, _scales(call, "sfb_tensor", b_values, scaling))
    problem = Problem("dense", rows, columns, batch, depth)
    if has_precision:
        a, b = in_precision(call, a, b)
    return CatalogueEpilogue(call, problem, a, b, wide_product=gated, gate_layout=gate_layout), scaling


def _discrete_weight_rows(call: Call, depth: int) -> int:
    """A class is told `b_shape`, and a wrapper `n`."""
    shape = call.get("b_shape")
    if shape is None:
        return call.integer("n")
    if not (isinstance(shape, tuple) and shape[1:] in ((depth,), (depth, 1)) and shape[0] > 0):
        call.fail("b_shape", f"must be (N, {depth}) or (N, {depth}, 1), got {shape!r}")
    return shape[0]


def _discrete_weights(call: Call, a: View, groups: int, scaling: Scaling | None) -> Operand:
    call.forbid(["sfb_tensor"], "with discrete weights")
    call.pointers("b_ptrs", groups)
    call.dtype("b_dtype", [a.dtype], a.dtype)
    depth = a.shape[1]
    rows = _discrete_weight_rows(call, depth)
    major = call.choice("b_major", ("k",) if a.dtype == FP4 else ("k", "n"), "k")
    strides = (depth, 1, 0) if major == "k" else (1, rows, 0)
    values = View("b_ptrs", a.dtype, (rows, depth, groups), strides, indirect=True)
    if not scaling:
        return Operand(values)
    call.pointers("sfb_ptrs", groups)
    return Operand(values, scale_view("sfb_ptrs", scaling.dtype, values.shape, scaling.block, indirect=True))


def _dense_weights(call: Call, a: View, groups: int, scaling: Scaling | None, nibbles: bool) -> Operand:
    call.forbid(["sfb_ptrs"], "with dense weights")
    natural = spellings.weights_are_natural(call, groups)
    # Strides tell the major of any other array, but a row-major one is (L, N, K) or (L, K, N) as `b_major` says.
    is_row_major = call.functional or (natural and spellings.is_row_major_stack(call.array("b_tensor")))
    transposed = call.choice("b_major", ("k", "n"), "k") == "n" and is_row_major
    shape = (call.get("stacked_n"), a.shape[1], groups)
    with spellings.groups_first(call, natural):
        values = call.matrix("b_tensor", [a.dtype], shape, transposed=transposed, nibbles=nibbles)
    return Operand(values, _scales(call, "sfb_tensor", values, scaling))


def grouped_product(
    call: Call,
    dtypes: Sequence[str],
    *,
    gated: bool = False,
    backward: bool = False,
    gate_layout: GateLayout = "blocks32",
    has_precision: bool = True,
) -> tuple[Epilogue, Scaling | None]:
    """Reads the tokens, their offsets and the experts' weights, and begins the epilogue of their product.

    The product of a `gated` fusion holds gate and up, unless it is a `backward` one. `has_precision` is as in
    `dense_product`.
    """
    a, scaling, nibbles = _read_a(call, dtypes, scaled=True, groups=1)
    check_hints(call)
    rows, depth, _ = a.values.shape
    ends, groups = read_ends(call, "padded_offsets")
    if call.has("b_tensor") == call.has("b_ptrs"):
        call.fail("b_tensor", "(dense weights) or b_ptrs (discrete weights) must be given, and not both")
    if call.has("b_ptrs"):
        b = _discrete_weights(call, a.values, groups, scaling)
    else:
        b = _dense_weights(call, a.values, groups, scaling, nibbles)
    weight_rows = b.values.shape[0]
    _pin(call, "a_tensor", K=depth)
    _pin(call, b.values.buffer, N=weight_rows)
    wide_product = gated and not backward
    source_of_n = "b_tensor" if call.has("b_tensor") else "n"
    columns = _columns(call, source_of_n, weight_rows, gated, wide_product, gate_layout)
    if scaling and call.get("glu_layout") == "gate_then_up" and columns % _HALF_MULTIPLE:
        call.fail("glu_layout", f"'gate_then_up' needs block-scaled halves to be multiples of 64, got {columns}")
    problem = Problem("ragged_rows", rows, columns, groups, depth, ends)
    if call.flag("use_single_group_runtime_offsets"):
        if groups != 1:
            call.fail("use_single_group_runtime_offsets", f"needs exactly one expert, got {groups}")
        problem = problem._replace(kind="dense", ends=None)
    if has_precision:
        a, b = in_precision(call, a, b)
    return CatalogueEpilogue(call, problem, a, b, wide_product=wide_product, gate_layout=gate_layout), scaling


def input_dtype(epilogue: Epilogue) -> str:
    """The dtype in which the product's operands were given, whatever `precision` makes of them."""
    stored = epilogue.call.array("a_tensor").dtype
    return FP4 if stored == U8 else stored


def reject_discrete_options(call: Call) -> None:
    """Refuses the options that describe pointers, if the weights are an array."""
    if call.has("b_tensor"):
        call.forbid(("n", "b_dtype", "b_shape"), "with dense weights")
