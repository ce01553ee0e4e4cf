"""Expert parallelism over a `torch.distributed` process group."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import _StopRecomputationError

from .._typing import ActivationName, Array, GateLayout, Precision
from ..layers.activation import Activation
from ..layers.api import check_choices
from ..layers.dispatch import Fp8Copies, run
from ..layers.options import Adapters, make_options, with_adapters, with_batch_invariance, with_precision
from ..tensor_adapter import torch_gate
from .expert_parallel import meeting
from .expert_parallel.layer import EXPERT_PARALLEL, TOLD, Exchange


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
    precision: Precision | None = None,
    lora_up: Adapters = None,
    lora_down: Adapters = None,
    lora_scale: float = 1.0,
    fp8_copies: Fp8Copies = None,
    batch_invariant: bool = True,
    chunks: int | None = None,
) -> torch.Tensor:
    """`fusemm.moe` with the experts spread over `group`: of E in all, rank r holds those from `r * E / ranks` on.

    A token goes to a rank once, however many of its experts it chose, and comes back summed. Every rank must make the
    call, and run its backward pass, even with no tokens. No token is dropped, which costs one wait for the GPU to
    learn the counts. It compiles with `fullgraph=True`.

    Args:
        x: This rank's tokens. Under autocast they are cast before they are sent.
        w_up: This rank's experts, as many as every other rank has. So are `w_down`, the biases and the adapters.
        w_down: See `fusemm.moe`, as for the keywords that are not listed here.
        expert_ids: Counted over the experts of all ranks.
        expert_weights: The router's weight for each choice.
        group: The process group, if not the default one.
        precision: With "fp8", tokens also travel in FP8. Results and gradients travel in the dtype of `x`.
        chunks: 1, 2 or 4. One chunk of tokens travels while another is multiplied. By default, as many as leave the
            average expert 2048 rows in each.

    Returns:
        The result for this rank's tokens.

    Raises:
        ValueError: On every rank, if the arguments of any are wrong, or if ranks differ in widths, dtype, number of
            experts, `precision`, `chunks` or in whether the result requires grad.
        RuntimeError: If another rank fails on the way. On a GPU, this is an assertion on the device.
    """
    try:
        if activation is None:
            raise ValueError("activation is required between the two projections")
        options = with_precision(make_options(activation, gate_layout, transposed, idle_sms), precision)
        inputs = _as_rows(x, expert_ids, expert_weights)
        inputs |= {"w_up": w_up, "w_down": w_down, "bias_up": bias_up, "bias_down": bias_down}
        options = with_batch_invariance(options, batch_invariant)
        if lora_up is not None or lora_down is not None:
            options = with_adapters(options, lora_scale, inputs, lora_up=lora_up, lora_down=lora_down)
        exchange = _exchange(group, chunks, x.requires_grad or expert_weights.requires_grad)
        y = run(EXPERT_PARALLEL, inputs, options._replace(exchange=exchange), accumulate_grads, fp8_copies)
    except _StopRecomputationError:  # Checkpointing has all that it saves. The ranks have met, or need not.
        raise
    except Exception as error:
        if not any(TOLD in getattr(each, "__notes__", ()) for each in (error, error.__cause__)):
            meeting.refuse(x, group)
        raise
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _as_rows(x: Any, expert_ids: Any, expert_weights: Any) -> dict[str, Array]:
    """The three by name, checked, with their leading axes as one."""
    per_token = {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights}
    for name, tensor in per_token.items():
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            raise ValueError(f"{name} must be a tensor with at least one axis, got {type(tensor).__name__}")
        torch_gate.check(name, tensor)
    check_choices(x, expert_ids, expert_weights)
    return {name: tensor.reshape(math.prod(x.shape[:-1]), tensor.shape[-1]) for name, tensor in per_token.items()}


def _exchange(group: Any, chunks: int | None, wants_token_gradients: bool) -> Exchange:
    if torch._C._are_functorch_transforms_active():
        raise ValueError("expert_parallel_moe cannot be used under torch.func, which hides what requires grad")
    if chunks is not None and chunks not in meeting.CHUNK_COUNTS:
        raise ValueError(f"chunks must be None or one of {meeting.CHUNK_COUNTS}, got {chunks!r}")
    return Exchange("" if group is None else group.group_name, int(chunks or 0), wants_token_gradients)
