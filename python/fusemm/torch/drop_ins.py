from typing import Any

import torch

from ..layers.api import linear, run, with_out_dtype
from ..layers.dense import OUTER
from ..layers.layer import Options


def grouped_mm(a: Any, b: Any, *, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """As `torch.nn.functional.grouped_mm`, for groups of any size. Whatever lies past the last offset gives zeros.

    `offs` holds running totals, and splits the rows of a 2-D `a`, the columns of a 2-D `b`, or with both the axis
    between them. `bias` is `(groups, N)`, for a 3-D `b`.
    """
    for name, tensor in (("a", a), ("b", b)):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim not in (2, 3):
            raise ValueError(f"{name} must be a tensor of 2 or 3 axes, got {getattr(tensor, 'shape', type(tensor))}")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"b shape mismatch: {tuple(b.shape)} cannot follow a of shape {tuple(a.shape)}")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError("offs must be given exactly when a or b has 2 axes")
    groups = (a if offs is None else offs).shape[0]
    for name, tensor in (("a", a), ("b", b), ("offs", offs)):
        if tensor is not None and tensor.device != a.device:
            raise ValueError(f"{name} must be on {a.device}, as a is, but is on {tensor.device}")
        if tensor is not None and tensor.ndim == 3 and tensor.shape[0] != groups:
            raise ValueError(f"{name} shape mismatch: expected {groups} groups, got {tuple(tensor.shape)}")
    if b.ndim == 3:
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * a.shape[1] if offs is None else offs
        return linear(a, b, bias=bias, group_ends=ends, out_dtype=out_dtype, transposed=True)
    if bias is not None:
        raise ValueError("bias must be None unless b has 3 axes")
    if a.ndim == 3:
        return linear(b.mT, a, group_ends=offs, out_dtype=out_dtype).mT
    return run(OUTER, {"a": a.mT, "b": b, "group_ends": offs}, with_out_dtype(Options(), out_dtype))
