"""`fusemm.torch.patch`, and what can be done with a model whose weights are quantised."""

import copy
import gc
import io
import json
import weakref

import checkpoint_writers as writers
import pytest
import torch
import torch.nn.functional as F
from checkpoint_writers import random_model
from processes import python
from test_checkpoints import TOKENS, assert_like, formats, load, logits

import fusemm
from fusemm.layers import api
from fusemm.torch import fused_mlp, patch, transformers_plugin, warning

FORMATS = ["fp8_block", "fp8_channel", "mxfp8", "mxfp4", "nvfp4", "int4"]


@pytest.fixture
def calls(monkeypatch):
    """The names of the layers that ran."""
    seen = []
    monkeypatch.setattr(transformers_plugin, "moe", lambda *a, **k: seen.append("moe") or fusemm.moe(*a, **k))
    monkeypatch.setattr(fused_mlp, "mlp", lambda *a, **k: seen.append("mlp") or fusemm.mlp(*a, **k))
    return seen


def placed(model, where):
    """In bf16 on a GPU, where RoPE's buffers stay in float32, as after loading."""
    if where == "cuda":
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    return model.to(where)


@pytest.mark.parametrize(
    ("name", "expected"), [("DeepseekV3", ["mlp", "mlp", "moe"]), ("Phi3", ["mlp"]), ("GptOss", ["moe"])]
)
def test_without_weights_parameters_and_gradients_stay(name, expected, calls, caplog):
    model = random_model(name)
    reference = copy.deepcopy(model)
    parameters = list(model.parameters())
    assert patch(patch(model)) is model
    assert not caplog.records
    assert list(model.state_dict()) == list(reference.state_dict())
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert sorted(calls) == expected
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


@pytest.fixture
def precisions(monkeypatch):
    """Those that reached each layer."""
    seen = set()
    run = api.run
    monkeypatch.setattr(api, "run", lambda layer, *rest: seen.add((layer.name, rest[1].precision)) or run(layer, *rest))
    return seen


def test_fp8_precision_reaches_every_layer_and_is_not_saved(precisions, tmp_path):
    model = patch(random_model("DeepseekV3"), "fp8_block", "fp8")
    model.save_pretrained(tmp_path)
    in_fp8 = logits(copy.deepcopy(model))
    assert precisions == {("mlp", "fp8"), ("moe", "fp8")}
    assert torch.equal(logits(load(tmp_path, precision="fp8")), in_fp8)
    precisions.clear()
    unrounded = logits(load(tmp_path))
    assert precisions == {("mlp", None), ("moe", None)}
    assert 0 < (in_fp8 - unrounded).norm() < 0.1 * unrounded.norm()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_fp8_precision_takes_any_weights_and_trains_plain_ones(weights, precisions):
    model = patch(random_model("DeepseekV3"), weights)
    unrounded = logits(model)
    precisions.clear()
    output = patch(model, precision="fp8")(TOKENS, labels=TOKENS)
    output.loss.backward()
    assert precisions == {("mlp", "fp8"), ("moe", "fp8")}
    assert 0 < (output.logits - unrounded).norm() < 0.2 * unrounded.norm()
    assert (model.model.layers[1].mlp.experts.down_proj.grad is None) == bool(weights)


def test_fp8_precision_without_a_layer_of_ours_is_refused():
    with pytest.raises(ValueError, match="precision='fp8' cannot be honoured"):
        patch(torch.nn.Linear(8, 8), precision="fp8")


def rounded(model, keys, format, transposed):
    """A float32 copy whose plain weights were quantised and dequantised."""
    reference = copy.deepcopy(model).cpu()
    for key in keys:
        weight = reference.get_parameter(key).detach()
        weight = weight.mT if transposed else weight
        weight.copy_(fusemm.dequantize(fusemm.quantize(weight, format)))
    return reference.float()


def check_weights(name, format, count, where, folder):
    model = placed(random_model(name), where)
    original = copy.deepcopy(model)
    patch(model, weights=format)
    assert list(formats(model).values()) == [format] * count
    assert_like(model, rounded(original, formats(model), format, transposed=name == "GptOss"))
    model.save_pretrained(folder)
    assert torch.equal(logits(load(folder, where)), logits(model))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_on_granite(format, tmp_path):
    check_weights("GraniteMoe", format, 2, "cpu", tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "count"), [("GptOss", "mxfp4", 2), ("Mixtral", "int4", 2), ("Llama", "int4", 3)]
)
def test_weights(where, name, format, count, tmp_path):
    check_weights(name, format, count, where, tmp_path)


