"""fusemm in JAX: `call` runs any CuTeDSL function inside XLA. The fusions themselves take JAX arrays directly."""

from .._optional import require

require("jax", (0, 9))

from cutlass.jax import TensorSpec  # noqa: E402

from ..backends import xla  # noqa: E402, F401
from .calls import call, gemm_operand_spec, neg_inf_init, row_major_desc, sf_atom_spec, zeros_init  # noqa: E402
from .drop_ins import ragged_dot  # noqa: E402
from .parallel import expert_parallel_moe  # noqa: E402

__all__ = [
    "TensorSpec",
    "call",
    "expert_parallel_moe",
    "gemm_operand_spec",
    "neg_inf_init",
    "ragged_dot",
    "row_major_desc",
    "sf_atom_spec",
    "zeros_init",
]
