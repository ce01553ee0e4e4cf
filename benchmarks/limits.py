"""What the card can do at best, as a bound for each workload."""

from functools import cache, partial
from typing import NamedTuple

import torch

from . import timing


class Limits(NamedTuple):
    tflops: float  # Of a large square bf16 product in cuBLAS, sustained on normal data.
    terabytes: float  # A second, in a long read or copy, whichever is faster.

    def least_ms(self, flops: float, moved_bytes: float) -> float:
        return max(flops / self.tflops, moved_bytes / self.terabytes) / 1e9


@cache
def measure() -> Limits:
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    block = torch.zeros(2, 2**29, device="cuda")
    runs = {
        "product": partial(torch.mm, square, square.T),
        "read": block.sum,
        "copy": partial(block[0].copy_, block[1]),
    }
    ms = timing.interleave(runs, rounds=3, burst_ms=300)
    return Limits(2 * 8192**3 / ms["product"] / 1e9, block.nbytes / min(ms["read"], ms["copy"]) / 1e9)
