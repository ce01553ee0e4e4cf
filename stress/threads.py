"""Eight threads train a layer each, on eight streams at once, and must get the bits that they get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fusemm
from fusemm.engine import operation

TOKENS = (1, 7, 60, 300, 1000, 2500, 6000, 12000)  # From swapped tiles to claimed ones.


def eight_streams(args):
    import torch

    def make(*shape, scale=1.0):
        return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_()

    def step(x, weights, ids):
        up, down = (w.detach().requires_grad_() for w in (w_up, w_down))  # A leaf belongs to one stream.
        y = fusemm.moe(x, up, down, ids, weights)
        return y.detach(), *torch.autograd.grad(y, (x, up, down, weights), x.detach())

    def repeat(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            gate.wait()
            first, differing = step(*inputs), torch.zeros((), device="cuda")
            for _ in range(100):
                differing += sum((a != b).sum() for a, b in zip(first, step(*inputs), strict=True))
            return first, int(differing)

    torch.manual_seed(args.seed)
    w_up, w_down, gate = make(16, 1536, 1024, scale=0.03), make(16, 1024, 768, scale=0.03), threading.Barrier(8)
    batches = [(make(n, 1024), make(n, 4), torch.randint(16, (n, 4), device="cuda")) for n in TOKENS]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:  # First, so that the threads also race to compile.
        together = list(pool.map(repeat, batches))
    operation.forget_programs()
    for tokens, inputs, (first, differing) in zip(TOKENS, batches, together, strict=True):
        same = all(map(torch.equal, first, step(*inputs)))
        yield f"{tokens} tokens", None if same and not differing else f"{differing} changed; same as alone: {same}"
