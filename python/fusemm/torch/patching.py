"""`patch`: sends the experts and gated MLPs of a model that exists already through fusemm."""

import inspect
import logging
import re
import sys
from collections import defaultdict
from typing import NamedTuple, TypeVar

import torch

from .._typing import FormatName, Precision
from ..formats.format import format_named, stored_group_size
from ..formats.tensor import QuantizedTensor
from ..layers.options import check_precision
from ..quantization import quantize
from . import adapters, fused_mlp, gates, peft_layers, transformers_plugin
from .experts import NAME, OwnProjections, has_another_forward, is_experts, weight_names
from .fp8_modules import use_fp8
from .mlp_tracing import Roles, trace_gated_mlp
from .quantized_modules import mark_for_saving, set_quantized
from .quantized_weight import QuantizedWeight
from .tracing import LeftAlone, is_intercepted

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)

LAYER_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NAMES_IN_A_LOG_LINE = 3
_TRAINED_BY_PEFT = "modules_to_save"
_MLP_NAME = re.compile("mlp|ffn|feedforward", re.IGNORECASE)

logger = logging.getLogger("fusemm")


class _Weight(NamedTuple):
    """Where one is. It holds no tensor, so that each is freed as soon as it is quantised."""

    path: str
    module: torch.nn.Module
    name: str
    transposed: bool = False

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.name)


class _Survey:
    """What `patch` can take over in a model, found without changing it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.experts: list[torch.nn.Module] = []
        self.mlps: list[tuple[torch.nn.Module, Roles]] = []
        self.weights: list[_Weight] = []
        self.left_alone: dict[str, list[str]] = defaultdict(list)  # Paths, by the reason.
        for path, module in model.named_modules():
            path = path or type(model).__name__
            try:
                if is_experts(module):
                    self._add_experts(path, module)
                elif peft_layers.adapts_experts(module):
                    if reason := peft_layers.obstacle(module):
                        raise LeftAlone(reason)
                elif _may_be_mlp(module):
                    self._add_mlp(path, module)
                elif _may_be_experts(module):
                    raise LeftAlone("its forward is not that of transformers' experts interface")
            except LeftAlone as reason:
                self.left_alone[str(reason)].append(path)

    def _add_experts(self, path: str, experts: torch.nn.Module) -> None:
        names = weight_names(experts)
        weights = [_Weight(f"{path}.{name}", experts, name, experts.is_transposed) for name in names]
        for weight in weights:
            if weight.tensor.dtype not in LAYER_DTYPES:
                raise ValueError(
                    f"model's {weight.path} is {weight.tensor.dtype}, and must be bfloat16, float16 or float32. "
                    "Load a quantised checkpoint with fusemm.torch.from_pretrained"
                )
        if has_another_forward(experts):
            raise LeftAlone("it has another forward")
        if not isinstance(experts, OwnProjections) and (reason := gates.prepare(experts)):
            self.left_alone[reason].append(f"the gate of {path}")
        self.experts.append(experts)
        self.weights += weights

    def _add_mlp(self, path: str, module: torch.nn.Module) -> None:
        if is_intercepted(module):
            raise LeftAlone("it has hooks or another forward")
        roles = trace_gated_mlp(module)
        if reason := fused_mlp.obstacle(module, roles):
            raise LeftAlone(reason)
        layers = fused_mlp.base_layers(module, roles)
        weights = [_Weight(f"{path}.{name}.weight", layer, "weight") for name, layer in layers.items()]
        if any(weight.tensor.dtype not in LAYER_DTYPES for weight in weights):
            raise LeftAlone("its weights are not bfloat16, float16 or float32")
        if roles.gate != roles.up and not fused_mlp.can_pair(layers[roles.gate].weight, layers[roles.up].weight):
            raise LeftAlone("its gate and up are stored differently")
        if reason := fused_mlp.adapter_obstacle(module, roles, training=True):
            self.left_alone[reason].append(path)  # It is fused whenever that adapter rests.
        self.mlps.append((module, roles))
        self.weights += weights

    def log(self) -> None:
        """One warning for each reason."""
        for reason, paths in self.left_alone.items():
            listed = ", ".join(paths[:_NAMES_IN_A_LOG_LINE])
            if len(paths) > _NAMES_IN_A_LOG_LINE:
                listed += f" and {len(paths) - _NAMES_IN_A_LOG_LINE} more"
            logger.warning("fusemm left %s alone: %s", listed, reason)
        if not self.experts and not self.mlps:
            logger.warning("fusemm found no experts and no gated MLP to fuse")


def _may_be_mlp(module: torch.nn.Module) -> bool:
    """Whether it is worth tracing, and worth a line in the log if it turns out to be something else."""
    projections = [child for child in module.children() if _may_be_linear(child)]
    if len(projections) < 2 or isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return False
    if hasattr(module, "in_features"):  # An adapter around one projection.
        return False
    if isinstance(module, fused_mlp.FusedMLP):
        return True
    takes_one_input = len(inspect.signature(type(module).forward).parameters) == 2  # With `self`.
    return takes_one_input or bool(_MLP_NAME.search(type(module).__name__))


def _may_be_linear(module: torch.nn.Module) -> bool:
    if adapters.adapts_parameter(module):
        module = module.get_base_layer()
    return hasattr(module, "in_features")


def _may_be_experts(module: torch.nn.Module) -> bool:
    return "expert" in type(module).__name__.lower() and any(True for _ in module.parameters(recurse=False))


def _check_weights(survey: _Survey, format: FormatName) -> None:
    if not survey.weights:
        survey.log()
        raise ValueError(
            f"weights={format!r} cannot be honoured: model has no experts or gated MLP that fusemm can take"
        )
    for weight in survey.weights:
        tensor = weight.tensor
        if tensor.is_meta:
            raise ValueError(f"weights={format!r} needs values, and {weight.path} is on the meta device")
        if weight.name not in weight.module._parameters:
            raise ValueError(
                f"weights={format!r} needs parameters, and {weight.path} is computed: merge adapters first"
            )
        if isinstance(tensor, QuantizedWeight):
            continue
        depth = tensor.shape[-2 if weight.transposed else -1]
        if depth % format_named(format).values_per_element:
            raise ValueError(f"weights={format!r} needs an even K, and that of {weight.path} is {depth}")


def _quantize(weight: _Weight, format: FormatName, group_size: int | None) -> None:
    plain = weight.tensor.detach()
    quantized = quantize(plain.mT if weight.transposed else plain, format, group_size)
    if format == "int4" and plain.dtype == torch.float16:
        quantized = _with_float16_scales(quantized)
    set_quantized(weight.module, weight.name, QuantizedWeight([quantized], plain.dtype, weight.transposed))


def _with_float16_scales(quantized: QuantizedTensor) -> QuantizedTensor:
    """INT4 is fastest with scales of the tokens' dtype. Only scales below 2^-17 can move, and by less than 2^-24."""
    stored = quantized.stored()
    return QuantizedTensor.from_stored(quantized.encoding, stored | {"scales": stored["scales"].half()})


