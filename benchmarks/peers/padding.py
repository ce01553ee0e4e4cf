"""Zeros that bring operands to the sizes that a peer needs."""

import torch


def padded(x: torch.Tensor, multiple: int, axis: int = -1) -> torch.Tensor:
    """`x` itself if that axis is a multiple already."""
    missing = -x.shape[axis] % multiple
    if not missing:
        return x
    axes_after = (-1 - axis) % x.ndim
    return torch.nn.functional.pad(x, (0, 0) * axes_after + (0, missing))


def padded_experts(w_up, w_down, hidden_multiple: int, intermediate_multiple: int):
    """Gate and up are padded apart, so that they stay halves."""
    w_up = padded(w_up.unflatten(1, (2, -1)), intermediate_multiple, -2).flatten(1, 2)
    return padded(w_up, hidden_multiple), padded(padded(w_down, intermediate_multiple), hidden_multiple, -2)


def padded_groups(x: torch.Tensor, sizes: list[int], multiple: int) -> torch.Tensor:
    """The rows of each group, each followed by its own padding."""
    return torch.cat([padded(group, multiple, 0) for group in x.split(sizes)])
