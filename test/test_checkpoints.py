"""`fusemm.torch.from_pretrained`, against models that hold independently dequantised weights."""

import json
from pathlib import Path

import checkpoint_writers as writers
import pytest
import torch
import transformers
from checkpoint_writers import AWQ, BLOCK_FP8, FAMILIES, FLOAT8, GPTQ, INT4, Checkpoint, compressed, of_family
from safetensors import safe_open
from safetensors.torch import load_file

import fusemm
from fusemm.torch import from_pretrained
from fusemm.torch.quantized_weight import QuantizedWeight

TOKENS = torch.arange(2, 18).reshape(2, 8) * 7 % 61 + 2
EXPERT = "model.layers.0.mlp.experts.1"
Q_PROJ = "model.layers.0.self_attn.q_proj"


def load(folder, where="cpu", **arguments):
    if where == "cuda":
        arguments |= {"device_map": "cuda", "dtype": torch.bfloat16}
    return from_pretrained(folder, **arguments)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float().cpu()


def formats(model):
    return {key: p.pieces[0].format for key, p in model.named_parameters() if isinstance(p, QuantizedWeight)}


def assert_like(model, reference):
    """One misplaced scale or nibble moves the logits by tens of percent."""
    expected = logits(reference)
    error = (logits(model) - expected).norm() / expected.norm()
    assert error < (1e-4 if model.dtype == torch.float32 else 0.04)


