"""One rank of `test_parallel.py`: the layer over a process group against the same on one device."""

import sys

import numpy as np
import plain
import pytest
import torch
import torch.distributed as dist
from libraries import library
from oracle import F32
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


class Traffic(TorchDispatchMode):
    """Collects the dtypes of the matrices that collectives are given."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
        if op.namespace == "c10d":
            tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
            self.dtypes |= {x.dtype for x in tensors if x.ndim == 2 and x.is_floating_point()}
        return op(*args, **(kwargs or {}))


def check_ranks_that_differ(lib, where):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    arrays, options = case(6 * ranks, lambda ids: ids)
    whole = {name: lib.array(x) for name, x in arrays.items()}
    own = {name: x.chunk(ranks)[rank].clone() for name, x in whole.items()}
    wanted = step(lambda **given: fusemm.moe(**given, **options), whole, torch.ones_like(whole["x"]))
    wanted = {name: x.chunk(ranks)[rank].cpu() for name, x in wanted.items()}

    def layer(**changes):
        return fusemm.torch.expert_parallel_moe(**own | changes, **options)

    # Only the first rank's tokens require grad, and the others ask only for a weight's gradient.
    leaves = {name: own[name].clone().requires_grad_() for name in (("w_up", "x") if rank == 0 else ("w_up",))}
    for name, found in zip(leaves, torch.autograd.grad(layer(**leaves).sum(), [*leaves.values()]), strict=True):
        plain.assert_close(name, found.cpu(), wanted[name], 1e-4)

    spoilt = [
        ({"w_down": own["w_down"][..., 1:]}, "w_down shape mismatch"),
        ({"expert_ids": own["expert_ids"].float()}, "expert_ids dtype mismatch"),
        ({"x": None}, "x must be a tensor"),
    ]
    for changes, message in spoilt:
        with pytest.raises(ValueError, match=message if rank == 0 else r"ranks \[0\] were refused"):
            layer(**changes if rank == 0 else {})
    if ranks > 1:
        fewer = {name: x[1:] for name, x in own.items() if name.startswith(("w_", "bias"))}
        for changes, message in ((fewer, "number of experts"), ({"w_up": leaves["w_up"]}, "requires grad")):
            with pytest.raises(ValueError, match=message):
                layer(**changes if rank == 0 else {})

    with torch.autocast(where, torch.bfloat16), Traffic() as traffic:
        y = layer()
    assert traffic.dtypes == {torch.bfloat16} and y.dtype == torch.bfloat16
    plain.assert_close("y", y.float().cpu(), wanted["y"], 3e-2)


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
    check_ranks_that_differ(lib, where)
    print(f"rank {rank} agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
