"""The command line: `python -m fusemm info | verify | precompile`."""

import argparse
import os
import platform
import sys
from importlib import metadata
from typing import Any

from . import __version__
from .runtime.targets import ARCHITECTURES, BLACKWELL, HOPPER, PORTABLE, UNVERIFIED

_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings", "numpy", "ml_dtypes", "torch", "jax")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe(gpu: Any) -> str:
    from .runtime import verification

    try:
        chosen, notes = verification.mainloop(gpu), []
    except (RuntimeError, ValueError) as error:
        return str(error)
    for name in ARCHITECTURES[gpu.arch].mainloops:
        untried = "unverified, and off until verify passes" if name in UNVERIFIED else "verify not run"
        notes.append(
            f"{name}: "
            + {None: untried, True: "verify passed", False: "verify failed"}[verification.verdict(gpu, name)]
        )
    return f"{gpu.name}, {gpu.sm_count} SMs, {gpu.arch}: uses the {chosen} mainloop ({'; '.join(notes)})"


def _info(args: argparse.Namespace) -> int:
    from .runtime import cache, device

    rows = [("fusemm", __version__), ("python", platform.python_version())]
    rows += [(package, _version(package)) for package in _PACKAGES]
    rows += [("compile cache", str(cache.directory())), ("cpu", "host back end (NumPy)")]
    rows += [(f"cuda:{i}", describe(device.facts(i))) for i in range(device.count())] or [("cuda", "no GPU found")]
    for name, value in rows:
        print(f"{name:20}{value}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    from .runtime import device
    from .tools.verify import verify

    gpu = device.facts(args.device)
    names = args.mainloop or ARCHITECTURES[gpu.arch].mainloops[::-1]
    return [verify(gpu, args.device, name, args.jobs, args.timeout) for name in names].count(False)


def _precompile(args: argparse.Namespace) -> int:
    from .tools.precompile import precompile

    precompile(args.arch, args.only, args.mainloop, args.jobs)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusemm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices, and the back end that each would use").set_defaults(run=_info)
    verify = commands.add_parser("verify", help="compare every fusion on a GPU with the host back end")
    verify.add_argument("--device", type=int, default=0)
    verify.add_argument("--timeout", type=_count, default=300, help="seconds for each comparison, compiling included")
    verify.set_defaults(run=_verify)
    precompile = commands.add_parser("precompile", help="fill the disk cache; needs no GPU")
    precompile.add_argument("--arch", required=True, choices=ARCHITECTURES)
    precompile.add_argument("--only", nargs="+", metavar="FUSION", help="such as gemm_swiglu or moe")
    precompile.set_defaults(run=_precompile)
    for command in (verify, precompile):
        command.add_argument("--mainloop", nargs="+", choices=(PORTABLE, HOPPER, BLACKWELL))
        command.add_argument("--jobs", type=_count, default=min(os.cpu_count() or 1, 8), help="processes at once")
    args = parser.parse_args()
    try:
        return args.run(args)
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
