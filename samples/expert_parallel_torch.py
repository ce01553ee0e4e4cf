"""Experts spread over the ranks of a process group.

    torchrun --standalone --nproc-per-node 2 samples/expert_parallel_torch.py

It uses NCCL if there is a GPU for each rank, and gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

import fusemm

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank = dist.get_rank()
ranks = dist.get_world_size()
hidden = 64
inner = 32
experts = 4 * ranks
top_k = 2

torch.manual_seed(0)  # Every rank makes all experts only so as to check the result.
w_up, w_down = (
    torch.randn(experts, *shape).to(device, torch.bfloat16) / 8 for shape in ((2 * inner, hidden), (hidden, inner))
)
own_up, own_down = (w.chunk(ranks)[rank].clone().requires_grad_() for w in (w_up, w_down))
torch.manual_seed(1 + rank)
x = torch.randn(50 + 30 * rank, hidden).to(device, torch.bfloat16)
weights, ids = torch.rand(len(x), experts).to(device).topk(top_k)

y = fusemm.torch.expert_parallel_moe(x, own_up, own_down, ids, weights)
y.sum().backward()

torch.testing.assert_close(y, fusemm.moe(x, w_up, w_down, ids, weights))
print(f"rank {rank} of {ranks} on {device}: matches one device; gradient norm {own_up.grad.float().norm():.1f}")
dist.destroy_process_group()
