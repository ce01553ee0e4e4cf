"""How a definition becomes a wrapper, a class and a JAX entry point."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ..api_base import APIBase, TensorDesc, TupleDict, warn_experimental_api_once
from ..engine.operation import Operation, Placement, abstracted, check_positive, idle_clusters, stream_handle
from ..formats.dtypes import FP4, I64, U8, dtype_name
from ..program.call import Call
from ..program.steps import Program
from ..tensor_adapter.protocol import ArrayInfo, Device, adapter_for

Array = Any  # Of NumPy, torch, JAX or a registered library. A class also takes a TensorDesc as a sample.
DType = Any  # A cutlass, torch or NumPy dtype, or its name.
Stream = Any  # A CUstream, an int, or anything with `.cuda_stream`.
Pair = tuple[int, int]
Shape = tuple[int, ...]


class Fusion(Operation):
    def __init__(self, define: Callable[[Call], None], *keys: str) -> None:
        super().__init__(define)
        self._blank = dict.fromkeys(keys)

    def wrap(self, arguments: dict[str, Any]) -> TupleDict:
        """Takes a wrapper's `locals()`."""
        stream = arguments.pop("current_stream" if "current_stream" in arguments else "stream", None)
        outputs = self.runner(arguments, True)(arguments, None if stream is None else stream_handle(stream))
        return TupleDict.over(self._blank, outputs)


def stacked_weights(arguments: dict[str, Any]) -> dict[str, Any]:
    """Lets a JAX entry point take the weights and their scales themselves in place of pointers to them."""
    if getattr(arguments["b_ptrs"], "ndim", 1) == 3:
        arguments["b_tensor"], arguments["sfb_tensor"] = arguments.pop("b_ptrs"), arguments.pop("sfb_ptrs", None)
        arguments["stacked_n"] = arguments.pop("n")
    return arguments


def _stored(sample: TensorDesc) -> ArrayInfo:
    dtype, shape, strides = dtype_name(sample.dtype) or str(sample.dtype), sample.shape, sample.stride
    if (dtype == FP4 or (dtype == U8 and sample.interpret_uint8_as_fp4x2)) and 1 in strides:
        packed = strides.index(1)
        shape = tuple(extent // (1 + (axis == packed)) for axis, extent in enumerate(shape))
        strides = tuple(step // (1 + (axis != packed)) for axis, step in enumerate(strides))
    kind, _, index = str(sample.device).partition(":")
    return ArrayInfo(dtype, shape, strides, Device(kind, int(index or 0) if kind == "cuda" else None))


class FusionAPI(APIBase):
    """A subclass names its fusion, and passes the `locals()` of its constructor and of `execute` on."""

    fusion: ClassVar[Fusion]
    optional: tuple[str, ...] = ()  # Arrays that `execute` may take or omit whatever the samples were.

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        warn_experimental_api_once(self._logger, type(self).__name__)
        self._options: dict[str, Any] = {}
        self._samples: dict[str, Any] = {}
        self._sample_names: dict[str, str] = {}
        self._adapters = {}
        for name, value in arguments.items():
            if name.startswith("sample_"):
                key = self._execute_name(name.removeprefix("sample_"))
                adapter = self._adapters[key] = adapter_for(value)
                self._sample_names[key] = f"{name} ({key})"
                self._samples[key] = (
                    adapter.describe(value) if adapter else _stored(value) if isinstance(value, TensorDesc) else value
                )
            elif name not in ("self", "__class__"):
                self._options[name] = value

    def _execute_name(self, sample: str) -> str:
        return sample if sample in inspect.signature(self.execute).parameters else f"{sample}_tensor"

    def _check_weight_mode(self) -> None:
        dense = self._samples.get("b_tensor") is not None
        if dense == (self._options["num_experts"] is not None):
            raise ValueError("give either sample_b (dense weights) or num_experts (discrete weights), and not both")
        if dense and self._samples.get("sfa_tensor") is not None and self._samples.get("sfb_tensor") is None:
            raise ValueError("sample_sfb is required with sample_b and sample_sfa")
        if not dense and None in (self._options["b_shape"], self._options["b_dtype"]):
            raise ValueError("b_shape and b_dtype are required with num_experts")

    def _pointer_samples(self) -> list[str]:
        """The pointer arrays that `num_experts` stands for."""
        return ["b_ptrs"] + ["sfb_ptrs"] * (self._samples.get("sfa_tensor") is not None)

    def check_support(self) -> bool:
        def label(name: str) -> str:
            return self._sample_names.get(name, name)

        placement, arguments = Placement(label), {name: abstracted(value) for name, value in self._options.items()}
        for name, sample in self._samples.items():
            if isinstance(sample, ArrayInfo):
                placement.add(name, self._adapters[name], sample.device)
        if (experts := self._options.get("num_experts")) is not None:
            if not isinstance(experts, int) or experts < 1:
                raise ValueError(f"num_experts must be a positive integer, got {experts!r}")
            arguments |= dict.fromkeys(self._pointer_samples(), ArrayInfo(I64, (experts,), (1,), None))
        adapter = placement.adapter
        call = Call(arguments | self._samples, adapter.name if adapter else "torch", allocating=False, label=label)
        call.groups_first = bool(adapter and adapter.functional)
        self.fusion.define(call)
        check_positive(call.program, self._options)
        self._program, self._device = call.program, placement.device
        if self._device and self._device.type == "cuda":
            self._lower()
        self._is_supported = True
        return True

    def _lower(self) -> Any:
        from ..backends.cute.compiler import lower_for_device

        assert self._device
        return lower_for_device(self._program, self._device.index or 0, idle_clusters())

    def compile(self) -> None:
        self._ensure_support_checked()
        if self._compiled_kernel is None:
            functions = []
            if self._device and self._device.type == "cuda":
                from ..backends.cute.compiler import function

                lowering = self._lower()
                functions = [function(launch, lowering.target.arch) for launch in lowering.launches]
            self._compiled_kernel = functions

    def _execute(self, given: dict[str, Any]) -> None:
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
        for name in {**self._program.traits, **program.traits}:
            sampled, found = self._program.traits.get(name), program.traits.get(name)
            if sampled == found or (name in self.optional and None in (sampled, found)):
                continue
            if None in (sampled, found):
                state = "was sampled, so it is required" if found is None else "was not sampled, so it must be None"
                raise ValueError(f"{name} {state}")
            raise ValueError(f"{name} differs from its sample: expected {sampled}, got {found}")
