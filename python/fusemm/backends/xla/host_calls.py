"""Calls the host back end from code that XLA's partitioner asks for.

That code is traced while XLA compiles, when the executable's callbacks are already fixed: JAX drops any new one. So one
callback is added beforehand, and passes each call on by its number.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

Arrays = dict[str, Any]
Callback = Callable[[Any, Arrays, Arrays], None]  # Of XLA's context, the outputs and the inputs.

_TARGET = "xla_buffer_python_cpu_callback"  # What `jax.experimental.buffer_callback` lowers to.


class HostCalls:
    """The one callback, in the module that is being lowered."""

    def __init__(self, module_context: Any) -> None:
        self._calls: list[tuple[Callback, list[str], list[str]]] = []
        self._index = np.uint64(len(module_context.host_callbacks))
        module_context.add_host_callback(self._pass_on)

    def _pass_on(self, context: Any, number: Any, *buffers: Any) -> tuple[()]:
        callback, input_names, output_names = self._calls[int(np.asarray(number))]
        inputs = dict(zip(input_names, buffers[: len(input_names)], strict=True))
        outputs = dict(zip(output_names, buffers[len(input_names) :], strict=True))
        callback(context, outputs, inputs)
        return ()

    def call(self, callback: Callback, results: Arrays, given: Arrays) -> Arrays:
        """As `buffer_callback(callback, results)(given)`."""
        number = np.int32(len(self._calls))
        self._calls.append((callback, list(given), list(results)))
        outputs = jax.ffi.ffi_call(_TARGET, list(results.values()))(number, *given.values(), index=self._index)
        return dict(zip(results, outputs, strict=True))


class NoCalls:
    """For tracing that only asks for types. What it traces cannot be compiled."""

    def call(self, callback: Callback, results: Arrays, given: Arrays) -> Arrays:
        """As `HostCalls.call`."""
        return dict(zip(results, jax.ffi.ffi_call("fusemm_types_only", list(results.values()))(), strict=True))


current: ContextVar[HostCalls | NoCalls | None] = ContextVar("host_calls", default=None)


@contextmanager
def using(host_calls: HostCalls | NoCalls | None) -> Iterator[None]:
    """Programs that are traced meanwhile run through `host_calls`, unless that is None."""
    token = current.set(host_calls)
    try:
        yield
    finally:
        current.reset(token)