def assert_loads(checkpoint, folder, where="cpu", shards=1):
    model, report = load(checkpoint.save(folder, shards), where, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert {parameter.device.type for parameter in model.parameters()} == {where}
    assert_like(model, checkpoint.reference)
    return model


@pytest.fixture(autouse=True)
def nothing_is_dequantised(monkeypatch, request):
    if "dequantised" not in request.node.name:
        monkeypatch.setattr(QuantizedWeight, "dequantize", lambda weight: pytest.fail(f"{weight} was dequantised"))


@pytest.mark.parametrize("name", list(FAMILIES))
def test_each_family(where, name, tmp_path):
    checkpoint = of_family(name)
    model = assert_loads(checkpoint, tmp_path / "shipped", where, shards=3)
    assert list(formats(model).values()) == [FAMILIES[name].format] * 6  # Four of attention, and two stacks.
    in_files = sum(file.stat().st_size for file in (tmp_path / "shipped").glob("*.safetensors"))
    assert model.get_memory_footprint() < 1.03 * in_files

    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    again = load(tmp_path / "saved", where)
    assert formats(again) == formats(model)
    assert torch.equal(logits(again), logits(model))


def test_gpt_oss(where, tmp_path):
    model = assert_loads(writers.gpt_oss(), tmp_path / "shipped", where)
    assert list(formats(model).values()) == ["mxfp4"] * 2
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved", where)), logits(model))


OWNERS = sorted((Path(__file__).parent / "data/owners").glob("*.safetensors"))


@pytest.mark.parametrize("path", OWNERS, ids=lambda path: path.stem)
def test_what_the_formats_owners_wrote(path, tmp_path):
    """`data/owners/write.py` made these. Their dequantised weights are rounded to bf16."""
    with safe_open(path, framework="pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    tensors = load_file(path)
    expected = tensors.pop("weight").float()
    sizes = {"hidden_size": 32, "intermediate_size": 160}
    if path.stem == "gpt-oss":
        checkpoint = Checkpoint("GptOss", **sizes, num_local_experts=1, num_experts_per_tok=1)
        name = "model.layers.0.mlp.experts.down_proj"
        prefix = f"{name}_"
        expected = expected.mT
    else:
        checkpoint = Checkpoint("Llama", **sizes)
        prefix = "model.layers.0.mlp.down_proj."
        name = f"{prefix}weight"
    checkpoint.plain[name].copy_(expected)
    del checkpoint.tensors[name]
    checkpoint.tensors |= {key.replace("stored.", prefix): tensor for key, tensor in tensors.items()}
    checkpoint.config["quantization_config"] = settings
    model = load(checkpoint.save(tmp_path))
    found = fusemm.dequantize(*model.get_parameter(name).pieces)
    torch.testing.assert_close(found.mT if path.stem == "gpt-oss" else found, expected, rtol=2**-6, atol=0)
    assert (logits(model) - logits(checkpoint.reference)).norm() < 0.01 * logits(model).norm()


def test_generate(where, tmp_path):
    checkpoint = of_family("block-fp8")
    model = load(checkpoint.save(tmp_path), where)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(TOKENS.to(where), **options)
    expected = checkpoint.reference(result.sequences.cpu()).logits[:, -4:-1]
    assert (torch.stack(result.logits, 1).cpu() - expected).norm() < 0.04 * expected.norm()


def test_deepseek_with_a_short_block_dense_layers_shared_experts_and_a_prediction_layer(tmp_path):
    checkpoint = of_family("block-fp8", "DeepseekV3")
    for key in [key for key in checkpoint.tensors if ".layers.1." in key]:
        checkpoint.tensors[key.replace(".layers.1.", ".layers.2.")] = checkpoint.tensors[key]
    model = load(checkpoint.save(tmp_path))
    assert_like(model, checkpoint.reference)
    assert len(formats(model)) == 2 * 5 + 3 + 3 + 2


def test_kimi_with_its_own_model_type_and_only_experts_quantised(tmp_path):
    family = FAMILIES["ct-int4"]
    checkpoint = Checkpoint("DeepseekV3").quantize(family.settings, family.write, r"\.experts\.\d")
    checkpoint.config["model_type"] = "kimi_k2"
    assert len(formats(assert_loads(checkpoint, tmp_path))) == 2


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_blocks_of_gate_and_up_that_cannot_be_joined(activation, tmp_path):
    checkpoint = of_family("block-fp8", moe_intermediate_size=192, hidden_act=activation)
    model = assert_loads(checkpoint, tmp_path / "shipped")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(("name", "model"), [("awq", "Mixtral"), ("gptq", "Qwen2"), ("mo-nvfp4", "Phi3")])
def test_other_names_biases_and_tied_embeddings(name, model, tmp_path):
    loaded = assert_loads(of_family(name, model, tie_word_embeddings=True), tmp_path / "shipped")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(loaded))


def test_stacks_as_transformers_saves_them(tmp_path):
    names = {"weight": "", "weight_scale_inv": "_scale_inv"}
    checkpoint = Checkpoint("GraniteMoe").quantize_stacks(BLOCK_FP8, FAMILIES["block-fp8"].write, names)
    assert len(formats(assert_loads(checkpoint, tmp_path))) == 2


def block_scales(dtype, name="weight_scale_inv"):
    return BLOCK_FP8 | {"scale_fmt": "ue8m0"}, writers.fp8(name, (128, 128), dtype)


SPELLINGS = {
    "bf16 scales": block_scales(torch.bfloat16),
    "fp16 scales": block_scales(torch.float16),
    "ue8m0 with scales that are no powers of two": block_scales(torch.float32),
    "uint8 scales": block_scales(torch.uint8),
    "E8M0 named scale": block_scales(torch.float8_e8m0fnu, "scale"),
    "FP4 under FP8's settings": (BLOCK_FP8, writers.mxfp4("weight", "scale", (torch.int8, torch.float8_e8m0fnu))),
    "blocks of 1 by 32": (
        BLOCK_FP8 | {"weight_block_size": [1, 32]},
        writers.fp8("weight_scale_inv", (1, 32), torch.uint8),
    ),
    "capitals and unknown keys": (AWQ | {"quant_method": "AWQ", "version": "GEMM", "new": {"a": 1}}, writers.awq()),
    "small letters": ({"quant_method": "modelopt", "quant_algo": "w4a16_nvfp4"}, writers.nvfp4("modelopt")),
    "one group": (GPTQ | {"group_size": -1}, writers.gptq(group=None)),
    "a short last group": (GPTQ | {"group_size": 96}, writers.gptq(group=96)),
    "channels": (compressed("pack-quantized", num_bits=4, strategy="channel"), writers.packed_int4(None)),
    "desc_act without a shuffle": (GPTQ | {"desc_act": True, "sym": True}, writers.gptq(symmetric=True)),
    "actorder of the weight": (compressed("pack-quantized", **INT4, actorder="weight"), writers.packed_int4()),
    "v2 under format": (GPTQ | {"format": "gptq_v2"}, writers.gptq(version=2)),
}


@pytest.mark.parametrize("name", list(SPELLINGS))
def test_spellings(name, tmp_path):
    model = assert_loads(Checkpoint().quantize(*SPELLINGS[name]), tmp_path / "shipped")
    assert len(formats(model)) == 6
    if "group" in name:
        model.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_experts_whose_scales_and_zero_points_are_stored_differently(tmp_path):
    checkpoint = of_family("block-fp8").quantize(*block_scales(torch.uint8), pattern=r"experts\.1\.")
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    checkpoint.tensors["model.layers.0.self_attn.v_scale"] = torch.tensor(0.5)
    assert_loads(checkpoint, tmp_path)
    assert_loads(of_family("gptq").quantize(GPTQ, writers.gptq(symmetric=True), r"experts\.0\.gate"), tmp_path)


def test_groups_with_formats_of_their_own(tmp_path):
    experts = FAMILIES["ct-nvfp4"]
    attention = FAMILIES["ct-fp8-channel"]
    settings = compressed("mixed-precision")
    for name, family in {"group_0": experts, "group_1": attention}.items():
        settings["config_groups"][name] = family.settings["config_groups"]["group_0"] | {
            "format": family.settings["format"]
        }
    checkpoint = Checkpoint().quantize(settings, experts.write).quantize(settings, attention.write, "attn.._proj")
    assert set(formats(assert_loads(checkpoint, tmp_path)).values()) == {"nvfp4", "fp8_channel"}


MODELOPT_FILE = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}


