"""peft's LoRA under `patch`, against the same adapters under plain peft."""

import copy
import io
import re
import runpy
import sys

import checkpoint_writers as writers
import peft
import pytest
import torch
import transformers
from processes import ROOT
from test_patch import rounded

import fusemm
from fusemm.layers import api
from fusemm.torch import patch, warning
from fusemm.torch.quantized_weight import QuantizedWeight

SMALL = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "vocab_size": 32}
TOKENS = torch.randint(2, 32, (2, 6), generator=torch.Generator().manual_seed(0))
EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
DENSE = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
BOTH_ADAPTERS = {"lora_up", "lora_down"}


def small(name="GraniteMoe", **changes):
    return writers.random_model(name, **SMALL | changes)


def config(targets, **options):
    """B is not zero, so that every adapter shows."""
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | targets | options)


def adapted(model, targets, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(targets, **options))


@pytest.fixture
def calls(monkeypatch):
    """For each layer that ran, its name and the adapters that it got."""
    seen = []
    run = api.run

    def record(layer, inputs, *rest, **more):
        seen.append((layer.name, {re.match(r"\w+", name)[0] for name in inputs if name.startswith("lora")}))
        return run(layer, inputs, *rest, **more)

    monkeypatch.setattr(api, "run", record)
    warning.warn_once.cache_clear()
    return seen


def results(model, **options):
    model.zero_grad()
    torch.manual_seed(2)
    tokens = TOKENS.to(model.device)
    output = model(tokens, labels=tokens, use_cache=False, **options)
    if output.loss.requires_grad:
        output.loss.backward()
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach().cpu()} | gradients


def assert_same(model, reference, **options):
    found, expected = results(model, **options), results(reference, **options)
    assert found.keys() == expected.keys()
    tolerance = 5e-3 if model.device.type == "cuda" else 1e-4
    for name in expected:
        assert (found[name] - expected[name]).norm() <= tolerance * expected[name].norm(), name


def with_reference(model, where="cpu"):
    return patch(copy.deepcopy(model).to(where)), model


CASES = {
    "experts": ("GraniteMoe", EXPERTS, ("moe", BOTH_ADAPTERS)),
    "transposed experts": ("GptOss", EXPERTS, ("moe", BOTH_ADAPTERS)),
    "down alone": ("GraniteMoe", EXPERTS | {"target_parameters": ["down_proj"]}, ("moe", {"lora_down"})),
    "two scales": ("GraniteMoe", EXPERTS | {"rank_pattern": {"down_proj": 2}}, ("moe", BOTH_ADAPTERS)),
    "dense": ("Llama", DENSE | {"use_rslora": True}, ("mlp", BOTH_ADAPTERS)),
    "three ranks": ("Llama", DENSE | {"rank_pattern": {"up_proj": 1, "gate_proj": 4}}, ("mlp", BOTH_ADAPTERS)),
    "up alone": ("Llama", {"target_modules": ["up_proj", "q_proj"]}, ("mlp", {"lora_up"})),
    "one projection": ("Phi3", {"target_modules": "all-linear"}, ("mlp", BOTH_ADAPTERS)),
}


@pytest.mark.parametrize("case", list(CASES))
def test_adapters_run_inside_our_layers(where, case, calls, caplog):
    name, targets, call = CASES[case]
    model, reference = with_reference(adapted(small(name), targets), where)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_same(model, reference)
    assert calls == [call]
    assert not caplog.text


def test_adapters_around_a_gate_that_runs_in_torch(calls):
    assert_same(*with_reference(adapted(small(hidden_act="sqrtsoftplus"), EXPERTS)))
    assert calls == [("linear", {"lora"})] * 2


@pytest.mark.parametrize(("name", "targets"), [("GraniteMoe", EXPERTS), ("Llama", DENSE)])
def test_adapters_are_switched_merged_and_saved_as_pefts(name, targets, calls, tmp_path):
    reference = adapted(small(name), targets)
    reference.add_adapter("other", config(targets, r=2))
    both = with_reference(reference)
    model = both[0]
    for change, expected in [
        (lambda m: m.set_adapter("other"), BOTH_ADAPTERS),
        (lambda m: m.base_model.set_adapter(["default", "other"]), BOTH_ADAPTERS),
        (lambda m: m.base_model.disable_adapter_layers(), set()),
        (lambda m: (m.base_model.enable_adapter_layers(), m.set_adapter("default"), m.merge_adapter()), set()),
        (lambda m: m.unmerge_adapter(), BOTH_ADAPTERS),
    ]:
        for each in both:
            change(each)
        assert_same(*both)
        assert calls.pop()[1] == expected

    model.save_pretrained(tmp_path)
    logits = results(reference)["logits"]
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    pickled = torch.load(file, weights_only=False)
    for other in (peft.PeftModel.from_pretrained(small(name), tmp_path), pickled, model.merge_and_unload()):
        torch.testing.assert_close(results(other)["logits"], logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"use_dora": True}, "DoraLinearVariant"), ({"lora_dropout": 0.5}, "lora_dropout"), ({"lora_bias": True}, "bias")],
)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_what_is_not_taken_over_works_and_is_reported(options, reason, weights, calls, caplog):
    base = small("Llama", mlp_bias=True)
    reference = rounded(base, [key for key in base.state_dict() if re.search("mlp.*weight", key)], "int4", False)
    reference = adapted(reference, DENSE, **options).train()
    model = patch(copy.deepcopy(reference), weights)
    assert_same(model, reference)
    assert "mlp" not in dict(calls)
    assert "layers.0.mlp alone" in caplog.text and reason in caplog.text
    assert_same(model.eval(), reference.eval())
    assert ("mlp" in dict(calls)) == (reason == "lora_dropout")


