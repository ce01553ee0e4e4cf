"""Writes tiny quantised checkpoints as their owners' tools do. It imports nothing from the package.

A writer draws random codes and scales for a weight of shape `(rows, depth)`. It returns the tensors to store, by what
follows the module's name, and the float64 numbers that they stand for.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
GROUP = 32


def spread(scales, shape, block):
    """One scale for each element."""
    wide = scales.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def grid(shape, block):
    return (-(-shape[0] // block[0]), -(-shape[1] // block[1]))


def draw_scales(shape, size, dtype=torch.float32):
    """Around `size`, and far enough apart for a misplaced one to show."""
    return (size * 2 ** (2 * torch.rand(shape) - 1)).to(dtype)


def draw_e8m0(shape, exponent):
    codes = torch.randint(127 + exponent - 1, 127 + exponent + 2, shape, dtype=torch.uint8)
    return codes, 2 ** (codes.double() - 127)


def draw_e4m3(shape):
    return (torch.randn(shape) * 64).to(torch.float8_e4m3fn)


def draw_e2m1(shape):
    codes = torch.randint(0, 16, shape)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes]


def words(codes, order=range(8)):
    """Eight codes a word along the last axis. Nibble i holds code `order[i]`."""
    padded = np.pad(codes.numpy().astype(np.uint32), ((0, 0), (0, -codes.shape[1] % 8)))
    packed = sum(padded[:, code::8] << np.uint32(4 * nibble) for nibble, code in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def fp8(name, block, dtype=torch.float32, scale_shape=None, extras=()):
    """`block` may hold None for a whole axis, and `scale_shape` reshapes the scales."""

    def write(shape):
        size = (block[0] or shape[0], block[1] or shape[1])
        values = draw_e4m3(shape)
        if dtype in (torch.uint8, torch.float8_e8m0fnu):
            codes, factors = draw_e8m0(grid(shape, size), -10)
            scales = codes.view(dtype)
        else:
            scales = factors = draw_scales(grid(shape, size), 1e-3, dtype)
        stored = {"weight": values, name: scales if scale_shape is None else scales.reshape(scale_shape)}
        return stored | {extra: torch.tensor(0.3) for extra in extras}, values.double() * spread(factors, shape, size)

    return write


def mxfp4(values_name="weight_packed", scales_name="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    def write(shape):
        packed, values = draw_e2m1(shape)
        codes, factors = draw_e8m0(grid(shape, (1, 32)), -6)
        stored = {values_name: packed.view(dtypes[0]), scales_name: codes.view(dtypes[1])}
        return stored, values * spread(factors, shape, (1, 32))

    return write


def nvfp4(owner):
    def write(shape):
        packed, values = draw_e2m1(shape)
        scales = draw_scales(grid(shape, (1, 16)), 100, torch.float8_e4m3fn)
        values = values * spread(scales, shape, (1, 16))
        if owner == "modelopt":
            factor = draw_scales((), 2e-4)
            stored = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
            return stored | {"weight_scale": scales}, values * factor.double()
        divisor = draw_scales((1,), 5000)
        stored = {"weight_packed": packed, "weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
        return stored | {"weight_scale": scales}, values / divisor.double()

    return write


def draw_int4(shape, group, symmetric, dtype):
    block = (1, group or shape[1])
    codes = torch.randint(0, 16, shape)
    scales = draw_scales(grid(shape, block), 0.01, dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(0, 16, scales.shape)
    return codes, scales, zeros, (codes - spread(zeros, shape, block)) * spread(scales, shape, block)


def packed_int4(group=GROUP, symmetric=True):
    def write(shape):
        codes, scales, zeros, weight = draw_int4(shape, group, symmetric, torch.bfloat16)
        stored = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        if not symmetric:
            stored["weight_zero_point"] = words(zeros.T).T
        return stored, weight

    return write


def gptq(version=1, group=GROUP, symmetric=False):
    def write(shape):
        codes, scales, zeros, weight = draw_int4(shape, group, symmetric, torch.float16)
        zero_words = words(zeros.T)
        if version == 1:  # From the whole word, so a zero point of 0 borrows from its neighbour.
            zero_words = torch.from_numpy((zero_words.numpy().view(np.uint32) - np.uint32(0x11111111)).view(np.int32))
        index = (torch.arange(shape[1]) // (group or shape[1])).int()
        return {"qweight": words(codes).T, "qzeros": zero_words, "scales": scales.T, "g_idx": index}, weight

    return write


def awq(group=GROUP):
    def write(shape):
        codes, scales, zeros, weight = draw_int4(shape, group, False, torch.float16)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, weight

    return write


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "frozen",
        "sparsity_config": {},
        "transform_config": {},
    }


class Family(NamedTuple):
    settings: dict
    write: Callable
    format: str  # fusemm's name for it.


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3", "activation_scheme": "dynamic"}
FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
WHOLE = (None, None)
ROW = (1, None)

FAMILIES = {
    "block-fp8": Family(BLOCK_FP8, fp8("weight_scale_inv", (128, 128)), "fp8_block"),
    "plain-fp8": Family(
        {"quant_method": "fp8", "activation_scheme": "static"},
        fp8("weight_scale", WHOLE, scale_shape=(), extras=["input_scale"]),
        "fp8_channel",
    ),
    "ct-fp8-tensor": Family(
        compressed("naive-quantized", **FLOAT8, strategy="tensor"),
        fp8("weight_scale", WHOLE, scale_shape=(1,)),
        "fp8_channel",
    ),
    "ct-fp8-channel": Family(
        compressed("float-quantized", **FLOAT8, strategy="channel"), fp8("weight_scale", ROW), "fp8_channel"
    ),
    "ct-fp8-block": Family(
        compressed("float-quantized", **FLOAT8, strategy="block", block_structure=[128, 128]),
        fp8("weight_scale", (128, 128)),
        "fp8_block",
    ),
    "mo-fp8": Family(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        fp8("weight_scale", WHOLE, scale_shape=(), extras=["input_scale"]),
        "fp8_channel",
    ),
    "mo-fp8-channel": Family(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        fp8("weight_scale", ROW, scale_shape=(-1,)),
        "fp8_channel",
    ),
    "ct-mxfp4": Family(compressed("mxfp4-pack-quantized", **FLOAT4, group_size=32), mxfp4(), "mxfp4"),
    "ct-mxfp8": Family(
        compressed("mxfp8-quantized", **FLOAT8, group_size=32), fp8("weight_scale", (1, 32), torch.uint8), "mxfp8"
    ),
    "mo-nvfp4": Family({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4("modelopt"), "nvfp4"),
    "ct-nvfp4": Family(compressed("nvfp4-pack-quantized", **FLOAT4, group_size=16), nvfp4("compressed"), "nvfp4"),
    "ct-int4": Family(compressed("pack-quantized", **INT4, symmetric=True), packed_int4(), "int4"),
    "ct-int4-zero-points": Family(
        compressed("pack-quantized", **INT4, symmetric=False), packed_int4(symmetric=False), "int4"
    ),
    "gptq": Family(GPTQ, gptq(), "int4"),
    "gptq-v2": Family(GPTQ | {"checkpoint_format": "gptq_v2"}, gptq(version=2), "int4"),
    "awq": Family(AWQ, awq(), "int4"),
}

# Every token takes all experts, so that rounding cannot change the router's choice.
EXPERTS = 3
SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ROUTED = {"num_experts_per_tok": EXPERTS}
MODELS = {
    "Llama": {},
    "Phi3": {},
    "Qwen2": {},
    "Qwen3Moe": ROUTED | {"num_experts": EXPERTS, "moe_intermediate_size": 128},
    "Mixtral": ROUTED | {"num_local_experts": EXPERTS},
    "GraniteMoe": ROUTED | {"num_local_experts": EXPERTS},
    "GptOss": ROUTED | {"num_local_experts": EXPERTS, "head_dim": 64, "intermediate_size": 256},  # down is square.
    "DeepseekV3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 64,  # So kv_a_proj_with_mqa has 192 rows: a block of 128, and a short one.
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
    },
}
PROJECTIONS = r"(_proj|_proj_with_mqa|\.w[123])\.weight$"


def random_model(name="Qwen3Moe", **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES | MODELS[name] | changes)
    config.architectures = [f"{name}ForCausalLM"]
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


class Checkpoint:
    """The files' contents, to change before `save`, and `reference`: a float32 model of what they stand for."""

    def __init__(self, model="Qwen3Moe", **changes):
        self.reference = random_model(model, **changes)
        self.config = json.loads(self.reference.config.to_json_string())
        self.config["dtype"] = "float32"
        self.plain = {}  # Views of the reference's parameters, under the keys of a released checkpoint.
        for key, tensor in self.reference.state_dict().items():
            if model == "Mixtral":
                key = key.replace(".mlp.", ".block_sparse_moe.")
            if key != "lm_head.weight" or not self.reference.config.tie_word_embeddings:
                self.plain[key] = tensor
        if model in ("Qwen3Moe", "DeepseekV3"):
            self._split_experts("gate_proj", "up_proj", "down_proj")
        if model == "Mixtral":
            self._split_experts("w1", "w3", "w2")
        self.tensors = dict(self.plain)

    def _split_experts(self, gate, up, down):
        for key in [key for key in self.plain if key.endswith("experts.gate_up_proj")]:
            prefix = key.removesuffix("gate_up_proj")
            gates, ups = self.plain.pop(key).chunk(2, dim=1)
            for name, stack in {gate: gates, up: ups, down: self.plain.pop(f"{prefix}down_proj")}.items():
                for expert, matrix in enumerate(stack):
                    self.plain[f"{prefix}{expert}.{name}.weight"] = matrix

    def quantize(self, settings, write, pattern=PROJECTIONS):
        self.config["quantization_config"] = json.loads(json.dumps(settings))
        for key, matrix in self.plain.items():
            if re.search(pattern, key):
                module = key.removesuffix("weight")
                stored, weight = write(tuple(matrix.shape))
                matrix.copy_(weight)
                self.drop(re.escape(module) + "(?!bias)")
                self.tensors |= {module + name: tensor for name, tensor in stored.items()}
        return self

    def quantize_stacks(self, settings, write, names, transposed=False):
        """`names` gives what follows a stack's key, for each of the writer's tensors."""
        self.config["quantization_config"] = settings
        for key in [key for key in self.plain if re.search(r"experts\.(gate_up|down)_proj$", key)]:
            stack = self.plain[key].mT if transposed else self.plain[key]
            written = [write(tuple(matrix.shape)) for matrix in stack]
            stack.copy_(torch.stack([weight for _, weight in written]))
            del self.tensors[key]
            for name, suffix in names.items():
                self.tensors[key + suffix] = torch.stack([stored[name] for stored, _ in written])
        return self

    def drop(self, pattern):
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if not re.search(pattern, key)}

    def save(self, folder, shards=1):
        """Neighbouring keys, such as a weight's and its scales', go to different shards."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        keys = sorted(self.tensors)
        file_of = {}
        for shard in range(shards):
            name = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
            own = {key: self.tensors[key].clone(memory_format=torch.contiguous_format) for key in keys[shard::shards]}
            save_file(own, folder / name, metadata={"format": "pt"})
            file_of |= dict.fromkeys(own, name)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
        return folder


def of_family(name, model="Qwen3Moe", **changes):
    family = FAMILIES[name]
    return Checkpoint(model, **changes).quantize(family.settings, family.write)


def gpt_oss():
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    names = {"weight_packed": "_blocks", "weight_scale": "_scales"}
    checkpoint = Checkpoint("GptOss").quantize_stacks(settings, mxfp4(), names, transposed=True)
    for key in [key for key in checkpoint.tensors if key.endswith("_blocks")]:
        checkpoint.tensors[key] = checkpoint.tensors[key].unflatten(-1, (-1, 16))
    return checkpoint
