"""Kernels compile in parallel and ahead of their use, and `warm_up` leaves none for later."""

import logging
import os
import pickle
import time
from functools import partial

import jax
import numpy as np
import pytest
import torch
from oracle import BF16
from processes import python

import fusemm
from fusemm import warm_up
from fusemm.backends.cute import compiler
from fusemm.backends.cute.lowering import Lowering
from fusemm.backends.xla import launches, programs
from fusemm.engine import operation
from fusemm.engine.runners import DeviceRunner
from fusemm.runtime import cache, compiling
from fusemm.runtime.targets import Target
from fusemm.runtime.worker import Job
from fusemm.tensor_adapter.torch_adapter import TorchAdapter
from fusemm.tools.examples import EXAMPLES, on_host
from fusemm.tools.precompile import launches_of

H100 = Target("sm_90a", 132)
PATIENCE = 120  # Seconds.


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setattr(launches, "_custom_calls", {})


# No guard for `__main__`, in a thread of a daemonic process, as a server may have it. Each build waits for all the
# others to begin, so one after another they would never end.
SCRIPT = """if True:
    import multiprocessing, os, sys, threading
    from functools import partial
    print("started")
    multiprocessing.current_process().daemon = True
    sys.path.insert(0, sys.argv[1])
    import builds
    from fusemm.runtime.compiling import Job, fetch_all
    def job(name, build=builds.meet):
        return Job(name, partial(build, name), seconds=9)
    def work():
        jobs = [job("a"), job("b"), job("crash", builds.crash_elsewhere), job("c")]
        found = fetch_all(jobs, "sm_90a", later=lambda: [job("later")])
        found += fetch_all([job("later", builds.fail)], "sm_90a")
        print("processes", len(set(found)), found[2] == str(os.getpid()).encode())
    os.environ["CALLER"] = str(os.getpid())
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""
BUILDS = f"""
import os, pathlib, time
def meet(name):
    folder = pathlib.Path(__file__).parent
    (folder / f"{{name}}.begun").touch()
    deadline = time.monotonic() + {PATIENCE}
    while len([*folder.glob("*.begun")]) < 4 and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.2)
    return str(os.getpid()).encode()
def crash_elsewhere(name):
    return str(os.getpid()).encode() if os.environ["CALLER"] == str(os.getpid()) else os._exit(3)
def fail(name):
    raise RuntimeError("it was to be built already")
