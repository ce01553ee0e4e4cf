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
def installation() -> bytes:
    """Names the compiler and all of this package's sources."""
    package = Path(__file__).parent.parent
    facts = (cutlass.__version__, str(getattr(cutlass, "CUDA_VERSION", "")), platform.machine())
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(b"\0" + path.relative_to(package).as_posix().encode() + b"\0")
        digest.update(path.read_bytes())
    return digest.digest()


@cache
def toolchain() -> bytes:
    """Everything besides an entry's description that shapes its code."""
    switches = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    return hashlib.sha256(installation() + repr(switches).encode()).digest()


@cache
def processor() -> str:
    """Names the CPU's instruction set, for entries whose host code may use all of it."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    return f"processor {hashlib.sha256(repr(features).encode()).hexdigest()[:16]}"


def read(path: Path) -> bytes | None:
    """An entry's payload, or None if the entry is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest = stored[:_DIGEST_BYTES]
    payload = stored[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


@contextmanager
def _exclusive(path: Path, wait: bool) -> Iterator[bool]:
    """A lock that the system frees if its holder dies. Yields False if another has it, and there is to be no waiting.

    Without a writable folder there is nothing to protect.
    """
    descriptor = None
    is_ours = True
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
    try:
        yield is_ours
    finally:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough once another thread has forked.
            os.close(descriptor)


def is_writable() -> bool:
    """Whether entries can be stored."""
    with suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
    return directory().is_dir() and os.access(directory(), os.W_OK, effective_ids=True)


def write_whole(path: Path, payload: bytes) -> None:
    """Writes a file so that a reader finds all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.{threading.get_native_id()}.part")
    unfinished.write_bytes(payload)
    unfinished.replace(path)


def entry(description: str) -> Path:
    """Where the bytes for `description` are stored."""
    return directory().absolute() / hashlib.sha256(toolchain() + description.encode()).hexdigest()


def fill(path: Path, description: str, build: Callable[[], bytes], wait: bool) -> bytes | None:
    """An entry's payload, built by only one of those who ask at once. Without `wait`, the others get None."""
    if (payload := read(path)) is not None:
        return payload
    with _exclusive(path, wait) as is_ours:
        if is_ours and (payload := read(path)) is None:
            logger.info("compiling %s", description)
            payload = build()
            try:
                write_whole(path, hashlib.sha256(payload).digest() + payload)
            except OSError as error:
                logger.warning(
                    "compiled kernels cannot be saved (%s); set FUSEMM_CACHE_DIR to a writable folder", error
                )
    return payload


def fetch(description: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `description`. They are built if need be."""
    payload = fill(entry(description), description, build, wait=True)
    assert payload is not None
    return payload