class Block(torch.nn.Module):
    """Named like nothing in particular. `formula` stands for its forward."""

    def __init__(self, formula):
        super().__init__()
        torch.manual_seed(0)
        self.a = torch.nn.Linear(32, 32)
        self.b = torch.nn.Linear(32, 32, bias=False)
        self.c = torch.nn.Linear(32, 32)
        self.both = torch.nn.Linear(32, 64)
        self.act = torch.nn.SiLU()
        self.formula = formula
        self.limit = 0.3
        self.seen = []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.formula(self, x)


def swiglu(m, x):
    return m.c(m.act(m.a(x)) * m.b(x))


def from_halves(m, x):
    gate, up = m.both(x).chunk(2, dim=-1)
    return m.c(up * F.gelu(gate, approximate="tanh"))


def from_swapped_halves(m, x):
    up, gate = m.both(x).chunk(2, dim=-1)
    return m.c(m.act(gate) * up)


def from_even_and_odd(m, x):
    z = m.both(x)
    return m.c(torch.sigmoid(z[..., ::2].float()).to(z.dtype) * z[..., 1::2])


def changed_in_place(m, x):
    gate = m.a(x)
    gate.clamp_(max=0.1)
    return m.c(m.act(gate) * m.b(x))


def logging_its_input(m, x):
    m.seen.append(x)
    return swiglu(m, x)


def counting_its_calls(m, x):
    m.count.add_(1)
    return swiglu(m, x)


FORMULAS = {
    "swiglu": (swiglu, None),
    "roles swapped": (lambda m, x: m.a(m.c(x) * F.relu(m.b(x))), None),
    "one projection": (from_halves, None),
    "up first": (from_swapped_halves, None),
    "clamps": (lambda m, x: m.c(m.act(m.a(x).clamp(max=m.limit)) * m.b(x).clamp(-m.limit, m.limit)), None),
    "even and odd": (from_even_and_odd, None),
    "a multiplier": (lambda m, x: 2 * swiglu(m, x), "something other"),
    "a residual": (lambda m, x: x + swiglu(m, x), "something other"),
    "a sum": (lambda m, x: m.c(m.act(m.a(x)) + m.b(x)), None),
    "a clamp in place": (changed_in_place, "no formula for clamp_"),
    "a norm": (lambda m, x: m.c(F.normalize(m.a(x)) * m.b(x)), "no formula for normalize"),
    "the input again": (lambda m, x: m.c(m.act(m.a(x)) * m.b(x) * x), "something other"),
    "one projection twice": (lambda m, x: m.c(m.act(m.a(x)) * m.a(x)), "something other"),
    "no gate": (lambda m, x: m.c(m.act(m.a(x))), "something other"),
    "noise in training": (lambda m, x: swiglu(m, x) + 1 if m.training else swiglu(m, x), "something other"),
    "mish": (lambda m, x: m.c(F.mish(m.a(x)) * m.b(x)), None),
    "a branch": (lambda m, x: swiglu(m, x) if x.sum() > 0 else x, "cannot be traced"),
    "a counter": (counting_its_calls, "something other"),
    "a side effect": (logging_its_input, "changes the module"),
}


@pytest.mark.parametrize("name", list(FORMULAS))
def test_an_mlp_is_recognised_by_what_it_computes(name, calls, caplog):
    formula, reason = FORMULAS[name]
    model = torch.nn.Sequential(Block(formula)).eval()
    x = torch.randn(2, 3, 32)
    expected = model(x)
    patch(model)
    assert model[0].count <= 1
    assert all(isinstance(entry, torch.Tensor) for entry in model[0].seen)
    torch.testing.assert_close(model(x), expected)
    assert calls == ([] if reason else ["mlp"])
    if reason:
        assert "left 0 alone" in caplog.text and reason in caplog.text
    else:
        assert not caplog.text


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


INTERFERENCES = {
    "hook": lambda m: m.a.register_forward_hook(lambda module, x, y: 2 * y),
    "pre-hook": lambda m: m.act.register_forward_pre_hook(lambda module, x: 2 * x[0]),
    "forward": lambda m: setattr(m.c, "forward", lambda x: x),
    "adapter": lambda m: setattr(m.b, "__class__", Doubled),
    "activation": lambda m: setattr(m, "act", torch.nn.Softmax(-1)),
}


