"""fusemm in PyTorch. The fusions and layers take tensors directly; this holds what is particular to torch."""

from .._optional import require

require("torch", (2, 8))

from ..layers import torch_ops  # noqa: E402, F401  Registers the operators, which a saved graph needs.
from ..layers.router import torch_ops as _router_ops  # noqa: E402, F401
from .checkpoints import from_pretrained  # noqa: E402
from .drop_ins import grouped_mm  # noqa: E402
from .load_balancing import load_balancing_loss  # noqa: E402
from .nn import GatedMLP, MoE  # noqa: E402
from .parallel import expert_parallel_moe  # noqa: E402
from .patching import patch  # noqa: E402
from .transformers_plugin import register_transformers  # noqa: E402

__all__ = [
    "GatedMLP",
    "MoE",
    "expert_parallel_moe",
    "from_pretrained",
    "grouped_mm",
    "load_balancing_loss",
    "patch",
    "register_transformers",
]
