"""Reads a checkpoint's quantisation settings into the layouts that they allow, and refuses all others by name.

The lists of modules to quantise or skip are not read. They are often incomplete, and the tensors say the same.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ..quantized_modules import QUANT_METHOD
from .layouts import AWQ, FP4, FP8, GPTQ, Layout, PackedInt4

# Files that older tools write in place of `quantization_config`, or beside it.
SIDE_FILES = {"modelopt": "hf_quant_config.json", "gptq": "quantize_config.json", "awq": "quant_config.json"}

_PER_TENSOR = FP8("fp8_channel", per_tensor=True)
_PER_ROW = FP8("fp8_channel")
_PER_BLOCK = FP8("fp8_block")
_MXFP8 = FP8("mxfp8")
_MXFP4 = FP4("mxfp4")

_ONE_GROUP = -1
_DEFAULT_GROUP_SIZE = 128


class Settings:
    """One JSON object, which may have a copy in another file. Strings are read in lower case."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        for place, entries in sources.items():
            if not isinstance(entries, Mapping):
                raise ValueError(f"{place} must be a JSON object, got {entries!r}")
        self.sources = sources

    def _found(self, keys: tuple[str, ...]) -> list[tuple[str, Any]]:
        """Each value with its place. Null counts as absent."""
        return [
            (f"{key}={entries[key]!r} in {place}", entries[key])
            for place, entries in self.sources.items()
            for key in keys
            if entries.get(key) is not None
        ]

    def get(self, *keys: str, default: Any = None) -> Any:
        """The value under any of these spellings of a key, on which all copies must agree."""
        found = self._found(keys)
        values = [value.lower() if isinstance(value, str) else value for _, value in found]
        for (place, _), value in zip(found[1:], values[1:], strict=True):
            if value != values[0]:
                raise ValueError(f"the checkpoint contradicts itself: {found[0][0]}, but {place}")
        return values[0] if values else default

    def has(self, key: str) -> bool:
        """Whether the key is there, even if it is null."""
        return any(key in entries for entries in self.sources.values())

    def describe(self, *keys: str) -> str:
        """The key and its value as the file spells them."""
        found = self._found(keys)
        return found[0][0] if found else f"{keys[0]}=None in {next(iter(self.sources))}"

    def refuse(self, *keys: str, supported: str) -> NoReturn:
        """Raises an error that names the key and its value."""
        raise ValueError(f"fusemm cannot load {self.describe(*keys)}: it supports {supported}")

    def choice(self, *keys: str, among: tuple[Any, ...], default: Any = None) -> Any:
        """The value, which must be one of those given."""
        value = self.get(*keys, default=default)
        if value not in among:
            self.refuse(*keys, supported=", ".join(repr(known) for known in among if known is not None))
        return value

    def group_size(self, *keys: str, default: int | None = None) -> int | None:
        """None stands for one group a row."""
        size = self.get(*keys, default=default)
        is_whole = type(size) in (int, float) and float(size).is_integer()
        if not is_whole or (size < 1 and size != _ONE_GROUP):
            self.refuse(*keys, supported="a positive integer, or -1")
        return None if size == _ONE_GROUP else int(size)

    def section(self, key: str) -> "Settings":
        """The object under a key."""
        inner = {f"{place}, {key}": entries.get(key) for place, entries in self.sources.items()}
        present = {place: entries for place, entries in inner.items() if entries is not None}
        return Settings(present or {next(iter(inner)): {}})

    def sections(self) -> dict[str, "Settings"]:
        """The objects under all keys."""
        return {key: self.section(key) for entries in self.sources.values() for key in entries}


def read_settings(in_config: Any, find_file: Callable[[str], str | None]) -> Settings:
    """Joins `quantization_config` with its family's side file. Without either, the result has no sources."""
    sources = {"quantization_config": in_config} if in_config else {}
    method = Settings(sources).get("quant_method")
    for family, name in SIDE_FILES.items():
        path = find_file(name) if method in (None, family) else None
        if path is None:
            continue
        try:
            entries = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error
        sources[name] = entries
        if Settings(sources).get("quant_method") is None:
            sources[name] = entries | {"quant_method": family}
        break
    return Settings(sources)


def _fp8(settings: Settings) -> list[Layout]:
    settings.choice("fmt", among=("e4m3", "e4m3fn", "float8_e4m3fn"), default="e4m3")
    block = settings.get("weight_block_size")
    if block is None:
        # transformers takes an absent key for blocks of 128, and vLLM for no blocks. The scales tell which it is.
        return [_PER_TENSOR, _PER_ROW] if settings.has("weight_block_size") else [_PER_TENSOR, _PER_ROW, _PER_BLOCK]
    if block in ([1, 32], (1, 32)):
        return [_MXFP8]
    if block not in ([128, 128], (128, 128)):
        settings.refuse("weight_block_size", supported="[128, 128], and [1, 32] with E8M0 scales")
    return [_PER_BLOCK, _MXFP4]  # DeepSeek-V4 has its experts in MXFP4 under these settings.


def _modelopt(settings: Settings) -> list[Layout]:
    nested = settings.section("quantization")
    settings = Settings({**settings.sources, **nested.sources})
    algorithm = settings.choice("quant_algo", among=("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4"))
    if algorithm == "fp8":
        return [_PER_TENSOR]
    if algorithm == "fp8_per_channel_per_token":
        return [_PER_ROW]
    settings.choice("group_size", among=(16,), default=16)
    return [FP4("nvfp4", global_role="multiplier")]


