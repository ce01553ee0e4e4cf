"""Bad input gets an error that names the argument, and changes nothing. All of this also runs under `python -O`."""

import cases
import numpy as np
import plain
import pytest
import torch
from libraries import bits, class_of, construct, library
from oracle import BF16, E4M3, F16, F32
from processes import python

import fusemm

SWIGLU = cases.dense("gemm_swiglu", "bf16")
GLU = cases.grouped("grouped_gemm_glu", "bf16", bias=BF16)
DISCRETE = cases.grouped("grouped_gemm_glu", "mxfp8", discrete=True, **cases.MX)
QUANT = cases.grouped("grouped_gemm_quant", "mxfp8", d_dtype=E4M3, **cases.MX)
PLAIN, WGRAD = cases.grouped("grouped_gemm", "bf16"), cases.wgrad("nvfp4", **cases.BY_TOKEN)
SMALL = {"sizes": (128,), "spare": 0, "n": 64, "k": 64}
SRELU = cases.grouped("grouped_gemm_srelu", "nvfp4", **SMALL)
HADAMARD = cases.grouped("grouped_gemm_glu_hadamard", "nvfp4", **SMALL)
DGLU = cases.grouped("grouped_gemm_dglu", "bf16", **SMALL)
MX_DGLU = cases.grouped("grouped_gemm_dglu", "mxfp8", d_dtype=E4M3, norm_const_tensor=cases.NORM, **SMALL)


def to(value):
    return lambda _: value


def shifted(x):
    return x.reshape(-1)[1 : 1 + 160 * 199].reshape(199, 160, 1)


