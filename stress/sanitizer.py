"""Runs each family of kernels under `compute-sanitizer`, in a child process that is this module."""

import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fusemm import pushpull
from fusemm.runtime.targets import HOPPER, PORTABLE
from fusemm.tools.examples import Sizes

from . import trials

SIZES = Sizes(256, 192, 288, (70, 70, 201, 256), (128, 128, 256, 256))
# An example, its mainloop, and the kind of config. With the splines, they launch every kind of kernel.
FAMILIES = [
    ("gemm_swiglu:float32", HOPPER, "plain"),
    ("gemm_swiglu:float8_e4m3fn", HOPPER, "plain"),
    ("grouped_gemm:bfloat16", HOPPER, "plain"),
    ("grouped_gemm_dglu:bfloat16", HOPPER, "plain"),
    ("grouped_gemm_wgrad", HOPPER, "plain"),
    ("moe", HOPPER, "plain"),
    ("moe", HOPPER, "swapped"),
    ("gemm_amax:mxfp4", HOPPER, "swapped"),
    ("discrete_grouped_gemm_dswiglu:mxfp8", HOPPER, "swapped"),
    ("grouped_gemm_glu_hadamard_quant:nvfp4", HOPPER, "swapped"),
    ("grouped_gemm_dswiglu:mxfp8", PORTABLE, "plain"),
    ("moe", PORTABLE, "plain"),
    ("moe", HOPPER, "lends"),
    ("splines", PORTABLE, "plain"),
]


def _kind(option) -> str:
    return "swapped" if option.swapped else "lends" if option.lends else "plain"


def _run_splines() -> None:
    """Near points are read through shared memory, and scattered ones directly."""
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # Or an overrun would land in the allocator's own memory.
    import torch

    def results(*arrays):
        arrays = [x.detach().requires_grad_() for x in arrays]
        found = pushpull.pull(*arrays, spline=3)
        return [x.cpu() for x in (found, *torch.autograd.grad(found, arrays, found.detach()))]

    torch.manual_seed(0)
    identity = torch.stack(torch.meshgrid(*map(torch.arange, (5.0, 6.0, 40.0)), indexing="ij"), -1)
    for spread in (0.4, 50.0):
        field, grid = torch.randn(20, 21, 38, 2), identity + spread * torch.randn(identity.shape)
        torch.testing.assert_close(results(field.cuda(), grid.cuda()), results(field, grid), rtol=1e-3, atol=1e-3)


def _run_family(number: int) -> str | None:
    (label, mainloop, kind), chance = FAMILIES[number], random.Random(number)
    # This loads the driver's bindings before torch starts CUDA. Later, memcheck would report their probing as errors.
    options = [x for name, x in trials.selectable() if name == mainloop and _kind(x) == kind]
    if label == "splines":
        return _run_splines()
    block = trials.Block(label, mainloop, options[number % len(options)], number)
    if "grouped" in label or label == "moe":
        trials.survive_wrong_offsets(block, chance, SIZES, sanitized=True)
    return trials.compare(block, chance, SIZES, sanitized=True)


def _under(tool: str, number: int) -> tuple[str, str | None]:
    child = [sys.executable, "-m", __name__, str(number)]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *child]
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
