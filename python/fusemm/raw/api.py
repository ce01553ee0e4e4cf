"""`fusemm.kernel`: a user's CuTeDSL code with our array adapters, streams and cache."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import cutlass
from cutlass import cute

from ..backends.cute.isa import compat
from ..engine.operation import Operation
from ..formats.dtypes import CUTLASS_NAMES, FP4
from ..program.call import RUNTIME_FLOAT, Call
from ..program.steps import Custom
from ..tensor_adapter import is_jax_array, is_torch_tensor
from ..tensor_adapter.protocol import ArrayInfo
from .dispatch import Dispatch, Parameter
from .fingerprint import fingerprint

Counts = int | Sequence[int]
_DEFAULT_GROUPS = {1: (256,), 2: (32, 8), 3: (32, 4, 2)}
_MAX_GROUP, _MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_OUR_ARGUMENTS = ("thread_count", "group_size", "stream")
_DTYPES = [name for name in CUTLASS_NAMES if name not in (FP4, "bool")]


def _counts(call: Call, name: str, least: int) -> tuple[int, ...]:
    value = call.get(name)
    counts: Any = value if isinstance(value, tuple) else (value,)
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, Integral) and least <= int(n) < 2**31 - 1024 for n in counts):
        call.fail(name, f"must be one to three integers from {least} to about 2^31, got {value!r}")
    return tuple(map(int, counts))


def _geometry(call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    threads = _counts(call, "thread_count", 0)
    group = _counts(call, "group_size", 1) if call.has("group_size") else _DEFAULT_GROUPS[len(threads)]
    if len(group) != len(threads) or math.prod(group) > 1024 or any(map(int.__gt__, group, _MAX_GROUP)):
        call.fail(
            "group_size", f"must have {len(threads)} axes, at most 1024 threads, and at most 64 along z; got {group}"
        )
    if any(count > size * limit for count, size, limit in zip(threads, group, _MAX_GRID, strict=False)):
        call.fail("thread_count", f"needs more than 65535 groups of {group} along y or z, got {threads}")
    return threads, group


class Kernel:
    """Call it with the function's arguments and `thread_count`. It returns its outputs: one array, or a tuple."""

    def __init__(self, function: Callable[..., Any], outputs: Sequence[str], host: Callable[..., None] | None) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"function must be a Python function, plain or decorated by CuTeDSL; got {function!r}")
        self.__name__, self.__doc__, self._host = function.__name__, function.__doc__, host
        self.is_entry_point, self._function = compat.decorator_of(function) == "kernel", function
        parameters = [*inspect.signature(function, eval_str=True).parameters.values()]
        self._signature = inspect.Signature(parameters[0 if self.is_entry_point else 1 :])
        self.names = list(self._signature.parameters)
        self.outputs = (outputs,) if isinstance(outputs, str) else (*outputs,)
        self._constants = {
            p.name for p in parameters if getattr(p.annotation, "__origin__", p.annotation) is cutlass.Constexpr
        }
        for parameter in self._signature.parameters.values():
            if parameter.kind != parameter.POSITIONAL_OR_KEYWORD or parameter.name in _OUR_ARGUMENTS:
                raise TypeError(
                    f"{self.__name__}'s parameter {parameter} must be an ordinary one, of another name than ours"
                )
        if not self.outputs or set(self.outputs) - set(self.names):
            raise ValueError(f"outputs must name those of {self.names} that {self.__name__} writes, got {self.outputs}")
        self._operation = Operation(self._define)
        self.reverse: Kernel | None = None

    def __repr__(self) -> str:
        """Without an address, which would change the fingerprint of code that names this kernel in every process."""
        return f"<fusemm.kernel {self.__name__}>"

    def backward(self, function: Callable[..., Any], *, host: Callable[..., None] | None = None) -> Any:
        """Attaches the gradient. Its parameters are found by name: any of the forward's, and `grad_<name>`.

        That is the incoming gradient for an output, and for an input a buffer of zeros to fill. It runs over the same
        threads. Returns the backward kernel, which can also be called by itself.
        """
        names = [*inspect.signature(function).parameters]
        written = [f"grad_{name}" for name in self.names if name not in self.outputs and f"grad_{name}" in names]
        if (compat.decorator_of(function) == "kernel") != self.is_entry_point:
            kinds = ("a plain device function", "a @cute.kernel entry point")
            raise TypeError(f"backward must be {kinds[self.is_entry_point]}, as {self.__name__} is")
        if not written:
            raise TypeError(f"backward must have a parameter grad_<name> for some input of {self.__name__}")
        reverse = Kernel(function, written, host)
        if unknown := [
            name for name in reverse.names if name.removeprefix("grad_") not in self.names and name not in self.names
        ]:
            raise TypeError(f"backward's parameters {unknown} are neither {self.__name__}'s nor their gradients")
        self.reverse = reverse
        return reverse

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._function)

    def _parameter(self, call: Call, name: str, sizes: dict[str, int]) -> Parameter:
        value, wanted = call.get(name), self._signature.parameters[name].annotation
        if name in self._constants:
            return Parameter(name, "constant", call.get(f"{name}.constant")[0])
        number: Any = wanted if isinstance(wanted, type) and issubclass(wanted, cutlass.Numeric) else None
        if name in self.outputs or wanted is cute.Tensor or (isinstance(value, ArrayInfo) and not number):
            info = call.array(name, _DTYPES)
            if min(info.strides, default=0) < 0 or max(info.shape, default=0) >= 2**31:
                call.fail(
                    name, f"must have no negative stride and no axis of 2^31, got {info.shape} and {info.strides}"
                )
            if not self._host and info.device and info.device.type == "cpu":
                call.fail(name, f"is a host array, and {self.__name__} runs only on a GPU")
            call.use(name)
            shape, strides = info.shape or (1,), info.strides or (1,)
            sizes |= {f"{name}.shape{axis}": extent for axis, extent in enumerate(shape)}
            sizes |= {f"{name}.stride{axis}": step for axis, step in enumerate(strides)}
            small = sum(extent * step for extent, step in zip(shape, strides, strict=True)) < 2**31
            return Parameter(name, "tensor", info.dtype, len(shape), strides[-1] == 1, shape[-1] == 1, small)
        number = number or (cutlass.Float32 if value is RUNTIME_FLOAT else cutlass.Int32)
        if number.is_float and number.width <= 32 and (value is RUNTIME_FLOAT or isinstance(value, Integral)):
            return Parameter(name, "float", number.__name__)
        low = -(2 ** (number.width - 1)) if getattr(number, "signed", False) else 0
        if number.is_float or not isinstance(value, Integral) or not low <= int(value) < low + 2**number.width:
            got = "an array" if isinstance(value, ArrayInfo) else repr(value)
            call.fail(
                name, f"must be a number that fits {number.__name__}, with floats at most 32 bits; got {got}", TypeError
            )
        sizes |= {f"{name}.high": int(value) >> 32 & 0xFFFFFFFF, f"{name}.low": int(value) & 0xFFFFFFFF}
        return Parameter(name, "integer", number.__name__)

    def _define(self, call: Call) -> None:
        threads, group = _geometry(call)
        sizes = {f"threads{axis}": count for axis, count in enumerate(threads)}
        parameters = tuple(self._parameter(call, name, sizes) for name in self.names)
        for name in self.outputs:
            call.output(name)
        constants = [p.detail for p in parameters if p.kind == "constant"]
        dispatch = Dispatch(
            self._function, self._fingerprint + fingerprint(constants), self.is_entry_point, parameters, group
        )
        arrays = {p.name: call.array(p.name) for p in parameters if p.kind == "tensor"}
        scalars = {
            p.name: None if call.get(p.name) is RUNTIME_FLOAT else float(call.get(p.name))
            for p in parameters
            if p.kind == "float"
        }
        others = {
            p.name: p.detail if p.kind == "constant" else call.get(p.name)
            for p in parameters
            if p.kind in ("constant", "integer")
        }
        if all(threads):
            call.program.steps.append(Custom(dispatch, arrays, self.outputs, sizes, scalars, others, self._host))

    def run(
        self, arguments: dict[str, Any], thread_count: Counts, group_size: Counts | None, stream: Any = None
    ) -> dict[str, Any]:
        """Without autodiff. A constant travels boxed, so that a float among them is not taken for a run-time value."""
        named: dict[str, Any] = {"thread_count": thread_count, "group_size": group_size}
        for name in self.names:
            if name in self._constants:
                named[f"{name}.constant"] = arguments[name], repr(arguments[name])
            else:
                named[name] = arguments[name]
        return self._operation(named, stream)

    def __call__(
        self, *args: Any, thread_count: Counts, group_size: Counts | None = None, stream: Any = None, **kwargs: Any
    ) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        first = bound.arguments[self.outputs[0]]
        run: Any = Kernel.run
        if is_torch_tensor(first):
            from .torch_autograd import run
        elif self.reverse and is_jax_array(first):
            from .jax_vjp import run
        results = run(self, bound.arguments, thread_count, group_size, stream)
        return results[self.outputs[0]] if len(self.outputs) == 1 else tuple(results[name] for name in self.outputs)


def kernel(
    function: Callable[..., Any] | None = None, *, outputs: Sequence[str], host: Callable[..., None] | None = None
) -> Any:
    """Wraps a `@cute.kernel` entry point, or a plain device function whose first parameter is the thread's id.

    `outputs` names the tensors that it writes: in place, or into new arrays in JAX. `host`, if given, is called for CPU
    arrays instead, with the same arguments as NumPy arrays and without a thread id.
    """
    if function is None:
        return partial(kernel, outputs=outputs, host=host)
    return Kernel(function, outputs, host)
