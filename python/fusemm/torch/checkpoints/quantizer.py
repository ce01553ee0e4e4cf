"""The quantizer by which transformers' `from_pretrained` hands us the quantised weights, one after another.

While the model loads, a placeholder of the stored size stands in for each such parameter, so that `device_map="auto"`
and transformers' memory reservation count right. All of the parameter's keys are steered to it. When its turn comes, we
read them with safetensors: transformers would read every expert ahead, and cast scales and FP8 values on the way.
"""

import copy
import logging
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..experts import is_experts, weight_names
from ..patching import LAYER_DTYPES, patch
from ..quantized_modules import QUANT_METHOD, mark_for_saving, set_quantized
from ..quantized_weight import QuantizedWeight
from . import plan
from .files import Files
from .settings import Settings, allowed_layouts

_PLACEHOLDER = "_placeholder"  # Appended to the parameter's name.
_TOKEN = "fusemm:"  # Starts a key that none of the model's own renamings can match.
# Scales of activations and of the KV cache. Both stay in 16 bits.
_UNUSED_KEYS = r"[._]((q|k|v|kv|prob|input|input_global|output|activation)_scale|(k|v|input|output)_zero_point)$"

logger = logging.getLogger("fusemm")


@register_quantization_config(QUANT_METHOD)
class FusemmConfig(QuantizationConfigMixin):
    """Carries a checkpoint's own settings, by file, to the quantizer. One that fusemm saved has None."""

    def __init__(self, shipped: dict[str, Any] | None = None, **ignored: Any) -> None:
        self.quant_method = QUANT_METHOD
        self.shipped = shipped


class _Steer(WeightRenaming):
    """Renames each key of a quantised parameter to a token for that parameter."""

    def __init__(self, tokens: dict[str, str]) -> None:
        super().__init__(_TOKEN, _TOKEN)
        self.tokens = tokens

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.tokens[source_key], _TOKEN) if source_key in self.tokens else (source_key, None)


class _NeverRun(ConversionOps):
    """A converter must have an operation. Ours does without, since transformers would swallow its errors."""

    def convert(self, *arguments: Any, **context: Any) -> Any:
        raise NotImplementedError


class _Fill(WeightConverter):
    """Turns a token into the placeholder's name, and has the quantizer fill the parameter in its turn."""

    def __init__(self, placeholders: list[str], quantizer: "FusemmQuantizer") -> None:
        super().__init__(_TOKEN, _TOKEN, [_NeverRun()])
        self.placeholders = placeholders
        self.quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> "_Fill":
        return copy.copy(self)  # transformers copies it for every key, and it keeps nothing of any.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        _, found, number = source_key.rpartition(_TOKEN)  # One of the model's renamings may have added a prefix.
        return (self.placeholders[int(number)], _TOKEN) if found else (source_key, None)

    def add_tensor(self, *arguments: Any) -> None:
        """Drops the offer to read a tensor."""

    def convert(self, layer_name: str, *, loading_info: Any, **context: Any) -> dict[str, torch.Tensor]:
        self.quantizer.fill(layer_name.removesuffix(_PLACEHOLDER))
        loading_info.missing_keys.discard(layer_name)
        return {}


