"""fusemm in PyTorch. The fusions and layers take tensors directly; this holds the drop-ins."""

from .._optional import require

require("torch", (2, 8))

from .drop_ins import grouped_mm  # noqa: E402

__all__ = ["grouped_mm"]
