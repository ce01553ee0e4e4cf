"""How a definition becomes a wrapper, a class and a JAX entry point."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..api_base import APIBase, TensorDesc, TupleDict, warn_experimental_api_once
from ..engine.arguments import Placement, abstracted
from ..engine.operation import Operation, check_positive, idle_clusters, is_compiling, outside_graph, stream_handle
from ..formats.dtypes import FP4, I64, U8, dtype_name
from ..program.call import Call
from ..program.steps import Program
from ..tensor_adapter.protocol import ArrayInfo, Device, adapter_for, adapter_named

Pair = tuple[int, int]
Shape = tuple[int, ...]

MX_BLOCK = 32


class Fusion(Operation):
    """A definition, and the keys of its wrapper's result in their order."""

    has_derivative = True

    def __init__(self, define: Callable[[Call], None], *keys: str) -> None:
        super().__init__(define)
        self._blank = dict.fromkeys(keys)

    def wrap(self, arguments: dict[str, Any]) -> TupleDict:
        """Takes a wrapper's `locals()`."""
        if is_compiling():  # A program has fixed sizes, so inside a graph each new row count would compile it again.
            return outside_graph(self.wrap, arguments)
        stream = arguments.pop("current_stream" if "current_stream" in arguments else "stream", None)
        outputs = self.runner(arguments, True)(arguments, None if stream is None else stream_handle(stream))
        return TupleDict.over(self._blank, outputs)


def stacked_weights(arguments: dict[str, Any]) -> dict[str, Any]:
    """Lets a JAX entry point take the weights and their scales themselves in place of pointers to them."""
    if arguments.get("b_tensor") is None and getattr(arguments["b_ptrs"], "ndim", 1) == 3:
        arguments["b_tensor"] = arguments.pop("b_ptrs")
        if arguments.get("sfb_tensor") is None:
            arguments["sfb_tensor"] = arguments.pop("sfb_ptrs", None)
    if arguments.get("b_tensor") is not None:
        arguments["stacked_n"] = arguments.pop("n")
    return arguments


def jax_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """From the `locals()` of a JAX entry point that takes either `b_ptrs` or the keyword `b_tensor`."""
    if arguments["sfa_tensor"] is None and arguments["sf_vec_size"] == MX_BLOCK:  # The default, which needs scales.
        arguments["sf_vec_size"] = None
    arguments["omits_unused"] = arguments["b_tensor"] is not None
    return stacked_weights(arguments)


