"""Lets our containers cross `jax.jit`."""

import jax

from ...api_base import TupleDict
from ...quantization import QuantizedTensor

jax.tree_util.register_pytree_node(
    TupleDict,
    lambda result: (list(result.values()), tuple(result.keys())),
    lambda keys, values: TupleDict(zip(keys, values, strict=True)),
)
jax.tree_util.register_dataclass(QuantizedTensor, ["data", "scales"], ["format", "shape", "norm_const"])
