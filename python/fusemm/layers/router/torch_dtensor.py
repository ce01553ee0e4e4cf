"""Routes DTensors. Each device takes its own tokens, and needs all the logits of those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from ...program.steps import RouterRule
from ...tensor_adapter import torch_gate
from ...tensor_adapter.protocol import row_major_strides
from ..leading_axes import as_matrix, with_leading_axes

Route = Callable[[dict[str, torch.Tensor], RouterRule], Sequence[torch.Tensor]]


def apply(route: Route, tensors: dict[str, Any], rule: RouterRule) -> list[DTensor]:
    """Weights and ids, sharded along tokens as the logits are. `route` is for plain matrices."""
    torch_gate.check_one_mesh(tensors)
    for name, tensor in tensors.items():
        torch_gate.check_shard(name, tensor)
    logits = tensors["logits"]
    mesh = logits.device_mesh
    placements = [x if isinstance(x, Shard) and x.dim < logits.ndim - 1 else Replicate() for x in logits.placements]
    own = logits.redistribute(placements=placements).to_local()
    rows = as_matrix("logits", own)
    local = {"logits": rows}
    if "bias" in tensors:
        local["bias"] = tensors["bias"].detach().full_tensor()
    shape = torch.Size((*logits.shape[:-1], rule.top_k))
    results = [with_leading_axes(result, own, rows) for result in route(local, rule)]
    return [DTensor.from_local(x, mesh, placements, shape=shape, stride=row_major_strides(shape)) for x in results]
