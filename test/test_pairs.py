"""Gate and up as two arrays give what one array of both gives."""

import numpy as np
import plain
import pytest
import torch
from libraries import library
from oracle import BF16, F32
from test_layers import build, compare, expected, in_torch, ours, results
from weights import decode, placed, random_parts

import fusemm

CASES = ["linear", "linear-grouped", "linear-float32", "mlp", "mlp-relu", "mlp-grouped-odd", "moe", "moe-clamped"]


def first_weight(layer):
    return "w" if layer == "linear" else "w_up"


def split(arrays, name, transposed=False):
    gate, up = (half.copy() for half in np.split(arrays[name], 2, axis=-1 if transposed else -2))
    return {key: array for key, array in arrays.items() if key != name} | {"gate": gate, "up": up}


def with_pair(layer, options):
    return lambda gate, up, **others: ours(layer, options)(**others, **{first_weight(layer): (gate, up)})


@pytest.mark.parametrize("label", CASES)
def test_outputs_and_gradients(framework, label):
    layer, arrays, options = build(label)
    name, transposed = first_weight(layer), options.get("transposed", False)
    wanted = {key: x.numpy() for key, x in expected(layer, arrays, options).items()}
    found = results(framework, with_pair(layer, options), split(arrays, name, transposed))
    compare(found, split(wanted, name, transposed), arrays["x"].dtype)


@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize(
    ("format_name", "extras"), [("nvfp4", {"tensor_scale": (5,)}), ("int4", {"zero_points": True}), ("fp8_block", {})]
)
def test_each_half_has_its_own_scales(where, format_name, extras, tokens):
    lib, (arrays, _) = library(f"torch-{where}"), plain.inputs("moe", tokens=(tokens,), hidden=256)
    halves = [random_parts(format_name, (5, 192, 256), seed=seed, **extras) for seed in (1, 2)]
    arrays["w_up"] = np.concatenate([decode(format_name, **parts) for parts in halves], axis=1)
    arrays["x"] = (arrays["x"].astype(F32) / 16).astype(BF16)
    wanted = expected("moe", arrays, {})
    del wanted["w_up"], arrays["w_up"]
    pair = tuple(fusemm.QuantizedTensor.from_parts(format_name, **placed(lib, parts)) for parts in halves)
    compare(results(lib, lambda **given: fusemm.moe(w_up=pair, **given), arrays), wanted, BF16)


def test_each_half_accumulates_into_its_own_buffer(where):
    lib, (layer, arrays, options) = library(f"torch-{where}"), build("mlp")
    tensors = {name: lib.array(x) for name, x in split(arrays, "w_up").items()}
    buffers = tuple(torch.ones_like(tensors[name], dtype=torch.float32) for name in ("gate", "up"))
    in_torch(with_pair(layer, {"accumulate_grads": {"w_up": buffers}}), tensors)
    plain.assert_close("w_up", torch.cat(buffers).cpu() - 1, expected(layer, arrays, options)["w_up"], 1e-2)
    assert tensors["gate"].grad is None and tensors["up"].grad is None


def test_a_pair_compiles_in_one_graph(where):
    lib, (layer, arrays, options) = library(f"torch-{where}"), build("moe")
    function, tensors = with_pair(layer, options), {name: lib.array(x) for name, x in split(arrays, "w_up").items()}
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(**tensors), function(**tensors))


W = np.ones((16, 32), BF16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_up": (W, W, W)}, "w_up must be one array, or the pair"),
        ({"w_up": (W, None)}, "w_up must be one array, or the pair"),
        ({"w_up": (W, W[:8])}, "w_up shape mismatch: gate and up must be equally wide"),
        ({"w_up": (W, W.astype(F32))}, r"w_up\[1\]"),
        ({"w_down": (W.T, W.T)}, "w_down must be one array"),
        ({"gate_layout": "pairs"}, "gate_layout must be 'halves'"),
    ],
)
def test_a_wrong_pair_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        fusemm.mlp(**{"x": W, "w_up": (W, W), "w_down": W.T} | changes)