# The call, the argument to spoil, how, and what the message must say after its name.
WRONG = [
    (SWIGLU, "a_tensor", lambda x: x[:, ::2], "stride mismatch"),
    (SWIGLU, "a_tensor", lambda x: x[0, :, 0], "shape mismatch"),
    (SWIGLU, "a_tensor", shifted, "16-byte"),
    (SWIGLU, "a_tensor", to([1.0]), "must be an array"),
    (SWIGLU, "b_tensor", lambda x: x[:, :-8], "shape mismatch"),
    (SWIGLU, "b_tensor", lambda x: x[:-32], "multiple of 64"),
    (SWIGLU, "b_tensor", to(np.zeros((320, 160, 1), F16)), "dtype mismatch"),
    (SWIGLU, "b_tensor", to(None), "is required"),
    (SWIGLU, "c_dtype", to("int8"), "must be one of"),
    (SWIGLU, "acc_dtype", to(F16), "must be one of"),
    (SWIGLU, "c_major", to("k"), "must be one of"),
    (SWIGLU, "alpha", to("1"), "Python number"),
    (SWIGLU, "mma_tiler_mn", to((100, 128)), "multiple of 32"),
    (SWIGLU, "cluster_shape_mn", to([8, 4]), "at most 16"),
    (SWIGLU, "stream", to("fast"), "CUstream"),
    (GLU, "padded_offsets", to(np.zeros(5, np.int16)), "dtype mismatch"),
    (GLU, "padded_offsets", lambda x: x[:0], "shape mismatch"),
    (GLU, "alpha_tensor", lambda x: x[:-1], "shape mismatch"),
    (GLU, "prob_tensor", to(None), "is required"),
    (GLU, "prob_tensor", to(np.zeros((370, 1, 1), np.float64)), "dtype mismatch"),
    (GLU, "bias_tensor", lambda x: x[:-1], "shape mismatch"),
    (GLU, "b_tensor", to(np.zeros((320, 160, 5), BF16)), "stride mismatch"),
    (GLU, "b_tensor", to(None), "and not both"),
    (GLU, "n", to(320), "dense weights"),
    (GLU, "act_func", to("relu"), "must be one of"),
    (GLU, "generate_c", to(0.5), "must be one of"),
    (GLU, "norm_const_tensor", to(cases.NORM), "16-bit inputs"),
    (GLU, "use_single_group_runtime_offsets", to(True), "one expert"),
    ((GLU[0], GLU[1] | {"act_func": "situglu"}), "situ_beta2", to(float("nan")), "finite and positive"),
    (DISCRETE, "b_ptrs", to(np.zeros(4, np.int32)), "must be int64"),
    (DISCRETE, "b_ptrs", lambda x: x[None], "must be 1-D"),
    (DISCRETE, "b_ptrs", to(np.zeros(8, np.int64)[::2][:3]), "length mismatch"),
    (DISCRETE, "sfb_ptrs", lambda x: x[:-1], "length mismatch"),
    (DISCRETE, "n", to(None), "positive integer"),
    (DISCRETE, "sf_vec_size", to(16), "must be one of 32"),
    (
        QUANT,
        "sfa_tensor",
        lambda x: x.contiguous() if hasattr(x, "contiguous") else x.copy(),
        "stride mismatch.*atom view",
    ),
    (QUANT, "sfb_tensor", lambda x: x[..., :-1], "shape mismatch"),
    (QUANT, "norm_const_tensor", to(None), "is required when FP8 inputs are used"),
    (QUANT, "sf_fp8_dtype_override", to("e4m4"), "must be"),
    (PLAIN, "d_tensor", to(np.zeros((370, 320, 1), F32)), "dtype mismatch"),
    (WGRAD, "global_scale_b", to(None), "is required"),
    (WGRAD, "wgrad_ptrs", to(np.zeros(4, np.int64)), "output_mode"),
    (WGRAD, "input_order", to("ragged"), "must be one of"),
    (WGRAD, "sfa_tensor", lambda x: x[:-1], "need exactly 8192 elements"),
    (SRELU, "sfb_tensor", to(np.zeros(511, E4M3)), "need exactly 512 elements"),
    (SRELU, "tanh_clamp_scale", to(0.0), "finite and positive"),
    (SWIGLU, "act_func", to("reglu"), "must be one of"),
    (GLU, "glu_layout", to("halves"), "must be one of"),
    (GLU, "compact_sfa_sf_warp", to(True), "FP8 or FP4"),
    (DISCRETE, "glu_layout", to("gate_then_up"), "multiples of 64"),
    (HADAMARD, "tanh_clamp_scale", to(1.0), "unless act_func is 'srelu'"),
    (HADAMARD, "rht_sign_mask", to(65536), "0 to 65535"),
    (HADAMARD, "rht_sign_mask", to(1.0), "an integer"),
    ((HADAMARD[0], HADAMARD[1] | {"act_func": "srelu"}), "glu_layout", to("gate_then_up"), "has no gate"),
    (DGLU, "generate_h", to(True), "FP8"),
    (DGLU, "generate_d_col", to(False), "FP8"),
    (DGLU, "activation_tensor", to(np.zeros((128, 128, 1), BF16)), "shape mismatch"),
    (MX_DGLU, "generate_h", to(True), "multiple of 128"),
    (MX_DGLU, "round_dgrad_to_input_dtype", to(True), "16-bit"),
    (MX_DGLU, "activation_tensor", to(np.zeros((128, 64, 1), BF16)), "16-bit"),
]


def spoiled(lib, values, name, spoil):
    before = values.get(name)
    after = spoil(before)
    fresh = isinstance(after, np.ndarray) and lib.name != "numpy"
    return values | {name: lib.array(after) if fresh else after}


@pytest.mark.parametrize(("case", "name", "spoil", "message"), WRONG, ids=[f"{row[1]}-{row[3]}" for row in WRONG])
def test_wrappers_name_the_argument(mutable, case, name, spoil, message):
    values, _targets = mutable.arguments(*case)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        getattr(fusemm, f"{case[0]}_wrapper_sm100")(**spoiled(mutable, values, name, spoil))


UNSUPPORTED = [
    (SWIGLU, "act_func", "situglu"),
    (GLU, "device_layout", True),
    (GLU, "streaming_signal_capacity", 8),
    (DGLU, "streaming_signal_workspace", np.zeros(8, np.int32)),
    (QUANT, "streaming_output_notify", object()),
    (WGRAD, "streaming_signal", np.zeros(8, np.int32)),
    (WGRAD, "streaming_signal_rows", 256),
    (WGRAD, "scheduler_counter_tensor", np.zeros(1, np.int32)),
]


@pytest.mark.parametrize(("case", "name", "value"), UNSUPPORTED, ids=[row[1] for row in UNSUPPORTED])
def test_what_cannot_be_honoured_is_refused(mutable, case, name, value):
    with pytest.raises(NotImplementedError, match=f"^{name} "):
        mutable.run(case[0], case[1] | {name: value})


