"""The command line: `python -m fusemm info`."""

import argparse
import platform
from importlib import metadata

from . import __version__

_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings", "numpy", "ml_dtypes", "torch", "jax")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> None:
    from .runtime import cache, device

    rows = [("fusemm", __version__), ("python", platform.python_version())]
    rows += [(package, _version(package)) for package in _PACKAGES]
    rows += [("compile cache", str(cache.directory())), ("cpu", "host back end (NumPy)")]
    for index in range(device.count()):
        facts = device.facts(index)
        arch = device.ARCHITECTURES.get(facts.capability)
        back_end = f"Hopper back end ({arch})" if arch else "not supported: compute capability must be 9.0"
        rows.append((f"cuda:{index}", f"{facts.name}, {facts.sm_count} SMs: {back_end}"))
    if not device.count():
        rows.append(("cuda", "no GPU found"))
    for name, value in rows:
        print(f"{name:20}{value}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fusemm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices, and the back end that each would use").set_defaults(run=info)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
