"""Kernels are found by keys that hold no sizes, in a cache that is safe to share."""

import logging
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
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

import fusemm
from fusemm.backends.cute import compiler
from fusemm.backends.cute.lowering import Lowering, Target
from fusemm.engine import operation
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.fusions.grouped_glu import GLU
from fusemm.runtime import cache
from fusemm.tools import precompile

H100 = Target("sm_90a", 132)


def launches_of(action):
    return precompile.launches_of(action, H100)


def test_every_case_has_a_legal_plan():
    def run_all():
        for label in cases.CASES:
            library("numpy").run(*cases.build(label))

    k_loops = [launch.kernel.k_loop for launch in launches_of(run_all) if hasattr(launch.kernel, "k_loop")]
    assert len(k_loops) > 30 and not any(k_loop.unsupported_reason() for k_loop in k_loops)


def test_sizes_and_scalars_choose_among_a_few_kernels():
    _, arguments = cases.grouped("grouped_gemm_glu", "bf16", (512,) * 8, 256, 256, spare=0, act_func="geglu")
    kernels = set()
    for rows in range(1, 4097):
        sized = {name: arguments[name][:rows] for name in ("a_tensor", "prob_tensor")} | {"geglu_alpha": rows / 7}
        kernels |= {launch.signature for launch in Lowering(GLU.program(arguments | sized)[0].steps, H100).launches}
    assert len(kernels) == len({signature[0].config for signature in kernels}) <= 8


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


@pytest.mark.parametrize("name", ["backends/cute/more/tiles.py", "pushpull/point.py"])
def test_every_source_file_is_part_of_the_key(name, tmp_path):
    changed = shutil.copytree(ROOT / "python/fusemm", tmp_path / "fusemm") / name
    changed.parent.mkdir(exist_ok=True)

    def digest(source):
        changed.write_text(source)
        return python("-c", "from fusemm.runtime import cache; print(cache.toolchain().hex())", cwd=tmp_path)

    assert digest("ROWS = 64") != digest("ROWS = 128")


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
        from fusemm.backends.cute import compiler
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


def test_jax_lowers_for_a_gpu_once_for_all_shapes(folder, caplog, monkeypatch):
    from fusemm.backends.xla import launches, programs

    monkeypatch.setattr(launches, "_custom_calls", {})
    monkeypatch.setattr(programs, "_first_gpu", lambda: SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(programs, "lower_for_device", lambda program, *_: Lowering(program.steps, H100))
    with caplog.at_level(logging.INFO, "fusemm"):
        for tokens in (11, 12):
            arrays, _ = plain.inputs("linear", tokens=(tokens,))
            text = jax.jit(fusemm.linear).trace(**arrays).lower(lowering_platforms=("cuda",)).as_text()
            assert len(re.findall("custom_call @CuteDSL", text)) == 1 and "callback" not in text
    assert compilations(caplog) == 1


def test_jax_fences_the_launches_that_write_in_place(monkeypatch):
    from fusemm.backends.xla import programs

    monkeypatch.setattr(programs, "_first_gpu", lambda: SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(programs, "lower_for_device", lambda program, *_: Lowering(program.steps, H100))
    x, w, ends = np.ones((3, 13, 64), BF16), np.ones((2, 64, 64), BF16), np.array([[4, 9]] * 3, np.int32)
    layer = jax.vmap(lambda x, ends: fusemm.linear(x, w, group_ends=ends))
    text = jax.jit(layer).trace(x, ends).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(
        r"optimization_barrier.*\n.*custom_call @CuteDSL.*output_operand_aliases = \[#.*\n.*optimization_barrier", text
    )
