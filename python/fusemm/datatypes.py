"""Canonical dtypes, which are cutlass's classes."""

from typing import Any

import cutlass

from .formats.dtypes import CUTLASS_NAMES, FP4, U8, dtype_name


def _convert_to_cutlass_data_type_or_none(data_type: Any, interpret_uint8_as_fp4x2: bool = False) -> Any:
    name = dtype_name(data_type)
    if name is None:
        return data_type if isinstance(data_type, type) and issubclass(data_type, cutlass.Numeric) else None
    return getattr(cutlass, CUTLASS_NAMES[FP4 if name == U8 and interpret_uint8_as_fp4x2 else name])


def _convert_to_cutlass_data_type(data_type: Any, interpret_uint8_as_fp4x2: bool = False) -> Any:
    converted = _convert_to_cutlass_data_type_or_none(data_type, interpret_uint8_as_fp4x2)
    if converted is None:
        raise ValueError(f"Unsupported data type: {data_type!r}")
    return converted