def _as_stored(sample: TensorDesc) -> ArrayInfo:
    """A descriptor counts FP4 elements, and an array the bytes that hold two."""
    dtype = dtype_name(sample.dtype) or str(sample.dtype)
    shape = sample.shape
    strides = sample.stride
    holds_fp4 = dtype == FP4 or (dtype == U8 and sample.interpret_uint8_as_fp4x2)
    if holds_fp4 and 1 in strides:
        packed = strides.index(1)
        shape = tuple(extent // 2 if axis == packed else extent for axis, extent in enumerate(shape))
        strides = tuple(stride if axis == packed else stride // 2 for axis, stride in enumerate(strides))
    kind, _, index = str(sample.device).partition(":")
    return ArrayInfo(dtype, shape, strides, Device(kind, int(index or 0) if kind == "cuda" else None))


class FusionAPI(APIBase):
    """The base of the catalogue's classes: built from samples, checked, compiled, and then executed many times.

    A sample is an array or a `TensorDesc`. An instance keeps no data and no loaded code, so it can be copied and
    pickled. A subclass names its fusion, and passes the `locals()` of its constructor and of `execute` on.
    """

    fusion: ClassVar[Fusion]
    optional: tuple[str, ...] = ()  # Arrays that `execute` may take or omit whatever the samples were.

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        warn_experimental_api_once(self._logger, type(self).__name__)
        self._options: dict[str, Any] = {}
        # These three go by the names that `execute` has for the arrays.
        self._samples: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        self._libraries: dict[str, str] = {}
        for name, value in arguments.items():
            if name.startswith("sample_"):
                self._add_sample(name, value)
            elif name not in ("self", "__class__"):
                self._options[name] = value

    def _add_sample(self, parameter: str, sample: Any) -> None:
        name = self._execute_name(parameter.removeprefix("sample_"))
        self._labels[name] = f"{parameter} ({name})"
        if adapter := adapter_for(sample):
            self._libraries[name] = adapter.name
            self._samples[name] = adapter.describe(sample)
        elif isinstance(sample, TensorDesc):
            self._samples[name] = _as_stored(sample)
        else:
            self._samples[name] = sample

    def _execute_name(self, sample: str) -> str:
        return sample if sample in inspect.signature(self.execute).parameters else f"{sample}_tensor"

    def _label(self, name: str) -> str:
        return self._labels.get(name, name)

    def _was_sampled(self, name: str) -> bool:
        return self._samples.get(name) is not None

    def _check_weight_mode(self) -> None:
        dense = self._was_sampled("b_tensor")
        discrete = self._options["num_experts"] is not None
        if dense == discrete:
            raise ValueError("give either sample_b (dense weights) or num_experts (discrete weights), and not both")
        if dense and self._was_sampled("sfa_tensor") and not self._was_sampled("sfb_tensor"):
            raise ValueError("sample_sfb is required with sample_b and sample_sfa")
        if discrete and None in (self._options["b_shape"], self._options["b_dtype"]):
            raise ValueError("b_shape and b_dtype are required with num_experts")

    def _pointer_names(self) -> list[str]:
        """The pointer arrays that `num_experts` stands for."""
        return ["b_ptrs", "sfb_ptrs"] if self._was_sampled("sfa_tensor") else ["b_ptrs"]

    def _pointer_samples(self) -> dict[str, ArrayInfo]:
        experts = self._options.get("num_experts")
        if experts is None:
            return {}
        if not isinstance(experts, int) or experts < 1:
            raise ValueError(f"num_experts must be a positive integer, got {experts!r}")
        return dict.fromkeys(self._pointer_names(), ArrayInfo(I64, (experts,), (1,), None))

    def _placement(self) -> Placement:
        placement = Placement(self._label)
        for name, sample in self._samples.items():
            if isinstance(sample, ArrayInfo):
                adapter = adapter_named(self._libraries[name]) if name in self._libraries else None
                placement.add(name, adapter, sample.device)
        return placement

    def check_support(self) -> bool:
        """Returns True, or raises a `ValueError` that names the sample or option at fault."""
        placement = self._placement()
        adapter = placement.adapter
        options = {name: abstracted(value) for name, value in self._options.items()}
        arguments = options | self._pointer_samples() | self._samples
        call = Call(arguments, adapter.name if adapter else "torch", allocating=False, label=self._label)
        call.groups_first = bool(adapter and adapter.functional)
        self.fusion.define(call)
        check_positive(call.program, self._options)
        self._program = call.program
        self._device = placement.device
        if self._is_on_gpu():
            self._lower()  # It raises if this GPU cannot run the program.
        self._is_supported = True
        return True

    def _is_on_gpu(self) -> bool:
        return self._device is not None and self._device.type == "cuda"

    def _lower(self) -> Any:
        from ..backends.cute.compiler import lower_for_device

        assert self._device
        return lower_for_device(self._program, self._device.index or 0, idle_clusters())

    def compile(self) -> None:
        """Compiles the kernels for the samples' sizes, or loads them from the cache. CPU arrays need none."""
        self._ensure_support_checked()
        if self._compiled_kernel is not None:
            return
        if self._is_on_gpu():
            from ..backends.cute.compiler import functions

            lowering = self._lower()
            # The compiler keeps what it loads, and `execute` finds it there.
            functions(lowering.launches, lowering.target.arch)
        self._compiled_kernel = self._program

    def _execute(self, given: dict[str, Any]) -> None:
        if is_compiling():
            outside_graph(self._execute, given)
            return
        if self._compiled_kernel is None:
            raise RuntimeError(f"{type(self).__name__} not compiled; call compile() first")
        del given["self"]
        stream = given.pop("current_stream")
        arguments = self._options | {name: value for name, value in given.items() if value is not None}
        runner = self.fusion.runner(arguments, allocating=False)
        if runner.program.traits != self._program.traits:
            self._check_like_samples(runner.program)
        if (device := getattr(runner, "device", None)) != self._device and self._device:
            raise ValueError(f"{next(iter(given))} is on {device}, but its sample was on {self._device}")
        runner(arguments, None if stream is None else stream_handle(stream))

    def _check_like_samples(self, program: Program) -> None:
        for name in self._program.traits | program.traits:
            sampled = self._program.traits.get(name)
            found = program.traits.get(name)
            if sampled == found:
                continue
            if sampled is not None and found is not None:
                raise ValueError(f"{name} differs from its sample: expected {sampled}, got {found}")
            if name in self.optional:
                continue
            if found is None:
                raise ValueError(f"{name} was sampled, so it is required")
            raise ValueError(f"{name} was not sampled, so it must be None")
