"""Element types. Inside the package a dtype is its NumPy name."""

from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy.dtype the narrow names.
import numpy as np

F16 = "float16"
BF16 = "bfloat16"
F32 = "float32"
F64 = "float64"
E4M3 = "float8_e4m3fn"
E5M2 = "float8_e5m2"
E8M0 = "float8_e8m0fnu"
FP4 = "float4_e2m1fn"
E5M3 = "float8_e5m3"  # Unsigned scales. No array library has this type, so it travels in E4M3 storage.
U4 = "uint4"  # Codes of 0 to 15, two a byte like FP4. They travel in uint8 storage.
U8 = "uint8"
I8 = "int8"
I32 = "int32"
I64 = "int64"

HALF = (BF16, F16)
WIDE = (BF16, F16, F32)
FP8 = (E4M3, E5M2)

CUTLASS_NAMES = {
    F16: "Float16",
    BF16: "BFloat16",
    F32: "Float32",
    F64: "Float64",
    U8: "Uint8",
    I8: "Int8",
    I32: "Int32",
    I64: "Int64",
    "bool": "Boolean",
    E4M3: "Float8E4M3FN",
    E5M2: "Float8E5M2",
    E8M0: "Float8E8M0FNU",
    FP4: "Float4E2M1FN",
}
BITS = {
    **dict.fromkeys((FP4, U4), 4),
    **dict.fromkeys((U8, I8, "bool", E4M3, E5M2, E8M0, E5M3), 8),
    **dict.fromkeys((F16, BF16), 16),
    **dict.fromkeys((F32, I32), 32),
    **dict.fromkeys((F64, I64), 64),
}
# Conversions to these types saturate.
LARGEST = {E4M3: 448.0, E5M2: 57344.0, FP4: 6.0, E5M3: 114688.0}
FLOAT32_TINY = 2.0**-126  # The smallest normal number.
FLOAT32_MAX = float(np.finfo(np.float32).max)

_FROM_CUTLASS = {class_name: name for name, class_name in CUTLASS_NAMES.items()}


def dtype_name(dtype: Any) -> str | None:
    """The name of a cutlass, torch or NumPy dtype in any spelling; None if it is none of ours."""
    name: str | None
    if dtype is None:
        return None
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.").removesuffix("_x2")
    elif isinstance(dtype, type) and dtype.__module__.startswith("cutlass"):
        name = _FROM_CUTLASS.get(dtype.__name__)
    else:
        try:
            resolved = np.dtype(dtype)
        except (TypeError, ValueError):
            return None
        name = resolved.name if resolved.isnative else None
    return name if name in CUTLASS_NAMES else None


def byte_size(dtype: str, count: int) -> int:
    """Of that many elements, packed."""
    return (count * BITS[dtype] + 7) // 8
