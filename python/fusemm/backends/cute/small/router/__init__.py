"""The kernels of `fusemm.route`. A warp takes each token."""

from .choice import launch_choice
from .gradient import launch_logit_gradient

__all__ = ["launch_choice", "launch_logit_gradient"]
