"""Expert parallelism over a `torch.distributed` process group.

A call begins with one exchange of a fixed size, which every rank joins whatever its arguments are. In it each says how
many rows it will send and what it takes the call to be. So all ranks go on to the same collectives, or all raise.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from .._typing import ActivationName, Array, GateLayout
from ..formats.dtypes import WIDE, dtype_name
from ..layers.activation import Activation
from ..layers.api import check_choices, expert_count, moe
from ..tensor_adapter import torch_gate
from .choices import Choices


class _Terms(NamedTuple):
    """What a rank takes the call to be, in integers. The defaults are those of a rank whose arguments were refused."""

    accepted: int = 0
    experts: int = 0
    width_in: int = 0
    width_out: int = 0
    dtype: int = 0  # An index into `WIDE`.
    has_backward: int = 0
    wants_token_gradients: int = 0  # Ranks may differ in this: if one does, all send them back.


# The terms on which all ranks must agree.
_SHARED = {
    "experts": "the number of experts in w_up",
    "width_in": "the width of x",
    "width_out": "the width of w_down",
    "dtype": f"the dtype of x, counted along {WIDE}",
    "has_backward": "whether any argument requires grad, with grad enabled",
}


class _Route(NamedTuple):
    """How many rows this rank sends to each rank, and receives from each."""

    group: Any
    sent: list[int]
    received: list[int]

    def reversed(self) -> "_Route":
        return _Route(self.group, self.received, self.sent)

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        arrived = tensor.new_empty(sum(self.received), *tensor.shape[1:])
        dist.all_to_all_single(arrived, tensor.contiguous(), self.received, self.sent, group=self.group)
        return arrived


class _Exchange(torch.autograd.Function):
    """Sends the first `count` tensors. Those that travel together are one node, so that ranks send back in one order.

    The others only anchor the node, so that a backward pass which is asked for any of them runs it.
    """

    @staticmethod
    def forward(ctx: Any, route: _Route, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.route = route
        ctx.anchor_count = len(tensors) - count
        return tuple(route.exchange(tensor) for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        returned = _Exchange.apply(ctx.route.reversed(), len(grads), *grads)
        return None, None, *returned, *[None] * ctx.anchor_count


def expert_parallel_moe(
    x: torch.Tensor,
    w_up: Array,
    w_down: Array,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    activation: ActivationName | Activation = "swiglu",
    gate_layout: GateLayout = "halves",
    bias_up: torch.Tensor | None = None,
    bias_down: torch.Tensor | None = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: Mapping[str, torch.Tensor] | None = None,
) -> torch.Tensor:
    """`fusemm.moe` with the experts spread over `group`: of E in all, rank r holds those from `r * E / ranks` on.

    Every rank must call it, and run its backward pass, even with no tokens. No token is dropped, which costs one wait
    for the GPU to learn the counts. Under `torch.compile` it breaks the graph.

    Args:
        x: This rank's tokens. Under autocast they are cast before they are sent.
        w_up: This rank's experts, as many as every other rank has. So are `w_down` and the biases.
        w_down: See `fusemm.moe`, as for all the keywords but `group`.
        expert_ids: Counted over the experts of all ranks.
        expert_weights: The router's weight for each choice.
        group: The process group, if not the default one.

    Returns:
        The result for this rank's tokens.

    Raises:
        ValueError: On every rank, if the arguments of any are wrong, or if ranks differ in widths, dtype, number of
            experts or in whether the result requires grad.
    """
    experts = partial(
        moe,
        w_up=w_up,
        w_down=w_down,
        activation=activation,
        gate_layout=gate_layout,
        bias_up=bias_up,
        bias_down=bias_down,
        transposed=transposed,
        idle_sms=idle_sms,
        accumulate_grads=accumulate_grads,
    )
    return _run(experts, x, expert_ids, expert_weights, (w_up, w_down, bias_up, bias_down), group)


@torch.compiler.disable
def _run(
    experts: Callable[..., torch.Tensor],
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    parameters: Sequence[Any],
    group: Any,
) -> torch.Tensor:
    ranks = dist.get_world_size(group)
    try:
        terms = _rehearse(experts, x, expert_ids, expert_weights, parameters[0], group)
        choices = Choices(expert_ids, ranks * terms.experts)
    except Exception:
        _meet(_Terms(), torch.zeros(ranks, dtype=torch.int64, device=_group_device(x, group)), group)
        raise
    rank_ends = choices.ends[terms.experts - 1 :: terms.experts]
    route, all_terms = _meet(terms, rank_ends.diff(prepend=rank_ends.new_zeros(1)), group)
    _check_agreement(all_terms)

    count = sum(route.sent)
    ids = route.exchange((choices.experts[:count] % terms.experts).int())
    rows = choices.rows_of(x.to(getattr(torch, WIDE[terms.dtype])), count)
    weights = choices.sorted(expert_weights, count).float()  # As the layer reads them, whatever each rank holds.
    anchors = []
    if any(other.wants_token_gradients for other in all_terms):
        leaves = tree_leaves(parameters)  # The first weight may be a pair.
        anchors = [tensor for tensor in leaves if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    rows, weights = _Exchange.apply(route, 2, rows, weights, *anchors)
    results = experts(rows, expert_ids=ids[:, None], expert_weights=weights[:, None])
    (returned,) = _Exchange.apply(route.reversed(), 1, results)
    return choices.combine(returned)


def _rehearse(
    experts: Callable[..., torch.Tensor], x: Any, expert_ids: Any, expert_weights: Any, w_up: Any, group: Any
) -> _Terms:
    """Runs the layer on no tokens, which finds whatever it would refuse while the other ranks can still be told."""
    per_token = {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights}
    for name, tensor in per_token.items():
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            raise ValueError(f"{name} must be a tensor with at least one axis, got {type(tensor).__name__}")
        torch_gate.check(name, tensor)
    check_choices(x, expert_ids, expert_weights)
    if x.device != _group_device(x, group):
        raise ValueError(f"x is on {x.device}, from where the process group cannot send")
    y = experts(**{name: tensor[None][:0] for name, tensor in per_token.items()})
    return _Terms(
        accepted=1,
        experts=expert_count(w_up),
        width_in=x.shape[-1],
        width_out=y.shape[-1],
        dtype=WIDE.index(dtype_name(y.dtype)),
        has_backward=int(y.requires_grad),
        wants_token_gradients=int(y.requires_grad and (x.requires_grad or expert_weights.requires_grad)),
    )


def _group_device(x: Any, group: Any) -> torch.device:
    """Where this rank's messages must lie: with `x`, unless that is what is wrong."""
    if isinstance(x, torch.Tensor) and x.is_cuda:
        return x.device
    if "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _meet(terms: _Terms, row_counts: torch.Tensor, group: Any) -> tuple[_Route, list[_Terms]]:
    """Tells each rank our terms and how many rows it will get, and learns theirs. This is the one wait for the GPU."""
    ours = torch.tensor(terms, device="cpu").to(row_counts.device, non_blocking=True)
    outgoing = torch.cat([row_counts[:, None], ours.expand(len(row_counts), -1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received = torch.stack([outgoing, incoming]).tolist()
    route = _Route(group, [message[0] for message in sent], [message[0] for message in received])
    return route, [_Terms(*message[1:]) for message in received]


def _check_agreement(all_terms: Sequence[_Terms]) -> None:
    refused = [rank for rank, terms in enumerate(all_terms) if not terms.accepted]
    if refused:
        raise ValueError(f"the arguments of ranks {refused} were refused; the errors there say why")
    for field, meaning in _SHARED.items():
        values = [getattr(terms, field) for terms in all_terms]
        if len(set(values)) > 1:
            raise ValueError(f"ranks must agree on {meaning}; by rank it is {values}")