@pytest.mark.parametrize(
    ("name", "file", "contents", "in_config"),
    [
        ("mo-nvfp4", "hf_quant_config.json", MODELOPT_FILE, None),
        ("mo-nvfp4", "hf_quant_config.json", MODELOPT_FILE, FAMILIES["mo-nvfp4"].settings),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}, None),
        ("gptq-v2", "quantize_config.json", {"checkpoint_format": "gptq_v2"}, GPTQ),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, None),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, contents, in_config, tmp_path):
    checkpoint = of_family(name)
    checkpoint.config["quantization_config"] = in_config
    (tmp_path / file).write_text(json.dumps(contents), encoding="utf-8-sig")
    assert_loads(checkpoint, tmp_path)


def test_files_that_contradict_each_other(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"group_size": 64}))
    with pytest.raises(ValueError, match=r"group_size=32 in quantization_config, but group_size=64 in quantize_config"):
        load(of_family("gptq").save(tmp_path))


def test_settings_under_text_config(tmp_path):
    checkpoint = of_family("ct-int4", "Llama")
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    whole = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(text_config=checkpoint.reference.config.to_dict(), vision_config=vision)
    )
    others = {key: tensor for key, tensor in whole.state_dict().items() if "vision" in key or "projector" in key}
    checkpoint.tensors = others | {f"language_model.{key}": tensor for key, tensor in checkpoint.tensors.items()}
    outer = json.loads(whole.config.to_json_string()) | {"architectures": ["LlavaForConditionalGeneration"]}
    checkpoint.config = outer | {"text_config": checkpoint.config}
    model = assert_loads(checkpoint, tmp_path / "shipped")
    assert len(formats(model)) == 7
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_a_router_is_dequantised_and_a_head_is_not_tied(tmp_path, caplog):
    checkpoint = Checkpoint().quantize(GPTQ, writers.gptq(), r"mlp\.gate\.weight|lm_head")
    checkpoint.config["tie_word_embeddings"] = True
    assert formats(assert_loads(checkpoint, tmp_path)) == {"lm_head.weight": "int4"}
    assert "dequantised model.layers.0.mlp.gate.weight" in caplog.text


def test_no_quantisation(tmp_path):
    checkpoint = Checkpoint("Mixtral")
    model = assert_loads(checkpoint, tmp_path / "shipped")
    assert model.config._experts_implementation == "fusemm"
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert_like(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), checkpoint.reference)


