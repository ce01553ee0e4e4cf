"""`GatedMLP`, `MoE` and the load-balancing loss, against plain torch."""

import copy
import math

import peft
import pytest
import torch
import torch.nn.functional as F
from plain import assert_close
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fusemm.torch import GatedMLP, MoE, load_balancing_loss, patch


def plain_mlp(m, x):
    gate, up = F.linear(x, m.gate_up_proj, m.gate_up_proj_bias).chunk(2, -1)
    return F.linear(F.silu(gate) * up, m.down_proj, m.down_proj_bias)


def plain_moe(m, x):
    weights, ids = m.router(x).sigmoid().topk(m.top_k)
    hidden = torch.einsum("btk,btchk->btch", x, m.experts.up_proj[ids]).relu() ** 2
    weights = 2.5 * weights / weights.sum(-1, keepdim=True)
    return torch.einsum("btch,btcnh,btc->btn", hidden, m.experts.down_proj[ids], weights)


MODULES = {
    "mlp": (lambda: GatedMLP(16, 24, bias=True), plain_mlp),
    "moe": (lambda: MoE(16, 24, 5, 2, activation="srelu", score="sigmoid", scale=2.5), plain_moe),
}


def results(module, run):
    torch.manual_seed(1)
    x = torch.randn(2, 9, 16).to(next(module.parameters()).device).requires_grad_()
    y = run(x)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [each.detach().cpu() for each in (y, *torch.autograd.grad(y.square().sum(), [x, *trained]))]


def assert_same(found, expected, tolerance=1e-4):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(f"result {index}", ours, theirs, tolerance)


@pytest.mark.parametrize("name", list(MODULES))
def test_values_and_gradients(where, name):
    make, plain = MODULES[name]
    torch.manual_seed(0)
    module = make().to(where)
    expected = results(module, lambda x: plain(module, x))
    torch.compiler.reset()
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_same(results(module, run), expected, 5e-3 if where == "cuda" else 1e-4)


def test_each_expert_starts_as_a_linear_layer_would():
    block = MoE(64, 256, 4, 2, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    block.experts.reset_parameters()
    for weight, depth in ((block.experts.gate_up_proj, 64), (block.experts.down_proj, 256)):
        assert weight.dtype == torch.bfloat16
        assert weight.float().std((1, 2)).tolist() == pytest.approx([1 / math.sqrt(3 * depth)] * 4, rel=0.03)


def test_they_are_quantised_and_adapted_by_patch(caplog):
    torch.manual_seed(0)
    model = torch.nn.Sequential(GatedMLP(16, 24), MoE(16, 24, 3, 2))
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    reference = peft.get_peft_model(model, config)
    model = patch(copy.deepcopy(reference), "fp8_channel")
    quantized = {name: weight for name, weight in model.named_parameters() if hasattr(weight, "pieces")}
    assert len(quantized) == 4 and not caplog.text
    for name, weight in quantized.items():
        reference.get_parameter(name).data = weight.dequantize()
    assert_same(results(model, model), results(reference, reference))


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_loss_is_transformers_over_top_k(is_masked):
    torch.manual_seed(0)
    block = MoE(16, 8, 6, 2)
    x = 3 * torch.randn(2, 9, 16)
    mask = (torch.rand(2, 9) < 0.6).long() if is_masked else None
    y, loss = block(x, return_loss=True, mask=mask)
    expected = load_balancing_loss_func((block.router(x).flatten(0, 1),), 6, 2, mask) / 2
    assert torch.equal(y, block(x))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, block.router.weight) for each in (loss, expected)))


def test_the_loss_of_sigmoids_and_of_no_tokens():
    logits = torch.tensor([[math.log(3), -math.log(3), 0.0]])  # Sigmoids of 3/4, 1/4 and 1/2.
    assert load_balancing_loss(logits, torch.tensor([[0]]), score="sigmoid").item() == pytest.approx(3 * 0.5)
    assert load_balancing_loss(logits[:0], torch.zeros(0, 1, dtype=torch.int32)) == 0
    assert load_balancing_loss(logits * math.nan, torch.tensor([[0]]), mask=torch.zeros(1)) == 0


def test_the_loss_counts_every_choice_that_moe_would_serve():
    assert load_balancing_loss(torch.zeros(2, 4), torch.tensor([[0, 0], [1, 1]])) == 1
    assert load_balancing_loss(torch.zeros(2, 4), torch.tensor([[0, -1], [4, 3]])) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GatedMLP(8, 0), "intermediate_size must be a positive integer"),
        (lambda: GatedMLP(8, 8, activation="swish"), "activation must be one of"),
        (lambda: MoE(8, 8, 4.0, 2), "num_experts must be"),
        (lambda: MoE(8, 8, 4, 5), "top_k"),
        (lambda: MoE(8, 8, 4, 2, groups=3), "groups"),
        (lambda: MoE(8, 8, 4, 2)(torch.ones(1, 8), mask=torch.ones(1)), "needs return_loss"),
        (lambda: load_balancing_loss(torch.ones(2, 4), torch.ones(3, 1)), "expert_ids shape"),
        (lambda: load_balancing_loss(torch.ones(2, 4), torch.ones(2, 1).int(), mask=torch.ones(2, 1)), "mask shape"),
        (lambda: load_balancing_loss(torch.ones(2, 4), torch.ones(2, 0).int()), "expert_ids shape"),
        (lambda: load_balancing_loss(torch.ones(2, 4), torch.ones(2, 1)), "expert_ids dtype"),
        (lambda: load_balancing_loss(torch.ones(()), torch.ones(()).int()), "logits shape"),
        (lambda: load_balancing_loss((torch.ones(2, 4),), torch.ones(2, 1).int()), "logits must be a torch tensor"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
