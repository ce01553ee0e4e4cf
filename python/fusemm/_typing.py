"""The types that public signatures share. Run-time checks read the names of a `Literal` with `typing.get_args`."""

from typing import Any, Literal, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A NumPy, torch or JAX array, or one of a registered library. Naming their types would need them installed."""

ArrayT = TypeVar("ArrayT")
"""An array that decides the type of a result, as a layer's `x` does."""

DType: TypeAlias = Any
"""A dtype of any of those libraries, or its name."""

Stream: TypeAlias = Any
"""A `CUstream`, its handle as an int, or an object with `.cuda_stream`."""

FormatName: TypeAlias = Literal["mxfp8", "mxfp4", "nvfp4", "fp8_block", "fp8_channel", "int4"]
"""How a quantised weight is stored."""

Precision: TypeAlias = Literal["fp8"]
"""What a layer may round its tokens to, to multiply faster."""

GateLayout: TypeAlias = Literal["halves", "pairs", "blocks32"]
"""Where gate and up lie along the rows of a gated weight."""

ActivationName: TypeAlias = Literal[
    "relu", "srelu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh", "reglu", "gpt_oss"
]
"""The activations of the layers."""
