"""Faults that other grouped-GEMM libraries have had, each as a small input with its right result."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import plain
import pytest
import torch
from libraries import library
from oracle import BF16, E4M3, E8M0, F32, FP4

import fusemm


def ones(*shape, device, dtype=torch.bfloat16, grad=False):
    return torch.ones(shape, dtype=dtype, device=device, requires_grad=grad)


def ends(*totals, device):
    return torch.tensor(totals, dtype=torch.int32, device=device)


def dirty_the_allocator(device, *shapes):
    for dtype in (torch.bfloat16, torch.float32):
        [torch.full(shape, torch.nan, dtype=dtype, device=device) for shape in shapes for _ in range(3)]


def wgrad(dy, x, totals, **options):
    return fusemm.grouped_gemm_wgrad_wrapper_sm100(dy.T, x, None, None, totals, **options)["wgrad_tensor"]


def assert_slices_equal(stack, *values):
    assert [part.float().unique().tolist() for part in stack] == [[value] for value in values]


def test_an_expert_without_tokens_gets_a_zero_gradient(where):
    x, dy, totals = ones(135, 64, device=where), ones(135, 128, device=where), ends(5, 5, 135, 135, device=where)
    dirty_the_allocator(where, (4, 128, 64))
    assert_slices_equal(wgrad(dy, x, totals), 5, 0, 130, 0)
    buffer = ones(4, 128, 64, device=where, dtype=torch.float32)
    assert wgrad(dy, x, totals, wgrad_tensor=buffer, accumulate_on_output=True) is buffer
    assert_slices_equal(buffer, 6, 1, 131, 1)


@pytest.mark.parametrize(("totals", "counts"), [((100, 256), (100, 156)), ((256,), (256,))])
def test_rows_past_the_last_offset_are_neither_read_nor_left_dirty(where, totals, counts):
    x, dy, w = (
        ones(512, 64, device=where),
        ones(512, 128, device=where),
        ones(len(totals), 128, 64, device=where, grad=True),
    )
    x[256:], dy[256:] = torch.nan, torch.nan
    dirty_the_allocator(where, (512, 128), (512, 64))
    y = fusemm.linear(x.requires_grad_(), w, group_ends=ends(*totals, device=where))
    results = [(y, *torch.autograd.grad(y, (x, w), dy, retain_graph=True)) for _ in range(2)]
    lib = library(f"jax-{where}")
    x, w, dy = (lib.array(t.detach().float().cpu().numpy().astype(BF16)) for t in (x, w, dy))
    y, pullback = jax.vjp(lambda x, w: fusemm.linear(x, w, group_ends=np.array(totals)), x, w)
    plain_y = fusemm.grouped_gemm_jax_sm100(x, jnp.array(totals), jnp.ones(len(totals)), w, 128, jnp.ones(512))[0]
    results += [[torch.tensor(np.float32(t)) for t in (result, *pullback(dy))] for result in (y, plain_y)]
    for y, dx, dw in results:
        assert_slices_equal([*y.split(256), *dx.split(256), *dw], 64, 0, 128, 0, *counts)


def test_a_rank_without_tokens(where):
    x, w, bias = (ones(*shape, device=where, grad=True) for shape in ((0, 64), (4, 128, 64), (4, 128)))
    dirty_the_allocator(where, (4, 128, 64), (4, 128))
    y = fusemm.linear(x, w, bias=bias, group_ends=ends(0, 0, 0, 0, device=where))
    y.sum().backward()
    assert y.shape == (0, 128) and w.grad.shape == w.shape and bias.grad.shape == bias.shape
    assert_slices_equal([w.grad, bias.grad], 0, 0)


@pytest.mark.parametrize("kind", ["torch", "jax"])
@pytest.mark.parametrize("tokens", [0, 6])
def test_a_moe_layer_whose_experts_get_nothing(where, kind, tokens):
    from test_layers import results

    arrays, _ = plain.inputs("moe", tokens=(tokens,), bias=True)
    arrays["expert_ids"][:] = 99
    found = results(library(f"{kind}-{where}"), fusemm.moe, arrays)
    assert (
        all(x.shape == arrays.get(name, arrays["x"]).shape and not x.any() for name, x in found.items())
        and len(found) == 7
    )


def test_weight_gradient_off_the_tile_grid(where):
    x = torch.tensor([1.0] * 8 + [2.0] * 40 + [3.0] * 72, device=where)[:, None].repeat(1, 64).bfloat16()
    assert_slices_equal(wgrad(ones(120, 128, device=where), x, ends(8, 48, 120, device=where)), 8, 80, 216)


def test_scaled_groups_off_the_atom_grid_give_nan_and_not_other_numbers(lib):
    fusion, arguments = cases.wgrad("mxfp8", sizes=(128, 128), spare=0)
    found = lib.run(fusion, arguments | {"offsets_tensor": np.array([96, 256], np.int32)})["wgrad_tensor"].astype(F32)
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


@pytest.mark.parametrize("scaled", [False, True])
def test_no_rare_wrong_tiles(where, scaled):
    x = torch.arange(1, 9, device=where).repeat_interleave(128)[:, None].repeat(1, 768).bfloat16()
    operands, options = (ones(1024, 2048, device=where).T, x, None, None), {}
    if scaled:
        scales = [torch.full((n, 32), 127, dtype=torch.uint8, device=where) for n in (2048, 768)]
        operands, options = (*(t.to(torch.float8_e4m3fn) for t in operands[:2]), *scales), {"sf_vec_size": 32}
    totals, wrong = ends(*range(128, 1025, 128), device=where), 0
    for _ in range(1000 if where == "cuda" else 2):
        wrong += (
            fusemm.grouped_gemm_wgrad_wrapper_sm100(*operands, totals, **options)[0] != totals[:, None, None]
        ).sum()
    assert wrong == 0


@pytest.mark.gpu
def test_captured_graphs_survive_larger_calls_and_new_offsets():
    dy, totals = ones(768, 128, device="cuda"), ends(256, 768, device="cuda")
    inputs, graph = [(dy * value).T.contiguous().T for value in (1, 2)], torch.cuda.CUDAGraph()  # These need scratch.
    wgrad(dy, inputs[0], totals)
    with torch.cuda.graph(graph):
        first, second = (wgrad(dy, x, totals) for x in inputs)
    wgrad(ones(12288, 128, device="cuda"), ones(128, 12288, device="cuda").T, totals * 16)
    totals[0] = 512
    for _ in range(3):
        first.zero_(), second.zero_()
        graph.replay()
        assert_slices_equal([*first, *second], 512, 256, 1024, 512)


@pytest.mark.gpu
def test_a_training_step_replays_from_a_graph():
    lib, graph = library("torch-cuda"), torch.cuda.CUDAGraph()
    old, new = ({name: lib.array(x) for name, x in plain.inputs("moe", seed=seed)[0].items()} for seed in (0, 1))

    def step(tensors):
        leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
        y = fusemm.moe(**leaves)
        return y.detach(), *torch.autograd.grad(y.sum(), [x for x in leaves.values() if x.requires_grad])

    wanted = step(new)
    with torch.cuda.graph(graph):
        found = step(old)
    for name in old:
        old[name].copy_(new[name])
    graph.replay()
    assert all(map(torch.equal, found, wanted))


def test_no_size_is_baked_into_a_cached_kernel(mutable):
    for n, sizes in ((384, (256, 256)), (512, (256, 256)), (384, (256, 256)), (384, (128,) * 4)):
        case = cases.grouped("grouped_gemm_dsrelu", "nvfp4", sizes, n, 128, spare=0, generate_dbias=True)
        oracle.check(*case, mutable.run(*case))


def test_backward_sums_repeat_bit_for_bit(where):
    lib, on_gpu = library(f"torch-{where}"), where == "cuda"
    fusion, arguments = cases.grouped(
        "grouped_gemm_dglu", "bf16", (256,) * 4, 4096, 512, generate_dbias=True, dprob_tensor=None
    )
    values, busy, first = lib.arguments(fusion, arguments)[0], torch.cuda.Stream() if on_gpu else None, None
    for run in range(100 if on_gpu else 2):
        if on_gpu and run % 2:
            with torch.cuda.stream(busy):
                ones(2048, 2048, device=where).matrix_power(4)
        found = fusemm.grouped_gemm_dglu_wrapper_sm100(**values)
        dw = wgrad(found["d_row_tensor"][..., 0], values["a_tensor"][..., 0], values["padded_offsets"])
        results = found["dprob_tensor"], found["dbias_tensor"], dw
        first = first or results
        assert all(map(torch.equal, results, first))


@pytest.mark.gpu
def test_nothing_wraps_at_two_to_the_31():
    x, w = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda"), ones(2, 64, 4096, device="cuda", grad=True)
    x[-128:] = 1
    y = fusemm.linear(x.requires_grad_(), w, group_ends=ends(524288, 524416, device="cuda"))
    dx, dw = torch.autograd.grad(y.sum(), (x, w))
    assert_slices_equal([*y.split(524288), *dw, dx[-256:]], 0, 4096, 0, 128, 64)
    del dx
    ids = (torch.arange(len(x), device="cuda") >= 524288).long()[:, None]
    y = fusemm.moe(
        x.detach(), w, torch.eye(64).expand(2, -1, -1).to(w), ids, torch.ones_like(ids).float(), activation="relu"
    )
    assert_slices_equal([*y.split(524288), *torch.autograd.grad(y.sum(), w)[0]], 0, 4096, 0, 128)


@pytest.mark.parametrize(("n", "k"), [(192, 160), (2880, 2880)])
@pytest.mark.parametrize(("dtype", "scale_dtype", "size"), [(E4M3, E8M0, 32), (FP4, E4M3, 16)])
def test_scale_padding_never_reaches_the_product(lib, n, k, dtype, scale_dtype, size):
    arguments = {"sf_vec_size": size}
    for name, rows in (("a", 256), ("b", n)):
        scales = cases.Maker().scales(rows, k, 1, scale_dtype, size)
        scales[np.isfinite(scales.astype(F32))] = 1
        arguments |= {f"{name}_tensor": np.ones((rows, k, 1), dtype), f"sf{name}_tensor": scales}
    assert (lib.run("gemm_amax", arguments)["c_tensor"] == k).all()


def test_shapes_smaller_than_a_tile_stay_between_their_guards(where):
    room, f32 = torch.full((3, 32, 40, 1), 7.0, device=where), {"dtype": torch.float32, "device": where}
    w = (ones(32, 40, 96, device=where) * torch.arange(1, 33, device=where)[:, None, None]).permute(1, 2, 0)
    fusemm.grouped_gemm_wrapper_sm100(
        ones(32, 96, 1, device=where),
        ends(*range(1, 33), device=where),
        ones(32, **f32),
        w,
        prob_tensor=ones(32, 1, 1, **f32),
        d_dtype=torch.float32,
        d_tensor=room[1],
    )
    assert_slices_equal([room[0], room[2], *room[1]], 7, 7, *range(96, 96 * 33, 96))


@pytest.mark.parametrize("totals", [(-5, 40, 30, 70), (50, 2**31 - 1, 0, 60), (-(2**31), -1, 10**6, 3)])
def test_wrong_offsets_are_clamped(mutable, totals):
    for fusion, arguments in (cases.grouped("grouped_gemm", "bf16", (20,) * 4), cases.wgrad("bf16", (20,) * 4)):
        key = "padded_offsets" if fusion == "grouped_gemm" else "offsets_tensor"
        found = mutable.run(fusion, arguments | {key: np.array(totals, np.int32)})
        if fusion == "grouped_gemm":
            oracle.check(fusion, arguments | {key: np.maximum.accumulate(np.clip(totals, 0, 89))}, found)
        else:
            assert np.isfinite(found["wgrad_tensor"].astype(F32)).all()


def test_a_class_leaves_rows_past_the_last_offset_and_an_unwanted_c_alone(where):
    values, _ = library(f"torch-{where}").arguments(*cases.grouped("grouped_gemm", "bf16"))
    c, d = ones(2, 370, 320, 1, device=where)
    op = fusemm.GroupedGemmSm100(
        values["a_tensor"],
        c,
        d,
        values["padded_offsets"],
        values["alpha_tensor"],
        values["b_tensor"],
        sample_prob=values["prob_tensor"],
    )
    op(c_tensor=c, d_tensor=d, **values)
    assert (c == 1).all() and (d[361:] == 1).all() and (d[360] != 1).any()
    fewer = {
        name: x[:300]
        for name, x in {"a_tensor": values["a_tensor"], "prob_tensor": values["prob_tensor"], "d_tensor": c}.items()
    }
    op(c_tensor=None, **values | fewer)  # The row count may differ from the samples'.
    assert torch.equal(c[:300], d[:300])


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_autocast(where, weight_dtype):
    x, w = (
        ones(6, 128, device=where, dtype=torch.float32, grad=True),
        ones(3, 32, 128, device=where, dtype=weight_dtype, grad=True),
    )
    with torch.autocast(where, torch.bfloat16):
        y = fusemm.torch.grouped_mm(x, w.mT, offs=ends(1, 3, 6, device=where))
    y.backward(torch.ones_like(y))
    assert (y.dtype, x.grad.dtype, w.grad.dtype) == (torch.bfloat16, torch.float32, weight_dtype)
    assert_slices_equal([y, *w.grad], 128, 1, 2, 3)


def behind_slow_work(stream, tensor):
    """A copy that only work ordered on `stream` can see, as it holds NaN for a good while."""
    late = torch.full_like(tensor, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_500_000_000)
        return late.copy_(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("spelling", ["current", "torch", "int", "CUstream"])
def test_launches_and_outputs_follow_the_stream(spelling):
    from cuda.bindings.driver import CUstream

    lib, stream, case = (
        library("torch-cuda"),
        torch.cuda.Stream(),
        cases.grouped("grouped_gemm_glu", "bf16", discrete=True, k=2048),
    )
    values, _targets = lib.arguments(*case)
    fusemm.grouped_gemm_glu_wrapper_sm100(**values)
    values["a_tensor"] = behind_slow_work(stream, values["a_tensor"])
    given = {"current": None, "torch": stream, "int": stream.cuda_stream, "CUstream": CUstream(stream.cuda_stream)}[
        spelling
    ]
    with torch.cuda.stream(None if given else stream):
        found = fusemm.grouped_gemm_glu_wrapper_sm100(**values, current_stream=given)
    assert not stream.query()
    if not given:  # On the current stream this is the caller's duty, as with any of torch's operators.
        values["b_ptrs"].record_stream(stream)
    del values["b_ptrs"]  # Its memory must not be handed out while the launch is still to read it.
    [torch.zeros(5, dtype=torch.int64, device="cuda") for _ in range(64)]
    address = found["d_tensor"].data_ptr()
    owners = [
        s["stream"] for s in torch.cuda.memory_snapshot() if s["address"] <= address < s["address"] + s["total_size"]
    ]
    assert owners == [stream.cuda_stream]
    stream.synchronize()
    oracle.check(*case, lib.results(*case, found, {}))


@pytest.mark.gpu
def test_a_compiled_layer_runs_on_the_callers_stream():
    lib, stream = library("torch-cuda"), torch.cuda.Stream()
    torch.compiler.reset()
    compiled = torch.compile(fusemm.moe, fullgraph=True, dynamic=True)
    for tokens in (33, 257):
        arrays, _ = plain.inputs("moe", tokens=(tokens,), hidden=128, inner=64, experts=4, top_k=2)
        x, w_up, *rest = map(lib.array, arrays.values())

        def step(layer, x, w_up=w_up.requires_grad_(), rest=rest):  # noqa: B008
            y = layer(x, w_up, *rest)
            return y, *torch.autograd.grad(y.sum(), w_up)

        wanted, _ = step(fusemm.moe, x), step(compiled, x)
        late = behind_slow_work(stream, x)
        with torch.cuda.stream(stream):
            assert all(map(torch.equal, step(compiled, late), wanted))


@pytest.mark.gpu
def test_warm_calls_do_not_synchronise():
    lib = library("torch-cuda")
    values, _ = lib.arguments(*cases.grouped("grouped_gemm_glu", "bf16"))
    tensors = {name: lib.array(x).requires_grad_(name != "expert_ids") for name, x in plain.inputs("moe")[0].items()}
    for warm in (False, False, True):  # The first use of each of torch's own kernels waits for the device.
        torch.cuda.synchronize()
        torch.cuda._sleep(3_000_000_000 * warm)
        fusemm.grouped_gemm_glu_wrapper_sm100(**values)
        fusemm.moe(**tensors).sum().backward()
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_reserving_every_cluster_leaves_one(monkeypatch):
    monkeypatch.setenv("CUDNNFE_CLUSTER_OVERLAP_MARGIN", "1000")
    case = cases.grouped("grouped_gemm_dglu", "bf16", sizes=(300, 1000, 7) * 3)
    oracle.check(*case, library("torch-cuda").run(*case))


def test_ragged_dot_expands_nothing(where):
    rows, width, groups = (32768, 1024, 64) if where == "cuda" else (2048, 64, 64)
    lib, traces = library(f"jax-{where}"), []
    lhs, rhs = lib.array(np.ones((rows, width), BF16)), lib.array(np.ones((groups, width, width), BF16))

    @jax.jit
    def step(lhs, rhs, sizes):
        traces.append(sizes)
        return jax.value_and_grad(lambda *x: fusemm.jax.ragged_dot(*x, sizes).astype("float32").mean() * rows, (0, 1))(
            lhs, rhs
        )

    even = np.full(groups, rows // groups, np.int32)
    for sizes in (even, even + np.resize(np.int32([-16, 16]), groups)):
        value, (dlhs, drhs) = step(lhs, rhs, sizes)
        np.testing.assert_allclose(value, rows * width, rtol=1e-3)
        assert (dlhs == 1).all() and (drhs == sizes[:, None, None] / width).all()
    assert len(traces) == 1
    assert step.lower(lhs, rhs, even).compile().memory_analysis().temp_size_in_bytes < 8 * lhs.nbytes


def test_an_output_that_was_not_asked_for_is_not_allocated():
    from fusemm.fusions.grouped_glu import GLU

    program, _ = GLU.program(cases.grouped("grouped_gemm_glu", "bf16")[1])
    assert list(program.allocations) == ["d_tensor"] and {sink.kind for sink in program.steps[0].formula.sinks} == {
        "store"
    }
    assert len(program.steps[0].formula.sinks) == 1


def test_accumulated_outputs_start_afresh_on_every_call(lib):
    fusion, arguments = cases.grouped("grouped_gemm_dsrelu", "nvfp4", generate_dbias=True, dprob_tensor=None)
    for alpha in (4, 1):
        scaled = arguments | {"alpha_tensor": arguments["alpha_tensor"] * alpha}
        oracle.check(fusion, scaled, lib.run(fusion, scaled))
