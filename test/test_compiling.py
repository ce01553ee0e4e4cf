"""Kernels compile without a GPU, from keys that hold no sizes, through a cache that is safe to share."""

import ctypes
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cases
import jax
import numpy as np
import plain
import pytest
from libraries import library
from oracle import BF16
from processes import ROOT, python
from test_layers import build, ours, results

import fusemm
from fusemm.backends.cute import config
from fusemm.backends.cute.lowering import Lowering, Target
from fusemm.engine import operation
from fusemm.engine.operation import Operation
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.fusions.grouped_glu import GLU
from fusemm.runtime import cache, compiler, device

H100 = Target("sm_90a", 132)


def launches_of(action):
    """What the host calls in `action` would launch on a GPU, one for each kernel."""
    found, runner = {}, Operation.runner

    def spy(*arguments):
        result = runner(*arguments)
        found.update({launch.signature: launch for launch in Lowering(result.program.steps, H100).launches})
        return result

    with mock.patch.object(Operation, "runner", spy):
        action()
    return list(found.values())


def check_compiles(launch, folder):
    assert compiler.build_object(launch, H100.arch, f"--keep-ptx --dump-dir {folder}").startswith(b"\x7fELF")
    (path,) = Path(folder).glob("*.ptx")
    text = path.read_text()
    path.unlink()
    assert ".target sm_90a" in text
    if hasattr(launch.kernel, "plan"):
        assert all(word in text for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "multicast", "setmaxnreg"))


FAMILIES = {
    "dense": cases.dense("gemm_swiglu", "fp16", majors="mn"),
    "fp8": cases.dense("gemm_swiglu", "e4m3"),
    "tf32": cases.dense("gemm_swiglu", "fp32"),
    "discrete": cases.grouped("grouped_gemm_glu", "bf16", discrete=True, act_func="geglu", bias=BF16),
    "mx-backward": cases.grouped(
        "grouped_gemm_dglu",
        "mxfp8",
        (256, 256),
        256,
        256,
        d_dtype=cases.E4M3,
        generate_dbias=True,
        norm_const_tensor=cases.NORM,
    ),
    "hadamard": cases.grouped("grouped_gemm_glu_hadamard_quant", "nvfp4", rht_colwise_dtype=cases.FP4, **cases.RHT),
    "amax": cases.dense("gemm_amax", "mxfp4"),
    "wgrad": cases.wgrad("bf16", discrete=True, accumulate_on_output=True),
    "rope": cases.rope("bf16"),
}


@pytest.mark.parametrize("family", [*FAMILIES, "moe-gpt_oss", "linear-float32"])
def test_each_kernel_family_compiles(family, tmp_path):
    if family in FAMILIES:
        launches = launches_of(lambda: library("numpy").run(*FAMILIES[family]))
    else:
        layer, arrays, options = build(family)
        launches = launches_of(lambda: results(library("torch-cpu"), ours(layer, options), arrays))
    assert launches
    for launch in launches:
        check_compiles(launch, tmp_path)


@pytest.mark.parametrize("forced", list(config.CONFIGS), ids=lambda c: f"{c.tile_m}x{c.tile_n}{'p' * c.pingpong}")
def test_each_config_compiles(forced, tmp_path):
    with mock.patch.object(config, "choose", lambda plan_with, *_: plan_with(forced)):
        (launch,) = Lowering(GLU.program(cases.grouped("grouped_gemm_glu", "bf16")[1])[0].steps, H100).launches
    check_compiles(launch, tmp_path)


def test_every_case_has_a_legal_plan():
    def run_all():
        for label in cases.CASES:
            library("numpy").run(*cases.build(label))

    plans = [launch.kernel.plan for launch in launches_of(run_all) if hasattr(launch.kernel, "plan")]
    assert len(plans) > 30 and not any(plan.objection() for plan in plans)


def test_sizes_and_scalars_choose_among_a_few_kernels():
    _, arguments = cases.grouped("grouped_gemm_glu", "bf16", (512,) * 8, 256, 256, spare=0, act_func="geglu")
    kernels = set()
    for rows in range(1, 4097):
        sized = {name: arguments[name][:rows] for name in ("a_tensor", "prob_tensor")} | {"geglu_alpha": rows / 7}
        kernels |= {launch.signature for launch in Lowering(GLU.program(arguments | sized)[0].steps, H100).launches}
    assert len(kernels) == len({signature[0].config for signature in kernels}) <= 5