def test_arguments_reach_transformers(tmp_path):
    checkpoint = of_family("awq", "Mixtral")
    checkpoint.save(tmp_path / "inner")
    model = load(tmp_path, subfolder="inner", dtype="float16", attn_implementation="eager", use_cache=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert model.config._attn_implementation == "eager" and model.config.use_cache is False
    assert_like(model, checkpoint.reference)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner")
    assert_like(load(tmp_path / "inner", config=config), checkpoint.reference)
    assert config.quantization_config == AWQ
    with pytest.raises(TypeError, match="no_such"):
        load(tmp_path / "inner", no_such=1)


@pytest.mark.parametrize(
    "argument",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"experts_implementation": "eager"},
        {"ignore_mismatched_sizes": True},
        {"tp_plan": "auto"},
        {"gguf_file": "model.gguf"},
        {"use_kernels": True},
        {"dtype": torch.float64},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_refused_arguments(argument, tmp_path):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))}"):
        load(of_family("awq").save(tmp_path), **argument)


REFUSED_SETTINGS = {
    "quant_method='bitsandbytes'": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "quant_method='quark'": {"quant_method": "quark"},
    "quant_method=None": {"load_in_8bit": True},
    "format='marlin-24'": compressed("marlin-24", **INT4),
    "format='int-quantized'": compressed("int-quantized", num_bits=8, type="int"),
    "quant_algo='W4A8_AWQ'": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "quant_algo='NVFP4_AWQ'": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
    "quant_algo='NVFP4_SVD'": {"quantization": {"quant_algo": "NVFP4_SVD"}},
    "bits=8": GPTQ | {"bits": 8},
    "bits=2": GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}},
    "bits=3": AWQ | {"bits": 3},
    "num_bits=8": compressed("pack-quantized", **INT4 | {"num_bits": 8}),
    "fmt='e5m2'": BLOCK_FP8 | {"fmt": "e5m2"},
    "weight_block_size=[64, 64]": BLOCK_FP8 | {"weight_block_size": [64, 64]},
    "block_structure=[1, 128]": compressed("float-quantized", **FLOAT8, strategy="block", block_structure=[1, 128]),
    "version='GEMV'": AWQ | {"version": "GEMV"},
    "version='gemv_fast'": AWQ | {"version": "gemv_fast"},
    "version='marlin'": AWQ | {"version": "marlin"},
    "checkpoint_format='marlin'": GPTQ | {"checkpoint_format": "marlin"},
    "format='bitblas'": GPTQ | {"format": "bitblas"},
    "is_marlin_format=True": GPTQ | {"is_marlin_format": True},
    "group_size=1.5": AWQ | {"group_size": 1.5},
    "group_size=0": GPTQ | {"group_size": 0},
    "transform_config={'a': 1}": compressed("pack-quantized", **INT4) | {"transform_config": {"a": 1}},
    "sparsity_config={'a': 1}": compressed("pack-quantized", **INT4) | {"sparsity_config": {"a": 1}},
}


@pytest.mark.parametrize("named", list(REFUSED_SETTINGS))
def test_refused_settings(named, tmp_path):
    transformers.LlamaConfig(quantization_config=REFUSED_SETTINGS[named]).save_pretrained(tmp_path)
    with pytest.raises(ValueError) as error:
        load(tmp_path)
    assert f"cannot load {named}" in str(error.value)


def changing(key, change):
    return lambda checkpoint: checkpoint.tensors.update({key: change(checkpoint.tensors.get(key))})


def dropping(pattern):
    return lambda checkpoint: checkpoint.drop(pattern)


def one_plain_expert(checkpoint):
    checkpoint.drop(EXPERT)
    checkpoint.tensors |= {key: tensor for key, tensor in checkpoint.plain.items() if EXPERT in key}


def one_expert_in_fp4(checkpoint):
    checkpoint.quantize(BLOCK_FP8, writers.mxfp4("weight"), EXPERT)


def shuffled_gptq(checkpoint):
    checkpoint.config["quantization_config"]["desc_act"] = True
    checkpoint.tensors[f"{EXPERT}.up_proj.g_idx"] = checkpoint.tensors[f"{EXPERT}.up_proj.g_idx"].flip(0)


def shuffled_compressed(checkpoint):
    checkpoint.config["quantization_config"] = compressed("pack-quantized", **INT4, actorder="group")
    checkpoint.tensors[f"{Q_PROJ}.weight_g_idx"] = torch.arange(256).int() % 8


