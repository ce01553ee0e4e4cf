"""Compiles a launch's kernel to a TVM-FFI function of plain numbers: a stream, addresses, sizes and scalars."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

from ...program.steps import Program
from ...runtime import cache, device, occupancy, verification
from ...runtime.compiling import fetch_all
from ...runtime.targets import CLUSTER_SIZES, Target
from ...runtime.worker import Job
from . import tuned
from .core import kernel as kernels
from .core.arguments import TileArgs
from .core.launch import Launch
from .isa import compat
from .lowering import Lowering

TRACING = threading.RLock()  # The DSL keeps its tracing state in globals.
_SYMBOL = "launch"
_SMALL_KERNEL_SECONDS = 0.2
_MAINLOOP_SECONDS = 1.2
_SECONDS_PER_ELEMENT = 2e-5  # Of a tile, for each tensor that its epilogue reads or writes.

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

    with TRACING:
        samples = [cutlass.Int64(0) for _ in addresses + sizes] + [cutlass.Float32(0) for _ in scalars]
        stream = cute.runtime.make_fake_stream()
        compiled = cute.compile(entry, stream, *samples, options=f"--enable-tvm-ffi --gpu-arch {arch} {options}")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.o")
            compiled.export_to_c(str(path), function_name=_SYMBOL, **compat.export_for_any_processor())
            return path.read_bytes()


def seconds_to_compile(launch: Launch) -> float:
    """Roughly. It decides what is compiled first, and whether more processes are worth starting."""
    if not isinstance(launch.args, TileArgs):
        return _SMALL_KERNEL_SECONDS
    kernel: Any = launch.kernel.kernel if isinstance(launch.kernel, kernels.Baseline) else launch.kernel
    # The epilogue is unrolled over the tile, and is most of a long kernel.
    epilogue = kernel.footprint.rows * kernel.footprint.columns * len(launch.args.tensors) * _SECONDS_PER_ELEMENT
    return _MAINLOOP_SECONDS + epilogue if launch.args.a else _SMALL_KERNEL_SECONDS + epilogue


def job_for(launch: Launch, description: str, build: Callable[[], bytes]) -> Job:
    """A user's kernel is compiled where it was defined, since no other process could import a notebook's cell."""
    return Job(description, build, seconds_to_compile(launch), not isinstance(launch.kernel, kernels.SelfLaunching))


def job(launch: Launch, arch: str) -> Job:
    description = f"{launch.signature!r} for {arch}, TVM-FFI {_tvm_ffi_version()}"
    if not compat.export_for_any_processor():
        description += f" on {cache.processor()}"
    return job_for(launch, description, partial(build_object, launch, arch))


@lru_cache
def _tvm_ffi_version() -> str:
    return version("apache-tvm-ffi")


def cached_object(launch: Launch, arch: str) -> bytes:
    wanted = job(launch, arch)
    return cache.fetch(wanted.description, wanted.build)


def _load(code: bytes) -> Callable[..., None]:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(code)
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[_SYMBOL]


def functions(
    launches: Sequence[Launch], arch: str, later: Callable[[], Iterable[Launch]] = tuple
) -> list[Callable[..., None]]:
    """Each launch's kernel. Those that the cache lacks are compiled at once, and so are those of `later()`."""
    missing = {(launch.signature, arch): launch for launch in launches if (launch.signature, arch) not in _loaded}
    if missing:
        jobs = [job(launch, arch) for launch in missing.values()]
        codes = fetch_all(jobs, arch, lambda: [job(launch, arch) for launch in later()])
        with _loading:
            for key, code in zip(missing, codes, strict=True):
                if key not in _loaded:
                    _loaded[key] = _load(code)
    return [_loaded[launch.signature, arch] for launch in launches]


def function(launch: Launch, arch: str) -> Callable[..., None]:
    return functions([launch], arch)[0]