def patch(
    model: ModuleT,
    weights: FormatName | None = None,
    precision: Precision | None = None,
    *,
    group_size: int | None = None,
) -> ModuleT:
    """Sends a model's experts and gated MLPs, and peft's LoRA on either, through fusemm, in place.

    Experts are those of transformers. A gated MLP is any module whose `forward` computes `down(f(gate(x), up(x)))` with
    plain `Linear` children, where `f` works element by element. What is left alone keeps working, and is logged with
    the reason, as a warning of the logger "fusemm". Call it again after adding adapters.

    Args:
        model: Any torch module, such as peft's. To save it with `save_pretrained`, pass the whole model.
        weights: A format to quantise those modules' weights to, one after another, which freezes them. Without it,
            the parameters and the keys of `state_dict` stay as they are.
        precision: "fp8" for every layer that runs on fusemm, whatever its weights. See `fusemm.linear`.
        group_size: For "int4", how many values along K share a scale. The default is 128.

    Returns:
        `model`.

    Raises:
        ValueError: If `weights` or `precision` cannot be honoured. The model is then unchanged.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_precision(precision)
    if weights is not None:
        try:
            declared = format_named(weights)
        except ValueError as error:
            raise ValueError(f"weights: {error}") from None
        stored_group_size(declared, group_size, depth=0)
    elif group_size is not None:
        raise ValueError(f"group_size must be None without weights, got {group_size!r}")
    if "transformers.modeling_utils" in sys.modules:  # Without it, no module can be one of transformers'.
        transformers_plugin.register_transformers()

    survey = _Survey(model)
    if weights is not None:
        _check_weights(survey, weights)
    for experts in survey.experts:
        if not isinstance(experts, OwnProjections):
            experts.config._experts_implementation = NAME
    for module, roles in survey.mlps:
        fused_mlp.fuse(module, roles)
    if weights is not None:
        mark_for_saving(model)
        for weight in survey.weights:
            if isinstance(weight.tensor, QuantizedWeight):
                survey.left_alone[f"it is in {weight.tensor.pieces[0].format!r} already"].append(weight.path)
            elif _TRAINED_BY_PEFT in weight.path.split("."):
                survey.left_alone["peft trains it, so it cannot be quantised"].append(weight.path)
            else:
                _quantize(weight, weights, group_size)
    survey.log()
    if precision:
        use_fp8(model)  # It raises only if nothing was taken over, and so nothing has changed.
    peft_layers.take_over(model)
    return model