def _gptq(settings: Settings) -> list[Layout]:
    settings.choice("bits", among=(4,))
    settings.choice("is_marlin_format", among=(False,), default=False)
    # transformers writes both keys, and may leave the second at its default.
    settings.choice("format", among=("gptq", "gptq_v2", None))
    version_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = settings.choice(version_key, among=("gptq", "gptq_v2"), default="gptq")
    if version == "gptq" and settings.get("format") == "gptq_v2":
        settings.get("checkpoint_format", "format")  # Raises, since they differ.

    sizes = [settings.group_size("group_size", default=_DEFAULT_GROUP_SIZE)]
    for pattern, overrides in settings.section("dynamic").sections().items():
        if not pattern.startswith("-:"):  # Those exclude modules.
            overrides.choice("bits", among=(4,), default=4)
            if overrides.get("group_size") is not None:
                sizes.append(overrides.group_size("group_size"))
    order = settings.describe("desc_act")
    return [GPTQ("int4", size, order, stores_zero_minus_one=version == "gptq") for size in sizes]


def _awq(settings: Settings) -> list[Layout]:
    settings.choice("bits", "w_bit", among=(4,), default=4)
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, among=("gemm",), default="gemm")
    if settings.get("backend") == "llm-awq":
        settings.refuse("backend", supported="the layout of AutoAWQ")
    settings.choice("zero_point", among=(True,), default=True)
    return [AWQ("int4", settings.group_size("group_size", "q_group_size", default=_DEFAULT_GROUP_SIZE))]


def _compressed_fp8(weights: Settings) -> Layout:
    if weights.get("type") == "int" and weights.get("num_bits") != 4:
        weights.refuse("num_bits", supported="integers of 4 bits")
    weights.choice("type", among=("float",), default="float")
    weights.choice("num_bits", among=(8,), default=8)
    strategy = weights.choice("strategy", among=("tensor", "channel", "block", "group"), default="tensor")
    if strategy == "group":
        weights.choice("group_size", among=(32,))
        return _MXFP8
    if strategy == "block":
        if weights.get("block_structure") not in ([128, 128], "128x128"):
            weights.refuse("block_structure", supported="[128, 128]")
        return _PER_BLOCK
    return _PER_TENSOR if strategy == "tensor" else _PER_ROW


def _compressed_mxfp8(weights: Settings) -> Layout:
    weights.choice("num_bits", among=(8,), default=8)
    weights.choice("group_size", among=(32,), default=32)
    return _MXFP8


def _compressed_mxfp4(weights: Settings) -> Layout:
    weights.choice("num_bits", among=(4,), default=4)
    weights.choice("group_size", among=(32,), default=32)
    return _MXFP4


def _compressed_nvfp4(weights: Settings) -> Layout:
    weights.choice("num_bits", among=(4,), default=4)
    weights.choice("group_size", among=(16,), default=16)
    return FP4("nvfp4", global_role="divisor")


def _compressed_int4(weights: Settings) -> Layout:
    weights.choice("num_bits", among=(4,))
    weights.choice("type", among=("int",), default="int")
    strategy = weights.choice("strategy", among=("group", "channel"), default="group")
    size = None if strategy == "channel" else weights.group_size("group_size")
    symmetric = weights.choice("symmetric", among=(True, False), default=True)
    return PackedInt4("int4", size, weights.describe("actorder"), symmetric)


_COMPRESSED_FORMATS = {
    "float-quantized": _compressed_fp8,
    "naive-quantized": _compressed_fp8,
    "mxfp8-quantized": _compressed_mxfp8,
    "mxfp4-pack-quantized": _compressed_mxfp4,
    "nvfp4-pack-quantized": _compressed_nvfp4,
    "pack-quantized": _compressed_int4,
}


def _compressed_tensors(settings: Settings) -> list[Layout]:
    for key in ("transform_config", "sparsity_config"):
        if settings.get(key):
            settings.refuse(key, supported="only an empty one")
    layouts = []
    for group in settings.section("config_groups").sections().values():
        if group.get("weights") is None:  # It quantises only activations.
            continue
        owner = settings if group.get("format") is None else group
        format = owner.choice("format", among=tuple(_COMPRESSED_FORMATS))
        layouts.append(_COMPRESSED_FORMATS[format](group.section("weights")))
    if not layouts:
        settings.choice("format", among=(*_COMPRESSED_FORMATS, "dense", None))
    return layouts


_METHODS: dict[str, Callable[[Settings], list[Layout]]] = {
    "fp8": _fp8,
    "mxfp4": lambda settings: [_MXFP4],
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    QUANT_METHOD: lambda settings: [],  # Each of its weights says what it is.
}


def allowed_layouts(settings: Settings) -> list[Layout]:
    """The ways in which the checkpoint's weights may be stored. Each weight's tensors then choose among them."""
    if not settings.sources:
        return []
    if settings.get("quant_method") is None and settings.get("quant_algo", "quantization") is not None:
        return _modelopt(settings)  # Some of its releases do not name themselves.
    return _METHODS[settings.choice("quant_method", among=tuple(_METHODS))](settings)
