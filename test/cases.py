"""Seeded arguments for every fusion, in the form that the oracle reads."""

import numpy as np
from oracle import BF16, E4M3, E5M2, E8M0, F16, F32, FP4, atom_offset, from_atoms

# Name: element dtype, scale dtype, block size.
FORMATS = {
    "bf16": (BF16, None, 16),
    "fp16": (F16, None, 16),
    "fp32": (F32, None, 16),
    "e4m3": (E4M3, None, 16),
    "e5m2": (E5M2, None, 16),
    "mxfp8": (E4M3, E8M0, 32),
    "mxe5m2": (E5M2, E8M0, 32),
    "mxfp4": (FP4, E8M0, 32),
    "mxfp4/16": (FP4, E8M0, 16),
    "nvfp4": (FP4, E4M3, 16),
}
RAGGED = (70, 0, 257, 1, 33)
ALIGNED = (128, 0, 256, 128)  # As column-wise scales need.
NORM = np.array([0.75], F32)


class Maker:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def normal(self, shape, dtype=F32, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(F32).astype(dtype)

    def matrix(self, rows, columns, batch, dtype, major="k", scale=1.0):
        if major == "k":
            return self.normal((batch, rows, columns), dtype, scale).transpose(1, 2, 0)
        return self.normal((batch, columns, rows), dtype, scale).transpose(2, 1, 0)

    def scale_values(self, shape, dtype, centre):
        values = centre * 2.0 ** self.rng.uniform(-1, 1, shape)
        return (2.0 ** np.round(np.log2(values)) if dtype == E8M0 else values).astype(F32).astype(dtype)

    def scales(self, rows, depth, batch, dtype, size, centre=1.0):
        """The atom view. Unused slots hold NaN, which must never reach a result."""
        blocks = -(-depth // size)
        stored = np.full((batch, -(-rows // 128), -(-blocks // 4), 32, 4, 4), np.nan, F32).astype(dtype)
        view, r, b = stored.transpose(3, 4, 1, 5, 2, 0), np.arange(rows)[:, None], np.arange(blocks)
        view[r % 32, r // 32 % 4, r // 128, b % 4, b // 4] = self.scale_values((rows, blocks, batch), dtype, centre)
        return view

    def operands(self, name, m, n, k, a_batch, b_batch, majors):
        dtype, scale_dtype, size = FORMATS[name]
        weight = k**-0.5 if k else 1
        arguments = {
            "a_tensor": self.matrix(m, k, a_batch, dtype, majors[0]),
            "b_tensor": self.matrix(n, k, b_batch, dtype, majors[1], 1.0 if scale_dtype else weight),
        }
        if scale_dtype:
            arguments |= {
                "sfa_tensor": self.scales(m, k, a_batch, scale_dtype, size),
                "sf_vec_size": size,
                "sfb_tensor": self.scales(n, k, b_batch, scale_dtype, size, weight),
            }
        return arguments


def dense(fusion, name, m=200, n=320, k=160, batch=1, majors="kk", seed=0, **options):
    make = Maker(seed)
    arguments = make.operands(name, m, n, k, batch, batch, majors)
    if "srelu" in fusion:
        arguments["prob_tensor"] = make.normal((m, 1, batch))
    if fusion == "gemm_dsrelu":
        arguments["c_tensor"] = make.matrix(m, n, batch, options.pop("saved", BF16))
    return fusion, arguments | options


def grouped(
    fusion, name, sizes=RAGGED, n=320, k=160, spare=9, majors="kk", discrete=False, bias=None, seed=0, **options
):
    make, rows, experts = Maker(seed), sum(sizes) + spare, len(sizes)
    arguments = make.operands(name, rows, n, k, 1, experts, majors) | {
        "padded_offsets": np.cumsum(sizes, dtype=np.int32),
        "alpha_tensor": make.normal(experts, scale=0.3) + F32.type(1),
        "prob_tensor": make.normal((rows, 1, 1)),
    }
    if fusion != "grouped_gemm":
        arguments.setdefault("sfa_tensor", None)
    if bias:
        arguments["bias_tensor"] = make.normal((experts, n), bias).T
    if fusion.rpartition("_")[2] in ("dglu", "dswiglu", "dsrelu"):
        gated = "glu" in fusion
        arguments["c_tensor"] = make.matrix(rows, n * (1 + gated), 1, options.pop("saved", BF16), scale=2.0)
        if gated:
            arguments["beta_tensor"] = np.resize(np.array([0.5, 1.25, 1.0], F32), experts)
        if fusion != "grouped_gemm_dswiglu":
            arguments["dprob_tensor"] = make.normal((rows, 1, 1))
    if options.pop("row_scale", False):
        arguments["row_scale_tensor"] = make.normal(rows)
    if factors := options.pop("factors", None):
        names = {"alpha_tensor", "beta_tensor", "prob_tensor", "row_scale_tensor"} & set(arguments)
        arguments |= {name: arguments[name].astype(factors) for name in names}
    if offsets := options.pop("offsets", None):
        arguments["padded_offsets"] = arguments["padded_offsets"].astype(offsets)
    if options.pop("activation", False):
        arguments["activation_tensor"] = make.normal((rows, n, 1), BF16)
    if options.get("compact_sfa_sf_warp"):
        by_block = from_atoms(arguments["sfa_tensor"], rows, k // arguments["sf_vec_size"])
        arguments["sfa_tensor"] = np.ascontiguousarray(by_block[..., 0])
    if discrete or fusion.startswith("discrete"):
        b, sfb = arguments.pop("b_tensor"), arguments.pop("sfb_tensor", None)
        arguments |= {"n": n, "b_dtype": b.dtype, "b_major": majors[1]}
        arguments["b_ptrs"] = [b[:, :, e] if majors[1] == "k" else b[:, :, e].T for e in range(experts)]
        if sfb is not None:
            arguments["sfb_ptrs"] = [sfb[..., e : e + 1] for e in range(experts)]
    return fusion, arguments | options


def wgrad(name, sizes=RAGGED, h=200, i=328, spare=9, token_major=(True, True), discrete=False, seed=0, **options):
    make, (dtype, scale_dtype, size), tokens = Maker(seed), FORMATS[name], sum(sizes) + spare
    a, b = (
        make.normal((tokens, width), dtype) if major else make.normal((width, tokens), dtype).T
        for width, major in zip((h, i), token_major, strict=True)
    )
    ends = np.cumsum(sizes, dtype=options.pop("offsets", np.int32))
    arguments = {"a_tensor": a.T, "b_tensor": b, "sfa_tensor": None, "sfb_tensor": None, "offsets_tensor": ends}
    for key, width in (("sfa_tensor", h), ("sfb_tensor", i)) if scale_dtype else ():
        padded, j = -(-width // 128) * 128, np.arange(width)
        flat = np.full(padded * 4 * -(-tokens // (4 * size)), np.nan, F32).astype(scale_dtype)
        for start, count in zip(ends - sizes, sizes, strict=True):
            t = np.arange(count // size)[:, None]
            places = start // size * padded + 512 * (j // 128 * (count // size // 4) + t // 4) + atom_offset(j, t)
            flat[places] = make.scale_values(places.shape, scale_dtype, 1.0)
        arguments |= {key: flat.reshape(padded, -1), "sf_vec_size": size}
    if scale_dtype == E4M3:
        arguments |= {key: make.normal(len(sizes)) for key in ("global_scale_a", "global_scale_b")}
    before = make.normal((len(sizes), h, i), options.get("wgrad_dtype", BF16))
    if discrete:
        arguments |= {"output_mode": "discrete", "wgrad_ptrs": list(before)}
    elif options.get("accumulate_on_output"):
        arguments["wgrad_tensor"] = before
    return "grouped_gemm_wgrad", arguments | options


def rope(name, tokens=160, heads=3, k=160, w_out_in=True):
    make, (dtype, scale_dtype, _) = Maker(), FORMATS[name]
    angles = make.normal((tokens, 64))
    arguments = {
        "x": make.normal((tokens, k), dtype),
        "w": make.normal((192 * heads, k), dtype),
        "w_out_in": w_out_in,
        "cos": np.cos(angles).astype(BF16),
        "sin": np.sin(angles).astype(BF16),
    }
    for key, rows in (("x_scale", tokens), ("w_scale", 192 * heads)) if scale_dtype else ():
        arguments[key] = make.rng.integers(124, 129, (rows, k // 32), np.uint8)
    for key in () if w_out_in else {"w", "w_scale"} & set(arguments):
        arguments[key] = np.ascontiguousarray(arguments[key].T)
    return "gemm_proj_rope_mxfp8", arguments


GEGLU = {"linear_offset": 0.5, "geglu_alpha": 1.25, "glu_clamp_max": 1.5, "glu_clamp_min": -1.0}
MX = {"sizes": ALIGNED, "spare": 128, "norm_const_tensor": NORM}
RHT = {"sizes": ALIGNED, "spare": 64}
BY_TOKEN = {"sizes": ALIGNED, "spare": 0, "token_major": (False, False)}


def _table():
    yield dense, "gemm_swiglu", "bf16", {}
    yield dense, "gemm_swiglu", "bf16", dict(ab12_dtype=BF16, c_dtype=BF16, alpha=0.5, m=515, n=832, k=2056, batch=2)
    yield dense, "gemm_swiglu", "fp16", dict(majors="mn", batch=3, ab12_dtype=F16)
    yield dense, "gemm_swiglu", "bf16", dict(majors="kn", m=3, c_major="m")
    yield dense, "gemm_swiglu", "bf16", dict(majors="mk", m=77, k=37)
    yield dense, "gemm_swiglu", "fp32", dict(c_dtype=F32)
    yield dense, "gemm_swiglu", "e4m3", dict(k=400)
    yield dense, "gemm_swiglu", "e5m2", dict(majors="mn", ab12_dtype=BF16)
    yield dense, "gemm_swiglu", "mxfp8", dict(c_dtype=E4M3, ab12_dtype=E5M2, norm_const_tensor=NORM, batch=2)
    yield dense, "gemm_swiglu", "nvfp4", dict(c_dtype=BF16)
    yield dense, "gemm_swiglu", "mxfp4", dict(c_dtype=BF16, batch=2)
    yield dense, "gemm_amax", "mxfp8", dict(majors="mn", batch=2, m=208, c_major="m")
    yield dense, "gemm_amax", "mxe5m2", dict(c_dtype=E4M3, n=100)
    yield dense, "gemm_amax", "mxfp4/16", dict(c_dtype=FP4)
    yield dense, "gemm_amax", "nvfp4", dict(c_dtype=FP4, n=70, k=48)
    yield dense, "gemm_srelu", "mxfp8", dict(d_dtype=E4M3, norm_const_tensor=NORM, alpha=1.5)
    yield dense, "gemm_srelu", "nvfp4", dict(batch=2, c_dtype=F32)
    yield dense, "gemm_srelu", "mxfp4", dict(c_dtype=F32)
    yield dense, "gemm_dsrelu", "mxfp8", dict(d_dtype=E5M2, norm_const_tensor=NORM, saved=F32)
    yield dense, "gemm_dsrelu", "nvfp4", dict(batch=2, alpha=0.75)
    yield dense, "gemm_dsrelu", "mxfp4", {}
    yield grouped, "grouped_gemm", "bf16", {}
    yield grouped, "grouped_gemm", "fp16", dict(bias=F32, generate_c=True, d_dtype=F32, c_dtype=F16, majors="kn", n=200)
    yield grouped, "grouped_gemm", "bf16", dict(discrete=True, generate_c=True)
    yield grouped, "grouped_gemm", "bf16", dict(discrete=True, majors="mn", n=45, k=30, cd_major="m")
    yield grouped, "grouped_gemm", "bf16", dict(sizes=(3, 0, 1, 130) * 19, n=64, k=64)
    yield grouped, "grouped_gemm_glu", "bf16", dict(generate_c=True)
    yield grouped, "grouped_gemm_glu", "bf16", dict(discrete=True, k=2048)
    yield grouped, "grouped_gemm_glu", "fp16", dict(discrete=True, majors="kn", act_func="geglu", bias=BF16, **GEGLU)
    yield grouped, "grouped_gemm_glu", "bf16", dict(act_func="situglu", situ_beta1=2.0, d_dtype=F32)
    yield grouped, "grouped_gemm_glu", "mxfp8", dict(d_dtype=E4M3, act_func="geglu", bias=F16, **MX)
    yield grouped, "grouped_gemm_glu", "mxe5m2", dict(discrete=True, discrete_col_sfd=True, **MX)
    yield grouped, "grouped_gemm_glu", "nvfp4", dict(sizes=(300,), use_single_group_runtime_offsets=True)
    yield grouped, "grouped_gemm_glu", "nvfp4", dict(sf_fp8_dtype_override="e5m3", d_dtype=F32)
    yield grouped, "grouped_gemm_glu", "mxfp4", dict(discrete=True)
    yield grouped, "grouped_gemm_swiglu", "mxfp8", dict(d_dtype=E5M2, c_dtype=E4M3, **MX)
    yield grouped, "discrete_grouped_gemm_swiglu", "mxfp8", dict(d_dtype=FP4, majors="kn", **MX)
    yield grouped, "grouped_gemm_quant", "mxfp8", dict(d_dtype=E4M3, row_scale=True, bias=BF16, majors="kn", **MX)
    yield grouped, "grouped_gemm_srelu", "mxfp8", dict(d_dtype=E5M2, discrete=True, **MX)
    yield grouped, "grouped_gemm_glu_hadamard", "nvfp4", dict(act_func="situglu", bias=BF16, d_dtype=F16, **RHT)
    yield grouped, "grouped_gemm_glu_hadamard", "mxfp4", dict(act_func="srelu", discrete=True, **RHT)
    quant = "grouped_gemm_glu_hadamard_quant"
    yield (
        grouped,
        quant,
        "nvfp4",
        dict(d_dtype=FP4, rht_colwise_dtype=FP4, norm_const=9.0, rht_norm_const=20.0, n=256, **RHT),
    )
    yield (
        grouped,
        quant,
        "nvfp4",
        dict(rht_rowwise_dtype=FP4, act_func="geglu", glu_limit=1.5, glu_alpha=0.5, discrete=True, **RHT),
    )
    yield (
        grouped,
        quant,
        "mxfp4/16",
        dict(d_dtype=FP4, rht_rowwise_dtype=BF16, rht_colwise_dtype=FP4, act_func="srelu", **RHT),
    )
    yield grouped, quant, "nvfp4", dict(d_dtype=FP4, sf_fp8_dtype_override="e5m3", **RHT)
    yield grouped, "grouped_gemm_dglu", "bf16", dict(generate_dbias=True)
    yield grouped, "grouped_gemm_dglu", "bf16", dict(discrete=True, majors="kn", act_func="dgeglu", saved=F32, **GEGLU)
    yield grouped, "grouped_gemm_dglu", "bf16", dict(discrete=True)
    yield grouped, "grouped_gemm_dglu", "fp16", dict(act_func="dsituglu", d_dtype=F32, saved=F16, n=96)
    yield grouped, "grouped_gemm_dglu", "mxfp8", dict(d_dtype=E4M3, act_func="dgeglu", generate_dbias=True, n=160, **MX)
    yield grouped, "grouped_gemm_dswiglu", "mxe5m2", dict(d_dtype=E5M2, saved=E4M3, discrete_col_sfd=True, **MX)
    yield grouped, "discrete_grouped_gemm_dswiglu", "mxfp8", dict(generate_dbias=True, **MX)
    yield grouped, "grouped_gemm_dsrelu", "mxfp8", dict(d_dtype=E4M3, discrete=True, generate_dbias=True, **MX)
    # The remaining formats and weight modes. Only the pre-pass differs, so these share their GEMM kernels.
    for name in ("nvfp4", "mxfp4"):
        for fusion in (
            "grouped_gemm_swiglu",
            "discrete_grouped_gemm_swiglu",
            "grouped_gemm_dswiglu",
            "discrete_grouped_gemm_dswiglu",
        ):
            yield grouped, fusion, name, {}
    for name in ("nvfp4", "mxfp4", "mxfp8"):
        for discrete in (False, True):
            norm = dict(norm_const_tensor=NORM) if name == "mxfp8" else {}
            for fusion in ("quant", "srelu", "dglu", "dsrelu"):
                yield grouped, f"grouped_gemm_{fusion}", name, dict(discrete=discrete, **norm)
            for fusion in ("glu_hadamard", "glu_hadamard_quant"):
                yield grouped, f"grouped_gemm_{fusion}", name, dict(discrete=discrete, **RHT)
    yield wgrad, "bf16", {}
    yield wgrad, "fp16", dict(accumulate_on_output=True, wgrad_dtype=F32)
    yield wgrad, "bf16", dict(token_major=(False, True), h=37, i=50, input_order="tensor_ragged")
    yield wgrad, "bf16", dict(token_major=(True, False), discrete=True, accumulate_on_output=True)
    yield wgrad, "mxfp8", BY_TOKEN
    yield wgrad, "mxe5m2", dict(sizes=ALIGNED, spare=0, discrete=True)
    yield wgrad, "nvfp4", BY_TOKEN
    yield wgrad, "mxfp4", dict(input_order="tensor_ragged", discrete=True, **BY_TOKEN)
    yield rope, "bf16", {}
    yield rope, "bf16", dict(w_out_in=False, tokens=75)
    yield rope, "mxfp8", {}
    yield rope, "mxfp8", dict(w_out_in=False)
    yield from _newer_options()


def _newer_options():
    """Those of cuDNN frontend 1.35, on few rows."""
    few, aligned = dict(sizes=(40, 0, 131), k=64), dict(sizes=(128, 0, 128), spare=128, k=64)
    mx = dict(aligned, norm_const_tensor=NORM, d_dtype=E4M3)
    halves, long_ends = dict(glu_layout="gate_then_up"), dict(offsets=np.dtype(np.int64))
    yield dense, "gemm_swiglu", "bf16", dict(act_func="geglu", m=70, n=128, **GEGLU)
    yield grouped, "grouped_gemm", "bf16", dict(factors=BF16, n=64, **long_ends, **few)
    yield grouped, "grouped_gemm_glu", "bf16", dict(generate_c=True, bias=F32, discrete=True, n=90, **halves, **few)
    yield grouped, "grouped_gemm_glu", "mxfp8", dict(factors=BF16, bias=BF16, n=384, **halves, **mx)
    yield grouped, "grouped_gemm_glu", "nvfp4", dict(compact_sfa_sf_warp=True, use_pdl=True, n=128, **few)
    yield grouped, "grouped_gemm_swiglu", "nvfp4", dict(n=128, **halves, **few)
    yield grouped, "discrete_grouped_gemm_swiglu", "mxfp8", dict(n=128, **halves, **mx)
    yield grouped, "grouped_gemm_quant", "mxfp8", dict(generate_amax=False, row_scale=True, factors=F16, n=64, **few)
    yield grouped, "grouped_gemm_srelu", "nvfp4", dict(tanh_clamp_scale=1.5, d_dtype=F32, n=64, **few)
    hadamard = "grouped_gemm_glu_hadamard"
    yield grouped, hadamard, "nvfp4", dict(rht_sign_mask=0xB2C5, n=128, **halves, **aligned)
    yield grouped, hadamard, "nvfp4", dict(act_func="srelu", tanh_clamp_scale=2.0, factors=F16, n=64, **aligned)
    yield grouped, f"{hadamard}_quant", "nvfp4", dict(rht_colwise_dtype=FP4, n=256, **halves, **aligned)
    dglu = "grouped_gemm_dglu"
    yield grouped, dglu, "bf16", dict(activation=True, generate_dbias=True, n=45, **halves, **few)
    yield grouped, dglu, "bf16", dict(round_dgrad_to_input_dtype=True, generate_dbias=True, d_dtype=F32, n=64, **few)
    yield grouped, dglu, "mxfp8", dict(generate_h=True, generate_d_col=False, factors=BF16, n=256, **mx)
    yield grouped, dglu, "mxfp8", dict(compact_sfa_sf_warp=True, discrete_col_sfd=True, n=192, **halves, **mx)
    yield grouped, dglu, "nvfp4", dict(prob_tensor=None, dprob_tensor=None, deterministic=True, n=64, **few)
    yield grouped, "grouped_gemm_dswiglu", "nvfp4", dict(n=64, **halves, **few)
    yield grouped, "discrete_grouped_gemm_dswiglu", "mxfp8", dict(n=64, **halves, **mx)
    yield grouped, "grouped_gemm_dsrelu", "nvfp4", dict(tanh_clamp_scale=1.5, d_dtype=F32, n=64, **long_ends, **few)
    yield wgrad, "bf16", dict(h=64, i=64, atomic_counter_claim=True, **long_ends)


def _label(builder, *words, options):
    shown = [
        key if value is True else f"{key}={getattr(value, 'name', value)}"
        for key, value in options.items()
        if key not in ("sizes", "spare", "norm_const_tensor", *GEGLU) and value is not False
    ]
    return "-".join([*([] if len(words) == 2 else [builder.__name__]), *words, *shown]).replace(" ", "")


CASES = {_label(*entry[:-1], options=entry[-1]): entry for entry in _table()}


def build(label):
    builder, *words, options = CASES[label]
    return builder(*words, **options)
