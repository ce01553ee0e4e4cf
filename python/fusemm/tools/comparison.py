"""One child of `verify`: runs an example on the GPU several times, and exits with 0 only if every run is right.

python -m fusemm.tools.comparison LABEL DEVICE [--margins]
"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from ..runtime import device
from ..tensor_adapter import register
from .bounds import bounds_of, disagreements
from .examples import EXAMPLES, Example, on_host
from .guarded import GpuCopyAdapter, bits_of

__all__ = ["EXAMPLES", "IDLE_CLUSTERS", "check", "compare", "main", "on_host"]

Results = Mapping[str, np.ndarray]

IDLE_CLUSTERS = "CUDNNFE_CLUSTER_OVERLAP_MARGIN"
# Each run's name, and the clusters that it leaves idle. One cluster always works. If it is alone it takes every tile,
# so that its accumulators take turns and every barrier changes phase.
_GRIDS = {"the whole GPU": 0, "one cluster": 1000}
_REPEATS = 3  # On each grid.
_MARGIN_STEPS = 6  # A margin is sought within this many halvings or doublings of the allowance.


def compare(found: Results, wanted: Mapping[str, Any]) -> int:
    """Prints a line for each result that is out of its bounds. Returns an exit status."""
    problems = disagreements(found, wanted)
    for name, problem in problems.items():
        print(f"wrong numbers in {name}: {problem}")
    return 1 if problems else 0


def _compare_bits(found: Results, first: Results, run: str) -> int:
    for name, array in first.items():
        if differing := np.count_nonzero(bits_of(found[name]) != bits_of(array)):
            print(f"{name} does not repeat: {differing} of {array.size} elements changed in {run}")
            return 1
    return 0


def _margin(example: Example, found: Results, passed: bool) -> str:
    """How much of the allowed error the results use, to a power of two.

    Their distance from the bounds cannot tell, since rounding puts most results on one end of their range.
    """
    if passed:
        used = 1.0
        while used > 2.0**-_MARGIN_STEPS and not disagreements(found, bounds_of(example, used / 2)):
            used /= 2
        return f"within {'all' if used == 1 else f'1/{1 / used:g}'} of the allowed error"
    for step in range(1, _MARGIN_STEPS + 1):
        if not disagreements(found, bounds_of(example, 2**step)):
            return f"within {2**step} times the allowed error"
    return f"beyond {2**_MARGIN_STEPS} times the allowed error"


def check(example: Example, run: Callable[[], Results], margins: bool = False) -> int:
    """`run` gives the example's results on the GPU. They must lie in their bounds, and repeat on every grid."""
    first = None
    for grid, idle_clusters in _GRIDS.items():
        for repeat in range(1, _REPEATS + 1):
            with mock.patch.dict(os.environ, {IDLE_CLUSTERS: str(idle_clusters)}):
                found = run()
            if first is None:
                first = found
                status = compare(found, bounds_of(example))
                if margins:
                    print(_margin(example, found, passed=status == 0))
            else:
                status = _compare_bits(found, first, f"run {repeat} on {grid}")
            if status:
                return status
    return 0


def main(label: str, index: int, margins: bool = False) -> int:
    """Checks one example on GPU `index`. Returns an exit status."""
    adapter = GpuCopyAdapter(index)
    register(adapter)
    with device.current(index):
        return check(EXAMPLES[label], partial(adapter.run, EXAMPLES[label]), margins)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), "--margins" in sys.argv[3:]))
