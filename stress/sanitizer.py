"""Runs each family of kernels under `compute-sanitizer`, in a child process that is this module."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fusemm.backends.cute.targets import HOPPER, PORTABLE
from fusemm.tools.examples import Sizes

from . import trials

SIZES = Sizes(256, 192, 288, (70, 70, 201, 256), (128, 128, 256, 256))
# An example, its mainloop, and whether the operands are swapped. Between them they launch every kind of kernel.
FAMILIES = [
    ("gemm_swiglu:float32", HOPPER, False),
    ("gemm_swiglu:float8_e4m3fn", HOPPER, False),
    ("grouped_gemm:bfloat16", HOPPER, False),
    ("grouped_gemm_dglu:bfloat16", HOPPER, False),
    ("grouped_gemm_wgrad", HOPPER, False),
    ("moe", HOPPER, False),
    ("moe", HOPPER, True),
    ("gemm_amax:mxfp4", HOPPER, True),
    ("discrete_grouped_gemm_dswiglu:mxfp8", HOPPER, True),
    ("grouped_gemm_glu_hadamard_quant:nvfp4", HOPPER, True),
    ("grouped_gemm_dswiglu:mxfp8", PORTABLE, False),
    ("moe", PORTABLE, False),
]


def _run_family(number: int) -> str | None:
    (label, mainloop, swapped), chance = FAMILIES[number], random.Random(number)
    options = [x for name, x in trials.selectable() if name == mainloop and x.swapped == swapped]
    block = trials.Block(label, mainloop, options[number % len(options)], number)
    if "grouped" in label or label == "moe":
        trials.survive_wrong_offsets(block, chance, SIZES, sanitized=True)
    return trials.compare(block, chance, SIZES, sanitized=True)


def _under(tool: str, number: int) -> tuple[str, str | None]:
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        sys.executable,
        "-m",
        __name__,
        str(number),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, check=False)
    clean = done.returncode == 0 and "SUMMARY: 0 " in done.stdout
    return str(FAMILIES[number]), None if clean else re.sub(r"_Int64\w+", "", done.stdout)[:3000] + done.stderr[-1000:]


def _check(tool: str, args):
    present = {name for name, _ in trials.selectable()}
    with ThreadPoolExecutor(args.jobs) as pool:
        yield from pool.map(partial(_under, tool), [n for n, family in enumerate(FAMILIES) if family[1] in present])


memcheck, racecheck = partial(_check, "memcheck"), partial(_check, "racecheck")

if __name__ == "__main__":
    sys.exit(_run_family(int(sys.argv[1])))
