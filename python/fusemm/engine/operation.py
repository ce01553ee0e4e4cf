"""Finds the program for a call by a cheap key, and runs it on the back end that holds the arrays."""

import inspect
import math
import os
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._typing import Stream
from ..program.call import Call
from ..program.steps import Program
from ..tensor_adapter import protocol
from ..tensor_adapter.protocol import ArrayInfo, Device, Recogniser, TensorAdapter
from ..tensor_adapter.torch_adapter import TorchAdapter
from . import keys
from .arguments import Placement, describe
from .outlook import Outlook, tracked
from .registry import MAX_PROGRAMS, operations
from .runners import DeviceRunner, HostRunner, Runner

_MAX_VARIANTS = 32  # Programs per key: torch tensors of one shape may differ in dtype, strides and more.
_MARGIN = "CUDNNFE_CLUSTER_OVERLAP_MARGIN"

# `os.environ.get` of a missing name costs 2 us, a tenth of a warm call.
_setting = getattr(os.environ, "_data", {}).get
Observer = Callable[["Operation", Mapping[str, Any], Runner], None]  # Gets a call's arguments, before it runs.
_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows it every call made meanwhile, by any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def recording() -> Iterator[list[Program]]:
    """Collects the program of every call made meanwhile, by any thread."""
    programs: list[Program] = []
    with observing(lambda operation, arguments, runner: programs.append(runner.program)):
        yield programs


def forget_programs() -> None:
    """So that the next call of each shape is lowered again."""
    for listener in protocol.listeners:
        listener()


def idle_clusters() -> int:
    """How many clusters the environment asks every GEMM to leave free."""
    text = os.environ.get(_MARGIN, "0")
    if not text.strip().isdecimal():
        raise ValueError(f"{_MARGIN} must be a whole number, got {text!r}")
    return int(text)


def stream_handle(stream: Stream) -> int:
    """A stream in any spelling, as the driver's handle."""
    handle: Any = getattr(stream, "cuda_stream", stream)
    try:
        return int(handle)
    except (TypeError, ValueError):
        raise ValueError(f"stream must be a CUstream, an int or have .cuda_stream; got {stream!r}") from None


def is_compiling() -> bool:
    """True while torch.compile traces the caller, which is found out without importing torch."""
    return False


is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]  # It traces this one instead.


def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Breaks the graph that torch.compile is tracing, to call the function as it is."""
    from . import torch_operator

    return torch_operator.untraced(function, *arguments)


def check_positive(program: Program, arguments: Mapping[str, Any]) -> None:
    """The values of floats are no part of a key, so this is checked on every call."""
    for name in program.positive_scalars:
        if not 0 < arguments[name] < math.inf:
            raise ValueError(f"{name} must be finite and positive, got {arguments[name]}")


def _name_of(define: Callable[[Call], None]) -> str:
    """The same in every process for a module's own function. Any other definition is known to this process alone."""
    if inspect.isfunction(define) and "<" not in define.__qualname__:
        name = f"{define.__module__}:{define.__qualname__}"
        if name not in operations:
            return name
    return f"local:{uuid.uuid4().hex}"