@register_quantizer(QUANT_METHOD)
class FusemmQuantizer(HfQuantizer):
    """Lives for one call of `from_pretrained`, which calls its methods in this order."""

    def __init__(self, quantization_config: FusemmConfig, **options: Any) -> None:
        # As far as transformers knows, nothing is quantised yet. It then casts the plain weights as it always does,
        # and reads each only when it is needed.
        super().__init__(quantization_config, pre_quantized=False)
        shipped = quantization_config.shipped
        self._layouts = None if shipped is None else allowed_layouts(Settings(shipped))
        self._device_map: Any = None
        self._sources: dict[str, plan.Source] = {}

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """Gets the caller's `device_map`, and for "auto" and the like also the one that was worked out."""
        self._device_map = device_map
        if self._sources:
            self._refuse_offloading()

    def _refuse_offloading(self) -> None:
        if not isinstance(self._device_map, dict):
            return
        places = {str(place) for place in self._device_map.values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(f"device_map would offload quantised weights, which fusemm cannot do: {self._device_map}")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Refuses a dtype that the layers do not take."""
        if dtype not in LAYER_DTYPES:
            raise ValueError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        paths = [str(path) for path in checkpoint_files or ()]
        if self._layouts != [] and not (paths and paths[0].endswith(".safetensors")):
            raise ValueError(f"fusemm reads quantised weights only from safetensors files, got {paths[:1]}")
        self._model = model
        self._files = Files(path for path in paths if path.endswith(".safetensors"))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _UNUSED_KEYS}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Plans the whole load, and puts our two transforms before the model's own."""
        layouts = self._layouts
        kept = weight_conversions
        if layouts is None:  # It was saved as the model holds it.
            kept = [entry for entry in weight_conversions if isinstance(entry, WeightRenaming)]
        names = plan.Names(self._model, kept)
        self._declared = names.parameters
        if layouts is None:
            self._sources = plan.plan_saved(self._files, names)
        else:
            self._sources = plan.plan_shipped(self._files, names, self._model, layouts)
        if not self._sources:
            return weight_conversions
        self._refuse_offloading()

        tokens = {}
        for number, (parameter, source) in enumerate(self._sources.items()):
            tokens.update(dict.fromkeys(source.keys, f"{_TOKEN}{number}"))
            self._insert_placeholder(parameter, source.nbytes)
        placeholders = [parameter + _PLACEHOLDER for parameter in self._sources]
        return [_Steer(tokens), _Fill(placeholders, self), *kept]

    def _owner(self, parameter: str) -> tuple[torch.nn.Module, str]:
        path, _, name = parameter.rpartition(".")
        return self._model.get_submodule(path), name

    def _insert_placeholder(self, parameter: str, nbytes: int) -> None:
        module, name = self._owner(parameter)
        setattr(module, name, None)  # It keeps its place among the parameters, and leaves the `state_dict`.
        module.register_buffer(name + _PLACEHOLDER, torch.empty(nbytes, dtype=torch.uint8, device="meta"))
        if self._model.all_tied_weights_keys.pop(parameter, None):  # A head that was quantised has its own values.
            self._model.config.tie_word_embeddings = False

    def fill(self, parameter: str) -> None:
        """Reads one quantised parameter onto its device, and puts it into the model."""
        module, name = self._owner(parameter)
        declared = self._declared[parameter]
        device = get_device(self._device_map or {"": "cpu"}, parameter + _PLACEHOLDER)
        pieces = self._sources[parameter].read(device)
        weight = QuantizedWeight(pieces, declared.dtype, plan.is_transposed(self._model, parameter))
        delattr(module, name + _PLACEHOLDER)
        if type(module) is torch.nn.Linear or (is_experts(module) and name in weight_names(module)):
            set_quantized(module, name, weight)
        else:
            logger.warning("fusemm dequantised %s: a %s cannot use it as stored", parameter, type(module).__name__)
            setattr(module, name, torch.nn.Parameter(weight.dequantize()))
        getattr(module, name)._is_hf_initialized = True  # Or transformers would fill it with random numbers.
        module._is_hf_initialized = True

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        """Leaves the model as `patch` would have made it, with no trace of the quantizer."""
        self._files.close()
        for name, parameter in model.named_parameters():  # Under a quantizer, some releases do not compare shapes.
            declared = self._declared.get(name)
            if declared is not None and parameter.shape != declared.shape:
                raise ValueError(f"{name} has shape {tuple(parameter.shape)}, and must be {tuple(declared.shape)}")

        used_conversions = model._weight_conversions
        self.remove_quantization_config(model)
        model._weight_conversions = used_conversions
        if self._sources:
            mark_for_saving(model)
        del self._model  # The transforms refer to us, and the model must be freed when its user drops it.
        return patch(model)

    def is_serializable(self, *arguments: Any) -> bool:
        """transformers requires an answer."""
        return True

    @property
    def is_trainable(self) -> bool:
        """transformers requires an answer."""
        return True
