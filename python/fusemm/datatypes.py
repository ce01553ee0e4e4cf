"""Canonical dtypes, which are cutlass's classes. The functions have cuDNN frontend's names."""

from typing import Any

import cutlass

from ._typing import DType
from .formats.dtypes import CUTLASS_NAMES, FP4, U8, dtype_name


def _convert_to_cutlass_data_type_or_none(data_type: DType, interpret_uint8_as_fp4x2: bool = False) -> Any:
    """The cutlass class of a dtype in any spelling, or None if it has none."""
    name = dtype_name(data_type)
    if name is None:
        is_cutlass_class = isinstance(data_type, type) and issubclass(data_type, cutlass.Numeric)
        return data_type if is_cutlass_class else None
    if name == U8 and interpret_uint8_as_fp4x2:
        name = FP4
    return getattr(cutlass, CUTLASS_NAMES[name])


def _convert_to_cutlass_data_type(data_type: DType, interpret_uint8_as_fp4x2: bool = False) -> Any:
    """The cutlass class of a dtype in any spelling. It raises a `ValueError` if there is none."""
    converted = _convert_to_cutlass_data_type_or_none(data_type, interpret_uint8_as_fp4x2)
    if converted is None:
        raise ValueError(f"Unsupported data type: {data_type!r}")
    return converted
