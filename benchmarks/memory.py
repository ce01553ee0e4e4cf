"""The GPU memory that a call takes, in MiB."""

import torch

from .timing import Run

_MIB = 2**20


def held(layer, *inputs) -> float:
    """What stays allocated after the forward pass, less its result."""
    before = torch.cuda.memory_allocated()
    y = layer(*inputs)
    return (torch.cuda.memory_allocated() - before - y.nbytes) / _MIB


def peak(run: Run) -> float:
    """Of everything on the card, during the call."""
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / _MIB


def peak_beyond_inputs(run: Run) -> float:
    """Its results count, and nothing that was there before."""
    before = torch.cuda.memory_allocated() / _MIB
    return peak(run) - before
