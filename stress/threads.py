"""Eight threads train a layer each, on eight streams at once, and must get the bits that they get alone."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fusemm
from fusemm.engine import operation

from .tasks import Outcome

TOKENS = (1, 7, 60, 300, 1000, 2500, 6000, 12000)  # From swapped tiles to claimed ones.
_EXPERTS = 16
_TOP_K = 4
_HIDDEN = 1024
_INTERMEDIATE = 768
_REPEATS = 100


def eight_streams(seed: int) -> Iterator[Outcome]:
    """An outcome for each thread."""
    import torch

    def make(*shape: int, scale: float = 1.0) -> Any:
        return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()

    def step(x: Any, weights: Any, ids: Any) -> tuple[Any, ...]:
        up, down = (w.detach().requires_grad_() for w in (w_up, w_down))  # A leaf belongs to one stream.
        y = fusemm.moe(x, up, down, ids, weights)
        return y.detach(), *torch.autograd.grad(y, (x, up, down, weights), x.detach())

    def repeat(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], int]:
        with torch.cuda.stream(torch.cuda.Stream()):
            start_together.wait()
            first = step(*inputs)
            differing = torch.zeros((), device="cuda")
            for _ in range(_REPEATS):
                differing += sum((a != b).sum() for a, b in zip(first, step(*inputs), strict=True))
            return first, int(differing)

    torch.manual_seed(seed)
    w_up = make(_EXPERTS, 2 * _INTERMEDIATE, _HIDDEN, scale=0.03)
    w_down = make(_EXPERTS, _HIDDEN, _INTERMEDIATE, scale=0.03)
    batches = [(make(n, _HIDDEN), make(n, _TOP_K), torch.randint(_EXPERTS, (n, _TOP_K), device="cuda")) for n in TOKENS]
    start_together = threading.Barrier(len(TOKENS))
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(TOKENS)) as pool:  # First, so that the threads also race to compile.
        together = list(pool.map(repeat, batches))
    operation.forget_programs()
    for tokens, inputs, (first, differing) in zip(TOKENS, batches, together, strict=True):
        same = all(map(torch.equal, first, step(*inputs)))
        fault = None if same and not differing else f"{differing} changed; same as alone: {same}"
        yield Outcome("threads", f"{tokens} tokens", fault)