def test_the_activation_may_overlap_no_operand(mutable):
    values, _ = mutable.arguments(*DGLU)
    room = mutable.array(np.full((256, 64, 1), 7, BF16))
    values |= {"a_tensor": room[:128], "activation_tensor": room[128:]}
    fusemm.grouped_gemm_dglu_wrapper_sm100(**values)  # So that the next call is a warm one.
    with pytest.raises(ValueError, match="activation_tensor must not overlap a_tensor"):
        fusemm.grouped_gemm_dglu_wrapper_sm100(**values | {"activation_tensor": room[127:255]})
    untouched(mutable, [room[:128]])


@pytest.mark.parametrize("fusion", ["grouped_gemm_dglu", "grouped_gemm_dsrelu", "discrete_grouped_gemm_dswiglu"])
def test_fp8_gradients_need_their_scales(fusion):
    case = cases.grouped(fusion, "mxfp8", **SMALL)
    values, _targets = library("numpy").arguments(*case)
    values["d_row_tensor"] = np.zeros(values["c_tensor"].shape, E4M3)
    op, _ = construct(class_of(*case), values | {"num_experts": 1, "b_shape": (64, 64)} if "n" in values else values)
    with pytest.raises(ValueError, match="sfd_row, sfd_col, and norm_const are required"):
        op.check_support()


def untouched(lib, outputs):
    if any((bits(lib.numpy(x)) != bits(np.array(7, BF16))).any() for x in outputs):
        pytest.fail("an output was changed")


def compiled_glu(lib):
    values, _ = lib.arguments(*GLU)
    values |= {
        f"{name}_tensor": lib.array(np.full((370, width, 1), 7, BF16)) for name, width in (("c", 320), ("d", 160))
    }
    op, inputs = construct(class_of(*GLU), values | {"generate_c": True})
    op.compile()
    return op, inputs


UNLIKE = [
    ("a_tensor", lambda x: x[:-1], r"prob_tensor shape mismatch"),
    ("prob_tensor", to(np.ones((370, 1, 1), BF16)), "prob_tensor differs from its sample"),
    ("bias_tensor", to(None), "bias_tensor was sampled"),
    ("bias_tensor", to(np.ones((320, 5), F32)), "bias_tensor differs from its sample"),
    ("b_tensor", to(np.ones((5, 160, 320), BF16).T), "b_tensor differs from its sample"),
    ("d_tensor", to(np.ones((370, 160, 1), F32)), "d_tensor differs from its sample"),
    ("c_tensor", lambda x: x[:, :-64], "c_tensor shape mismatch"),
    ("amax_tensor", to(np.ones((5, 1), F32)), "amax_tensor must be None"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), UNLIKE, ids=[row[2] for row in UNLIKE])
def test_execute_refuses_tensors_unlike_the_samples(mutable, name, spoil, message):
    op, inputs = compiled_glu(mutable)
    with pytest.raises(ValueError, match=message):
        op.execute(**spoiled(mutable, inputs, name, spoil))
    untouched(mutable, (inputs["c_tensor"], inputs["d_tensor"]))


def test_outputs_must_be_writable_and_not_overlap():
    op, inputs = compiled_glu(library("numpy"))
    overlapping = np.lib.stride_tricks.as_strided(inputs["d_tensor"], strides=(16, 2, 2))
    for wrong, message in ((np.broadcast_to(inputs["d_tensor"], (370, 160, 1)), "read-only"), (overlapping, "overlap")):
        with pytest.raises(ValueError, match=f"d_tensor.*{message}"):
            op.execute(**inputs | {"d_tensor": wrong})
    untouched(library("numpy"), (inputs["c_tensor"], inputs["d_tensor"]))


def test_check_support_names_the_sample():
    a, b, c = np.zeros((8, 8, 1), F16), np.zeros((64, 8, 1), F16), np.zeros((8, 64, 1), F16)
    with pytest.raises(ValueError, match=r"sample_c .*shape mismatch"):
        fusemm.GemmSwigluSm100(a, b, c, c).check_support()
    with pytest.raises(ValueError, match=r"sample_b.*num_experts"):
        fusemm.GroupedGemmSreluSm100(a)


