"""fusemm in PyTorch. The fusions and layers take tensors directly; this holds what is particular to torch."""

from .._optional import require

require("torch", (2, 8))

from .drop_ins import grouped_mm  # noqa: E402
from .parallel import expert_parallel_moe  # noqa: E402
from .transformers_plugin import register_transformers  # noqa: E402

__all__ = ["expert_parallel_moe", "grouped_mm", "register_transformers"]