@pytest.mark.parametrize("name", list(INTERFERENCES))
def test_hooks_and_adapters_keep_working_whenever_they_come(name, calls, caplog):
    x = torch.randn(3, 32)
    before = Block(swiglu)
    INTERFERENCES[name](before)
    expected = before(x)
    after = patch(Block(swiglu))
    INTERFERENCES[name](after)
    assert torch.equal(patch(before)(x), expected)
    assert torch.equal(after(x), expected)
    assert not calls
    assert "left Block alone" in caplog.text


def test_an_mlp_follows_its_settings(calls, caplog):
    warning.warn_once.cache_clear()
    block = patch(Block(FORMULAS["clamps"][0]))
    x = torch.randn(3, 32)
    block.limit = 0.1
    torch.testing.assert_close(block(x), block.formula(block, x))
    assert not calls and "runs a Block unfused: its activation or its settings have changed" in caplog.text
    torch.testing.assert_close(patch(block)(x), block.formula(block, x))
    assert calls == ["mlp"]


def test_experts_that_accelerate_has_wrapped_are_taken_and_others_are_not(calls, caplog):
    model = random_model(num_hidden_layers=2)
    wrapped, other = (layer.mlp.experts for layer in model.model.layers)
    wrapped._hf_hook = object()
    wrapped.forward = wrapped.forward
    other.forward = lambda x, *choices: x
    logits(patch(model, "fp8_channel"))
    assert calls == ["moe"] and len(formats(model)) == 2
    assert "left model.layers.1.mlp.experts alone: it has another forward" in caplog.text


def test_refusals_change_nothing():
    odd = Block(swiglu)
    odd.a = torch.nn.Linear(33, 32)
    odd.b = torch.nn.Linear(33, 32)
    good = Block(swiglu)
    for model, arguments, message in [
        (good, {"weights": "int3"}, "weights: format must be one of"),
        (good, {"weights": "mxfp4", "group_size": 32}, "group_size must be None"),
        (good, {"group_size": 32}, "group_size must be None"),
        (torch.nn.Sequential(good, odd), {"weights": "int4"}, r"even K, and that of 1\.a\.weight is 33"),
        (torch.nn.Sequential(good, Block(swiglu).to("meta")), {"weights": "int4"}, "meta device"),
        (torch.nn.Linear(8, 8), {"weights": "int4"}, "no experts or gated MLP"),
        ("gpt2", {}, "model must be a torch.nn.Module"),
    ]:
        with pytest.raises(ValueError, match=message):
            patch(model, **arguments)
        assert type(good) is Block and not formats(good)


def test_group_size_and_the_dtype_of_int4_scales():
    scales = patch(Block(swiglu).half(), "int4", group_size=16).state_dict()["a.weight.scales"]
    assert (scales.shape, scales.dtype) == ((32, 2), torch.float16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return writers.of_family("block-fp8").save(tmp_path_factory.mktemp("block-fp8"))


def arrays(model):
    """Of the quantised weights."""
    return {
        key: tensor.cpu().clone() for key, tensor in model.state_dict().items() if key.endswith(("values", "scales"))
    }


def assert_same_bits(found, expected):
    assert len(expected) == 12 and found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype
        assert torch.equal(found[key].view(torch.uint8), tensor.view(torch.uint8))


def test_moving_and_casting_leave_codes_and_scales_alone(where, folder):
    model = load(folder)
    stored = arrays(model)
    reference = copy.deepcopy(model)
    with torch.inference_mode():
        assert_same_bits(arrays(model), stored)
        assert model.model.layers[0].mlp.experts.down_proj.to(torch.float16).nbytes < 3 * 256 * 128 * 1.01
    model.half().to(where, torch.bfloat16)
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.bfloat16, where)}
    assert_same_bits(arrays(model), stored)
    assert_like(model, reference)
    assert_same_bits(arrays(model.cpu().float()), stored)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(folder, assign, tmp_path):
    model = load(folder)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}

    alike = copy.deepcopy(model)
    scales = alike.state_dict()["model.layers.0.mlp.experts.down_proj.scales"].zero_()
    assert not torch.equal(logits(alike), logits(model))
    in_another_format = load(writers.of_family("awq").save(tmp_path))
    for other in (alike, in_another_format):
        other.load_state_dict(state, assign=assign)
        assert torch.equal(logits(other), logits(model))
    assert bool(scales.all()) != assign  # Copied in place, so that a CUDA graph stays valid.


