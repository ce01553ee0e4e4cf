"""A user's formula beside the built-in one, and spline sampling against torch and CuPy."""

from functools import partial

import torch
from torch.nn.functional import grid_sample

import fusemm
from fusemm import formula, pushpull

from .contest import OURS, Contest, Entrant
from .data import Workload


@fusemm.epilogue(gated=True)
def softsign_glu(acc):
    gate, up = acc
    return up * gate * formula.reciprocal(1.0 + abs(gate))


def custom(w: Workload) -> Contest:
    def unfused():
        gate, up = (w.x @ w.w_up.T).float().chunk(2, -1)
        return [up * gate / (1 + gate.abs())]

    entrants = {
        OURS: Entrant(partial(softsign_glu, w.x[..., None], w.w_up[..., None])),
        "torch": Entrant(unfused),
        "built-in SwiGLU": Entrant(partial(fusemm.linear, w.x, w.w_up, activation="swiglu"), None),
    }
    return Contest(2 * w.unit_flops, entrants)


def splines(w: Workload) -> Contest:
    """One channel in a cube of `rows` voxels a side, smoothly moved by up to four voxels."""
    line = torch.arange(float(w.rows), device=w.device)
    identity = torch.stack(torch.meshgrid(line, line, line, indexing="ij"), -1)
    grid = identity + 4 * torch.sin(identity.roll(1, -1) / 16 + 1)  # Off the voxel centres, where slopes jump.
    field, incoming = torch.randn(2, *grid.shape[:3], 1, device=w.device)
    if w.name == "cubic-pull":
        import cupy
        from cupyx.scipy.ndimage import map_coordinates

        volume = cupy.from_dlpack(field[..., 0])
        places = cupy.from_dlpack(grid.movedim(-1, 0).contiguous())
        ours = Entrant(lambda: [pushpull.pull(field, grid, spline=3, bound="dct1")])
        peer = partial(map_coordinates, volume, places, order=3, mode="mirror", prefilter=False)
        return Contest(0, {OURS: ours, "CuPy": Entrant(peer, lambda result: [torch.from_dlpack(result)])})
    options = {"spline": 1, "bound": "zero"}
    per_voxel = 2 / (w.rows - 1)
    volume = field[None, None, ..., 0]
    unit = (grid * per_voxel - 1).flip(-1)[None]
    if w.name == "linear-pull":
        ours = Entrant(lambda: [pushpull.pull(field, grid, **options)])
        peer = Entrant(lambda: [grid_sample(volume, unit, align_corners=True)])
    else:
        ours = Entrant(partial(pushpull.pull_backward, field, incoming, grid, **options))
        backward = torch.ops.aten.grid_sampler_3d_backward
        run = partial(backward, incoming[None, None, ..., 0], volume, unit, 0, 0, True, [True, True])
        peer = Entrant(run, lambda grads: (grads[0], grads[1].flip(-1) * per_voxel))
    return Contest(0, {OURS: ours, "grid_sample": peer})
