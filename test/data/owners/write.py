"""Has each format's owner write a tiny checkpoint, and say what its weights stand for.

Run it in this folder, with compressed-tensors 0.21.0, nvidia-modelopt 0.49.0, gpt-oss 0.0.9, autoawq 0.2.7.post3 and
auto-gptq 0.7.1 on the path. Each result is one safetensors file. It holds the `quantization_config` in its metadata,
the tensors of one projection under "stored.", and as "weight" the owner's own dequantisation of them.
"""

import copy
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

ROWS = 32
DEPTH = 160  # A block of 128, and a short one.
GROUP = 32
PROJECTION = "model.layers.0.mlp.down_proj"


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": ROWS, "intermediate_size": DEPTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, architectures=["LlamaForCausalLM"], **sizes)
    model = LlamaForCausalLM(config).to(torch.bfloat16)
    model.get_submodule(PROJECTION).weight.data *= 1 + torch.arange(DEPTH) / GROUP
    return model


def save(name, settings, stored, weight):
    tensors = {f"stored.{key}": tensor.detach().contiguous() for key, tensor in stored.items()}
    tensors["weight"] = weight.detach().bfloat16().contiguous()
    save_file(tensors, f"{name}.safetensors", metadata={"quantization_config": json.dumps(settings)})


def compressed_tensors(preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = new_model()
    scheme = preset_name_to_scheme(preset, [PROJECTION])
    scheme.input_activations = None
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))

    linear = model.get_submodule(PROJECTION)
    weight = linear.weight.data
    if scheme.weights.strategy == "block":
        blocks = weight.split(128, dim=1)
        low = torch.stack([block.min() for block in blocks])[None]
        high = torch.stack([block.max() for block in blocks])[None]
    else:
        low, high = weight.reshape(*linear.weight_scale.shape, -1).aminmax(dim=-1)
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(low, high, scheme.weights, global_scale=global_scale)
    linear.weight_scale.data.copy_(scale)
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.data.copy_(zero_point)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    stored = copy.deepcopy(linear.state_dict())
    compressor.decompress_model(model)
    save(f"compressed-tensors-{preset.lower()}", settings, stored, linear.weight)


def modelopt(recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = new_model()
    tokens = torch.arange(16)[None]
    quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), lambda model: model(tokens))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        tensors = load_file(Path(folder, "model.safetensors"))
    stored = {key.removeprefix(f"{PROJECTION}."): tensors[key].clone() for key in tensors if PROJECTION in key}
    if "NVFP4" in recipe:
        packed = quantization.qtensor.NVFP4QTensor(torch.Size([ROWS, DEPTH]), torch.float32, stored["weight"])
        scales = {"scale": stored["weight_scale"], "double_scale": stored["weight_scale_2"]}
        weight = packed.dequantize(**scales, block_sizes={-1: 16})
    else:
        packed = quantization.qtensor.FP8QTensor(torch.Size([ROWS, DEPTH]), torch.float32, stored["weight"])
        weight = packed.dequantize(scale=stored["weight_scale"].reshape(-1, 1))
    save(f"modelopt-{recipe.lower().removesuffix('_default')}", settings, stored, weight)


def without_running_its_init(package):
    """Their `__init__` needs older releases of transformers, and the modules that pack do not."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def int4_inputs():
    """A linear layer, and a scale and a zero point for each of its groups."""
    linear = new_model().get_submodule(PROJECTION).half()
    low, high = linear.weight.data.unflatten(1, (-1, GROUP)).aminmax(dim=-1)
    scales = (high - low) / 14
    return linear, scales, (-low / scales).round()


def auto_awq():
    without_running_its_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = int4_inputs()
    packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    save("autoawq", settings, packed.state_dict(), weight)


def auto_gptq():
    without_running_its_init("auto_gptq")
    import transformers.pytorch_utils  # noqa: F401  It is used without being imported.
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    linear, scales, zeros = int4_inputs()
    packed = QuantLinear(4, GROUP, DEPTH, ROWS, bias=False)
    packed.pack(linear, scales, zeros, packed.g_idx)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
    save("autogptq", settings, packed.state_dict(), packed(torch.eye(DEPTH).half()).T)


def gpt_oss():
    """It has only a reader, which gets random bytes."""
    from gpt_oss.torch.weights import Checkpoint

    torch.manual_seed(0)
    stored = {
        "blocks": torch.randint(256, (1, ROWS, DEPTH // 32, 16), dtype=torch.uint8),
        "scales": torch.randint(118, 124, (1, ROWS, DEPTH // 32), dtype=torch.uint8),
    }
    with tempfile.TemporaryDirectory() as folder:
        named = {f"block.0.mlp.mlp2_weight.{key}": tensor for key, tensor in stored.items()}
        save_file(named, Path(folder, "model.safetensors"))
        weight = Checkpoint(folder, torch.device("cpu")).get("block.0.mlp.mlp2_weight")
    save("gpt-oss", {"quant_method": "mxfp4"}, stored, weight)


if __name__ == "__main__":
    gpt_oss()
    auto_awq()
    auto_gptq()
    for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16", "MXFP8A16"):
        compressed_tensors(preset)
    for recipe in ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"):
        modelopt(recipe)