def test_state_dicts_that_do_not_fit(folder):
    model = load(folder)
    plain = random_model()
    with pytest.raises(RuntimeError, match="cannot take the values of a plain tensor"):
        model.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain.load_state_dict(model.state_dict(), strict=False)
    without_scales = {key: tensor for key, tensor in model.state_dict().items() if not key.endswith(".scales")}
    with pytest.raises(ValueError, match=r"q_proj\.weight\.scales is missing"):
        model.load_state_dict(without_scales)


def test_a_patched_model_is_copied_and_pickled_whole(calls):
    model = patch(random_model("DeepseekV3"), "fp8_channel")
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert formats(other) == formats(model)
        assert torch.equal(logits(other), logits(model))
    assert sorted(calls) == ["mlp"] * 8 + ["moe"] * 4


def test_quantised_weights_are_frozen_and_pass_gradients_on(tmp_path):
    checkpoint = writers.of_family("ct-int4")
    model = load(checkpoint.save(tmp_path))
    for each in (model, checkpoint.reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    expected = checkpoint.reference.model.embed_tokens.weight.grad
    assert (model.model.embed_tokens.weight.grad - expected).norm() < 1e-4 * expected.norm()

    weight = model.model.layers[0].self_attn.q_proj.weight
    assert torch.equal(weight.T + 0, checkpoint.reference.model.layers[0].self_attn.q_proj.weight.T)
    with pytest.raises(ValueError, match="frozen"):
        weight.data += 1
    with pytest.raises(ValueError, match="requires_grad"):
        model.requires_grad_(True)(TOKENS)


def test_compiling(where, folder):
    model = load(folder, where)
    dense = patch(placed(random_model("Llama"), where), "int4")
    torch.compiler.reset()
    for each in (model, dense):
        compiled = torch.compile(each, fullgraph=True, backend="aot_eager")
        with torch.no_grad():
            found = compiled(TOKENS.to(where), use_cache=False).logits.float().cpu()
        # Compiling may choose another attention kernel.
        assert (found - logits(each)).norm() <= (0.02 if where == "cuda" else 1e-6) * found.norm()
        references = [weakref.ref(each.get_parameter(key)) for key in formats(each)]  # Older compilers keep some.
        assert references and {parameter.dtype for parameter in each.half().parameters()} == {torch.float16}


def test_a_loaded_model_is_freed_when_it_is_dropped(folder):
    model = load(folder)
    gc.collect()
    weight = weakref.ref(model.model.layers[0].mlp.experts)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


MEASURE_LOADING = """if True:
    import json, pathlib, re, sys, torch, fusemm.torch

    def resident(field):
        return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    growths = []
    for folder in sys.argv[1:]:
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = resident("VmRSS")
        model = fusemm.torch.from_pretrained(folder)
        growths.append(resident("VmHWM") - before)
        del model
    print("growths", json.dumps(growths))
"""


def test_peak_memory_while_loading(where, tmp_path):
    """On the CPU it is the process's own high-water mark, which counts mapped files too."""
    layers = 12
    folders = []
    for name in ("block-fp8", "awq"):
        checkpoint = writers.of_family(name, num_experts=4, moe_intermediate_size=2048)
        for key in [key for key in checkpoint.tensors if ".layers.0." in key]:
            for layer in range(1, layers):
                checkpoint.tensors[key.replace(".layers.0.", f".layers.{layer}.")] = checkpoint.tensors[key]
        checkpoint.config["num_hidden_layers"] = layers
        checkpoint.config.pop("layer_types", None)
        folders.append(checkpoint.save(tmp_path / name))
    one_layer = 2 * sum(parameter.numel() for parameter in checkpoint.reference.model.layers[0].parameters())

    if where == "cuda":
        growths = []
        for folder in folders:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            load(folder, where)
            growths.append(torch.cuda.max_memory_allocated() - before)
    else:
        # The first setting has glibc give freed memory back. A first load imports what is needed.
        settings = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
        output = python("-c", MEASURE_LOADING, folders[1], *folders, **settings)
        growths = json.loads(output.rpartition("growths")[2])[1:]
    for folder, growth in zip(folders, growths, strict=True):
        stored = (folder / "model.safetensors").stat().st_size
        assert 0.9 * stored < growth <= stored + one_layer