class Operation:
    """`define` checks a call's arguments and adds its steps. It runs once for each new set of shapes and options.

    To autodiff, the results are constants.
    """

    has_derivative = False
    """Whether the results vary smoothly with the inputs, so that taking them for constants must not pass in silence."""

    outlook: Outlook = Outlook()
    """What else is likely to be called, so that it can be compiled early."""

    def __init__(self, define: Callable[[Call], None]) -> None:
        self.define = define
        self.name = _name_of(define)
        self._runners: dict[Hashable, tuple[tuple[Recogniser, Runner], ...]] = {}
        self._lock = threading.Lock()
        self._last_reader: keys.Reader = keys.reads_nothing
        operations[self.name] = self
        protocol.listeners.append(self.clear)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Operation":
        """Like a function, it is its own copy: all that it holds is a cache."""
        return self

    def clear(self) -> None:
        """Forgets every program."""
        with self._lock:
            self._runners.clear()
            self._last_reader = keys.reads_nothing

    def __call__(self, arguments: Mapping[str, Any], stream: Stream = None) -> dict[str, Any]:
        """Allocates the outputs that were not given, and returns all of them by name."""
        if is_compiling():
            from . import torch_operator

            if stream is None and torch_operator.has_tensors(arguments):
                return torch_operator.call_in_graph(self.name, arguments)
            return outside_graph(self, arguments, stream)
        return self.runner(arguments, True)(arguments, None if stream is None else stream_handle(stream))

    def runner(self, arguments: Mapping[str, Any], allocating: bool, heed_watchers: bool = True) -> Runner:
        """What runs a call with these arguments, which have been checked by the time that it returns.

        Args:
            arguments: Arrays and options, by name.
            allocating: Whether outputs that were not given are made.
            heed_watchers: False for a caller that has itself seen to torch's dispatch modes and transforms.
        """
        try:
            found = self._last_reader(arguments)
            if found is None:
                reader = self._last_reader = keys.reader_for(arguments)
                found = reader(arguments)
                assert found
            signature, arrays = found
            key = (signature, allocating, _setting(b"CUDNNFE_CLUSTER_OVERLAP_MARGIN"), _setting(b"FUSEMM_MAINLOOP"))
            variants = self._runners.get(key, ())
        except (TypeError, RuntimeError):
            # An option is unhashable, or an array has no fixed shape. The checks will say which.
            key = None
            variants = ()
        for recognises, runner in variants:  # noqa: B007  The runner is used below.
            if recognises(arrays, heed_watchers):
                break
        else:
            runner = self._new_runner(arguments, allocating, heed_watchers, key)
        if _observers:
            for observer in tuple(_observers):
                observer(self, arguments, runner)
        if runner.program.positive_scalars:
            check_positive(runner.program, arguments)
        return runner

    def program(self, arguments: Mapping[str, Any], allocating: bool = True) -> tuple[Program, Placement]:
        """Runs the definition, and nothing else."""
        described, placement = describe(arguments)
        return self.declare(described, placement.adapter, allocating), placement

    def declare(self, described: Mapping[str, Any], adapter: TensorAdapter | None, allocating: bool) -> Program:
        """Runs the definition on arguments that `describe` has been through."""
        functional = bool(adapter and adapter.functional)
        if functional and not allocating:
            raise ValueError(
                "execute() writes into its outputs, and JAX arrays are immutable: call the wrapper instead"
            )
        call = Call(described, adapter.name if adapter else "unknown", allocating=allocating, functional=functional)
        self.define(call)
        return call.program

    def _new_runner(
        self, arguments: Mapping[str, Any], allocating: bool, heed_watchers: bool, key: Hashable | None
    ) -> Runner:
        described, placement = describe(arguments)
        adapter = placement.adapter
        arrays = {name: arguments[name] for name, value in described.items() if isinstance(value, ArrayInfo)}
        if isinstance(adapter, TorchAdapter):
            from . import torch_routes

            if self.has_derivative:
                torch_routes.warn_of_dropped_gradients(arrays)
            if torch_routes.needs_dispatcher(arrays, heed_watchers):
                from .torch_operator import DispatchedRunner

                return DispatchedRunner(self, described, placement, allocating)
        program = self.declare(described, adapter, allocating)
        assert adapter  # Every definition reads an array.
        following = partial(self.outlook.following, described, program, adapter, tracked(arrays))
        runner = _direct_runner(program, adapter, placement.device, following)
        if key is not None:
            self._keep(key, adapter.recogniser([*arrays.values()]), runner)
        return runner

    def _keep(self, key: Hashable, recognises: Recogniser, runner: Runner) -> None:
        with self._lock:
            others = self._runners.pop(key, ())
            if len(self._runners) >= MAX_PROGRAMS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = ((recognises, runner), *others[: _MAX_VARIANTS - 1])


def _direct_runner(
    program: Program, adapter: TensorAdapter, device: Device | None, following: Callable[[], list[Program]]
) -> Runner:
    if adapter.functional:
        from ..backends.xla.programs import XlaRunner

        return XlaRunner(program, idle_clusters(), device.type if device else None, following)
    assert device
    if device.type == "cpu":
        return HostRunner(program, adapter, device)
    return DeviceRunner(program, adapter, device, idle_clusters(), following)
