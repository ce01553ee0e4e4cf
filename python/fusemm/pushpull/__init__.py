"""B-spline sampling, splatting and their gradients, in one to three dimensions.

A field is `(*batch, *N, C)`, a grid of voxel coordinates `(*batch, *P, D)`, and samples `(*batch, *P, C)`. Every
function takes the options `spline` (0 to 7), `bound` and `extrapolate`. A given `out` that is a field is added to; any
other is overwritten. JAX arrays are never changed: there a given output is only the starting value.
"""

from .api import count, count_backward, grad, grad_backward, pull, pull_backward, push, push_backward

__all__ = ["count", "count_backward", "grad", "grad_backward", "pull", "pull_backward", "push", "push_backward"]
