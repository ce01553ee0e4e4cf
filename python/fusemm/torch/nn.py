"""Modules for a model of your own: a gated MLP, and a mixture of experts with its router."""

import math
from typing import Any

import numpy as np
import torch

from .._typing import ActivationName
from ..layers.activation import Activation, is_gated, resolve
from ..layers.api import mlp, moe
from ..layers.router.api import ScoreName, positive_integer, route
from ..tensor_adapter import torch_gate
from .experts import Adapters, OwnProjections, layer_arguments, weight_names
from .load_balancing import load_balancing_loss


def _check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        positive_integer(name, size)


class _Projections(OwnProjections):
    """Holds both projections, with or without a leading axis of experts."""

    def __init__(
        self,
        stack: tuple[int, ...],
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationName | Activation,
        bias: bool,
        **placement: Any,
    ) -> None:
        super().__init__()
        _check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        self.activation = activation
        self.has_gate = is_gated(resolve(activation)[0])
        self.has_bias = bool(bias)
        up_width = 2 * intermediate_size if self.has_gate else intermediate_size
        shapes = [(*stack, up_width, hidden_size), (*stack, hidden_size, intermediate_size)]
        for name, shape in zip(weight_names(self), shapes, strict=True):
            setattr(self, name, torch.nn.Parameter(torch.empty(shape, **placement)))
            if bias:
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.empty(shape[:-1], **placement)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws every matrix and bias as `torch.nn.Linear` does, by the depth of one expert's matrix."""
        for name in weight_names(self):
            weight = getattr(self, name)
            bound = 1 / math.sqrt(weight.shape[-1])
            torch.nn.init.uniform_(weight, -bound, bound)
            if self.has_bias:
                torch.nn.init.uniform_(getattr(self, f"{name}_bias"), -bound, bound)

    def extra_repr(self) -> str:
        """What `print(model)` shows."""
        *_, hidden_size, intermediate_size = self.down_proj.shape
        name = resolve(self.activation)[0].partition(":")[0]  # A formula's instructions follow the colon.
        return f"{hidden_size=}, {intermediate_size=}, activation={name}, bias={self.has_bias}"


class GatedMLP(_Projections):
    """`down(activation(gate(x), up(x)))` as one `fusemm.mlp` call.

    Its parameters are `gate_up_proj`, with the gate's rows first, and `down_proj`. Their biases end in `_bias`.

    Args:
        hidden_size: The width of the tokens.
        intermediate_size: That of the gate, and of up.
        activation: A name, or an `Activation`. If it has no gate, the first parameter is `up_proj`.
        bias: Whether both projections have one.
        device: Of the parameters.
        dtype: Of the parameters.

    Example:
        >>> import fusemm, torch
        >>> fusemm.torch.GatedMLP(16, 64)(torch.ones(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: ActivationName | Activation = "swiglu",
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((), hidden_size, intermediate_size, activation, bias, device=device, dtype=dtype)

    def forward(self, x: torch.Tensor, fusemm_adapters: Adapters = None) -> torch.Tensor:
        """`(..., hidden_size)` in and out. The adapters come from peft, after `patch`."""
        return mlp(x, activation=self.activation, **layer_arguments(self, fusemm_adapters))


class Experts(_Projections):
    """The experts of a `MoE`."""

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, fusemm_adapters: Adapters = None
    ) -> torch.Tensor:
        """The weighted sum of the experts that each token chose."""
        arguments = layer_arguments(self, fusemm_adapters)
        return moe(x, expert_ids=ids, expert_weights=weights, activation=self.activation, **arguments)


class MoE(torch.nn.Module):
    """A mixture of experts: a linear router, `fusemm.route` and `fusemm.moe`. No token is dropped.

    Its children are `router`, a `Linear` without a bias, and `experts`, with the parameters of a `GatedMLP` for each.

    Args:
        hidden_size: The width of the tokens.
        intermediate_size: That of one expert's gate, and of its up.
        num_experts: How many there are.
        top_k: How many each token gets.
        activation: A name, or an `Activation`.
        bias: Whether the experts' projections have one.
        score: As for `fusemm.route`, like the next four.
        normalize: Whether a token's weights add up to `scale`.
        groups: Into how many groups the experts fall.
        top_groups: How many of them a token may choose from.
        scale: Multiplies the weights.
        device: Of the parameters.
        dtype: Of the parameters.

    Raises:
        ValueError: Naming the argument that is wrong.

    Example:
        >>> import fusemm, torch
        >>> block = fusemm.torch.MoE(16, 32, num_experts=4, top_k=2)
        >>> y, balance = block(torch.ones(2, 5, 16), return_loss=True)
        >>> (y.square().mean() + 0.01 * balance).backward()
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationName | Activation = "swiglu",
        bias: bool = False,
        score: ScoreName = "softmax",
        normalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(hidden_size=hidden_size, num_experts=num_experts)
        self.top_k = top_k
        self.routing: dict[str, Any] = dict(
            score=score, normalize=normalize, groups=groups, top_groups=top_groups, scale=scale
        )
        route(np.zeros((1, num_experts), "float32"), top_k, **self.routing)  # Refuses bad settings now.
        self.router = torch.nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.experts = Experts(
            (num_experts,), hidden_size, intermediate_size, activation, bias, device=device, dtype=dtype
        )

    def forward(
        self, x: torch.Tensor, *, return_loss: bool = False, mask: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """`(..., hidden_size)` in and out. With `return_loss`, also the `load_balancing_loss` under that `mask`."""
        if mask is not None and not return_loss:
            raise ValueError("mask only leaves tokens out of the loss, so it needs return_loss=True")
        torch_gate.check_tensors({"x": x}, torch_gate.check_shard)
        logits = self.router(x)
        weights, ids = route(logits, self.top_k, **self.routing)
        y = self.experts(x, ids, weights)
        if not return_loss:
            return y
        return y, load_balancing_loss(logits, ids, score=self.routing["score"], mask=mask)

    def extra_repr(self) -> str:
        """What `print(model)` shows."""
        return ", ".join(f"{name}={value!r}" for name, value in {"top_k": self.top_k, **self.routing}.items())
