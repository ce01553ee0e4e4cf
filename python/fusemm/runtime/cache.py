"""Compiled code on disk, shared by threads and processes. Any fault in it costs a recompile and nothing else."""

import fcntl
import hashlib
import logging
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import cutlass

logger = logging.getLogger("fusemm")

_DIGEST_BYTES = 32


def directory() -> Path:
    """The folder that holds kernels, tunings and the results of `verify`."""
    if chosen := os.environ.get("FUSEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fusemm"


@cache
def toolchain() -> bytes:
    """Everything besides an entry's description that shapes its code."""
    package = Path(__file__).parent.parent
    switches = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    facts = (cutlass.__version__, str(getattr(cutlass, "CUDA_VERSION", "")), platform.machine(), switches)
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(b"\0" + path.relative_to(package).as_posix().encode() + b"\0")
        digest.update(path.read_bytes())
    return digest.digest()


@cache
def processor() -> str:
    """Names the CPU's instruction set, for entries whose host code may use all of it."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    return f"processor {hashlib.sha256(repr(features).encode()).hexdigest()[:16]}"


def _read(path: Path) -> bytes | None:
    """An entry's payload, or None if the entry is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest = stored[:_DIGEST_BYTES]
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


@contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """A lock that the system frees if its holder dies. Without a writable folder there is nothing to protect."""
    descriptor = None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def write_whole(path: Path, payload: bytes) -> None:
    """Writes a file so that a reader finds all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.{threading.get_native_id()}.part")
    unfinished.write_bytes(payload)
    unfinished.replace(path)


def fetch(description: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `description`, built by only one of those who ask at once."""
    path = directory() / hashlib.sha256(toolchain() + description.encode()).hexdigest()
    if (payload := _read(path)) is not None:
        return payload
    with _exclusive(path):
        if (payload := _read(path)) is None:
            logger.info("compiling %s", description)
            payload = build()
            try:
                write_whole(path, hashlib.sha256(payload).digest() + payload)
            except OSError as error:
                logger.warning(
                    "compiled kernels cannot be saved (%s); set FUSEMM_CACHE_DIR to a writable folder", error
                )
    return payload
