"""fusemm in JAX: `call` runs any CuTeDSL function inside XLA. The fusions themselves take JAX arrays directly.

Importing this module is also all that a process needs to run calls that `jax.export` has saved.
"""

from .._optional import require

require("jax", (0, 9))

from cutlass.jax import TensorSpec  # noqa: E402
from cutlass.jax import register_ffi as _register_ffi  # noqa: E402

from ..backends.xla.sharding import ShardingWarning  # noqa: E402
from .calls import call, gemm_operand_spec, neg_inf_init, row_major_desc, sf_atom_spec, zeros_init  # noqa: E402
from .drop_ins import ragged_dot  # noqa: E402
from .parallel import expert_parallel_moe  # noqa: E402
from .quantized import quantized_specs  # noqa: E402

__all__ = [
    "ShardingWarning",
    "TensorSpec",
    "call",
    "expert_parallel_moe",
    "gemm_operand_spec",
    "neg_inf_init",
    "quantized_specs",
    "ragged_dot",
    "row_major_desc",
    "sf_atom_spec",
    "zeros_init",
]

_register_ffi()  # Tracing a call does this too, but an exported one is never traced. It starts no back end.
