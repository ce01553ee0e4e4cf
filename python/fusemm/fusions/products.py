"""Reads the two operands of a fusion, in every input format and weight mode."""

from collections.abc import Sequence
from typing import NamedTuple

from ..formats.dtypes import E4M3, E5M3, E8M0, F16, F32, FP4, FP8, I8, I32, U8
from ..formats.layouts import atom_counts
from ..program.call import Call, scale_view
from ..program.epilogue import Epilogue, GateLayout
from ..program.steps import Hints, Operand, Problem, View

NARROW = (*FP8, FP4)


class Scaling(NamedTuple):
    """The block scales of a call's inputs, which those of its outputs follow."""

    stored: tuple[str, ...]
    dtype: str
    block: int

    @property
    def allocated(self) -> str:
        return self.stored[0]


def check_hints(call: Call, accumulators: Sequence[str] = (F32,)) -> None:
    """Blackwell's tuning arguments are checked for sense on every GPU, and never change a result."""
    call.dtype("acc_dtype", accumulators, F32)
    tile, cluster = call.get("mma_tiler_mn", (128, 128)), call.get("cluster_shape_mn", (1, 1))
    if tile not in [(m, n) for m in (64, 128, 256) for n in range(32, 257, 32)]:
        call.fail("mma_tiler_mn", f"must be (64, 128 or 256, a multiple of 32 up to 256), got {tile!r}")
    if cluster not in [(2**m, 2**n) for m in range(5) for n in range(5 - m)]:
        call.fail("cluster_shape_mn", f"must be two powers of two whose product is at most 16, got {cluster!r}")
    call.hints = Hints(tile, cluster)
    for name in filter(call.has, ("m_aligned", "ab12_stages")):
        call.integer(name)


def read_scaling(call: Call, narrow: bool, fp4: bool) -> Scaling | None:
    override = call.choice("sf_fp8_dtype_override", (None, "e5m3"))
    if not narrow:
        call.forbid(
            ("sfa_tensor", "sfb_tensor", "sfb_ptrs", "sf_fp8_dtype_override"), "unless the inputs are FP8 or FP4"
        )
        call.choice("sf_vec_size", (16,), 16)
        return None
    stored = call.array("sfa_tensor", (E8M0, E4M3, U8, I8) if fp4 else (E8M0, U8, I8)).dtype
    block = call.choice("sf_vec_size", (16,) if stored == E4M3 else (16, 32) if fp4 else (32,))
    if stored == E4M3:
        return Scaling((E4M3,), E5M3 if override else E4M3, block)
    if override:
        call.fail(
            "sf_fp8_dtype_override",
            f"'e5m3' requires {'torch.' * (call.framework == 'torch')}{E4M3} scale-factor storage",
        )
    return Scaling((E8M0, U8, I8), E8M0, block)


def _counts_nibbles(call: Call, block: int) -> bool:
    """cuDNN frontend lets a uint8 array of FP4 have the logical shape, its second half unused. The scales tell."""
    info, scales = call.array("a_tensor"), call.array("sfa_tensor").shape
    if info.dtype != U8 or len(info.shape) != 3 or len(scales) != 6 or call.functional:
        return False
    atoms = scales[4] if scales[:2] == (32, 4) and scales[3] == 4 else scales[2]
    raw, packed = (atom_counts(1, info.shape[1] * factor, block)[1] == atoms for factor in (1, 2))
    return raw and (not packed or (call.framework == "torch" and call.has("b_tensor")))


def _read_a(
    call: Call, dtypes: Sequence[str], scaled: bool, groups: int | None
) -> tuple[Operand, Scaling | None, bool]:
    call.set_spelling("a_tensor")
    stored = call.array("a_tensor", [*dtypes, U8] if FP4 in dtypes else dtypes).dtype
    scaling = read_scaling(call, scaled and stored in (*NARROW, U8), stored in (FP4, U8))
    nibbles = scaling is not None and _counts_nibbles(call, scaling.block)
    a = call.matrix("a_tensor", dtypes, (None, None, groups), nibbles=nibbles)
    return Operand(a, _scales(call, "sfa_tensor", a, scaling)), scaling, nibbles


def _scales(call: Call, name: str, values: View, scaling: Scaling | None) -> View | None:
    return scaling and call.scales(name, scaling.stored, scaling.dtype, values.shape, scaling.block)


def _columns(call: Call, name: str, weight_rows: int, gated: bool, wide_product: bool, gate_layout: GateLayout) -> int:
    multiple = (32 if gated and gate_layout == "blocks32" else 1) * (1 + wide_product)
    if weight_rows % multiple:
        call.fail(name, f"shape mismatch: N must be a multiple of {multiple} to hold gate and up; got {weight_rows}")
    return weight_rows // (1 + wide_product)


