"""`python -m benchmarks.first_step WORKLOAD` prints the milliseconds of a process's first MoE training step.

The workload is given as JSON. The clock starts once torch and fusemm are imported, and the tensors are made.
"""

import json
import sys
import time

import fusemm

from .data import Workload
from .layer_suites import moe_inputs, training_step


def main() -> None:
    dy, inputs = moe_inputs(Workload(**json.loads(sys.argv[1])))
    dy.sum().item()  # Waits for the GPU.
    start = time.perf_counter()
    training_step(fusemm.moe, dy, *inputs)[-1].sum().item()
    print((time.perf_counter() - start) * 1e3)


if __name__ == "__main__":
    main()