def test_another_method_works_and_is_reported(calls, caplog):
    ia3 = peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False)
    assert_same(*with_reference(peft.get_peft_model(small("Llama"), ia3)))
    assert not calls and "its down_proj is no plain Linear" in caplog.text


def test_adapters_with_fp8_precision():
    reference = adapted(small(), EXPERTS)
    found, expected = results(patch(copy.deepcopy(reference), precision="fp8")), results(reference)
    for name in expected:
        assert 1e-3 < (found[name] - expected[name]).norm() / expected[name].norm() < 0.2, name


def test_a_batch_that_mixes_adapters():
    model, reference = with_reference(adapted(small("Llama"), DENSE).eval())
    assert_same(model, reference, adapter_names=["default", "__base__"])


def test_other_implementations_of_experts_keep_their_adapters(calls):
    model, reference = with_reference(adapted(small(), EXPERTS))
    model.set_experts_implementation("eager")
    assert_same(model, reference)
    assert not calls


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt-oss", EXPERTS), ("block-fp8", EXPERTS | {"target_modules": ["q_proj"]})],
    ids=["gpt-oss", "block-fp8"],
)
def test_on_a_quantised_checkpoint(family, targets, calls, caplog, monkeypatch, tmp_path):
    checkpoint = writers.gpt_oss() if family == "gpt-oss" else writers.of_family(family)
    reference = adapted(checkpoint.reference, targets)
    reference.save_pretrained(tmp_path / "adapter")
    base = fusemm.torch.from_pretrained(checkpoint.save(tmp_path / "base"))
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)

    assert_same(model, reference)
    assert caplog.text.count("call fusemm.torch.patch") == 1
    with pytest.raises(ValueError, match=r"call fusemm\.torch\.patch"):
        model.merge_adapter()

    patch(model)
    with monkeypatch.context() as inside:
        inside.delattr(QuantizedWeight, "dequantize")
        assert_same(model, reference)
    assert calls[-1] == ("moe", BOTH_ADAPTERS)

    logits = results(reference)["logits"]
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "dequantised weights to merge" in caplog.text
    merged = fusemm.torch.from_pretrained(tmp_path / "merged")
    assert (results(merged)["logits"] - logits).norm() < 1e-4 * logits.norm()


def test_what_peft_trains_is_not_quantised(caplog):
    model = patch(adapted(small("Llama"), {"target_modules": ["q_proj"]}, modules_to_save=["mlp"]), "int4")
    assert any("mlp.modules_to_save" in name for name in results(model))
    assert "peft trains it" in caplog.text


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_trainer_with_gradient_checkpointing(use_reentrant, calls, tmp_path):
    base = small()
    keys = [key for key in base.state_dict() if "experts" in key]
    reference = adapted(rounded(base, keys, "mxfp4", False), EXPERTS)
    model = patch(adapted(base, EXPERTS), "mxfp4")
    before = copy.deepcopy(peft.get_peft_model_state_dict(model))
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        save_steps=1,
        learning_rate=0.1,
        optim="sgd",
        use_cpu=True,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": use_reentrant},
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    for each in (reference, model):
        transformers.Trainer(each, arguments, train_dataset=data).train()
    assert calls == [("moe", BOTH_ADAPTERS)] * 4  # Each step runs the layer again for its backward pass.
    saved = peft.load_peft_weights(str(tmp_path / "checkpoint-2"), device="cpu")
    for name, expected in peft.get_peft_model_state_dict(reference).items():
        assert (saved[name] - expected).norm() < 1e-3 * (expected - before[name]).norm()


@pytest.mark.parametrize(("name", "targets"), [("GraniteMoe", EXPERTS), ("Llama", DENSE)])
def test_compiling(name, targets):
    model, reference = with_reference(adapted(small(name), targets))
    torch.compiler.reset()
    for module in model.modules():
        if isinstance(module, fusemm.torch.mixins.Mixin):
            module.compile(fullgraph=True, backend="aot_eager")
    assert_same(model, reference)


def test_the_sample_follows_plain_peft(tmp_path, monkeypatch, capsys, calls):
    small("Qwen3Moe", vocab_size=384, moe_intermediate_size=32).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--steps", "4", "--tokens", "24", "--rate", "0.02"])
    runpy.run_path(str(ROOT / "samples/finetune_lora.py"), run_name="__main__")
    rows = re.findall(r"\| \d \| (\S+) \| (\S+) \|", capsys.readouterr().out)
    theirs, ours = torch.tensor([[float(loss) for loss in row] for row in rows]).T
    assert calls == [("moe", BOTH_ADAPTERS)] * 4
    assert (ours - theirs).abs().max() < 0.05 * (theirs[0] - theirs[-1])