def test_programs_are_cached_by_shape_and_dtype_and_bounded(monkeypatch):
    monkeypatch.setattr(operation, "MAX_PROGRAMS", 4)
    SWIGLU.clear()
    a, b = np.ones((9, 8, 1), BF16), np.ones((64, 8, 1), BF16)
    assert [fusemm.gemm_swiglu_wrapper_sm100(a, b, alpha)[0][0, 0, 0] for alpha in (1.5, 2.5)] == [12, 20]
    assert len(SWIGLU._runners) == 1
    with ThreadPoolExecutor(8) as pool:
        shapes = list(pool.map(lambda i: fusemm.gemm_swiglu_wrapper_sm100(a[: i % 9], b)[0].shape[0], range(200)))
    assert shapes == [i % 9 for i in range(200)] and len(SWIGLU._runners) == 4


def test_a_margin_always_leaves_one_cluster():
    steps = SWIGLU.program(cases.dense("gemm_swiglu", "bf16", m=4096, n=4096, k=8)[1])[0].steps
    assert [Lowering(steps, H100, idle).launches[0].sizes["blocks"] for idle in (0, 6, 1000)] == [132, 120, 2]


def test_an_unsupported_gpu_is_told_what_is_supported():
    with pytest.raises(RuntimeError, match=r"T4 has compute capability 7.5.*need 9.0"):
        device.Facts("T4", (7, 5), 40).arch  # noqa: B018


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(caplog):
    return sum(message.startswith("compiling") for message in caplog.messages)


def test_eight_threads_compile_once(folder, caplog, monkeypatch):
    monkeypatch.setattr(compiler, "_loaded", {})
    launch, gate = launches_of(lambda: fusemm.quantize(np.ones((8, 32), BF16), "mxfp8"))[0], threading.Barrier(8)
    with caplog.at_level(logging.INFO, "fusemm"), ThreadPoolExecutor(8) as pool:
        functions = list(pool.map(lambda _: (gate.wait(), compiler.function(launch, H100.arch))[1], range(8)))
    assert compilations(caplog) == 1 and len(set(map(id, functions))) == 1


def test_a_damaged_or_unwritable_cache_costs_only_a_rebuild(folder, monkeypatch):
    build_code = mock.Mock(return_value=b"code")
    assert [cache.fetch(key, build_code) for key in "aab"] == [b"code"] * 3 and build_code.call_count == 2
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert [cache.fetch("a", build_code) for _ in range(2)] == [b"code"] * 2 and build_code.call_count == 3
    monkeypatch.setenv("FUSEMM_CACHE_DIR", str(next(folder.iterdir()) / "below a file"))
    assert cache.fetch("a", build_code) == b"code"


ONE_PROCESS = """if True:
    import logging, sys
    sys.path.insert(0, "test")
    import cases, libraries, oracle
    logging.basicConfig()
    logging.getLogger("fusemm").setLevel("INFO")
    case = cases.dense("gemm_swiglu", "bf16", m=int(sys.argv[2]), alpha=float(sys.argv[2]) / 200)
    if sys.argv[1] == "cpu":
        from fusemm.backends.cute.lowering import Lowering, Target
        from fusemm.fusions.dense_swiglu import SWIGLU
        from fusemm.runtime import compiler
        compiler.function(Lowering(SWIGLU.program(case[1])[0].steps, Target("sm_90a", 132)).launches[0], "sm_90a")
    for kind in ("torch", "jax") * (sys.argv[1] == "cuda"):
        oracle.check(*case, libraries.library(f"{kind}-cuda").run(*case))
"""


def test_processes_share_what_one_of_them_compiles(where, folder):
    def count(rows):
        return python("-c", ONE_PROCESS, where, rows, cwd=ROOT).count("fusemm:compiling")

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(count, (200, 208))) == (2 if where == "cuda" else 1)
    assert count(216) == 0


@pytest.fixture
def xla_runtime():
    """Without a GPU, CuTeDSL does not load the library that exporting for XLA links against."""
    from cutlass.jax import find_cute_dsl_runtime_library

    ctypes.CDLL(find_cute_dsl_runtime_library(), ctypes.RTLD_GLOBAL)


def test_jax_lowers_for_a_gpu_once_for_all_shapes(xla_runtime, folder, caplog, monkeypatch):
    from fusemm.jax import launches, programs

    monkeypatch.setattr(launches, "_custom_calls", {})
    monkeypatch.setattr(programs, "_first_gpu", lambda: SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(programs, "lower_for_device", lambda program, *_: Lowering(program.steps, H100))
    with caplog.at_level(logging.INFO, "fusemm"):
        for tokens in (11, 12):
            arrays, _ = plain.inputs("linear", tokens=(tokens,))
            text = jax.jit(fusemm.linear).trace(**arrays).lower(lowering_platforms=("cuda",)).as_text()
            assert len(re.findall("custom_call @CuteDSL", text)) == 1 and "callback" not in text
    assert compilations(caplog) == 1
