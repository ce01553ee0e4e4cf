"""The few things that our kernels need from CuTeDSL's builder. Only this and `compat` use its lower layers.

Kernels are plain Python that runs once, while tracing. `if` and `for` are therefore compile-time, and run-time control
flow is spelled `with when(...)` and `for i in loop(...)`. A value that changes inside them lives in a `Var`.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf

from . import compat

Scalar = Any  # A Python number, or a DSL number known only at run time.

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}


class Var:
    """A mutable number, kept in a register."""

    def __init__(self, value: Scalar) -> None:
        value = _dynamic(value)
        self._cell = cute.make_rmem_tensor((1,), type(value))
        self.set(value)

    def get(self) -> Scalar:
        return self._cell[0]

    def set(self, value: Scalar) -> None:
        self._cell[0] = _dynamic(value)


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


def branches(condition: Scalar) -> Iterator[bool]:
    """A run-time if/else: the loop's body is traced once for True and once for False."""
    branch = compat.if_else(Boolean(condition).ir_value())
    for taken, block in ((True, branch.then_block), (False, branch.else_block)):
        with ir.InsertionPoint(block):
            yield taken
            scf.YieldOp([])


def repeat_while(condition: Any) -> Iterator[None]:
    """A run-time loop that calls `condition()` before each pass."""
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(op.after.blocks.append()):
        yield
        scf.YieldOp([])


def loop(start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Scalar]:
    """A run-time `range`, never unrolled."""
    kind = type(_dynamic(start))
    op = scf.ForOp(*(kind(bound).ir_value() for bound in (start, stop, step)))
    op.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with ir.InsertionPoint(op.body):
        yield kind(op.induction_variable)
        scf.YieldOp([])


def _dynamic(value: Scalar) -> Any:
    if isinstance(value, int | Boolean):
        return Int32(value)
    return Float32(value) if isinstance(value, float) else value


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(condition, bool):
        return a if condition else b
    a = _dynamic(a)
    b = _dynamic(b)
    return type(a)(arith.select(condition.ir_value(), a.ir_value(), type(a)(b).ir_value()))


def least(a: Scalar, b: Scalar) -> Scalar:
    return select(a < b, a, b)


def greatest(a: Scalar, b: Scalar) -> Scalar:
    return select(a < b, b, a)


def quotient(a: Scalar, b: Scalar) -> Scalar:
    """`a // b` for numbers that are not negative, without the sign fix-ups."""
    return Int32(arith.divui(Int32(a).ir_value(), Int32(b).ir_value()))


def remainder(a: Scalar, b: int) -> Scalar:
    return a % b if isinstance(a, int) else a - quotient(a, b) * b


def as_float(bits: Scalar) -> Scalar:
    return Float32(arith.bitcast(Float32.mlir_type, Int32(bits).ir_value()))


def as_bits(value: Scalar) -> Scalar:
    if isinstance(value, float):
        return struct.unpack("i", struct.pack("f", value))[0]
    return Int32(arith.bitcast(Int32.mlir_type, value.ir_value()))


def ptx(text: str, *inputs: Scalar, out: Any = (), update: Sequence[Scalar] = (), pure: bool = False) -> Any:
    """Inline PTX. `$0`, `$1`, ... number the results first, then the inputs.

    The results are of the type or types `out`, or are new values of the registers `update`.
    """
    types = [type(value) for value in update] or (list(out) if isinstance(out, tuple) else [out])
    values = [_dynamic(value) for value in inputs]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in types] + [_CONSTRAINTS[type(value)] for value in values]
    constraints += [str(index) for index in range(len(update))] + ([] if pure else ["~{memory}"])
    fields = [kind.mlir_type for kind in types]
    result_type = llvm.StructType.get_literal(fields) if len(fields) > 1 else next(iter(fields), None)
    operands = [value.ir_value() for value in (*values, *update)]
    result = llvm.inline_asm(
        result_type,
        operands,
        text,
        ",".join(constraints),
        has_side_effects=not pure,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if len(types) == 1:
        results = [types[0](result)]
    else:
        results = [kind(llvm.extractvalue(kind.mlir_type, result, [index])) for index, kind in enumerate(types)]
    return results if isinstance(out, tuple) else results[0]


def instruction(name: str, out: Any) -> Callable[..., Scalar]:
    """One that has a single result and no other effect."""

    def apply(*operands: Scalar) -> Scalar:
        places = ", ".join(f"${index}" for index in range(len(operands) + 1))
        return ptx(f"{name} {places};", *operands, out=out, pure=True)

    return apply


def registers(first: int, count: int) -> str:
    """A PTX vector of `count` operands, from number `first` on."""
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def shared_base() -> Scalar:
    """The address of the launch's shared memory, which starts on the 1024-byte boundary that swizzles need."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())
