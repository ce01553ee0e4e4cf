"""Stand-ins for torch's own functions."""

import torch

from ..layers.api import linear
from ..layers.dense import OUTER
from ..layers.dispatch import run
from ..layers.layer import Options
from ..layers.options import with_out_dtype
from ..tensor_adapter import torch_gate


def grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.grouped_mm`, for groups of any size. Whatever lies past the last offset gives zeros.

    Args:
        a: `(M, K)` or `(G, M, K)`, in bf16, fp16 or float32.
        b: `(K, N)` or `(G, K, N)`, of the same dtype.
        offs: `(G,)` running totals. They split the rows of a 2-D `a`, the columns of a 2-D `b`, or with both 2-D the
            axis between them. None if both are 3-D.
        bias: `(G, N)`, for a 3-D `b`.
        out_dtype: The result's dtype, if not that of `a`.

    Returns:
        `(M, N)` if just one operand is 2-D, and otherwise `(G, M, N)`.

    Raises:
        ValueError: Naming the argument that is wrong. Nothing has been launched.

    Example:
        >>> import fusemm, torch
        >>> a = torch.ones(3, 2)
        >>> b = torch.tensor([[[1.0], [1.0]], [[5.0], [5.0]]])
        >>> fusemm.torch.grouped_mm(a, b, offs=torch.tensor([1, 3])).tolist()
        [[2.0], [10.0], [10.0]]
    """
    try:
        _check_operands(a, b, offs)
        return _multiply(a, b, offs, bias, out_dtype)
    except (ValueError, RuntimeError):
        # The layers know these tensors by other names. Looking only now keeps the cost off every good call.
        given = {"a": a, "b": b, "offs": offs, "bias": bias}
        tensors = {name: tensor for name, tensor in given.items() if isinstance(tensor, torch.Tensor)}
        torch_gate.check_one_mesh(tensors)
        for name, tensor in tensors.items():
            torch_gate.check_shard(name, tensor)
        raise


def _check_operands(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None) -> None:
    for name, tensor in (("a", a), ("b", b)):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim not in (2, 3):
            raise ValueError(f"{name} must be a tensor of 2 or 3 axes, got {getattr(tensor, 'shape', type(tensor))}")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"b shape mismatch: {tuple(b.shape)} cannot follow a of shape {tuple(a.shape)}")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError("offs must be given exactly when a or b has 2 axes")
    if offs is not None and (not isinstance(offs, torch.Tensor) or offs.ndim != 1):
        raise ValueError(f"offs must be a tensor of one axis, got {getattr(offs, 'shape', type(offs))}")
    groups = a.shape[0] if offs is None else offs.shape[0]
    for name, tensor in (("a", a), ("b", b), ("offs", offs)):
        if tensor is None:
            continue
        if tensor.device != a.device:
            raise ValueError(f"{name} must be on {a.device}, as a is, but is on {tensor.device}")
        if tensor.ndim == 3 and tensor.shape[0] != groups:
            raise ValueError(f"{name} shape mismatch: expected {groups} groups, got {tuple(tensor.shape)}")


def _multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    if offs is None:  # A batch is groups of one size.
        groups, rows, _ = a.shape
        offs = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * rows
        if torch_gate.is_dtensor(a):
            offs = type(a).from_local(offs, a.device_mesh)
    if b.ndim == 3:
        return linear(a, b, bias=bias, group_ends=offs, out_dtype=out_dtype, transposed=True)
    if bias is not None:
        raise ValueError("bias must be None unless b has 3 axes")
    if a.ndim == 3:
        return linear(b.mT, a, group_ends=offs, out_dtype=out_dtype).mT
    return run(OUTER, {"a": a.mT, "b": b, "group_ends": offs}, with_out_dtype(Options(), out_dtype))