"""


def test_a_script_builds_at_once_and_ahead_and_makes_up_for_a_crash(tmp_path):
    (tmp_path / "builds.py").write_text(BUILDS)
    (tmp_path / "script.py").write_text(SCRIPT)
    output = python(tmp_path / "script.py", tmp_path, FUSEMM_COMPILE_JOBS="6")
    assert output.count("started") == 1 and "processes 4 True" in output


def test_a_worker_compiles_real_kernels_for_torch_and_for_jax(monkeypatch):
    (launch,) = launches_of(partial(fusemm.route, np.ones((3, 8), BF16), 2), H100)
    wiring = launches.wiring_of(launch, {"logits"})
    jobs = [compiler.job(launch, "sm_90a"), launches.job(launch, wiring, "sm_90a")]
    monkeypatch.delenv("CUTE_DSL_ARCH", raising=False)
    entries = {cache.entry(job.description): job for job in jobs}
    assert compiling.worker.start(entries, "sm_90a", 2).wait(PATIENCE) == 0
    code, custom_call = map(cache.read, entries)
    assert callable(compiler._load(code)) and b"CuteDSL" in custom_call


def test_every_kernel_keeps_its_key_on_the_way_to_a_worker():
    for label in ("moe", "moe:int4", "mlp:fp8_block", "grouped_gemm_dswiglu:mxfp8", "gemm_proj_rope_mxfp8"):
        for launch in launches_of(partial(EXAMPLES[f"{label}@tiny"], on_host), H100):
            sent = pickle.loads(pickle.dumps(compiler.job(launch, H100.arch)))
            assert repr(sent.build.args[0].signature) == repr(launch.signature)


def test_a_long_wait_is_explained_once_and_a_short_one_never(monkeypatch, caplog):
    def until_explained():
        deadline = time.monotonic() + PATIENCE
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
        return b"code"

    monkeypatch.setattr(compiling, "_last_notice", -np.inf)
    monkeypatch.setattr(compiling, "_SILENT_SECONDS", PATIENCE)
    with caplog.at_level(logging.WARNING, "fusemm.compiling"):
        assert compiling.fetch_all([Job("quick", bytes, 0)], "sm_90a") == [b""] and not caplog.messages
        monkeypatch.setattr(compiling, "_SILENT_SECONDS", 0)
        compiling.fetch_all([Job("slow", until_explained, 0), Job("other", bytes, 0)], "sm_90a")
        compiling.fetch_all([Job("again", lambda: time.sleep(0.1) or b"", 0)], "sm_90a")
    assert caplog.messages == [f"fusemm is compiling 2 GPU kernels. Later runs load them from {cache.directory()}"]


def test_without_workers_the_caller_builds_each_kernel_once(monkeypatch):
    built = []
    jobs = [Job(name, lambda name=name: built.append(name) or name.encode(), 9) for name in "ab"]
    monkeypatch.setattr(compiling.worker, "start", None)
    monkeypatch.setenv(compiling.SETTING, "1")
    assert compiling.fetch_all([*jobs, *jobs], "sm_90a") == [b"a", b"b"] * 2 and built == ["a", "b"]
    monkeypatch.setenv(compiling.SETTING, "4")
    monkeypatch.setenv("FUSEMM_CACHE_DIR", os.devnull)  # A worker could hand nothing back.
    assert compiling.fetch_all(jobs, "sm_90a") == [b"a", b"b"] and built == ["a", "b"] * 2
    monkeypatch.setenv(compiling.SETTING, "many")
    with pytest.raises(ValueError, match="FUSEMM_COMPILE_JOBS must be a positive integer"):
        compiling.fetch_all(jobs, "sm_90a")


def test_the_longest_kernel_begins_first_and_a_later_one_cannot_fail_the_call(monkeypatch):
    begun = []

    def later_build():
        begun.append("later")
        raise RuntimeError("it does not compile")

    monkeypatch.setenv(compiling.SETTING, "4")
    own = Job("own", lambda: begun.append("own") or b"code", 0.1)
    assert compiling.fetch_all([own], "sm_90a", lambda: [Job("later", later_build, 9)]) == [b"code"]
    assert begun == ["later", "own"]
    with pytest.raises(RuntimeError, match="does not compile"):
        compiling.fetch_all([Job("later", later_build, 9)], "sm_90a")


def test_no_fault_in_foreseeing_or_in_pickling_fails_the_call(monkeypatch):
    monkeypatch.setenv(compiling.SETTING, "4")
    jobs = [Job(name, lambda name=name: name.encode(), 9) for name in "ab"]
    assert compiling.fetch_all(jobs, "sm_90a", later=lambda: {}["missing"]) == [b"a", b"b"]


class Compiles:
    """Stands in for the compiler, and notes what it is asked for."""

    def __init__(self):
        self.now = []
        self.later = set()

    def fetch_all(self, jobs, arch, later=tuple):
        self.now += [job.description for job in jobs]
        self.later |= {job.description for job in later()}
        return [b'["kernel", {}]'] * len(jobs)


@pytest.fixture
def compiles(monkeypatch):
    """Host arrays then take a GPU's path, with kernels that do nothing."""

    def on_gpu(program, adapter, device, following):
        return DeviceRunner(program, adapter, device, 0, following)

    def lower(program, *_):
        return Lowering(program.steps, H100)

    found = Compiles()
    monkeypatch.setattr(TorchAdapter, "ready_stream", lambda self, device: lambda: 0)
    direct = operation._direct_runner
    monkeypatch.setattr(operation, "_direct_runner", lambda *args: (direct if args[1].functional else on_gpu)(*args))
    monkeypatch.setattr(programs, "_first_gpu", lambda: type("Gpu", (), {"local_hardware_id": 0}))
    monkeypatch.setattr(compiler, "target_of", lambda *_: H100)
    monkeypatch.setattr(compiler, "_load", lambda code: lambda *passed: None)
    for module in (compiler, launches):
        monkeypatch.setattr(module, "fetch_all", found.fetch_all)
    for module in (compiler, programs):
        monkeypatch.setattr(module, "lower_for_device", lower)
    operation.forget_programs()
    yield found
    operation.forget_programs()


