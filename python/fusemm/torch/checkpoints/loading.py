"""`from_pretrained`: checks the arguments and the checkpoint's settings, and has transformers do the loading."""

import copy
import os
from typing import Any

from ..._typing import Precision
from ...layers.options import check_precision
from ..experts import NAME
from ..fp8_modules import use_fp8
from ..quantized_modules import QUANT_METHOD
from ..transformers_plugin import register_transformers
from .settings import read_settings

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype")
_SHARDING = "fusemm does not shard a model while loading"
_OTHER_KERNELS = "kernels from the hub would replace fusemm's"
# Arguments that are refused unless they are None or False.
_REFUSED = {
    "quantization_config": "the checkpoint's own is used; to quantise a model, call fusemm.torch.patch",
    "gguf_file": "fusemm does not read GGUF",
    "state_dict": "weights come from the checkpoint's files",
    "ignore_mismatched_sizes": "a weight that does not fit is an error",
    "tp_plan": _SHARDING,
    "tp_size": _SHARDING,
    "device_mesh": _SHARDING,
    "distributed_config": _SHARDING,
    "use_kernels": _OTHER_KERNELS,
    "kernel_config": _OTHER_KERNELS,
}
_NAMES_IN_A_MESSAGE = 5


def from_pretrained(
    folder_or_name: str | os.PathLike[str], *, precision: Precision | None = None, **transformers_kwargs: Any
) -> Any:
    """Loads a transformers model whose experts, gated MLPs and quantised linear layers run on fusemm.

    Quantised weights stay at their stored size, and are frozen. The checkpoint may be in FP8, MXFP8, MXFP4, NVFP4 or
    INT4, as transformers, compressed-tensors, ModelOpt, gpt-oss, GPTQ, AWQ or fusemm write them, or not quantised.

    Args:
        folder_or_name: A folder, or the name of a model on the Hugging Face hub.
        precision: "fp8" for every layer that runs on fusemm. See `fusemm.linear`.
        **transformers_kwargs: For transformers' `from_pretrained`, such as `device_map`, `dtype` or `revision`.

    Returns:
        A model of the class that the checkpoint names. With `output_loading_info=True`, also transformers' report.

    Raises:
        ValueError: Naming the argument, setting or tensor that cannot be honoured, or a weight that is missing.
    """
    register_transformers()
    from transformers.utils import cached_file

    from . import quantizer  # noqa: F401  It registers itself, and needs transformers.

    if not isinstance(folder_or_name, str | os.PathLike):
        raise ValueError(f"folder_or_name must be a string or a path, got {folder_or_name!r}")
    check_precision(precision)
    name = os.fspath(folder_or_name)
    arguments = _checked(transformers_kwargs)
    wants_report = arguments.pop("output_loading_info", False)
    hub = {key: arguments.pop(key) for key in _HUB_ARGUMENTS if key in arguments}
    model_class, config, arguments = _class_and_config(name, hub, arguments)

    def find_file(filename: str) -> str | None:
        return cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **hub)

    settings = read_settings(_take_quantization_config(config), find_file)
    config.quantization_config = {"quant_method": QUANT_METHOD}
    if settings.get("quant_method") != QUANT_METHOD:
        config.quantization_config["shipped"] = settings.sources

    model, report = model_class.from_pretrained(
        name, config=config, output_loading_info=True, use_kernels=False, **hub, **arguments
    )
    if report["missing_keys"]:
        missing = sorted(report["missing_keys"])
        more = f" and {len(missing) - _NAMES_IN_A_MESSAGE} more" if len(missing) > _NAMES_IN_A_MESSAGE else ""
        raise ValueError(f"the checkpoint lacks {', '.join(missing[:_NAMES_IN_A_MESSAGE])}{more}")
    if precision:
        use_fp8(model)
    return (model, report) if wants_report else model


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments to pass on."""
    arguments = dict(given)
    for key, reason in _REFUSED.items():
        value = arguments.pop(key, None)
        if value is not None and value is not False:
            shown = repr(value) if isinstance(value, str | int) else type(value).__name__
            raise ValueError(f"{key}={shown} cannot be honoured: {reason}")
    implementation = arguments.pop("experts_implementation", None)
    if implementation not in (None, NAME):
        raise ValueError(f"experts_implementation={implementation!r} cannot be honoured: the experts run on fusemm")
    return arguments


def _class_and_config(name: str, hub: dict[str, Any], arguments: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Also returns the arguments that are not settings of the config."""
    import transformers

    given = arguments.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return _model_class(given.to_dict(), arguments), copy.deepcopy(given), arguments

    place = name if given is None else os.fspath(given)
    stored, _ = transformers.PreTrainedConfig.get_config_dict(place, **hub)
    model_class = _model_class(stored, arguments)
    config_class = transformers.AutoConfig
    if stored.get("model_type") not in transformers.CONFIG_MAPPING and hasattr(model_class, "config_class"):
        config_class = model_class.config_class  # Kimi-K2 is a DeepSeek-V3 under a model type of its own.
    kept = {key: arguments.pop(key) for key in _NOT_FOR_THE_CONFIG if key in arguments}
    config, rest = config_class.from_pretrained(place, return_unused_kwargs=True, **hub, **arguments)
    if config_class is not transformers.AutoConfig:
        config.model_type = config_class.model_type  # transformers looks up its weight conversions by this.
    # The result may hold arguments that the config added for itself, and lacks one that the model needs too.
    unused = {key: value for key, value in arguments.items() if key in rest or key == "trust_remote_code"}
    return model_class, config, unused | kept


def _model_class(config: dict[str, Any], arguments: dict[str, Any]) -> Any:
    import transformers

    if not (arguments.get("trust_remote_code") and config.get("auto_map")):
        for architecture in config.get("architectures") or ():
            if hasattr(transformers, architecture):
                return getattr(transformers, architecture)
    return transformers.AutoModelForCausalLM


def _take_quantization_config(config: Any) -> Any:
    """Removes it from wherever it is, so that transformers does not act on it."""
    found = []
    for owner in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):  # The second is compressed-tensors' older name.
            entries = vars(owner).pop(key, None)
            if entries:
                found.append(entries.to_dict() if hasattr(entries, "to_dict") else entries)
    return found[0] if found else None
