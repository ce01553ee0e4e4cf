"""The calls that Transformer Engine 2.21 makes for a grouped MLP, forward and backward, against a plain MLP.

Transformer Engine itself is not run. Its quantisers are written out here, and its arguments follow its source.
Tokens, weights and the incoming gradient are exact in every format, so only the intermediate results are rounded.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch
from libraries import ATOM_STORED, ATOM_VIEW, library
from oracle import BF16, E4M3, E5M3, E5M3_VALUES, E8M0, F32, FP4, SYLVESTER, TARGET, f64, rounded

import fusemm

MODEL, HIDDEN = 128, 256
SIZES = (256, 0, 256)


class Format(NamedTuple):
    values: np.dtype
    scales: object
    block: int


MXFP8, NVFP4, NVFP4_E5M3 = Format(E4M3, E8M0, 32), Format(FP4, E4M3, 16), Format(FP4, E5M3, 16)


def quantized(x, form):
    """The codes of a matrix in blocks along its rows, and its scales in atoms: `(down, across, 32, 4, 4)`."""
    rows, depth = x.shape
    blocks = x.reshape(rows, depth // form.block, form.block)
    scales = rounded(abs(blocks).max(-1) / TARGET[form.values], form.scales)
    codes = rounded(blocks / np.maximum(scales, 1e-30)[..., None], form.values).reshape(x.shape).astype(form.values)
    if form.scales is E5M3:
        scales = np.searchsorted(E5M3_VALUES[:255], scales).astype(np.uint8).view(E4M3)
    else:
        scales = scales.astype(form.scales)
    return codes, scales.reshape(rows // 128, 4, 32, depth // form.block // 4, 4).transpose(0, 3, 2, 1, 4).copy()


def rotated(x):
    """The Hadamard transform of each 16 tokens. It cancels in a product over tokens."""
    return (SYLVESTER / 4 @ x.reshape(-1, 16, x.shape[1])).reshape(x.shape)


class Layer:
    """A grouped MLP's exact inputs, and its operands as Transformer Engine holds them."""

    def __init__(self, lib, form, activation, sizes=SIZES, pointers=False, weighted=True, bias=True):
        self.lib, self.form, self.activation, self.pointers = lib, form, activation, pointers
        self.rng, self.kept = np.random.default_rng(0), []
        self.experts, self.rows = len(sizes), sum(sizes)
        self.spans = list(pairwise(np.cumsum([0, *sizes])))
        self.ends = lib.array(np.cumsum(sizes, dtype=np.int32))
        width = HIDDEN if activation == "srelu" else 2 * HIDDEN
        self.x, self.dy = (self.exact((self.rows, MODEL), 2**-2) for _ in range(2))
        self.w1, self.w2 = (self.exact((self.experts, *shape), 2**-6) for shape in ((width, MODEL), (MODEL, HIDDEN)))
        self.b1, self.b2 = (f64((bias * self.rng.normal(size=(self.experts, n))).astype(BF16)) for n in (width, MODEL))
        self.prob = f64(self.rng.uniform(0.25, 1, self.rows).astype(BF16)) if weighted else np.ones(self.rows)
        stream = torch.cuda.current_stream().cuda_stream if lib.on_gpu else 0
        self.common = {"sf_vec_size": form.block, "acc_dtype": torch.float32, "current_stream": stream}
        if form.scales is E5M3:
            self.common["sf_fp8_dtype_override"] = "e5m3"
        self.grouped = self.common | {"padded_offsets": self.ends, "cd_major": "n", "use_dynamic_sched": True}

    def exact(self, shape, size):
        """Each 32 x 32 has a power of two of its own, so that a misplaced scale shows."""
        powers = 2.0 ** self.rng.integers(-1, 2, (*shape[:-2], shape[-2] // 32, shape[-1] // 32))
        return self.rng.choice([-6, -3, -1.5, 1.5, 3, 6], shape) * powers.repeat(32, -1).repeat(32, -2) * size

    def plain(self, clamp=None):
        """The result and every gradient, in float64."""
        names = ("x", "w1", "w2", "b1", "b2", "prob")
        leaves = {name: torch.tensor(getattr(self, name), requires_grad=True) for name in names}
        x, w1, w2, b1, b2, prob = leaves.values()
        pieces = []
        for expert, (start, end) in enumerate(self.spans):
            z = x[start:end] @ w1[expert].T + b1[expert]
            if self.activation == "srelu":
                h = (clamp * torch.tanh(z.relu() / clamp) if clamp else z.relu()) ** 2
            else:
                gate, up = z.view(end - start, HIDDEN // 32, 2, 32).unbind(2)
                h = (torch.nn.functional.silu(gate) * up).flatten(1)
            pieces.append(h * prob[start:end, None] @ w2[expert].T + b2[expert])
        y = torch.cat(pieces)
        y.backward(torch.tensor(self.dy))
        return {"y": y.detach().numpy()} | {name: leaf.grad.numpy() for name, leaf in leaves.items()}

    def host(self, tensor):
        return f64(self.lib.numpy(tensor))

    def tokens(self, x):
        codes, atoms = quantized(x, self.form)
        a_tensor, scales = self.lib.array(codes)[None].permute(1, 2, 0), self.lib.array(atoms)[None].permute(ATOM_VIEW)
        return {"a_tensor": a_tensor, "sfa_tensor": scales}

    def weights(self, w, backward=False):
        """The backward pass multiplies by their transpose. In FP8 that keeps its place in memory, and is N-major."""
        codes, atoms = zip(*(quantized(x.T if backward else x, self.form) for x in w), strict=True)
        n_major = backward and self.form is MXFP8
        data = self.lib.array(np.ascontiguousarray([x.T if n_major else x for x in codes]))
        scales = self.lib.array(np.stack(atoms))
        if not self.pointers:
            b_tensor = data.permute(2, 1, 0) if n_major else data.permute(1, 2, 0)
            return {"b_tensor": b_tensor, "sfb_tensor": scales.permute(ATOM_VIEW)}
        self.kept += [data, scales]
        described = {"n": len(codes[0]), "b_dtype": data.dtype, "b_major": "n" if n_major else "k"}
        return described | {"b_ptrs": self.lib.pointers(data), "sfb_ptrs": self.lib.pointers(scales)}

    def columns(self, x):
        """The flat codes and scales of a copy that is quantised along the tokens, each expert on its own."""
        codes, atoms = zip(*(quantized(x[start:end].T, self.form) for start, end in self.spans), strict=True)
        data = np.concatenate([(piece.T if self.form is MXFP8 else piece).ravel() for piece in codes])
        return self.lib.array(data), self.lib.array(np.concatenate([piece.ravel() for piece in atoms]))

    def bias(self, values):
        return self.lib.array(values.astype(BF16)).T

    def per_token(self, dtype):
        return self.lib.array(self.prob.astype(dtype)).reshape(-1, 1, 1)

    def linear(self, width, **arguments):
        out = self.lib.array(np.full((self.rows, width), np.nan, BF16))
        d_tensor = out.as_strided((self.rows, width, 1), (width, 1, self.rows * width))
        options = {"d_tensor": d_tensor, "d_dtype": torch.bfloat16, "norm_const_tensor": None}
        fusemm.grouped_gemm_quant_wrapper_sm100(**self.grouped, **options, **arguments)
        return self.host(out)

    def wgrad(self, dy, x, shape, **options):
        """`dy` and `x` are pairs such as `columns` returns."""
        rows, columns = shape
        if self.form is MXFP8:
            operands = {"a_tensor": dy[0].view(self.rows, rows).T, "b_tensor": x[0].view(self.rows, columns)}
        else:
            operands = {"a_tensor": dy[0].view(rows, self.rows // 2), "b_tensor": x[0].view(columns, self.rows // 2).T}
            options["input_order"] = "tensor_ragged"
        operands |= {"sfa_tensor": dy[1].view(rows, -1), "sfb_tensor": x[1].view(columns, -1)}
        return self.wgrad_of(operands, shape, **options)

    def wgrad_of(self, operands, shape, **options):
        """Adds to a gradient of ones, which is then taken off."""
        out = self.lib.array(np.ones((self.experts, *shape), F32))
        mode = "discrete" if self.pointers else "dense"
        size = fusemm.get_grouped_gemm_wgrad_workspace_size_sm100(self.experts, output_mode=mode)
        options |= {"wgrad_ptrs": self.lib.pointers(out)} if self.pointers else {"wgrad_tensor": out}
        options |= {"output_mode": mode, "wgrad_dtype": out.dtype, "accumulate_on_output": True}
        options |= {"offsets_tensor": self.ends, "descriptor_workspace": self.lib.array(np.zeros(size, np.uint8))}
        fusemm.grouped_gemm_wgrad_wrapper_sm100(**self.common, **operands, **options)
        return self.host(out) - 1


def assert_close(found, wanted, tolerance):
    for name, values in found.items():
        assert values.shape == wanted[name].shape
        error = np.linalg.norm(values - wanted[name]) / np.linalg.norm(wanted[name])
        assert error < tolerance, f"{name} is off by {error:.3f}"


def flat(scales):
    return scales.permute(ATOM_STORED).view(-1)


def activation_calls(activation, clamp, beta):
    """The forward and the backward wrapper, and the arguments that only they take."""
    if activation == "swiglu":
        forward, backward = fusemm.grouped_gemm_glu_wrapper_sm100, fusemm.grouped_gemm_dglu_wrapper_sm100
        return forward, {"act_func": "swiglu"}, backward, {"act_func": "dswiglu", "beta_tensor": beta}
    forward, backward = fusemm.grouped_gemm_srelu_wrapper_sm100, fusemm.grouped_gemm_dsrelu_wrapper_sm100
    return forward, {"tanh_clamp_scale": clamp}, backward, {"tanh_clamp_scale": clamp, "use_dsrelu_reuse": True}


@pytest.mark.parametrize(
    ("activation", "pointers", "lone"),
    [("swiglu", False, False), ("swiglu", True, False), ("srelu", True, False), ("swiglu", False, True)],
)
def test_mxfp8(where, activation, pointers, lone):
    """A lone expert has no router's weights."""
    lib, clamp = library(f"torch-{where}"), 2.0 if activation == "srelu" else None
    layer = Layer(lib, MXFP8, activation, (256,) if lone else SIZES, pointers, weighted=not lone)
    ones, rows, width = lib.array(np.ones(layer.experts, BF16)), layer.rows, layer.w1.shape[1]
    forward, forward_options, backward, backward_options = activation_calls(activation, clamp, beta=ones)
    shared = layer.grouped | {"alpha_tensor": ones, "norm_const_tensor": lib.array(np.ones(1, F32))}
    shared |= {"d_dtype": torch.float8_e4m3fn, "discrete_col_sfd": True}
    shared |= {"use_single_group_runtime_offsets": lone} if activation == "swiglu" else {}

    forward_options |= {"bias_tensor": layer.bias(layer.b1), "prob_tensor": None if lone else layer.per_token(BF16)}
    first = forward(**shared, **layer.tokens(layer.x), **layer.weights(layer.w1), **forward_options)
    hidden = {"a_tensor": first["d_tensor"], "sfa_tensor": first["sfd_row_tensor"], "alpha_tensor": ones}
    found = {"y": layer.linear(MODEL, **hidden, **layer.weights(layer.w2), bias_tensor=layer.bias(layer.b2))}

    prob = None if lone else layer.per_token(F32)
    backward_options |= {"prob_tensor": prob, "dprob_tensor": None if lone else torch.zeros_like(prob)}
    backward_options |= {"c_tensor": first["c_tensor"].view(rows, width)[None].permute(1, 2, 0)}
    backward_options |= {"generate_dbias": True, "deterministic": True}
    second = backward(**shared, **layer.tokens(layer.dy), **layer.weights(layer.w2, True), **backward_options)
    assert (second["dprob_tensor"] is None) == lone
    found |= {} if lone else {"prob": layer.host(second["dprob_tensor"].view(-1))}
    found["b1"] = layer.host(second["dbias_tensor"].squeeze(-1))
    dz = {"a_tensor": second["d_row_tensor"], "sfa_tensor": second["sfd_row_tensor"], "alpha_tensor": ones}
    found["x"] = layer.linear(MODEL, **dz, **layer.weights(layer.w1, True), discrete_col_sfd=True)

    h_columns = first["d_col_tensor"], flat(first["sfd_col_tensor"])
    if activation == "srelu":  # It can be recomputed instead of saved.
        h_columns = second["d_srelu_tensor"], flat(second["sfd_col_d_srelu_tensor"])
    found["w2"] = layer.wgrad(layer.columns(layer.dy), h_columns, (MODEL, HIDDEN))
    dz_columns = second["d_col_tensor"], flat(second["sfd_col_tensor"])
    found["w1"] = layer.wgrad(dz_columns, layer.columns(layer.x), (width, MODEL))
    assert_close(found, layer.plain(clamp), 0.035)  # Rounding to E4M3 costs about 0.027.


@pytest.mark.parametrize(
    ("form", "activation", "fusion", "pointers"),
    [
        (NVFP4, "swiglu", "glu", True),
        (NVFP4, "srelu", "glu_hadamard", False),
        (NVFP4_E5M3, "swiglu", "glu_hadamard_quant", True),
    ],
    ids=["glu", "hadamard", "hadamard_quant-e5m3"],
)
def test_nvfp4(where, form, activation, fusion, pointers):
    """Each operand is held divided by its global scale, which `alpha` puts back."""
    lib = library(f"torch-{where}")
    layer = Layer(lib, form, activation, pointers=pointers, bias=False)
    rows, width, token_scale, weight_scale = layer.rows, layer.w1.shape[1], 2**-3, 2**-6

    def each(number):
        return lib.array(np.array([number], F32)).expand(layer.experts)  # With a stride of 0.

    def weights(w, backward=False):
        return layer.weights(w / weight_scale, backward)

    alpha, prob = each(token_scale * weight_scale), layer.per_token(F32)
    arguments = layer.grouped | layer.tokens(layer.x / token_scale) | weights(layer.w1)
    arguments |= {"alpha_tensor": alpha, "prob_tensor": prob, "act_func": activation, "d_dtype": torch.bfloat16}
    if fusion == "glu_hadamard_quant":
        arguments |= dict.fromkeys(["d_dtype", "rht_colwise_dtype"], torch.float4_e2m1fn_x2)
    first = getattr(fusemm, f"grouped_gemm_{fusion}_wrapper_sm100")(**arguments)

    row_scale = column_scale = 1.0
    if fusion == "glu_hadamard":
        row_scale, column_scale = (
            first[key].max().item() / (6 * 448) for key in ("amax_tensor", "post_rht_amax_tensor")
        )
    if fusion == "glu_hadamard_quant":
        h_rows = {"a_tensor": first["d_tensor"], "sfa_tensor": first["sfd_tensor"]}
        h_columns = first["rht_colwise_tensor"], first["sfrht_colwise_tensor"]
    else:
        h = layer.host(first["d_tensor"].view(rows, HIDDEN))
        h_rows, h_columns = layer.tokens(h / row_scale), layer.columns(rotated(h) / column_scale)
    found = {"y": layer.linear(MODEL, **h_rows, **weights(layer.w2), alpha_tensor=each(row_scale * weight_scale))}

    _, _, backward, options = activation_calls(activation, None, beta=each(1))
    options["alpha_tensor"] = alpha if activation == "srelu" else each((token_scale * weight_scale) ** 0.5)
    options |= {"c_tensor": first["c_tensor"], "prob_tensor": prob, "dprob_tensor": torch.zeros_like(prob)}
    second = backward(**layer.grouped, **layer.tokens(layer.dy / token_scale), **weights(layer.w2, True), **options)
    assert_close({"prob": layer.host(second["dprob_tensor"].view(-1))}, layer.plain(), 0.01)
    dz = layer.host(second["d_row_tensor"].view(rows, width))
    found["x"] = layer.linear(MODEL, **layer.tokens(dz / token_scale), **weights(layer.w1, True), alpha_tensor=alpha)

    dy_columns, dz_columns, x_columns = (layer.columns(rotated(x) / token_scale) for x in (layer.dy, dz, layer.x))
    scales = {"global_scale_a": each(token_scale), "global_scale_b": each(column_scale)}
    found["w2"] = layer.wgrad(dy_columns, h_columns, (MODEL, HIDDEN), **scales)
    found["w1"] = layer.wgrad(dz_columns, x_columns, (width, MODEL), **scales | {"global_scale_b": each(token_scale)})
    assert_close(found, layer.plain(), 0.16)  # Rounding to FP4 costs about 0.1 for each operand.


@pytest.mark.parametrize("form", [MXFP8, NVFP4], ids=["mxfp8", "nvfp4"])
def test_weight_gradients_of_no_tokens(where, form):
    layer = Layer(library(f"torch-{where}"), form, "swiglu", sizes=(0, 0))
    values, scales = (layer.lib.array(np.ones(2, dtype)).dtype for dtype in form[:2])

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device=where)

    operands = {"a_tensor": empty((MODEL, 0), (16, 1), values), "b_tensor": empty((0, HIDDEN), (HIDDEN, 1), values)}
    operands |= {"sfa_tensor": empty((MODEL, 0), (16, 1), scales), "sfb_tensor": empty((HIDDEN, 0), (16, 1), scales)}
    if form is NVFP4:
        operands |= dict.fromkeys(["global_scale_a", "global_scale_b"], torch.zeros(2, device=where))
        operands["input_order"] = "tensor_ragged"
    assert not layer.wgrad_of(operands, (MODEL, HIDDEN)).any()


def test_the_jax_moe(where):
    """It calls only the two wrappers, in natural layout, and has `dprob` made for it."""
    jax = library(f"jax-{where}")
    layer = Layer(library("numpy"), MXFP8, "swiglu", bias=False)
    ones = np.ones(layer.experts, F32)

    def run(wrapper, tokens, weights, **arguments):
        a, sfa = quantized(tokens, MXFP8)
        b, sfb = map(np.stack, zip(*(quantized(w, MXFP8) for w in weights), strict=True))
        arguments |= {"a_tensor": a, "b_tensor": b, "sfa_tensor": sfa[None], "sfb_tensor": sfb, "alpha_tensor": ones}
        arguments |= {
            "padded_offsets": layer.ends,
            "prob_tensor": layer.prob.astype(F32),
            "norm_const_tensor": ones[:1],
        }
        arrays = {name: jax.array(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
        return jax.call(wrapper, arrays | {"d_dtype": E4M3, "discrete_col_sfd": True, "sf_vec_size": 32})

    def decoded(codes, atoms):
        by_block = np.asarray(atoms)[0].transpose(0, 3, 2, 1, 4).reshape(layer.rows, -1)
        return f64(codes) * f64(by_block).repeat(32, 1)

    def times(x, weights):
        return np.concatenate([x[start:end] @ w for (start, end), w in zip(layer.spans, weights, strict=True)])

    first = run(fusemm.grouped_gemm_glu_wrapper_sm100, layer.x, layer.w1, generate_c=True)
    saved = {"c_tensor": first["c_tensor"], "beta_tensor": ones, "dprob_tensor": None}
    second = run(fusemm.grouped_gemm_dglu_wrapper_sm100, layer.dy, layer.w2.mT, **saved)
    found = {
        "y": times(decoded(first["d_tensor"], first["sfd_row_tensor"]), layer.w2.mT),
        "x": times(decoded(second["d_row_tensor"], second["sfd_row_tensor"]), layer.w1),
        "prob": f64(second["dprob_tensor"]),
    }
    assert_close(found, layer.plain(), 0.035)
