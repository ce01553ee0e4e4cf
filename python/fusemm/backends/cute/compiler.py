"""Compiles a launch's kernel to a TVM-FFI function of plain numbers: a stream, addresses, sizes and scalars."""

import tempfile
import threading
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from ...program.steps import Program
from ...runtime import cache, device, occupancy, verification
from ...runtime.targets import CLUSTER_SIZES, Target
from . import tuned
from .core import kernel as kernels
from .core.launch import Launch
from .isa import compat
from .lowering import Lowering

TRACING = threading.RLock()  # The DSL keeps its tracing state in globals.
_SYMBOL = "launch"

# Never evicted: a captured CUDA graph may refer to a kernel for ever, and there is one entry per kernel, not per size.
_loaded: dict[Any, Callable[..., None]] = {}
_loading = threading.Lock()


def target_of(index: int, idle_sms: int = 0) -> Target:
    """GPU `index`, less the SMs that are to stay free."""
    facts = device.facts(index)
    mainloop = verification.mainloop(facts)
    target = Target(facts.arch, max(facts.sm_count - idle_sms, 2), mainloop, reserves_sms=idle_sms > 0)
    capacity = occupancy.cluster_capacity(index, CLUSTER_SIZES[mainloop], target.shared_bytes)
    return target._replace(cluster_capacity=capacity)


def lower_for_device(program: Program, index: int, idle_clusters: int) -> Lowering:
    preference = partial(tuned.lookup, device.facts(index))
    return Lowering(program.steps, target_of(index, program.idle_sms), idle_clusters, preference)


def build_object(launch: Launch, arch: str, options: str = "") -> bytes:
    """Needs no GPU."""
    kernel, addresses, sizes, scalars = launch.signature
    names = addresses + sizes + scalars

    @cute.jit
    def entry(stream: Any, *values: Any) -> None:
        kernels.launch(kernel, dict(zip(names, values, strict=True)), stream)

    with TRACING, tempfile.TemporaryDirectory() as folder:
        samples = [cutlass.Int64(0) for _ in addresses + sizes] + [cutlass.Float32(0) for _ in scalars]
        stream = cute.runtime.make_fake_stream()
        compiled = cute.compile(entry, stream, *samples, options=f"--enable-tvm-ffi --gpu-arch {arch} {options}")
        path = Path(folder, "kernel.o")
        compiled.export_to_c(str(path), function_name=_SYMBOL, **compat.export_for_any_processor())
        return path.read_bytes()


def cached_object(launch: Launch, arch: str) -> bytes:
    description = f"{launch.signature!r} for {arch}, TVM-FFI {version('apache-tvm-ffi')}"
    if not compat.export_for_any_processor():
        description += f" on {cache.processor()}"
    return cache.fetch(description, lambda: build_object(launch, arch))


def function(launch: Launch, arch: str) -> Callable[..., None]:
    key = (launch.signature, arch)
    if key not in _loaded:
        with _loading:
            if key not in _loaded:
                with tempfile.NamedTemporaryFile(suffix=".o") as file:
                    file.write(cached_object(launch, arch))
                    file.flush()
                    _loaded[key] = cute.runtime.load_module(file.name, enable_tvm_ffi=True)[_SYMBOL]
    return _loaded[key]
