"""Turns a call's arguments into the key under which its runner is kept."""

import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..tensor_adapter import protocol
from ..tensor_adapter.protocol import adapter_for

# Gives the key and the arrays, or None for arguments of other names or types than it was written for.
Reader = Callable[[Mapping[str, Any]], tuple[Hashable, tuple[Any, ...]] | None]

_MAX_READERS = 1024
_readers: dict[Hashable, Reader] = {}
protocol.listeners.append(_readers.clear)


def is_float(value: Any) -> bool:
    """Floats reach a kernel at run time, so that their values are no part of a key."""
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def reads_nothing(arguments: Mapping[str, Any]) -> None:
    """The reader of an operation that has yet to be called."""


def reader_for(arguments: Mapping[str, Any]) -> Reader:
    """The reader of arguments with these names and types."""
    form = (*arguments, *map(type, arguments.values()))
    reader = _readers.get(form)
    if reader is None:
        if len(_readers) >= _MAX_READERS:
            _readers.clear()
        reader = _readers[form] = _write_reader(arguments)
    return reader


def _write_reader(arguments: Mapping[str, Any]) -> Reader:
    """Writes it out as source, since a loop over 35 arguments would take as long as the launch.

    For `{"x": array, "bias": None, "alpha": 1.0, "major": "n"}` it amounts to:

        def read(arguments):
            if [*arguments] != names: return None
            v0, v1, v2, v3, = arguments.values()
            if type(v0) is type0 and v1 is None and type(v2) is type2 and type(v3) is type3:
                return (form, key0(v0), v3), (v0,)
    """
    scope: dict[str, Any] = {"names": [*arguments], "form": object()}
    variables = []
    checks = []
    key_parts = ["form"]
    arrays = []
    for index, value in enumerate(arguments.values()):
        variable = f"v{index}"
        variables.append(variable)
        if value is None:
            checks.append(f"{variable} is None")
            continue
        scope[f"type{index}"] = type(value)
        checks.append(f"type({variable}) is type{index}")
        if adapter := adapter_for(value):
            scope[f"key{index}"] = adapter.quick_key()
            key_parts.append(f"key{index}({variable})")
            arrays.append(variable)
        elif isinstance(value, list):
            key_parts.append(f"tuple({variable})")
        elif not is_float(value):
            key_parts.append(variable)
    source = (
        "def read(arguments):\n"
        "    if [*arguments] != names: return None\n"
        f"    {_as_tuple(variables)} = arguments.values()\n"
        f"    if {' and '.join(checks)}:\n"
        f"        return {_as_tuple(key_parts)}, {_as_tuple(arrays)}"
    )
    exec(source, scope)
    return scope["read"]


def _as_tuple(expressions: list[str]) -> str:
    return "(" + "".join(f"{expression}, " for expression in expressions) + ")"
