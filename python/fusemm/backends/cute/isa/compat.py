"""Every difference between the CuTeDSL releases that we support, each detected once from the API itself."""

import inspect
import platform
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import cutlass
from cutlass import cute
from cutlass._mlir.dialects import nvvm, scf
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionBase

SUPPORTED = "fusemm supports nvidia-cutlass-dsl 4.5 to 4.9"
_NEEDED = ("make_rmem_tensor", "runtime.load_module", "runtime.make_fake_stream", "nvgpu.OperandMajorMode")


def check_installed(api: Any = cute) -> None:
    for path in _NEEDED:
        if reduce(lambda owner, name: getattr(owner, name, None), path.split("."), api) is None:
            found = getattr(cutlass, "__version__", "of unknown version")
            raise RuntimeError(f"The installed CuTeDSL, {found}, has no cute.{path}. {SUPPORTED}.")


check_installed()

AddressSpace: Any = getattr(cutlass, "AddressSpace", None) or cute.AddressSpace


@cache
def _parameters(function: Callable[..., Any], name: str) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"The signature of CuTeDSL's {name} cannot be inspected. {SUPPORTED}.") from error


def if_else(condition: Any) -> Any:
    keyword = "has_else" if "has_else" in _parameters(scf.IfOp.__init__, "scf.IfOp") else "hasElse"
    return scf.IfOp(condition, [], **{keyword: True})


@cache
def export_for_any_processor() -> dict[str, str]:
    """Options of `export_to_c`. Before 4.9 there are none, and host code suits only the processor that compiled it."""
    if "host_cpu" not in _parameters(TVMFFIJitCompiledFunctionBase.export_to_c, "export_to_c"):
        return {}
    return {"host_cpu": "x86-64" if platform.machine() == "x86_64" else "generic"}


def sharing_an_sm(blocks: int) -> dict[str, int]:
    """Options of a launch, so that this many blocks fit on an SM.

    Without a carveout, the DSL would ask whichever GPU it compiles on. Where it takes none, registers are not limited,
    and fewer blocks may run at once.
    """
    if blocks > 1 and "preferred_smem_carveout" in _parameters(BaseDSL.LaunchConfig, "LaunchConfig"):
        return {"min_blocks_per_mp": blocks, "preferred_smem_carveout": 100}
    return {"min_blocks_per_mp": 1}


def cache_policy(bits: int) -> Any:
    """As a run-time value, since 4.5 cannot take a constant here."""
    return cutlass.Int64(cutlass.Int64(bits).ir_value())


def atomicrmw(op: Any, ptr: Any, a: Any, *, loc: Any = None, ip: Any = None, **options: Any) -> Any:
    """`nvvm.atomicrmw`, which in 4.5 wants its result's type first. Every atomic goes through here."""
    leading = {"res": a.type} if "res" in _parameters(nvvm.atomicrmw, "nvvm.atomicrmw") else {}
    return nvvm.atomicrmw(**leading, op=op, ptr=ptr, a=a, loc=loc, ip=ip, **options)


def _word_at(address: Any) -> Any:
    return cute.make_ptr(cutlass.Int32, address, AddressSpace.gmem, assumed_align=4).llvm_ptr


def atomic_max(address: Any, value: Any) -> None:
    """Of signed 32-bit integers in global memory."""
    atomicrmw(nvvm.AtomicOpKind.MAX, _word_at(address), value.ir_value())


def atomic_increment(address: Any) -> Any:
    """Returns the count before. Unlike an addition, the compiler does not spread it over a warp and wait for it."""
    return cutlass.Int32(atomicrmw(nvvm.AtomicOpKind.INC, _word_at(address), cutlass.Int32(2**31 - 1).ir_value()))


def atomic_add(pointer: Any, value: Any) -> None:
    """Of floats, at a CuTe pointer."""
    atomicrmw(nvvm.AtomicOpKind.FADD, pointer.llvm_ptr, value.ir_value())


def decorator_of(function: Any) -> str | None:
    """ "kernel", "jit" or None. Older releases record it only in the closure of their wrapper."""
    if not hasattr(function, "_dsl_cls"):
        return None
    kind = getattr(function, "_decorator_kind", None)
    return kind or ("kernel" if "kernel" in inspect.getclosurevars(function).nonlocals["executor_name"] else "jit")
