"""`fusemm.kernel`: a user's CuTeDSL code with our array adapters, streams and cache."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import cutlass

from .._naming import NamedAfterFunction
from .._typing import Array, Stream
from ..backends.cute.isa import compat
from ..engine.operation import Operation
from ..program.call import Call
from ..program.steps import Custom
from ..tensor_adapter import is_jax_array, is_torch_tensor
from .arguments import Arguments, boxed
from .dispatch import Dispatch
from .fingerprint import fingerprint
from .geometry import read_geometry

Counts = int | Sequence[int]
Function = Callable[..., Any]
HostFunction = Callable[..., None]

_LAUNCH_ARGUMENTS = ("thread_count", "group_size", "stream")


def _is_entry_point(function: Function) -> bool:
    return compat.decorator_of(function) == "kernel"


def _is_constant(parameter: inspect.Parameter) -> bool:
    """Whether it is annotated `Constexpr` or `Constexpr[...]`."""
    return getattr(parameter.annotation, "__origin__", parameter.annotation) is cutlass.Constexpr


class Kernel(NamedAfterFunction):
    """A user's kernel, as `fusemm.kernel` makes it.

    Attributes:
        names: The function's parameters, less the thread's id.
        outputs: Those of them that it writes.
        is_entry_point: Whether it is a `@cute.kernel`, and not a plain device function.
        reverse: The kernel that `backward` attached, if any.
    """

    def __init__(self, function: Function, outputs: Sequence[str], host: HostFunction | None) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"function must be a Python function, plain or decorated by CuTeDSL; got {function!r}")
        super().__init__(function)
        self._function = function
        self._host = host
        self.is_entry_point = _is_entry_point(function)
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        if not self.is_entry_point:
            parameters = parameters[1:]
        self._signature = inspect.Signature(parameters)
        self._constants = {parameter.name for parameter in parameters if _is_constant(parameter)}
        self.names = [parameter.name for parameter in parameters]
        self.outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        self._check_declaration()
        self._operation = Operation(self._define)
        self.reverse: Kernel | None = None

    def _check_declaration(self) -> None:
        for parameter in self._signature.parameters.values():
            if parameter.kind != parameter.POSITIONAL_OR_KEYWORD or parameter.name in _LAUNCH_ARGUMENTS:
                raise TypeError(
                    f"{self.__name__}'s parameter {parameter} must be an ordinary one, of another name than ours"
                )
        if not self.outputs or set(self.outputs) - set(self.names):
            raise ValueError(f"outputs must name those of {self.names} that {self.__name__} writes, got {self.outputs}")

    def __repr__(self) -> str:
        return f"<fusemm.kernel {self.__name__}>"

    def __reduce__(self) -> Any:
        if self._has_replaced_function():
            return self.__qualname__
        return Kernel, (self._function, self.outputs, self._host), {"reverse": self.reverse}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        """The copy can be given another backward kernel."""
        copied = Kernel(self._function, self.outputs, self._host)
        copied.reverse = self.reverse
        return copied

    def backward(self, function: Function, *, host: HostFunction | None = None) -> "Kernel":
        """Attaches the gradient, for torch's autograd and `jax.grad`. It runs over the same threads.

        Args:
            function: Of the same kind as the forward one. Its parameters are found by name: any of the forward's, and
                `grad_<name>`. That is the incoming gradient for an output, and for an input a buffer of zeros to fill.
            host: Its twin for CPU arrays.

        Returns:
            The backward kernel, which can also be called by itself.
        """
        if _is_entry_point(function) != self.is_entry_point:
            kind = "a @cute.kernel entry point" if self.is_entry_point else "a plain device function"
            raise TypeError(f"backward must be {kind}, as {self.__name__} is")
        input_gradients = [f"grad_{name}" for name in self.names if name not in self.outputs]
        written = [name for name in input_gradients if name in inspect.signature(function).parameters]
        if not written:
            raise TypeError(f"backward must have a parameter grad_<name> for some input of {self.__name__}")
        reverse = Kernel(function, written, host)
        known = {*self.names, *(f"grad_{name}" for name in self.names)}
        if unknown := [name for name in reverse.names if name not in known]:
            raise TypeError(f"backward's parameters {unknown} are neither {self.__name__}'s nor their gradients")
        self.reverse = reverse
        return reverse

    @property
    def _fingerprint(self) -> str:
        """Not kept: what the function refers to may change between one compilation and the next."""
        return fingerprint(self._function)

    def _read_arguments(self, call: Call) -> Arguments:
        arguments = Arguments(call)
        for name, parameter in self._signature.parameters.items():
            if name in self._constants:
                arguments.add_constant(name)
            else:
                arguments.add(name, parameter.annotation, is_output=name in self.outputs)
        for name, info in arguments.arrays.items():
            if not self._host and info.device and info.device.type == "cpu":
                call.fail(name, f"is a host array, and {self.__name__} runs only on a GPU")
        return arguments

    def _define(self, call: Call) -> None:
        threads, group_size = read_geometry(call)
        arguments = self._read_arguments(call)
        for name in self.outputs:
            call.output(name)
        if 0 in threads:
            return
        dispatch = Dispatch(
            self._function,
            arguments.constants,
            fingerprint((self._function, arguments.constants)),
            self.is_entry_point,
            tuple(arguments.parameters),
            group_size,
        )
        sizes = {f"threads{axis}": count for axis, count in enumerate(threads)} | arguments.sizes
        others = arguments.integers | arguments.constants
        step = Custom(dispatch, arguments.arrays, self.outputs, sizes, arguments.floats, others, self._host)
        call.program.steps.append(step)

    def run(
        self, arguments: dict[str, Any], thread_count: Counts, group_size: Counts | None, stream: Stream = None
    ) -> dict[str, Array]:
        """Launches without autodiff, and returns the outputs by name."""
        named: dict[str, Any] = {"thread_count": thread_count, "group_size": group_size}
        for name in self.names:
            if name in self._constants:
                named[f"{name}.constant"] = boxed(arguments[name])
            else:
                named[name] = arguments[name]
        return self._operation(named, stream)

    def __call__(
        self, *args: Any, thread_count: Counts, group_size: Counts | None = None, stream: Stream = None, **kwargs: Any
    ) -> Any:
        """Launches the kernel on the function's arguments.

        Args:
            thread_count: The number of threads along one to three axes.
            group_size: The size of a thread block along each. It need not divide `thread_count`.
            stream: Where to launch, if not on the library's current stream.

        Returns:
            The output, or a tuple if there are several.
        """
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


@overload
def kernel(function: Function, *, outputs: Sequence[str], host: HostFunction | None = None) -> Kernel: ...


@overload
def kernel(
    function: None = None, *, outputs: Sequence[str], host: HostFunction | None = None
) -> Callable[[Function], Kernel]: ...


def kernel(
    function: Function | None = None, *, outputs: Sequence[str], host: HostFunction | None = None
) -> Kernel | Callable[[Function], Kernel]:
    """Makes CuTeDSL code callable on NumPy, torch and JAX arrays. Use it as a decorator, or call it.

    Args:
        function: A `@cute.kernel` entry point, or a plain device function whose first parameter is the thread's id.
        outputs: The names of the tensors that it writes: in place, or into new arrays in JAX.
        host: Is called instead for CPU arrays, with the same arguments as NumPy arrays and without a thread id.

    Example:
        @fusemm.kernel(outputs=["y"])
        def square(at, y: cute.Tensor, x: cute.Tensor):
            y[at] = x[at] * x[at]

        y = square(y, x, thread_count=x.shape)
    """
    if function is None:
        return partial(Kernel, outputs=outputs, host=host)
    return Kernel(function, outputs, host)