def test_arrays_share_one_library_and_device():
    values, _ = library("torch-cpu").arguments(*SWIGLU)
    with pytest.raises(ValueError, match="b_tensor is a numpy array, but a_tensor is a torch array"):
        fusemm.gemm_swiglu_wrapper_sm100(values["a_tensor"], SWIGLU[1]["b_tensor"])
    with pytest.raises(ValueError, match=r"b_tensor must be on cpu.* is on meta"):
        fusemm.gemm_swiglu_wrapper_sm100(values["a_tensor"], values["b_tensor"].to("meta"))


@pytest.mark.gpu
def test_offsets_left_on_the_cpu():
    x, w, ends = (
        torch.ones(512, 128).cuda().bfloat16(),
        torch.ones(2, 128, 128).cuda().bfloat16(),
        torch.tensor([256, 512]),
    )
    with pytest.raises(ValueError, match=r"group_ends must be a CUDA tensor on cuda:0.* is on cpu"):
        fusemm.linear(x, w, group_ends=ends)
    torch.testing.assert_close(fusemm.linear(x, w, group_ends=ends.cuda()), x * 128)


def test_null_pointers_on_the_host():
    values, _targets = library("numpy").arguments(*DISCRETE)
    values["b_ptrs"][3] = 0
    with pytest.raises(ValueError, match="b_ptrs must hold non-null"):
        fusemm.grouped_gemm_glu_wrapper_sm100(**values)


def test_jax_errors_speak_of_jax():
    jax = library("jax-cpu")
    values, _targets = jax.arguments(*DISCRETE)
    with pytest.raises(ValueError, match="b_ptrs packed uint8 length must be a multiple of 8"):
        fusemm.grouped_gemm_glu_wrapper_sm100(**values | {"b_ptrs": values["b_ptrs"][:-1]})
    with pytest.raises(ValueError, match=r"'e5m3' requires float8_e4m3fn"):
        fusemm.grouped_gemm_glu_wrapper_sm100(**values, sf_fp8_dtype_override="e5m3")
    arrays = [jax.array(np.zeros(shape, F16)) for shape in ((8, 8, 1), (64, 8, 1), (8, 64, 1), (8, 32, 1))]
    with pytest.raises(ValueError, match="JAX arrays are immutable"):
        fusemm.GemmSwigluSm100(*arrays)(*arrays)


WRONG_LAYERS = [
    ("mlp", "w_up", lambda x: x[:, :-1], "shape mismatch"),
    ("mlp", "w_up", lambda x: x[:-1], "multiple of 2"),
    ("mlp", "w_down", lambda x: x[:, :-1], "shape mismatch"),
    ("mlp", "w_down", to(np.zeros((136, 192), F16)), "dtype mismatch"),
    ("mlp", "x", to(np.zeros((4, 136), np.int32)), "dtype mismatch"),
    ("mlp", "activation", to("tanh"), "must be one of"),
    ("mlp", "activation", to(None), "required"),
    ("mlp", "gate_layout", to("thirds"), "must be one of"),
    ("linear", "bias", to(np.zeros(5, BF16)), "shape mismatch"),
    ("linear", "out_dtype", to("int8"), "must be one of"),
    ("linear", "idle_sms", to(-1), "whole number"),
    ("moe", "expert_ids", lambda x: x[:-1], "shape mismatch"),
    ("moe", "expert_ids", lambda x: x * 1.0, "dtype mismatch"),
    ("moe", "expert_weights", lambda x: x[:, :1], "shape mismatch"),
    ("moe", "w_up", lambda x: x[0], "shape mismatch"),
    ("moe", "w_down", lambda x: x[1:], "shape mismatch"),
]


@pytest.mark.parametrize(
    ("layer", "name", "spoil", "message"), WRONG_LAYERS, ids=[f"{r[1]}-{r[3]}" for r in WRONG_LAYERS]
)
def test_layers_name_the_argument(lib, layer, name, spoil, message):
    values = {key: lib.array(x) for key, x in plain.inputs(layer)[0].items()}
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        getattr(fusemm, layer)(**spoiled(lib, values, name, spoil))


def test_all_of_this_holds_without_assertions():
    python(
        "-O", "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-m", "not gpu", "-k", "not without_assertions"
    )
