"""The process that compiles for another. It imports the compiler once, and then forks for each kernel.

A caller cannot fork itself, as it has threads and a CUDA context. Nor can it use `multiprocessing`, whose children run
the main script again, and which a daemonic process may not start. All results go through the cache on disk.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from . import cache

# TVM-FFI imports torch if it can, which would double the time to start.
_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; sys.modules['torch'] = None; from {__name__} import serve; serve()"
# Compiling needs no GPU, and forking needs there to be one thread.
_SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Job(NamedTuple):
    """How one entry of the cache is made."""

    description: str
    build: Callable[[], bytes]
    seconds: float  # A guess.
    travels: bool = True  # Whether another process can unpickle `build`.


def start(jobs: Mapping[Path, Job], arch: str, at_once: int) -> "subprocess.Popen[bytes]":
    """Starts a worker on these entries, in order. It passes over those that somebody else has begun."""
    with tempfile.TemporaryFile() as request:  # Writing to a pipe would wait for the worker's imports.
        pickle.dump((cache.installation(), os.getpid(), at_once), request)
        pickle.dump(jobs, request)
        request.seek(0)
        return subprocess.Popen(
            [sys.executable, "-c", _SCRIPT, *map(str, sys.path)],
            stdin=request,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # What fails here is compiled again by the caller, who then sees the error.
            env={"CUTE_DSL_ARCH": arch, **os.environ, **_SETTINGS},  # `cutlass.jax` compiles only for that one.
        )


def serve() -> None:
    """What a worker runs. Once its caller has gone, it begins nothing more."""
    gc.disable()  # No process here lives long.
    installation, caller, at_once = pickle.load(sys.stdin.buffer)
    if installation != cache.installation():  # It was changed after the caller had started.
        return
    running = 0
    for path, job in pickle.load(sys.stdin.buffer).items():
        if running == at_once:
            os.wait()
            running -= 1
        if os.getppid() != caller:
            break
        if os.fork() == 0:
            try:
                cache.fill(path, job.description, job.build, wait=False)
            finally:
                os._exit(0)
        running += 1
    for _ in range(running):
        os.wait()
