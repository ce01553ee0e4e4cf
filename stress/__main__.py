"""Runs the stress checks on a GPU, all of them by default. The exit status is 0 only if they find nothing."""

import argparse
import os
import sys

from fusemm.runtime import device

from . import caches, sanitizer, threads, trials

CHECKS = {
    "random": trials.random_sizes,
    "offsets": trials.wrong_offsets,
    "memcheck": sanitizer.memcheck,
    "racecheck": sanitizer.racecheck,
    "threads": threads.eight_streams,
    "cache": caches.damage,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="check", help=f"of {', '.join(CHECKS)}")
    parser.add_argument("--blocks", type=int, default=1000, help="of the random run, each with one fusion and config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16))
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    if not device.count():
        parser.error("the stress checks need a GPU")
    failures = 0
    for name in args.checks or CHECKS:
        outcomes = []
        for case, fault in CHECKS[name](args):
            outcomes.append(fault)
            if fault:
                print(f"{name}: {case}: {fault}", flush=True)
        failures += sum(map(bool, outcomes)) or not outcomes
        print(f"{name}: {len(outcomes)} cases, {sum(map(bool, outcomes))} faults", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
