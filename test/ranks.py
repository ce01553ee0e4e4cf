"""Runs the `check_` functions of `ranks_*.py` on process groups: `ranks.py DEVICE FOLDER SIZE... [-k WORD]`.

Ranks are forked, since importing torch takes longer than their work. They meet in a file and talk over loopback.
"""

import argparse
import faulthandler
import gc
import multiprocessing.connection
import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import ranks_dtensor
import ranks_expert_parallel
import torch
import torch.distributed as dist
from processes import ROOT

train = runpy.run_path(ROOT / "samples/expert_parallel_torch.py")["train"]


def check_the_sample_resumes(where, folder):
    """Each group trains two more steps from the checkpoint of the one before. The first also trains without a pause."""
    notes = folder / "losses.pt"
    remaining = torch.load(notes) if notes.exists() else train(where, 6)
    assert remaining[1] < 0.99 * remaining[0]
    torch.testing.assert_close(train(where, 2, folder / "checkpoint"), remaining[:2], rtol=1e-4, atol=0)
    if dist.get_rank() == 0:
        torch.save(remaining[2:], notes)


def run_rank(rank, size, where, folder, word):
    faulthandler.dump_traceback_later(400, exit=True)
    store = dist.FileStore(str(folder / f"store{os.getppid()}-{size}"), size)
    backend = "nccl" if where == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=300))
    modules = (ranks_expert_parallel, ranks_dtensor)
    checks = {name: (check, where) for m in modules for name, check in vars(m).items() if name.startswith("check_")}
    checks["check_the_sample_resumes"] = (check_the_sample_resumes, where, folder)
    for name, (check, *arguments) in checks.items():
        if word in name:
            check(*arguments)
            dist.barrier()
            if rank == 0:
                print(f"{name} passed on {size}", flush=True)
    dist.destroy_process_group()


def run_group(size, *arguments):
    """Ends as soon as one rank fails."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=run_rank, args=(rank, size, *arguments), daemon=True) for rank in range(size)]
    for child in children:
        child.start()
    running = {child.sentinel: child for child in children}
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            child = running.pop(sentinel)
            child.join()
            if child.exitcode:
                sys.exit(f"rank {children.index(child)} of {size} failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("device")
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("-k", default="")
    given = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.freeze()  # Or each rank's collector would walk, and so copy, all that was imported.
    for size in given.sizes:
        run_group(size, given.device, given.folder, given.k)