FAULTS = [
    ("block-fp8", dropping(f"{Q_PROJ}.weight_scale"), f"lacks {Q_PROJ}.weight_scale_inv"),
    ("block-fp8", dropping(f"{EXPERT}.up_proj.weight_scale"), f"lacks {EXPERT}.up_proj.weight_scale_inv"),
    ("block-fp8", dropping(f"{EXPERT}.up_proj.weight$"), f"lacks {EXPERT}.up_proj.weight"),
    ("mo-nvfp4", dropping(f"{Q_PROJ}.weight_scale_2"), f"lacks {Q_PROJ}.weight_scale_2"),
    ("ct-nvfp4", dropping("weight_global_scale"), "lacks .*weight_global_scale"),
    ("ct-int4-zero-points", dropping("weight_zero_point"), "lacks .*weight_zero_point"),
    ("awq", dropping(f"{EXPERT}.down_proj"), f"lacks {EXPERT}.down_proj.weight"),
    ("awq", dropping("experts.*up_proj"), "lacks the second half of .*gate_up_proj"),
    ("awq", dropping(Q_PROJ), f"lacks {Q_PROJ}.weight"),
    ("awq", dropping("model.norm"), "lacks model.norm.weight"),
    ("block-fp8", changing(f"{Q_PROJ}.weight_scale_inv", lambda s: s[:1]), r"scale_inv has shape \(1, 2\).*\(2, 2\)"),
    ("ct-fp8-channel", changing(f"{Q_PROJ}.weight_scale", lambda s: s[0]), r"weight_scale has shape \(1,\)"),
    ("block-fp8", changing(f"{Q_PROJ}.weight", lambda w: w.to(torch.float8_e5m2)), "weight has dtype F8_E5M2"),
    ("block-fp8", changing(f"{Q_PROJ}.weight", lambda w: w.view(torch.float8_e4m3fnuz)), "dtype F8_E4M3FNUZ"),
    ("mo-nvfp4", changing(f"{Q_PROJ}.pre_quant_scale", lambda _: torch.ones(256)), "pre_quant_scale has no place"),
    ("ct-int4", changing(f"{Q_PROJ}.weight_shape", lambda shape: shape - 1), r"weight_shape is \[255, 255\]"),
    ("gptq", changing(f"{Q_PROJ}.bias", lambda _: torch.ones(256)), "q_proj.bias is not zero"),
    ("awq", changing("model.layers.0.mlp.act.scales", lambda _: torch.ones(128)), "cannot load .*act.scales"),
    ("block-fp8", one_plain_expert, f"one format.*{EXPERT}.* is not quantised"),
    ("block-fp8", one_expert_in_fp4, f"one format.*{EXPERT}.* is mxfp4"),
    ("gptq", shuffled_gptq, f"{EXPERT}.up_proj.g_idx shuffles.*desc_act=True"),
    ("ct-int4", shuffled_compressed, "weight_g_idx shuffles.*actorder='group'"),
    ("mo-fp8", lambda checkpoint: checkpoint.config.pop("quantization_config"), "no quantization_config says how"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=range(len(FAULTS)))
def test_refused_tensors(name, spoil, message, tmp_path):
    checkpoint = of_family(name)
    spoil(checkpoint)
    with pytest.raises(ValueError, match=message):
        load(checkpoint.save(tmp_path))


def test_a_plain_expert_that_is_missing(tmp_path):
    checkpoint = Checkpoint()
    checkpoint.drop(EXPERT)
    with pytest.raises(ValueError, match=f"lacks {EXPERT}"):
        load(checkpoint.save(tmp_path))


@pytest.mark.parametrize("name", ["gpt-oss", "block-fp8", "mo-fp8"])
def test_transformers_own_loader_points_to_ours(name, tmp_path, monkeypatch):
    """As on a machine where it keeps the weights quantised, in modules of its own."""
    for quantizer in ("fp8", "mxfp4"):
        own = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING[quantizer]
        monkeypatch.setattr(own, "validate_environment", lambda *arguments, **options: None)
    checkpoint = writers.gpt_oss() if name == "gpt-oss" else of_family(name)
    fusemm.torch.register_transformers()
    with pytest.raises(ValueError, match=r"load it with fusemm\.torch\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint.save(tmp_path), experts_implementation="fusemm")
