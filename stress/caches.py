"""Damages the compile cache between real processes. Each must still get the right numbers, by compiling again."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .tasks import Outcome

# Root may write anywhere, so after its imports the child becomes an ordinary user if asked.
CHILD = """if True:
    import logging, os, sys
    from fusemm.backends.cute import compiler
    from fusemm.runtime import device
    from fusemm.tools import comparison
    logging.basicConfig()
    logging.getLogger("fusemm").setLevel("INFO")
    device.count()
    if "unprivileged" in sys.argv and os.geteuid() == 0:
        os.seteuid(65534)
    sys.exit(comparison.main("gemm_swiglu:bfloat16", 0))
"""


def _start(folder: Path, *arguments: str) -> subprocess.Popen:
    environment = os.environ | {"FUSEMM_CACHE_DIR": str(folder)}
    return subprocess.Popen(
        [sys.executable, "-c", CHILD, *arguments], env=environment, stderr=subprocess.PIPE, text=True
    )


def _fault(child: subprocess.Popen, compiles: int, says: str = "") -> str | None:
    log = child.communicate(timeout=300)[1]
    found = log.count("fusemm:compiling")
    fine = child.returncode == 0 and found == compiles and says in log
    return None if fine else f"status {child.returncode} after {found} compiles: {log[-400:]}"


def damage() -> Iterator[Outcome]:
    """An outcome for each kind of damage."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        victim = _start(folder)
        next(line for line in victim.stderr if "fusemm:compiling" in line)
        victim.kill()  # While it holds the entry's lock.
        victim.communicate()
        yield Outcome("cache", "a compile killed half-way", _fault(_start(folder), compiles=1))
        (entry,) = [path for path in folder.iterdir() if not path.suffix]
        entry.write_bytes(entry.read_bytes()[:5000])
        yield Outcome("cache", "a truncated entry", _fault(_start(folder), compiles=1))
        yield Outcome("cache", "the mended entry", _fault(_start(folder), compiles=0))
        entry.write_bytes(b"")
        folder.chmod(0o555)
        yield Outcome(
            "cache", "a read-only folder", _fault(_start(folder, "unprivileged"), compiles=1, says="cannot be saved")
        )
        folder.chmod(0o755)
