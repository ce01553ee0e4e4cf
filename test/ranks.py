"""One rank of `test_parallel.py`: the layer over a process group against the same on one device."""

import sys

import numpy as np
import plain
import torch.distributed as dist
from libraries import library
from oracle import F32

import fusemm

EXPERTS = 8


def loads(ranks):
    """Tokens per rank, and a change to the choices. They are uneven, and leave ranks with nothing to send or to do."""
    uneven = [0, 70, 3, 40][-ranks:] if ranks != 2 else [0, 70]
    return [
        ([33] * ranks, lambda ids: ids),
        (uneven, lambda ids: ids),
        (uneven[::-1], lambda ids: ids % 2),
        ([0] * ranks, lambda ids: ids),
    ]


def case(tokens, reroute):
    arrays, options = plain.inputs("moe", F32, (tokens,), 48, 24, experts=EXPERTS, bias=True, activation="gpt_oss")
    return arrays | {"expert_ids": reroute(arrays["expert_ids"])}, options


def step(function, tensors, dy):
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    y = function(**leaves)
    y.backward(dy)
    return {"y": y.detach()} | {name: x.grad for name, x in leaves.items() if x.requires_grad}


def main(where):
    dist.init_process_group("nccl" if where == "cuda" else "gloo")
    rank, ranks, lib = dist.get_rank(), dist.get_world_size(), library(f"torch-{where}")
    for counts, reroute in loads(ranks):
        arrays, options = case(sum(counts), reroute)
        whole, dy = {name: lib.array(x) for name, x in arrays.items()}, lib.array(np.cos(arrays["x"]))

        def share(name, x, counts=counts):
            return x.chunk(ranks)[rank] if name.startswith(("w_", "bias")) else x.split(counts)[rank]

        wanted = step(lambda options=options, **given: fusemm.moe(**given, **options), whole, dy)
        own = {name: share(name, x) for name, x in whole.items()}
        found = step(
            lambda options=options, **given: fusemm.torch.expert_parallel_moe(**given, **options), own, share("dy", dy)
        )
        for name in wanted:
            plain.assert_close(name, found[name].cpu(), share(name, wanted[name]).cpu(), 1e-4)
    print(f"rank {rank} agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
