"""Identifies a user's function for the compile cache: its code, and every value that it can reach.

The user's functions, classes and objects are described in full. Those of Python and of a few versioned libraries are
described by name. Of a module, only the attributes that some reached code names are read. Whatever cannot be described
makes the fingerprint unique, so that doubt costs a recompile and never gives a stale kernel.
"""

import copyreg
import dis
import hashlib
import logging
import os
import sys
import sysconfig
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from types import (
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from .._naming import find_by_name

logger = logging.getLogger("fusemm")

LITERALS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
"""The types whose `repr` is their whole value."""

# These are known by their version. Our own sources are a part of every cache key.
_VERSIONED = ("fusemm", "cutlass", "cuda", "numpy", "ml_dtypes", "torch", "jax", "jaxlib")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PICKLE_PROTOCOL = 4
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.

# Code that uses one of these may read attributes that it never spells out.
_REFLECTION = frozenset({"getattr", "vars", "globals", "eval", "exec", "__dict__", "attrgetter", "getmembers"})
# What Python keeps in a class for itself, some of it only from the class's first use on.
_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__doc__", "__slotnames__", "_abc_impl"})


class _Import(NamedTuple):
    name: str
    members: tuple[str, ...] | None
    level: int


class _References(NamedTuple):
    """What a piece of code, with the functions nested in it, looks up when it runs."""

    globals: frozenset[str]
    imports: tuple[_Import, ...]


@lru_cache(maxsize=1024)
def _references(code: CodeType) -> _References:
    names = set()
    imports = []
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":  # The two instructions before it load its other arguments.
            level, members = instructions[index - 2 : index]
            imports.append(_Import(instruction.argval, members.argval, level.argval))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = _references(constant)
            names |= nested.globals
            imports += nested.imports
    return _References(frozenset(names), tuple(imports))


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_standard(module_name: str | None) -> bool:
    """Whether it is one of Python's own modules, and not a user's file of the same name."""
    package = _package(module_name)
    path = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (path is None or path.startswith(_STANDARD_LIBRARY))


def _is_library(module_name: str | None) -> bool:
    return _package(module_name) in _VERSIONED or _is_standard(module_name)


class _Namespace(NamedTuple):
    """Attributes that are described only if some code names them."""

    members: Mapping[str, Any]
    is_users: bool
    described: set[str]


class _Description:
    """A running hash of the values that were added."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each value too, or another could take its id.
        self._names: set[str] = {"__getattr__"}
        self._namespaces: list[_Namespace] = []

    def finish(self) -> str:
        """Adds the attributes that were named, which may name more, and returns the digest."""
        while wanted := list(self._missing_attributes()):
            for namespace, name in wanted:
                namespace.described.add(name)
                self._write("attribute", name)
                self.add(namespace.members[name])
        return self._hash.hexdigest()

    def _missing_attributes(self) -> Iterator[tuple[_Namespace, str]]:
        reflects = not self._names.isdisjoint(_REFLECTION)
        for namespace in self._namespaces:
            names = self._names & namespace.members.keys()
            if reflects and namespace.is_users:
                names |= {name for name in namespace.members if not name.startswith("__")}
            for name in sorted(names - namespace.described):
                yield namespace, name

    def _write(self, *words: Any) -> None:
        self._hash.update(repr(words).encode())

    def _add_all(self, label: str, values: Iterable[Any]) -> None:
        listed = list(values)
        self._write(label, len(listed))
        for value in listed:
            self.add(value)

    def _watch(self, holder: Any, *, is_users: bool = False) -> None:
        self._namespaces.append(_Namespace(getattr(holder, "__dict__", {}), is_users, set()))

    def add(self, value: Any) -> None:
        """Describes `value` and all that it holds."""
        kind = type(value)
        if kind in LITERALS:
            self._write(value)
            if kind is str:  # It may be handed to `getattr`.
                self._names.add(value)
        elif kind is tuple:  # Whether equal tuples are one object differs from process to process.
            self._add_all("tuple", value)
        elif kind in (set, frozenset):
            self._add_all("set", sorted(value, key=self._sort_key))
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_object(value)

    def _sort_key(self, member: Any) -> str:
        """The order of a set differs from process to process, and that of its members' descriptions does not."""
        if type(member) in LITERALS:
            return repr(member)
        trial = _Description()
        trial._seen = dict(self._seen)
        trial.add(member)
        return trial._hash.hexdigest()

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._add_all("list", value)
        elif kind in (dict, MappingProxyType):
            self._add_all("dict", value.items())
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, MethodType):
            self._add_all("method", (value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._add_all(kind.__name__, [value.__func__])
        elif isinstance(value, property):
            self._add_all("property", (value.fget, value.fset))
        elif isinstance(value, ContextVar):
            self._add_all("context variable", (value.name, *_current(value)))
        elif isinstance(value, weakref.ref):
            self._add_all("weak reference", [value()])
        elif isinstance(value, GetSetDescriptorType | ClassMethodDescriptorType):  # A member of a class written in C.
            self._write(value)
        elif isinstance(value, _LOCKS):
            self._write("lock")
        elif value is os.environ:
            self._add_all("environment", sorted(value.items()))
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._write("array", value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
        elif _is_library(kind.__module__) and hasattr(kind, "__dlpack__") and hasattr(kind, "tolist"):
            self._add_all(f"tensor of {value.dtype}", [value.tolist()])
        else:
            self._add_instance(value)

    def _add_code(self, code: CodeType) -> None:
        self._write(code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_exceptiontable)
        self._write(code.co_argcount, code.co_kwonlyargcount, code.co_flags)
        self._names.update(code.co_names)
        self.add(code.co_consts)

    def _add_function(self, function: FunctionType) -> None:
        # CuTeDSL swaps the code of a decorated function when it first traces it.
        code = vars(function).get("_original_code", function.__code__)
        module_name = function.__globals__.get("__name__")  # `functools.wraps` overwrites `__module__`.
        self._write("function", module_name, code.co_qualname)
        self._watch(function)
        self._add_all("defaults", (function.__defaults__, function.__kwdefaults__))
        self._add_all("closure", map(_contents, function.__closure__ or ()))
        if function is os.getenv:
            self.add(os.environ)
        if _is_library(module_name):
            self._add_version(module_name)
            return
        self.add(code)
        self._add_all("annotations", function.__annotations__.items())
        self._add_file(code.co_filename)  # CuTeDSL compiles the text that is there, not the code that was loaded.
        references = _references(code)
        for name in sorted(references.globals & function.__globals__.keys()):
            self._add_all("global", (name, function.__globals__[name]))
        if references.globals & {"globals", "eval", "exec"}:
            self._namespaces.append(_Namespace(function.__globals__, is_users=True, described=set()))
        for name, members, level in references.imports:
            try:
                self.add(__import__(name, function.__globals__, None, members or (), level))
            except ImportError:
                self._write("missing", name)

    def _add_version(self, module_name: str | None) -> None:
        package = sys.modules.get(_package(module_name))
        self._write(str(getattr(package, "__version__", "")))

    def _add_file(self, path: str | None) -> None:
        if path and os.path.isfile(path):
            self._write(hashlib.sha256(Path(path).read_bytes()).digest())

    def _add_module(self, module: ModuleType) -> None:
        self._write("module", module.__name__)
        if _package(module.__name__) in _VERSIONED:
            self._add_version(module.__name__)
        elif _is_standard(module.__name__):
            self._watch(module)  # For the likes of `sys.argv` and `os.environ`.
        else:
            self._watch(module, is_users=True)
            self.add(type(module))
            self._add_file(vars(module).get("__file__"))

    def _add_class(self, cls: type) -> None:
        self._write("class", cls.__module__, cls.__qualname__)
        if _is_library(cls.__module__) and not _was_made_for_the_user(cls):
            self._add_version(cls.__module__)
            return
        self._add_all("bases", (type(cls), *cls.__bases__))
        members = vars(cls)
        self._add_all("members", [(name, members[name]) for name in sorted(members.keys() - _BOOKKEEPING)])

    def _add_instance(self, value: Any) -> None:
        """As `pickle` would take it apart, which covers partials, enums, slots and objects written in C."""
        kind = type(value)
        self.add(kind)
        if _is_library(kind.__module__):
            self._watch(value)
        else:  # Its own `__getstate__` may leave out something that the kernel reads.
            self.add(object.__getstate__(value))
        reducer = copyreg.dispatch_table.get(kind)
        parts: Any = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(parts, str):  # It goes by a global name, as a built-in or a cached function does.
            self._write(getattr(value, "__module__", None), parts)
            self.add(getattr(value, "__wrapped__", None))
        else:
            self._add_all("parts", [list(part) if isinstance(part, Iterator) else part for part in parts])


def _was_made_for_the_user(cls: type) -> bool:
    """A class from `make_dataclass` and its kin claims to belong to the module of Python's that made it."""
    if not _is_standard(cls.__module__) or not cls.__flags__ & _HEAP_TYPE:
        return False
    return find_by_name(cls.__module__, cls.__qualname__) is not cls


def _contents(cell: Any) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # The enclosing function has not assigned it yet.
        return ()


def _current(variable: ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


def fingerprint(value: Any) -> str:
    """A text that differs for values that may compile differently, and is otherwise the same in every process."""
    description = _Description()
    try:
        description.add(value)
        return description.finish()
    except Exception as error:  # Taking an object apart runs its own code, which may raise anything.
        logger.info("a kernel refers to something that no cache key can hold, so it is compiled anew: %r", error)
        return uuid.uuid4().hex
