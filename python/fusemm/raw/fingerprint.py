"""Identifies a user's function for the compile cache: its code, and the functions and constants that it refers to."""

import hashlib
import inspect
import sysconfig
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), *(str(Path(sysconfig.get_path(name))) for name in ("purelib", "platlib")))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    value = value.name if isinstance(value, ContextVar) else value
    value = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
    if id(value) in seen:
        return
    if not isinstance(value, FunctionType | ModuleType | type):
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        yield repr([*value] if isinstance(value, dict) else type(value) if members else value)
        for member in members:
            yield from _describe(member, seen)
        return
    seen.add(id(value))
    home = value if isinstance(value, ModuleType) else inspect.getmodule(value)
    path = getattr(home, "__file__", None) or ""
    yield f"{getattr(home, '__name__', '')}.{getattr(value, '__qualname__', '')}"
    if path.endswith(".py") and Path(path).exists():
        yield Path(path).read_text()
    if path.startswith(_INSTALLED) or getattr(home, "__name__", "").startswith("cutlass"):
        referred = []  # Libraries are covered by their own file, and CuTeDSL by its version.
    elif isinstance(value, FunctionType):
        referred = [value.__globals__[name] for name in sorted({*_names(value.__code__)} & {*value.__globals__})]
    else:
        referred = [member for member in vars(value).values() if isinstance(member, FunctionType)]
    if isinstance(value, FunctionType):
        referred += [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    for member in referred:
        yield from _describe(member, seen)


def fingerprint(value: Any) -> str:
    """An object whose `repr` holds its address never matches in another process, which costs only a recompile."""
    return hashlib.sha256("\0".join(_describe(value, set())).encode()).hexdigest()
