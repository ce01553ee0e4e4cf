"""B-spline sampling, splatting and their gradients, in one to three dimensions.

A field is `(*batch, *N, C)`, a grid of voxel coordinates `(*batch, *P, D)`, and samples `(*batch, *P, C)`. All arrays
of a call are float32, or all are float64. Every function takes these options:

    spline       The order, 0 to 7.
    bound        How the field continues past its edges: "zero", "replicate", "dct1", "dct2", "dst1", "dst2", "dft" or
                 "nocheck", or 0 to 7 in that order.
    extrapolate  1 keeps every point, 0 those within the outer centres, and -1 those within the edges.

A given `out` that is a field is added to; any other is overwritten. JAX arrays are never changed: there a given output
is only the starting value.
"""

from .api import count, count_backward, grad, grad_backward, pull, pull_backward, push, push_backward

__all__ = ["count", "count_backward", "grad", "grad_backward", "pull", "pull_backward", "push", "push_backward"]
