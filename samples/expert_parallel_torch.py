"""Trains a small MoE on a mesh of data by experts with FSDP2, and resumes it on another number of ranks.

    torchrun --standalone --nproc-per-node 2 samples/expert_parallel_torch.py checkpoint
    torchrun --standalone --nproc-per-node 4 samples/expert_parallel_torch.py checkpoint

The folder is optional. It uses NCCL if there is a GPU for each rank, and gloo on the CPU otherwise.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import fusemm

TOKENS = 96  # Of all ranks together, so that the losses do not depend on the number of ranks.
WIDTH = 32
INNER = 16
EXPERTS = 8
TOP_K = 2


class Experts(nn.Module):
    """Each rank along the mesh holds some of them."""

    def __init__(self, mesh):
        super().__init__()
        self.group = mesh.get_group()
        self.w_up = nn.Parameter(distribute_tensor(torch.randn(EXPERTS, 2 * INNER, WIDTH) / 6, mesh, [Shard(0)]))
        self.w_down = nn.Parameter(distribute_tensor(torch.randn(EXPERTS, WIDTH, INNER) / 6, mesh, [Shard(0)]))

    def forward(self, x, ids, weights):
        own = (self.w_up.to_local(), self.w_down.to_local())
        return fusemm.torch.expert_parallel_moe(x, *own, ids, weights, group=self.group)


class Model(nn.Module):
    """One residual MoE layer."""

    def __init__(self, expert_mesh):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts(expert_mesh)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(TOP_K)
        return x + self.experts(x, ids, weights)


def train(device, steps, folder=None):
    """Returns each step's loss. With a folder, it begins at the checkpoint there, if any, and leaves a new one."""
    ranks = dist.get_world_size()
    expert_ranks = 2 if ranks % 2 == 0 else 1
    mesh = init_device_mesh(device, (ranks // expert_ranks, expert_ranks), mesh_dim_names=("data", "experts"))

    torch.manual_seed(0)
    x = torch.randn(TOKENS, WIDTH).to(device).chunk(ranks)[dist.get_rank()]
    model = Model(mesh["experts"]).to(device)
    fully_shard(model.experts, mesh=mesh["data"])
    fully_shard(model, mesh=init_device_mesh(device, (ranks,)))
    # A step that takes all parameters at once would need them on one mesh.
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9, foreach=False)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if folder and Path(folder, ".metadata").exists():
        loaded = state()
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    losses = []
    for _ in range(steps):
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        # FSDP averages an expert's gradient over "data". Along "experts" it is a sum, which is averaged here.
        for parameter in model.experts.parameters():
            parameter.grad /= expert_ranks
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / ranks)
    if folder:
        dcp.save(state(), checkpoint_id=folder)
    return losses


def main():
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    losses = train(device, 5, *sys.argv[1:2])
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    assert losses[-1] < losses[0]
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # torch's caches keep the meshes, and so gloo's threads. One that frees a tensor while Python shuts down aborts the
    # process (pytorch/pytorch#190489), so leave without that shutdown.
    sys.stdout.flush()
    os._exit(0)
