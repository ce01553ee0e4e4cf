"""`Activation.from_formula`, against the same function in plain torch."""

import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from libraries import library
from oracle import BF16
from plain import assert_close
from test_architectures import TARGETS, compiled_ptx
from test_layers import cotangent, results

import fusemm
from fusemm import Activation, formula
from fusemm.tools.precompile import launches_of


@Activation.from_formula
def capped(gate, up, cap=1.5):
    return cap * formula.tanh(gate / cap) * formula.sigmoid(gate) * (formula.clamp(up, -1.0, 1.0) + 0.5)


def plain_capped(gate, up):
    return 1.5 * torch.tanh(gate / 1.5) * torch.sigmoid(gate) * (up.clamp(-1, 1) + 0.5)


# Together they use every instruction. Each is given as a formula, and in torch.
CURVES = {
    "quotient": (lambda x: (x - 3) / (1 + x * x), None),
    "powers": (lambda x: x**3 - 2.0**x, None),
    "absolute": (lambda x: abs(x) + formula.reciprocal(x + 9), lambda x: x.abs() + 1 / (x + 9)),
    "clamp": (lambda x: np.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
    "relu": (lambda x: formula.relu(x) + formula.squared_relu(-x), lambda x: x.relu() + (-x).relu() ** 2),
    "gelus": (
        lambda x: formula.gelu(2 * x) - formula.gelu_tanh(x),
        lambda x: F.gelu(2 * x) - F.gelu(x, approximate="tanh"),
    ),
    "silu by a value": (lambda x: formula.silu(x, x + 1), lambda x: x * torch.sigmoid(x * (x + 1))),
    "overflow not chosen": (
        lambda x: formula.where(x > 0, x, formula.exp(x * 40) - 1),
        lambda x: F.elu(x * 40, 40) / 40,
    ),
    "rounding": (
        lambda x: formula.round_to(x / 3, "bfloat16"),
        lambda x: x / 3 + ((x / 3).bfloat16() - x / 3).detach(),
    ),
    "step": (lambda x: (x > 0) & (x < 2), lambda x: 0 * x + ((x > 0) & (x < 2))),
}


@pytest.mark.parametrize("name", list(CURVES))
def test_values_and_slopes(where, name):
    ours, theirs = CURVES[name]
    points = torch.arange(-4, 4, 0.125)[:, None]  # Zero and the clamp's bounds are among them.
    x = points.clone().to(where).requires_grad_()
    y = fusemm.linear(x, torch.ones(1, 1, device=where), activation=Activation.from_formula(ours))
    y.sum().backward()
    exact = points.double().requires_grad_()
    expected = (theirs or ours)(exact)
    expected.sum().backward()
    torch.testing.assert_close(y.cpu().double(), expected, rtol=1e-5, atol=1e-5)
    # A float32 gradient goes through one more product, which a GPU makes in tf32.
    torch.testing.assert_close(x.grad.cpu().double(), exact.grad, rtol=2e-3 if where == "cuda" else 1e-5, atol=1e-5)


def moe_arrays():
    draw = np.random.default_rng(0)
    shapes = {"x": (9, 16), "w_up": (3, 64, 16), "w_down": (3, 8, 32), "expert_weights": (9, 2)}
    arrays = {name: (draw.integers(-8, 9, shape) / 16).astype("float32") for name, shape in shapes.items()}
    return arrays | {"expert_ids": draw.integers(0, 3, (9, 2)).astype("int32")}


@pytest.mark.parametrize("layout", ["halves", "pairs"])
def test_a_gate_in_a_mixture_of_experts(framework, layout):
    arrays = moe_arrays()
    found = results(framework, lambda **given: fusemm.moe(**given, activation=capped, gate_layout=layout), arrays)
    ids = torch.from_numpy(arrays.pop("expert_ids")).long()
    t = {name: torch.from_numpy(array).double().requires_grad_() for name, array in arrays.items()}
    z = torch.einsum("tk,tcnk->tcn", t["x"], t["w_up"][ids])
    hidden = plain_capped(*(z.chunk(2, -1) if layout == "halves" else (z[..., ::2], z[..., 1::2])))
    y = torch.einsum("tch,tcnh,tc->tn", hidden, t["w_down"][ids], t["expert_weights"])
    y.backward(torch.from_numpy(cotangent(y)).double())
    for name, expected in ({"y": y.detach()} | {name: tensor.grad for name, tensor in t.items()}).items():
        assert_close(name, found[name], expected, 2e-3)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(12, 8))
        self.activation = pickle.loads(pickle.dumps(capped))

    def forward(self, x):
        return fusemm.linear(x, self.w, activation=self.activation)


def test_compiled_and_exported(where):
    module = Gated().to(where)
    x = torch.randn(5, 8, device=where)
    expected = module(x)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    found = compiled(x)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), module.w)[0] for y in (found, expected)))

    file = io.BytesIO()
    exported = torch.export.export(module, (x,))
    assert "formula(gate, up)" in str(exported.graph)  # And not a token that only this process knows.
    torch.export.save(exported, file)
    assert torch.equal(torch.export.load(file).module()(x), expected)

    module.activation = Activation.from_formula(lambda gate, up: gate - up)
    assert torch.equal(compiled(x), module(x))


TRAINED = torch.nn.Parameter(torch.tensor(2.0))


def test_a_constant_that_is_being_trained_is_not_frozen_in_silence():
    x, capped_relu = 3 * torch.eye(2), Activation("relu", limit=TRAINED)
    with pytest.raises(ValueError, match="activation's limit requires grad"):
        fusemm.linear(x, x, activation=capped_relu)
    with torch.no_grad():
        assert fusemm.linear(x, x, activation=capped_relu).tolist() == [[2, 0], [0, 2]]
    with pytest.warns(UserWarning, match="keeps the present value of a tensor that requires grad"):
        fusemm.formula.exp(TRAINED)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Activation.from_formula(lambda a, b, c: a), ValueError, "takes 3 arguments"),
        (lambda: Activation.from_formula(lambda x: (x, x)), ValueError, "must return one value"),
        (lambda: Activation.from_formula("silu"), ValueError, "must be callable"),
        (lambda: Activation.from_formula(lambda x: x if x > 0 else -x), TypeError, "cannot branch"),
        (lambda: Activation.from_formula(lambda x: x * TRAINED), ValueError, "uses a tensor that requires grad"),
        (lambda: Activation(capped.name, limit=2), ValueError, "has its constants in it"),
        (lambda: fusemm.linear(np.eye(2), np.eye(2), activation=np.tanh), ValueError, "from_formula"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]], ids=lambda target: target.arch)
def test_its_kernels_compile(target, tmp_path):
    arrays = {name: np.ones(shape, BF16) for name, shape in {"x": (256, 64), "w": (128, 64)}.items()}
    run = partial(results, library("torch-cpu"), partial(fusemm.linear, activation=capped), arrays)
    with_gate = [launch for launch in launches_of(run, target) if "'sigmoid'" in repr(launch.kernel)]
    assert len(with_gate) == 2  # Forward and backward.
    for launch in with_gate:
        compiled_ptx(launch, target, tmp_path)