def block(empty, tokens):
    """No element is ever touched."""
    return empty(tokens, 1024), empty(tokens, 8), empty(8, 1024, 1024), empty(8, 1024, 512)


def routed_moe(x, logits, w_up, w_down):
    weights, ids = fusemm.route(logits, 2)
    return fusemm.moe(x, w_up, w_down, ids, weights)


def tensors(tokens):
    return block(lambda *shape: torch.empty(shape, dtype=torch.bfloat16), tokens)


def lowered(function, tokens):
    shapes = block(lambda *shape: jax.ShapeDtypeStruct(shape, BF16), tokens)
    return jax.jit(lambda *arrays: function(*arrays)).trace(*shapes).lower(lowering_platforms=("cuda",))


def products(descriptions):
    return {description for description in descriptions if "Gemm" in description}


@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (3,)])
def test_a_forward_pass_begins_just_the_products_of_its_backward_pass(compiles, trained):
    inputs = tensors(512)
    y = routed_moe(*(x.requires_grad_(place in trained) for place, x in enumerate(inputs)))
    foreseen = products(compiles.later) - set(compiles.now)
    compiles.now.clear()
    y.backward(torch.empty_like(y))
    assert foreseen and foreseen == products(compiles.now)


def test_jax_begins_its_backward_pass_too(compiles):
    lowered(routed_moe, 512)
    assert compiles.now and not compiles.later
    compiles.now.clear()
    lowered(jax.grad(lambda *arrays: routed_moe(*arrays).sum(), (0, 1, 2, 3)), 512)
    assert len(products(compiles.now) - compiles.later) == 1  # The forward pass's first, which now saves.
    assert len(products(compiles.later)) == 4


def test_jax_begins_no_product_for_a_frozen_weight(compiles):
    lowered(jax.grad(lambda *arrays: routed_moe(*arrays).sum()), 512)
    assert products(compiles.later) and products(compiles.later) < set(compiles.now)
    assert not any("ragged_depth" in description for description in compiles.now)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_after_warming_up_no_batch_size_compiles(compiles, framework, monkeypatch):
    def serve(tokens):
        return routed_moe(*tensors(tokens)) if framework == "torch" else lowered(routed_moe, tokens)

    monkeypatch.setattr("fusemm.tools.warming._EVERY_COUNT", 20)
    serve(1)
    for_one_size = len(compiles.now)
    assert warm_up(partial(serve, 3), max_tokens=3000) == len(compiles.now) > for_one_size
    compiles.now.clear()
    for tokens in (1, 2, 17, 65, 300, 1111, 3000):
        serve(tokens)
    assert not compiles.now


def test_warming_up_names_a_wrong_argument():
    x = np.ones((2, 8), "float32")
    assert warm_up(lambda: fusemm.linear(x, x), 8) == 0
    for limit in (0, 2.5, True, 2**30):
        with pytest.raises(ValueError, match="max_tokens must be"):
            warm_up(lambda: fusemm.linear(x, x), limit)
    with pytest.raises(ValueError, match="function made no call"):
        warm_up(lambda: x @ x.T, 8)
    with pytest.raises(TypeError, match="function must be callable"):
        warm_up(x, 8)


@pytest.mark.gpu
def test_a_warmed_layer_replays_in_cuda_graphs_without_compiling():
    def inputs(tokens):
        shapes = [(tokens, 128), (tokens, 8), (8, 128, 128), (8, 128, 64)]
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]

    warm_up(lambda: routed_moe(*inputs(2)), max_tokens=64)
    entries = set(cache.directory().iterdir())
    for tokens in (1, 9, 64):
        given = inputs(tokens)
        routed_moe(*given)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = routed_moe(*given)
        given[1].normal_()
        graph.replay()
        assert torch.equal(y, routed_moe(*given))
    assert set(cache.directory().iterdir()) == entries