def _pin(call: Call, name: str, **sizes: int) -> None:
    call.program.traits[name] += tuple(f"{letter}={size}" for letter, size in sizes.items())


def dense_product(
    call: Call, dtypes: Sequence[str], *, scaled: bool = True, gated: bool = False, gate_layout: GateLayout = "blocks32"
) -> tuple[Epilogue, Scaling | None]:
    a, scaling, nibbles = _read_a(call, dtypes, scaled, None)
    check_hints(call, (F32, F16) if not scaling and a.values.dtype in (F16, *FP8) else (F32,))
    rows, depth, batch = a.values.shape
    b = call.matrix("b_tensor", [a.values.dtype], (None, depth, batch), nibbles=nibbles)
    _pin(call, "a_tensor", M=rows, K=depth, L=batch)
    _pin(call, "b_tensor", N=b.shape[0])
    problem = Problem("dense", rows, _columns(call, "b_tensor", b.shape[0], gated, gated, gate_layout), batch, depth)
    return Epilogue(
        call,
        problem,
        a,
        Operand(b, _scales(call, "sfb_tensor", b, scaling)),
        wide_product=gated,
        gate_layout=gate_layout,
    ), scaling


def read_ends(call: Call, name: str) -> int:
    """Returns the number of groups."""
    shape = call.compact(name, (I32,)).shape
    if len(shape) != 1 or not shape[0]:
        call.fail(name, f"shape mismatch: must hold one running total per group, got shape {shape}")
    _pin(call, name, L=shape[0])
    return shape[0]


def _discrete_weights(call: Call, a: View, groups: int, scaling: Scaling | None) -> Operand:
    depth = a.shape[1]
    call.pointers("b_ptrs", groups)
    call.dtype("b_dtype", [a.dtype], a.dtype)
    shape = call.get("b_shape")
    if shape is not None and not (isinstance(shape, tuple) and shape[1:] in ((depth,), (depth, 1)) and shape[0] > 0):
        call.fail("b_shape", f"must be (N, {depth}) or (N, {depth}, 1), got {shape!r}")
    rows = shape[0] if shape else call.integer("n")
    strides = (
        (depth, 1, 0) if call.choice("b_major", ("k",) if a.dtype == FP4 else ("k", "n"), "k") == "k" else (1, rows, 0)
    )
    values = View("b_ptrs", a.dtype, (rows, depth, groups), strides, indirect=True)
    if not scaling:
        return Operand(values)
    call.pointers("sfb_ptrs", groups)
    return Operand(values, scale_view("sfb_ptrs", scaling.dtype, values.shape, scaling.block, indirect=True))


def grouped_product(
    call: Call,
    dtypes: Sequence[str],
    *,
    gated: bool = False,
    backward: bool = False,
    gate_layout: GateLayout = "blocks32",
) -> tuple[Epilogue, Scaling | None]:
    a, scaling, nibbles = _read_a(call, dtypes, True, 1)
    check_hints(call)
    (rows, depth, _), groups = a.values.shape, read_ends(call, "padded_offsets")
    if call.has("b_tensor") == call.has("b_ptrs"):
        call.fail("b_tensor", "(dense weights) or b_ptrs (discrete weights) must be given, and not both")
    if call.has("b_ptrs"):
        call.forbid(["sfb_tensor"], "with discrete weights")
        b = _discrete_weights(call, a.values, groups, scaling)
    else:
        call.forbid(["sfb_ptrs"], "with dense weights")
        # A row-major array has no strides to tell its major.
        transposed = call.choice("b_major", ("k", "n"), "k") == "n" and call.functional
        values = call.matrix(
            "b_tensor", [a.values.dtype], (call.get("stacked_n"), depth, groups), transposed=transposed, nibbles=nibbles
        )
        b = Operand(values, _scales(call, "sfb_tensor", values, scaling))
    _pin(call, "a_tensor", K=depth)
    _pin(call, b.values.buffer, N=b.values.shape[0])
    columns = _columns(
        call, "b_tensor" if call.has("b_tensor") else "n", b.values.shape[0], gated, gated and not backward, gate_layout
    )
    problem = Problem("ragged_rows", rows, columns, groups, depth, "padded_offsets")
    if call.flag("use_single_group_runtime_offsets"):
        if groups != 1:
            call.fail("use_single_group_runtime_offsets", f"needs exactly one expert, got {groups}")
        problem = problem._replace(kind="dense", ends=None)
    return Epilogue(call, problem, a, b, wide_product=gated and not backward, gate_layout=gate_layout), scaling


def input_dtype(epilogue: Epilogue) -> str:
    assert epilogue.a
    return epilogue.a.values.dtype


def reject_discrete_options(call: Call) -> None:
    if call.has("b_tensor"):
        call.forbid(("n", "b_dtype", "b_shape"), "with dense weights")
