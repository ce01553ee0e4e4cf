"""Which mainloop a GPU uses, and the record of `python -m fusemm verify` that decides it."""

import hashlib
import json
import os
from pathlib import Path

from .. import __version__
from . import cache
from .device import Facts
from .targets import ARCHITECTURES, UNVERIFIED

SETTING = "FUSEMM_MAINLOOP"


def _folder() -> Path:
    return cache.directory() / "verification"


def _path(gpu: Facts, mainloop: str) -> Path:
    key = hashlib.sha256(f"{gpu.name} {__version__} {mainloop}".encode() + cache.toolchain()).hexdigest()
    return _folder() / f"{key}.json"


def record(gpu: Facts, mainloop: str, passed: bool) -> None:
    """Stores the outcome of `verify` for this model of GPU and these sources."""
    entry = {"gpu": gpu.name, "fusemm": __version__, "mainloop": mainloop, "passed": passed}
    cache.write_whole(_path(gpu, mainloop), json.dumps(entry).encode())


def outcome(gpu: Facts, mainloop: str) -> bool | None:
    """Whether `verify` passed, or None if this version has not been verified on this model of GPU."""
    try:
        return json.loads(_path(gpu, mainloop).read_text())["passed"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return None


def mainloop(gpu: Facts) -> str:
    """The one that the setting forces, else the fastest that has not failed here and, if unverified, has passed."""
    possible = ARCHITECTURES[gpu.arch].mainloops
    if forced := os.environ.get(SETTING):
        if forced not in possible:
            raise ValueError(f"{SETTING} must be {' or '.join(possible)} on {gpu.name}, got {forced!r}")
        return forced
    for name in possible:
        passed = outcome(gpu, name)
        trusted_untried = passed is None and name not in UNVERIFIED
        if passed or trusted_untried:
            return name
    raise RuntimeError(
        f"Every mainloop failed `python -m fusemm verify` on {gpu.name}. Run it again, or set {SETTING}."
    )
