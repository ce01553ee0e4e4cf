"""Finds the program for a call by a cheap key, and runs it on the back end that holds the arrays."""

import math
import numbers
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..program.call import RUNTIME_FLOAT, Call
from ..program.steps import Program
from ..tensor_adapter import protocol
from ..tensor_adapter.protocol import ArrayInfo, Device, TensorAdapter, adapter_for
from .runners import DeviceRunner, HostRunner, Runner

MAX_PROGRAMS = 1024  # Per operation. They hold sizes, not code, and one takes milliseconds to rebuild.
_MARGIN = "CUDNNFE_CLUSTER_OVERLAP_MARGIN"

# `os.environ.get` of a missing name costs 2 us, a tenth of a warm call.
_setting = getattr(os.environ, "_data", {}).get


def _is_float(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _key_maker(arguments: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Hashable]:
    """A function from arguments of these names and types to their key, and from any others to None.

    It is written out as source, since a loop over 35 arguments would take as long as the launch. A float's value is
    no part of the key.
    """
    scope: dict[str, Any] = {"names": [*arguments], "form": object()}
    checks, parts = [], ["form"]
    for index, value in enumerate(arguments.values()):
        adapter, name = adapter_for(value), f"v{index}"
        scope[f"type{index}"] = type(value)
        checks.append(f"{name} is None" if value is None else f"type({name}) is type{index}")
        if adapter or isinstance(value, list):
            scope[f"sign{index}"] = adapter.signature if adapter else tuple
            parts.append(f"sign{index}({name})")
        elif value is not None and not _is_float(value):
            parts.append(name)
    exec(
        "def key(arguments):\n"
        "    if [*arguments] != names: return None\n"
        f"    {', '.join(f'v{index}' for index in range(len(arguments)))}, = arguments.values()\n"
        f"    return ({', '.join(parts)},) if {' and '.join(checks)} else None",
        scope,
    )
    return scope["key"]


@lru_cache(MAX_PROGRAMS)
def _key_maker_cell(names: tuple[str, ...], types: tuple[type, ...]) -> list[Any]:
    return []


protocol.listeners.append(_key_maker_cell.cache_clear)
_recordings: list[list[Program]] = []


@contextmanager
def recording() -> Iterator[list[Program]]:
    """Collects the program of every call made meanwhile, by any thread."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def forget_programs() -> None:
    """So that the next call of each shape is lowered again."""
    for listener in protocol.listeners:
        listener()


def idle_clusters() -> int:
    text = os.environ.get(_MARGIN, "0")
    if not text.strip().isdecimal():
        raise ValueError(f"{_MARGIN} must be a whole number, got {text!r}")
    return int(text)


def stream_handle(stream: Any) -> int:
    try:
        return int(getattr(stream, "cuda_stream", stream))
    except (TypeError, ValueError):
        raise ValueError(f"stream must be a CUstream, an int or have .cuda_stream; got {stream!r}") from None


class Placement:
    """The one library and device that a call's arrays share."""

    def __init__(self, label: Callable[[str], str] = str) -> None:
        self.adapter: TensorAdapter | None = None
        self.device: Device | None = None
        self._label, self._adapter_from, self._device_from = label, "", ""

    def add(self, name: str, adapter: TensorAdapter | None, device: Device | None) -> None:
        name = self._label(name)
        if adapter and self.adapter is None:
            self.adapter, self._adapter_from = adapter, name
        if adapter and self.adapter and adapter is not self.adapter:
            raise ValueError(
                f"{name} is a {adapter.name} array, but {self._adapter_from} is a {self.adapter.name} array"
            )
        if device and self.device is None:
            if device.type not in ("cpu", "cuda"):
                raise ValueError(f"{name} must be on the CPU or a CUDA device, got {device}")
            self.device, self._device_from = device, name
        if device and self.device and device != self.device:
            wanted = "a CUDA tensor on" if self.device.type == "cuda" else "on"
            raise ValueError(f"{name} must be {wanted} {self.device}, as {self._device_from} is, but is on {device}")


def abstracted(value: Any) -> Any:
    """What a definition may see of an argument that is no array."""
    return RUNTIME_FLOAT if _is_float(value) else tuple(value) if isinstance(value, list) else value


def check_positive(program: Program, arguments: Mapping[str, Any]) -> None:
    for name in program.positive_scalars:
        if not 0 < arguments[name] < math.inf:
            raise ValueError(f"{name} must be finite and positive, got {arguments[name]}")


class Operation:
    """`define` checks a call's arguments and adds its steps. It runs once for each new set of shapes and options."""

    def __init__(self, define: Callable[[Call], None]) -> None:
        self.define = define
        self._runners: dict[Hashable, Runner] = {}
        self._lock = threading.Lock()
        self._last_key_maker: Callable[[Mapping[str, Any]], Hashable] = lambda arguments: None
        protocol.listeners.append(self.clear)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Operation":
        """It holds only a function and what was worked out from it, so copies of its holder share it."""
        return self

    def clear(self) -> None:
        with self._lock:
            self._runners.clear()
            self._last_key_maker = lambda arguments: None

    def __call__(self, arguments: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        """Allocates the outputs that were not given, and returns all of them by name."""
        return self.runner(arguments, True)(arguments, None if stream is None else stream_handle(stream))

    def runner(self, arguments: Mapping[str, Any], allocating: bool) -> Runner:
        signature = self._last_key_maker(arguments)
        if signature is None:
            cell = _key_maker_cell(tuple(arguments), tuple(map(type, arguments.values())))
            if not cell:
                cell.append(_key_maker(arguments))
            self._last_key_maker, signature = cell[0], cell[0](arguments)
        key = (signature, allocating, _setting(b"CUDNNFE_CLUSTER_OVERLAP_MARGIN"), _setting(b"FUSEMM_MAINLOOP"))
        try:
            runner = self._runners.get(key)
        except TypeError:  # Some argument is unhashable; the definition will say which.
            return self._new_runner(arguments, allocating)
        if runner is None:
            runner = self._new_runner(arguments, allocating)
            with self._lock:
                if len(self._runners) >= MAX_PROGRAMS:
                    del self._runners[next(iter(self._runners))]
                self._runners[key] = runner
        if _recordings:
            _recordings[-1].append(runner.program)
        if runner.program.positive_scalars:
            check_positive(runner.program, arguments)
        return runner

    def program(self, arguments: Mapping[str, Any], allocating: bool = True) -> tuple[Program, Placement]:
        placement, described = Placement(), {}
        for name, value in arguments.items():
            adapter = adapter_for(value)
            described[name] = adapter.describe(value) if adapter else abstracted(value)
            if isinstance(described[name], ArrayInfo):
                placement.add(name, adapter, described[name].device)
        adapter = placement.adapter
        functional = bool(adapter and adapter.functional)
        if functional and not allocating:
            raise ValueError(
                "execute() writes into its outputs, and JAX arrays are immutable: call the wrapper instead"
            )
        call = Call(described, adapter.name if adapter else "unknown", allocating=allocating, functional=functional)
        self.define(call)
        return call.program, placement

    def _new_runner(self, arguments: Mapping[str, Any], allocating: bool) -> Runner:
        program, placement = self.program(arguments, allocating)
        adapter, device = placement.adapter, placement.device
        assert adapter  # Every definition reads an array.
        if adapter.functional:
            from ..backends.xla.programs import XlaRunner

            return XlaRunner(program, idle_clusters(), device.type if device else None)
        assert device
        if device.type == "cpu":
            return HostRunner(program, adapter, device)
        return DeviceRunner(program, adapter, device, idle_clusters())
