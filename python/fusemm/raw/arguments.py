"""Sorts the arguments of a user's kernel into tensors, numbers and constants, and checks each."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from numbers import Integral
from types import FunctionType, ModuleType
from typing import Any

import cutlass
import numpy as np
from cutlass import cute

from ..formats.dtypes import CUTLASS_NAMES, FP4
from ..program.call import RUNTIME_FLOAT, Call
from ..tensor_adapter.protocol import ArrayInfo
from .dispatch import Parameter
from .fingerprint import LITERALS, fingerprint

_TENSOR_DTYPES = [name for name in CUTLASS_NAMES if name not in (FP4, "bool")]
_WORD = 0xFFFFFFFF
_SNAPSHOT_DEPTH = 4  # Deeper values may hold themselves, which only `fingerprint` can follow.


@dataclass(frozen=True)
class _Unhashed:
    """Carries a value through a cache key without being a part of it."""

    value: Any = field(compare=False)


def _members(value: Any) -> Iterable[Any] | None:
    """All that a container or a plain object holds, or None for any other value."""
    kind = type(value)
    if isinstance(value, tuple | list) and not hasattr(value, "__dict__"):
        return value
    if kind is dict:
        return value.items()
    if kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not hasattr(kind, "__slots__"):
        return vars(value).items()
    return None


def _snapshot(value: Any, depth: int = 0) -> Any:
    """Differs once the value has changed. It is taken on every call, so it avoids `fingerprint` where it can."""
    if type(value) in LITERALS or isinstance(value, np.generic):
        return repr(value)  # The text tells 1 from 1.0 and True.
    if isinstance(value, type | FunctionType | ModuleType | Enum):
        return value
    try:
        hash(value)
        identity = value
    except TypeError:  # A program keeps this very object, which may change, so it must not serve an equal one.
        identity = id(value)
    members = _members(value) if depth < _SNAPSHOT_DEPTH else None
    if members is None:
        return identity, fingerprint(value)
    return identity, type(value), tuple(_snapshot(member, depth + 1) for member in members)


def boxed(constant: Any) -> tuple[Any, Hashable]:
    """A `Constexpr` argument as it travels to the program cache, where a bare float would count as a run-time value."""
    members = constant if isinstance(constant, tuple) else (constant,)
    if LITERALS.issuperset(map(type, members)):
        return constant, repr(constant)
    return _Unhashed(constant), _snapshot(constant)


def _number_type(annotation: Any) -> Any:
    return annotation if isinstance(annotation, type) and issubclass(annotation, cutlass.Numeric) else None


def _fits(value: Any, number_type: Any) -> bool:
    if number_type.is_float:
        return number_type.width <= 32 and (value is RUNTIME_FLOAT or isinstance(value, Integral))
    lowest = -(2 ** (number_type.width - 1)) if getattr(number_type, "signed", False) else 0
    return isinstance(value, Integral) and lowest <= int(value) < lowest + 2**number_type.width


class Arguments:
    """Collects what a launch needs of one call's arguments."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.parameters: list[Parameter] = []
        self.arrays: dict[str, ArrayInfo] = {}
        self.sizes: dict[str, int] = {}  # Extents, strides and integers, which a launch passes as 64-bit words.
        self.floats: dict[str, float | None] = {}  # None for one that is read anew on each call.
        self.integers: dict[str, int] = {}
        self.constants: dict[str, Any] = {}

    def add(self, name: str, annotation: Any, is_output: bool) -> None:
        """The annotation decides what the argument is; without one, its value does."""
        number_type = _number_type(annotation)
        is_array = isinstance(self._call.get(name), ArrayInfo)
        if is_output or annotation is cute.Tensor or (is_array and not number_type):
            self._add_tensor(name)
        else:
            self._add_number(name, number_type)

    def add_constant(self, name: str) -> None:
        """Reads an argument that was `boxed`."""
        constant, _ = self._call.get(f"{name}.constant")
        self.constants[name] = constant.value if isinstance(constant, _Unhashed) else constant
        self.parameters.append(Parameter(name, "constant"))

    def _add_tensor(self, name: str) -> None:
        info = self._call.array(name, _TENSOR_DTYPES)
        if min(info.strides, default=0) < 0 or max(info.shape, default=0) >= 2**31:
            problem = f"must have no negative stride and no axis of 2^31, got {info.shape} and {info.strides}"
            self._call.fail(name, problem)
        self._call.use(name)
        self.arrays[name] = info
        shape = info.shape or (1,)
        strides = info.strides or (1,)
        self.sizes |= {f"{name}.shape{axis}": extent for axis, extent in enumerate(shape)}
        self.sizes |= {f"{name}.stride{axis}": stride for axis, stride in enumerate(strides)}
        reach = sum(extent * stride for extent, stride in zip(shape, strides, strict=True))
        parameter = Parameter(
            name,
            "tensor",
            info.dtype,
            rank=len(shape),
            last_is_contiguous=strides[-1] == 1,
            last_is_single=shape[-1] == 1,
            small=reach < 2**31,
        )
        self.parameters.append(parameter)

    def _add_number(self, name: str, number_type: Any) -> None:
        value = self._call.get(name)
        if number_type is None:
            number_type = cutlass.Float32 if value is RUNTIME_FLOAT else cutlass.Int32
        type_name = number_type.__name__
        if not _fits(value, number_type):
            found = "an array" if isinstance(value, ArrayInfo) else repr(value)
            problem = f"must be a number that fits {type_name}, with floats at most 32 bits; got {found}"
            self._call.fail(name, problem, TypeError)
        if number_type.is_float:
            self.floats[name] = None if value is RUNTIME_FLOAT else float(value)
            self.parameters.append(Parameter(name, "float", type_name))
        else:
            self.integers[name] = value
            self.sizes[f"{name}.high"] = (int(value) >> 32) & _WORD
            self.sizes[f"{name}.low"] = int(value) & _WORD
            self.parameters.append(Parameter(name, "integer", type_name))
