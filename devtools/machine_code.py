"""Compares the machine code of every precompiled kernel with that of another commit. It needs no GPU.

Each kernel is first traced on both sides. The same trace gives the same code, so only those whose traces differ are
compiled. The launches' sizes, which code does not show, are compared too. The exit status is 1 if anything differs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORKER = Path(__file__).with_name("kernel_digests.py")
ARCHITECTURES = ["sm_80", "sm_90a", "sm_100a"]
SAME_TRACE, SAME_CODE = "same trace", "same machine code"


def _ask(checkout: Path, request: dict) -> dict:
    """Runs the worker on that checkout's package."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "python")}
    done = subprocess.run(
        [sys.executable, WORKER, json.dumps(request)], env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout)


def _verdict(name: str, traces: list[dict], codes: list[dict]) -> str:
    before, after = (side.get(name) for side in traces)
    if before is None:
        return "added"
    if after is None:
        return "removed"
    if before["sizes"] != after["sizes"]:
        return "launched with other sizes"
    if name not in codes[0]:
        return SAME_TRACE
    return SAME_CODE if codes[0][name] == codes[1][name] else "other machine code"


def compare(checkouts: list[Path], arch: str, only: list[str] | None, compile_all: bool) -> dict[str, str]:
    """What became of each kernel between the first checkout and the second."""
    request = {"arch": arch, "only": only}
    with ThreadPoolExecutor() as pool:
        before, after = traces = list(pool.map(lambda checkout: _ask(checkout, request), checkouts))
        common = [name for name in before if name in after]
        suspects = [name for name in common if compile_all or before[name]["trace"] != after[name]["trace"]]
        codes = list(pool.map(lambda checkout: _ask(checkout, request | {"compile": suspects}), checkouts))
    return {name: _verdict(name, traces, codes) for name in before | after}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devtools.machine_code", description=__doc__)
    parser.add_argument("revision", help="the commit to compare the working tree with")
    parser.add_argument("--arch", nargs="+", default=ARCHITECTURES)
    parser.add_argument("--only", nargs="+", metavar="FUSION", help="such as gemm_swiglu or moe")
    parser.add_argument("--compile-all", action="store_true", help="even kernels of the same trace; six times slower")
    args = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", args.revision, "python"], cwd=ROOT)
    differs = False
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for arch in args.arch:
            verdicts = compare([Path(folder), ROOT], arch, args.only, args.compile_all)
            for name, verdict in verdicts.items():
                if verdict not in (SAME_TRACE, SAME_CODE):
                    print(f"{arch} {name}: {verdict}")
                    differs = True
            counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts.values()).items())
            print(f"{arch}: {counts}", flush=True)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
