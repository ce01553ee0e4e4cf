"""The ends of each range: values, strides, numbers of experts, shared memory, and what a GPU or its host can run."""

import re
import subprocess
from functools import partial

import cases
import numpy as np
import pytest
import torch
from libraries import library
from oracle import BF16, F32
from test_architectures import B200, gemm_of

import fusemm
from fusemm import formula
from fusemm.backends.cute import compiler, tuned
from fusemm.backends.cute.isa import compat
from fusemm.backends.cute.lowering import Lowering
from fusemm.backends.host import evaluator
from fusemm.engine.operation import recording
from fusemm.program.steps import Program
from fusemm.runtime import cache, device
from fusemm.runtime.targets import PORTABLE, Target
from fusemm.tools.precompile import launches_of

H100, L4 = Target("sm_90a", 132), Target("sm_89", 58, PORTABLE)
EXTREMES = [3.4e38, -3.4e38, float("inf"), -float("inf")]


def steps_of(action):
    with recording() as programs:
        action()
    return [step for program in programs for step in program.steps]


def test_float32_extremes_give_no_nan(where):
    x = torch.zeros(4, 64, device=where)
    x[:, 0] = torch.tensor(EXTREMES)
    w = torch.tensor([0.25, 0.3, -0.7, 1e-3], device=where)[:, None].repeat(4, 64)
    for a, b in ((x, w), (w, x)):
        torch.testing.assert_close(fusemm.linear(a, b), (a.double() @ b.double().T).float(), rtol=1e-3, atol=0)


def test_the_planes_of_a_float32_extreme_add_up_and_the_high_one_is_finite():
    from fusemm.backends.cute.operands.copies import OperandPlan

    x = np.array([[*EXTREMES, 0.3, -1000.3, 0, 1e-30]], F32)
    (step,) = steps_of(lambda: fusemm.linear(x, x))
    supply, planes = OperandPlan(step.a, "bfloat16", copied=True), {"high": np.zeros(8, BF16), "low": np.zeros(8, BF16)}
    names = iter(planes)
    copy = supply.copy_into(supply.new_planes(True, lambda dtype, count: next(names)), step.problem)
    evaluator.run(Program([copy]), {name: array.ctypes.data for name, array in (planes | {"x": x}).items()}, {})
    assert np.isfinite(planes["high"].astype(F32)).all()
    np.testing.assert_allclose(planes["high"].astype(float) + planes["low"].astype(float), x[0], rtol=2**-16)


@pytest.mark.gpu
def test_rows_may_lie_2_gib_apart():
    rows, up, down = (torch.randn(shape, device="cuda").bfloat16() / 4 for shape in ((2, 64), (1, 64, 64), (1, 64, 64)))
    x = rows.new_zeros(3 * 2**30)[2**30 :].as_strided((2, 64), (2**30, 1)).copy_(rows)  # A wrapped read finds zeros.
    choices = torch.zeros(2, 1, dtype=torch.int32, device="cuda"), rows.new_ones(2, 1)
    for layer in (lambda x: fusemm.moe(x, up, down, *choices, activation="relu"), partial(fusemm.linear, w=up[0])):
        assert torch.equal(layer(x), layer(rows)) and layer(x).any()


@pytest.mark.parametrize("experts", [300, pytest.param(5000, marks=pytest.mark.gpu)])
def test_very_many_experts_get_their_own_tokens(where, experts):
    """Expert e multiplies by e + 1. A third of the choices crowd on three experts, and some name none."""
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(-2, experts + 2, (700, 3), generator=random)
    ids[:, 1] %= 3
    x, weights = torch.rand(700, 8, generator=random), torch.rand(700, 3, generator=random)
    up = torch.eye(8).repeat(experts, 1, 1)
    down = up * torch.arange(1, experts + 1)[:, None, None]
    y = fusemm.moe(*(array.to(where) for array in (x, up, down, ids, weights)), activation="relu")
    factors = torch.where((ids >= 0) & (ids < experts), ids + 1, 0)
    torch.testing.assert_close(y.cpu(), x * (factors * weights).sum(1, keepdim=True), rtol=1e-4, atol=0)


@fusemm.epilogue
def six_tiles(
    acc, p: formula.Tile, q: formula.Tile, r: formula.Tile, s: formula.Tile, t: formula.Tile, u: formula.Tile
):
    return acc + p + 2 * q + 3 * r + 4 * s + 5 * t + 6 * u


