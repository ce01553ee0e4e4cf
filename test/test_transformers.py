"""Small random models under `experts_implementation="fusemm"` against `"eager"`."""

import types

import pytest
import torch
import transformers
from plain import assert_close

import fusemm
from fusemm.torch import transformers_plugin

COMMON = dict(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    num_experts_per_tok=2,
    initializer_range=0.15,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
MODELS = {
    "Mixtral": dict(num_local_experts=6),
    "Qwen3Moe": dict(num_experts=6, moe_intermediate_size=40),
    "Olmoe": dict(num_experts=6),
    "DeepseekV3": dict(
        n_routed_experts=8,
        moe_intermediate_size=40,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=0,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=16,
    ),
    "GptOss": dict(num_local_experts=6, head_dim=16, initializer_range=0.4),  # Large enough to reach the clamps.
}


def build(name, device, **changes):
    fusemm.torch.register_transformers()
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**COMMON | MODELS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="fusemm")
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.to(device), torch.randint(2, 128, (2, 21), device=device)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def assert_like_eager(model, tokens):
    results = []
    for implementation in ("fusemm", "eager"):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        output = model(tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        gradients = {key: p.grad.cpu() for key, p in model.named_parameters() if p.grad is not None}
        results.append({"logits": output.logits.detach().cpu()} | gradients)
    assert set(results[0]) == set(results[1])
    for key in results[1]:
        assert_close(key, results[0][key], results[1][key], 3e-3)


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(transformers_plugin, "moe", lambda *a, **k: calls.append(1) or fusemm.moe(*a, **k))
    return calls


@pytest.mark.parametrize("name", list(MODELS))
def test_logits_gradients_and_tokens(where, name, fused_calls):
    model, tokens = build(name, where)
    generated = model.generate(tokens, max_new_tokens=8, do_sample=False)
    assert len(fused_calls) == 16
    assert_like_eager(model, tokens)
    assert torch.equal(generated, model.generate(tokens, max_new_tokens=8, do_sample=False))


def test_an_activation_that_we_lack_runs_between_our_gemms_and_says_so(where, fused_calls, caplog):
    model, tokens = build("Mixtral", where, hidden_act="sqrtsoftplus", num_hidden_layers=1)
    model(tokens)
    assert_like_eager(model, tokens)
    assert not fused_calls
    assert caplog.text.count("gate of MixtralExperts in torch") == 1 and "no formula for softplus" in caplog.text
    fusemm.torch.patch(model)
    assert "left the gate of model.layers.0.mlp.experts alone" in caplog.text


def test_an_overridden_gate_is_honoured(where, fused_calls):
    model, tokens = build("GptOss", where, initializer_range=0.15)
    for experts in experts_of(model):
        experts._apply_gate = types.MethodType(lambda _, z: z[..., ::2].sin() * z[..., 1::2], experts)
    assert_like_eager(model, tokens)
    assert not fused_calls


@pytest.mark.parametrize("activation", ["relu2", "tanh"])
def test_experts_without_a_gate_and_ids_of_other_ranks(where, activation):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHExperts

    fusemm.torch.register_transformers()
    torch.manual_seed(0)
    config = NemotronHConfig(hidden_size=32, moe_intermediate_size=24, n_routed_experts=4, mlp_hidden_act=activation)
    experts = NemotronHExperts(config).to(where)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, (weights, ids) = torch.randn(30, 32, device=where), torch.rand(30, 5, device=where).topk(2)
    config._experts_implementation = "fusemm"
    found = experts(x, ids, weights)
    config._experts_implementation = "eager"
    assert_close("y", found.detach().cpu(), experts(x, ids % 4, weights * (ids < 4)).detach().cpu(), 2e-4)


def test_a_model_compiles_without_graph_breaks(where):
    model, tokens = build("Qwen3Moe", where)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.forward = torch.compile(layer.mlp.forward, fullgraph=True, backend="aot_eager")
    logits = model(tokens).logits
    for layer in model.model.layers:
        del layer.mlp.forward
    assert torch.equal(logits, model(tokens).logits)
