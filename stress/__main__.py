"""Runs the stress checks on a GPU, all of them by default. The exit status is 0 only if they find nothing."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import product

from fusemm.runtime import device
from fusemm.runtime.targets import ARCHITECTURES

from . import blocks, caches, options, router, sanitizer, threads, trials
from .tasks import Outcome, Task, run_in_child

CHECKS = ("random", "offsets", *sanitizer.TOOLS, "threads", "cache")
_MOST_JOBS = 16
_PROGRESS_EVERY = 10  # Tasks.


def plan(checks: Sequence[str], gpu: device.Facts, block_count: int, seed: int) -> Iterator[Task]:
    """The tasks of these checks. Those with the most kernels to compile come first, so that all end together."""
    if "threads" in checks:
        yield partial(run_in_child, "threads", "eight streams", partial(threads.eight_streams, seed))
    if "cache" in checks:
        yield partial(run_in_child, "cache", "damage", caches.damage)
    if tools := [tool for tool in sanitizer.TOOLS if tool in checks]:
        for family in sorted(sanitizer.FAMILIES, key=lambda family: family.label not in blocks.LAYERS):
            if family.mainloop in ARCHITECTURES[gpu.arch].mainloops:
                yield partial(sanitizer.sanitize, family, tools)
    if "random" in checks:
        for label, mainloop in product(options.CASES, ARCHITECTURES[gpu.arch].mainloops):
            yield partial(run_in_child, "random", label, partial(options.check, label, mainloop))
        yield partial(run_in_child, "random", "route", partial(router.draws, seed))
    if in_blocks := [check for check in ("random", "offsets") if check in checks]:
        dealt = blocks.deal(gpu, block_count, seed)
        for block in sorted(dealt, key=lambda block: block.label not in blocks.LAYERS):
            if "random" in checks or blocks.has_offsets(block.label):
                yield partial(run_in_child, in_blocks[0], str(block), partial(trials.run_block, block, in_blocks))


def run(tasks: Iterator[Task], checks: Sequence[str], jobs: int) -> int:
    """Runs the tasks in one pool, prints each fault as it is found and then a line a check. Returns an exit status."""
    start = time.monotonic()
    outcomes: dict[str, list[Outcome]] = {check: [] for check in checks}
    with ThreadPoolExecutor(jobs) as pool:
        running = [pool.submit(task) for task in tasks]
        for number, done in enumerate(as_completed(running), 1):
            for outcome in done.result():
                outcomes[outcome.check].append(outcome)
                if outcome.fault:
                    print(f"{outcome.check}: {outcome.case}: {outcome.fault}", flush=True)
            if number % _PROGRESS_EVERY == 0:
                print(f"[{number}/{len(running)} tasks, {time.monotonic() - start:.0f} s]", flush=True)
    status = 0
    for check, found in outcomes.items():
        faults = [outcome for outcome in found if outcome.fault]
        seconds = sum(outcome.seconds for outcome in found)
        print(f"{check}: {len(found)} cases, {len(faults)} faults, {seconds:.0f} s over all processes")
        if faults or not found:
            status = 1
    print(f"{'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s")
    return status


def main() -> int:
    """Runs the checks that the arguments name."""
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="check", help=f"of {', '.join(CHECKS)}")
    parser.add_argument(
        "--blocks",
        type=int,
        default=blocks.DEFAULT_BLOCKS,
        help=f"of the checks random and offsets, each with one example, one config and {trials.DRAWS} draws of sizes",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, _MOST_JOBS))
    args = parser.parse_args()
    checks = args.checks or CHECKS
    if unknown := set(checks) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    if not device.count():
        parser.error("the stress checks need a GPU")
    if set(checks) & set(sanitizer.TOOLS) and not shutil.which("compute-sanitizer"):
        parser.error("memcheck and racecheck need compute-sanitizer, from the CUDA toolkit, on the PATH")
    return run(plan(checks, device.facts(0), args.blocks, args.seed), checks, args.jobs)


if __name__ == "__main__":
    sys.exit(main())