def call_six_tiles(device="cpu"):
    a, b = (torch.ones(rows, 32, dtype=torch.bfloat16, device=device) for rows in (8, 64))
    return six_tiles(a, b, **{name: torch.ones(8, 64, device=device) for name in "pqrstu"})["d"]


def test_a_formula_may_read_more_tiles_than_shared_memory_holds(where):
    assert (call_six_tiles(where) == 32 + 21).all()


@pytest.mark.parametrize("target", [L4, H100, B200], ids=lambda target: target.arch)
def test_wide_epilogues_fit_the_chips_memory(target):
    x, w = torch.ones(8, 32, requires_grad=True), torch.ones(64, 32)
    launches = launches_of(
        lambda: (call_six_tiles(), fusemm.linear(x, w, activation="swiglu").sum().backward()), target
    )
    kernels = [getattr(launch.kernel, "kernel", launch.kernel) for launch in launches]
    used = [kernel.shared_bytes for kernel in kernels]
    assert len(used) > 3 and max(used) <= target.shared_bytes


def large_product(**options):
    return steps_of(partial(library("numpy").run, *cases.dense("gemm_swiglu", "bf16", m=2048, n=2048, k=8, **options)))


def test_no_more_clusters_are_launched_than_fit_at_once():
    def launched(steps, target, *capacity):
        (launch,) = Lowering(steps, target._replace(cluster_capacity=capacity)).launches
        return launch.kernel.footprint.blocks, launch.sizes["blocks"]

    usual, large = large_product(), large_product(cluster_shape_mn=(4, 4))
    assert launched(usual, H100, (2, 30)) == (2, 60)
    assert launched(usual, H100._replace(sm_count=7), (2, 0)) == (1, 7)
    assert launched(large, B200, (8, 15), (16, 7)) == (16, 112)
    assert launched(large, B200, (8, 15), (16, 0)) == (8, 120)


@pytest.mark.gpu
def test_the_driver_says_how_many_clusters_fit():
    target = compiler.target_of(0)
    assert bool(target.cluster_capacity) == (target.mainloop != PORTABLE)
    assert all(target.sm_count // 2 < size * count <= target.sm_count for size, count in target.cluster_capacity[:1])


def test_no_kernel_starts_early_on_reserved_sms():
    steps = large_product()
    lowerings = Lowering(steps, H100), Lowering(steps, H100._replace(reserves_sms=True)), Lowering(steps, H100, 1)
    assert [lowering.launches[0].args.order.admits_next for lowering in lowerings] == [1, 0, 0]


@pytest.mark.parametrize("weights", ["pointers", "gradient"])
def test_blackwell_declares_no_vast_extent_over_a_small_array(weights):
    def kernel(size):
        case = cases.wgrad("bf16", (256, 256), size, size)
        if weights == "pointers":
            case = cases.grouped("grouped_gemm_glu", "bf16", (8, 8), size, size, discrete=True)
        (gemm,) = filter(None, map(gemm_of, launches_of(partial(library("numpy").run, *case), B200)))
        return gemm

    assert [type(kernel(size)).__name__ for size in (64, 256)] == ["PortableGemm", "BlackwellGemm"]
    assert (kernel(256).passes[0][0].ragged is None) == (weights == "pointers")


def test_a_tuning_is_for_one_block_size():
    def key(block):
        a, scales = np.zeros((128, 128, 1), np.uint8), np.full((1, 1, 64 // block, 32, 4, 4), 127, np.uint8)
        steps = steps_of(partial(fusemm.gemm_amax_wrapper_sm100, a, a, scales, scales, sf_vec_size=block))
        return tuned.key(device.Facts("H100", (9, 0), 132), steps[-1])

    assert key(16) != key(32)


def test_cached_host_code_suits_every_machine_that_finds_it(tmp_path, monkeypatch):
    x, w, ends = np.ones((8, 64), BF16), np.ones((2, 64, 64), BF16), np.array([3, 8], np.int32)
    launch = launches_of(partial(fusemm.linear, x, w, group_ends=ends), H100)[-1]
    if compat.export_for_any_processor():
        (tmp_path / "kernel.o").write_bytes(compiler.cached_object(launch, H100.arch))
        listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)
        assert "ret" in listing and not re.findall(r"\t(v\w+) .*%[xyz]mm", listing)
    monkeypatch.setattr(compat, "export_for_any_processor", dict)
    monkeypatch.setattr(cache, "fetch", lambda description, build: description)
    assert cache.processor() in compiler.cached_object(launch, H100.arch)
