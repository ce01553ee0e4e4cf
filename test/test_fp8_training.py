"""`precision="fp8"` on 16-bit master weights, with and without copies that were quantised beforehand."""

from functools import partial

import numpy as np
import plain
import pytest
import torch
from libraries import bits, library
from oracle import BF16, E4M3, F32
from test_architectures import compiled_ptx, gemm_of
from test_fp8 import rounded, tokens
from test_layers import build, cotangent, expected, in_torch, ours, results
from test_limits import H100, L4

import fusemm
from fusemm import fp8_copy
from fusemm.tools.precompile import launches_of


def rounded_in_squares(w):
    result = np.zeros(w.shape)
    for row in range(0, w.shape[0], 128):
        for column in range(0, w.shape[1], 128):
            square = np.s_[row : row + 128, column : column + 128]
            scale = abs(w[square].astype(F32)).max() / F32.type(448) or F32.type(1)
            result[square] = (w[square].astype(F32) / scale).astype(E4M3).astype(float) * scale
    return result


def test_the_result_and_the_input_gradient_are_rounded_and_the_weight_gradient_is_not(framework):
    x = tokens(150, 328)
    w = tokens(200, 328)[::-1].copy()
    w[:128, 128:256] = 0
    found = results(framework, partial(fusemm.linear, out_dtype="float32", precision="fp8"), {"x": x, "w": w})
    grad = cotangent(found["y"])
    # Not rounding one operand would be off by 0.02.
    plain.assert_close("y", found["y"], rounded(x) @ rounded_in_squares(w).T, 4e-3)
    plain.assert_close("x", found["x"], rounded(grad) @ rounded_in_squares(w), 6e-3)
    plain.assert_close("w", found["w"], grad.T @ x.astype(float), 4e-3)


@pytest.mark.parametrize("label", ["linear-grouped", "mlp-blocks32", "moe", "moe-decode", "moe-srelu-odd"])
def test_layers_stay_near_their_exact_values_and_gradients(label, where):
    layer, arrays, options = build(label)
    found = results(library(f"torch-{where}"), ours(layer, options | {"precision": "fp8"}), arrays)
    for name, wanted in expected(layer, arrays, options).items():
        assert np.linalg.norm(found[name].astype(float) - wanted.numpy()) < 0.09 * wanted.norm(), name


def test_tiny_gradients_keep_their_accuracy(where):
    x, w = (library(f"torch-{where}").array(tokens(rows, 256)).requires_grad_() for rows in (40, 128))
    y = fusemm.linear(x, w, precision="fp8")
    grad = torch.from_numpy(cotangent(y)).to(y)
    usual, tiny = (torch.autograd.grad(y, x, grad * size, retain_graph=True)[0] for size in (1, 2.0**-80))
    assert torch.equal(tiny * 2.0**80, usual)


def test_a_plain_call_follows_a_weight_that_changed_unseen(where):
    x, w = (library(f"torch-{where}").array(tokens(rows, 256)) for rows in (40, 128))
    before = fusemm.linear(x, w, precision="fp8")
    w.data.mul_(2)
    assert torch.equal(fusemm.linear(x, w, precision="fp8"), 2 * before)


@pytest.mark.parametrize("shape", [(256, 384), (3, 200, 136), (130, 77)])
def test_a_copy_holds_what_quantize_makes(lib, shape):
    w = lib.array(tokens(int(np.prod(shape[:-1])), shape[-1]).reshape(shape))
    for found, source in zip(fp8_copy(w), (w, w.swapaxes(-1, -2)), strict=True):
        for name, part in fusemm.quantize(source, "fp8_block").parts().items():
            np.testing.assert_array_equal(bits(lib.numpy(found.parts()[name])), bits(lib.numpy(part)), name)


def as_pair(function, w_up, **arrays):
    half = w_up.shape[-2] // 2
    return function(w_up=(w_up[..., :half, :], w_up[..., half:, :]), **arrays)


@pytest.mark.parametrize(("label", "pair"), [("moe", True), ("moe-gpt_oss", False)], ids=["pair", "transposed"])
def test_copies_change_no_bit(framework, label, pair):
    layer, arrays, options = build(label, tokens=(60,))
    plain_call = ours(layer, options | {"precision": "fp8"})

    def with_copies(w_up, w_down, **others):
        up = tuple(map(fp8_copy, w_up)) if pair else fp8_copy(w_up)
        return plain_call(w_up=w_up, w_down=w_down, fp8_copies={"w_up": up, "w_down": fp8_copy(w_down)}, **others)

    calls = [partial(as_pair, call) if pair else call for call in (plain_call, with_copies)]
    wanted, found = (results(framework, call, arrays) for call in calls)
    for name in wanted:
        np.testing.assert_array_equal(bits(found[name]), bits(wanted[name]), name)


def test_with_copies_a_step_quantises_no_weight_and_copies_nothing(tmp_path):
    layer, arrays, options = build("moe", hidden=256, inner=256)
    tensors = {name: library("torch-cpu").array(x) for name, x in arrays.items()}
    copies = {name: fp8_copy(tensors[name]) for name in ("w_up", "w_down")}
    step = partial(in_torch, ours(layer, options | {"precision": "fp8", "fp8_copies": copies}), tensors)
    launches = launches_of(step, H100)
    assert not any(word in repr(x.kernel) for x in launches for word in ("QuantizeInSquares", "Elementwise"))
    gemms = [launch for launch in launches if gemm_of(launch)]
    assert [x.kernel.spec.b.dtype == E4M3 for x in gemms] == [x.kernel.spec.kind != "ragged_depth" for x in gemms]
    (through_activation,) = (launch for launch in gemms if "grad.pre" in launch.writes)
    compiled_ptx(through_activation, H100, tmp_path)


@pytest.mark.parametrize(("shape", "target"), [((256, 128), H100), ((9, 7), L4)])
def test_the_quantiser_compiles(shape, target, tmp_path):
    (launch,) = launches_of(partial(fp8_copy, np.ones(shape, BF16)), target)
    assert ("st.global.v2" in compiled_ptx(launch, target, tmp_path)) == (target == H100)


def test_torch_loads_a_saved_copy_with_its_defaults(tmp_path):
    copy = fp8_copy(torch.randn(8, 16))
    torch.save(copy, tmp_path / "copy.pt")
    assert torch.equal(fusemm.dequantize(torch.load(tmp_path / "copy.pt").transposed), fusemm.dequantize(copy.weight).T)


def test_wrong_copies_are_refused():
    w = np.ones((8, 16), BF16)
    copy = fp8_copy(w)
    for arguments, message in [
        ({"fp8_copies": {"w": copy}, "precision": None}, "fp8_copies needs precision='fp8'"),
        ({"w": copy}, "w is a result of fp8_copy"),
        ({"fp8_copies": copy}, "fp8_copies must map names"),
        ({"fp8_copies": {"w_up": copy}}, "fp8_copies names 'w_up'"),
        ({"fp8_copies": {"w": copy}, "w": copy.weight}, "fp8_copies names 'w'"),
        ({"fp8_copies": {"w": copy.weight}}, r"fp8_copies\['w'\] must be a result of"),
        ({"fp8_copies": {"w": copy}, "w": (w, w)}, r"fp8_copies\['w'\] must be a pair"),
        ({"fp8_copies": {"w": fp8_copy(w[:4])}}, "fp8_copies shape mismatch"),
    ]:
        with pytest.raises(ValueError, match=message):
            fusemm.linear(w, **{"w": w, "precision": "fp8"} | arguments)
    with pytest.raises(ValueError, match="w dtype mismatch"):
        fp8_copy(w.astype("int32"))
