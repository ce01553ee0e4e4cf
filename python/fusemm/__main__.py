"""The command line: `python -m fusemm info | verify | precompile`."""

import argparse
import os
import platform
import sys
from importlib import metadata
from typing import TYPE_CHECKING

from . import __version__
from .runtime.targets import ARCHITECTURES, BLACKWELL, HOPPER, PORTABLE, UNVERIFIED

if TYPE_CHECKING:
    from .runtime.device import Facts

# Each command imports what it needs when it runs, so that `--help` does not wait for the compiler to load.

_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings", "numpy", "ml_dtypes", "torch", "jax")
_MOST_JOBS = 8  # By default. Each holds a CUDA context.


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _verification_status(mainloop: str, passed: bool | None) -> str:
    if passed is not None:
        return "verify passed" if passed else "verify failed"
    if mainloop in UNVERIFIED:
        return "unverified, and off until verify passes"
    return "verify not run"


def describe(gpu: "Facts") -> str:
    """A line on a GPU: the mainloop that it would use, and what `verify` found for each that it has."""
    from .runtime import verification

    try:
        chosen = verification.mainloop(gpu)
    except (RuntimeError, ValueError) as error:
        return str(error)
    notes = []
    for name in ARCHITECTURES[gpu.arch].mainloops:
        notes.append(f"{name}: {_verification_status(name, verification.outcome(gpu, name))}")
    return f"{gpu.name}, {gpu.sm_count} SMs, {gpu.arch}: uses the {chosen} mainloop ({'; '.join(notes)})"


def _cuda_rows() -> dict[str, str]:
    from .runtime import device

    version = device.driver_version()
    found = f"supports CUDA {version[0]}.{version[1]}" if version else "not found"
    rows = {"NVIDIA driver": f"{found}; needed for a GPU: {device.describe_needed_driver()}"}
    try:
        device.check_driver()
    except RuntimeError as error:
        return rows | {"cuda": str(error)}
    if not device.count():
        rows["cuda"] = "no GPU found"
    for number in range(device.count()):
        rows[f"cuda:{number}"] = describe(device.facts(number))
    return rows


def _info(args: argparse.Namespace) -> int:
    from .runtime import cache

    rows = {"fusemm": __version__, "python": platform.python_version()}
    rows |= {package: _version(package) for package in _PACKAGES}
    rows |= {"compile cache": str(cache.directory()), "cpu": "host back end (NumPy)"}
    for name, value in (rows | _cuda_rows()).items():
        print(f"{name:20}{value}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    from .runtime import device
    from .tools.verify import verify

    gpu = device.facts(args.device)
    failures = 0
    for mainloop in args.mainloop or reversed(ARCHITECTURES[gpu.arch].mainloops):
        if not verify(gpu, args.device, mainloop, args.jobs, args.timeout, args.margins):
            failures += 1
    return failures


def _precompile(args: argparse.Namespace) -> int:
    from .tools.precompile import precompile

    precompile(args.arch, args.only, args.mainloop, args.jobs)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusemm")
    commands = parser.add_subparsers(dest="command", required=True)

    info = commands.add_parser("info", help="versions, devices, and the back end that each would use")
    info.set_defaults(run=_info)

    verify = commands.add_parser("verify", help="compare every fusion on a GPU with the host back end")
    verify.add_argument("--device", type=int, default=0)
    verify.add_argument("--timeout", type=_count, default=300, help="seconds for each comparison, compiling included")
    verify.add_argument("--margins", action="store_true", help="print how much of the allowed error each check uses")
    verify.set_defaults(run=_verify)

    precompile = commands.add_parser("precompile", help="fill the disk cache; needs no GPU")
    precompile.add_argument("--arch", required=True, choices=ARCHITECTURES)
    precompile.add_argument("--only", nargs="+", metavar="FUSION", help="such as gemm_swiglu or moe")
    precompile.set_defaults(run=_precompile)

    jobs = min(os.cpu_count() or 1, _MOST_JOBS)
    for command in (verify, precompile):
        command.add_argument("--mainloop", nargs="+", choices=(PORTABLE, HOPPER, BLACKWELL))
        command.add_argument("--jobs", type=_count, default=jobs, help="processes at once")
    return parser


def main() -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    parser = _parser()
    args = parser.parse_args()
    try:
        return args.run(args)
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
