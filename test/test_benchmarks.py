"""The benchmarks' bookkeeping, and their own calls at tiny sizes. Their timings need a GPU, and are no test."""

import copy
import json
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

import fusemm
from benchmarks import __main__ as command
from benchmarks import (
    data,
    decode_suites,
    first_step,
    fp8_suites,
    host_calls,
    limits,
    loss_curves,
    measuring,
    memory,
    overhead_suites,
    peers,
    publish,
    report,
    timing,
    whole_models,
)
from benchmarks.contest import OURS, Contest, Entrant, alone, deferred
from benchmarks.model_suite import qwen3_config
from benchmarks.suites import SUITES
from fusemm.engine.operation import recording
from fusemm.runtime.targets import Target
from fusemm.tools import tuning

RECORDED = json.loads(publish.RECORDED.read_text())


def test_the_page_shows_the_recorded_results():
    assert set(RECORDED) <= set(SUITES)
    assert publish.PAGE.read_text() == publish.page(RECORDED), "run `make docs`"


def test_recorded_rows_are_of_todays_workloads_and_give_their_means():
    for name, tables in RECORDED.items():
        for table in tables:
            names = {w.name for w in SUITES[name].workloads(table.get("seed"))}
            names |= {name.removeprefix("qwen3-30b-a3b-") for name in names}
            assert {row["workload"] for row in table["rows"]} <= names
            means = report.means(table["rows"])
            assert {name: means[name] for name in table["means"]} == pytest.approx(table["means"], abs=0.01)


def test_a_new_run_replaces_only_its_own_suite_and_card():
    first, *others = RECORDED["decode"]
    new = first | {"commit": "1234567", "rows": first["rows"][:1]}
    assert publish.merged(RECORDED, {"decode": [new]}) == RECORDED | {"decode": [new, *others]}
    elsewhere = new | {"gpu": "NVIDIA B200"}
    assert publish.merged(RECORDED, {"decode": [elsewhere]})["decode"] == [elsewhere, first, *others]
    (listed,) = [table for table in RECORDED["wgrad"] if "seed" not in table]
    drawn = listed | {"seed": 3}
    with_drawn = publish.merged(RECORDED, {"wgrad": [drawn]})
    assert with_drawn["wgrad"] == [drawn, listed]
    assert report.charted(with_drawn) == report.charted(RECORDED)
    with pytest.raises(ValueError, match="--commit"):
        publish.merged(RECORDED, {"decode": [new | {"commit": None}]})


class Tiny(data.Workload):
    """A workload on the CPU would leave its tensors unwritten."""

    def normal(self, *shape, scale=1.0):
        return super().normal(*shape).normal_(0, scale, generator=self._generator)


def tiny(w, **sizes):
    top_k = min(w.top_k, 2)
    smaller = {"rows": 5 * top_k, "top_k": top_k, "experts": min(w.experts, 3), "hidden": 128, "intermediate": 128}
    return Tiny(**asdict(w) | smaller | {"device": "cpu"} | sizes)


@pytest.fixture
def measure(monkeypatch):
    """Checks a contest as a run does, with no optional peer. Each entrant takes 1 ms, or what `ms` says."""
    monkeypatch.setattr(timing, "graphed", lambda run: run)
    monkeypatch.setattr(
        limits, "measure", lambda: limits.Limits(tflops=1e6, terabytes=2**15 / 1e9)
    )  # 32 KiB a millisecond.
    monkeypatch.setattr(peers, "find_spec", lambda module: None)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(memory.torch.cuda, name, lambda: 0)

    def measure(w, contest, ms=()):
        monkeypatch.setattr(timing, "interleave", lambda runs, **_: {name: dict(ms).get(name, 1.0) for name in runs})
        return measuring.measure(w, contest)

    return measure


def last_workload(suite, **sizes):
    return tiny(SUITES[suite].workloads()[-1], **sizes)


@pytest.mark.parametrize(
    "suite",
    [
        "forward",
        "dglu",
        "wgrad",
        "grouped-gemm",
        "lora",
        "decode",
        "route",
        "fp8-gemm",
        "moe-fp8",
        "fp8-step",
        "scaled",
    ],
)
def test_our_entrants_pass_their_checks(suite, measure):
    by_kind = {(bool(w.experts), w.projection): w for seed in (0, None) for w in SUITES[suite].workloads(seed)}
    for w in map(tiny, by_kind.values()):
        row = measure(w, SUITES[suite].set_up(w))
        assert "failed" not in row
        assert f"| {w.name} | 1 |" in report.markdown({"rows": [row], "means": {}})


def test_the_better_setting_meets_the_fastest_peer_of_its_width(measure):

    w = last_workload("moe-decode")

    def peer(format):
        weights = [data.stored(weight, format) for weight in (w.w_up, w.w_down)]
        return format, lambda: fusemm.moe(w.x[: w.tokens], *weights, *w.routing)

    rivals = {"slow": peer("mxfp4"), "fast": peer("int4"), "wide": peer("bf16"), "wrong": ("mxfp4", peer("bf16")[1])}
    ms = {"slow": 4, "fast": 3, "wide": 2, "wrong": 0.1, "mxfp4, batch_invariant=False": 0.5, "nvfp4": 0.25}
    row = measure(w, decode_suites._moe(w, rivals), ms)
    leads = {name.split(": ")[1]: value for name, value in row["notes"].items() if "fastest peer" in name}
    assert leads == {"bf16": 2, "mxfp4": 6, "nvfp4": 12, "int4": 3}
    text = report.markdown({"rows": [row], "means": report.means([row])})
    assert "| **geometric mean** | **2.00** | **6.00** | **12.00** | **3.00** |" in text
    assert text.endswith(f"Failed on {w.name}: wrong.")


def test_dense_decoding_is_held_to_the_time_of_reading_its_weight(measure):
    w = last_workload("decode")
    notes = measure(w, SUITES["decode"].set_up(w), {"bf16": 8, "bf16, batch_invariant=False": 2, "cuBLAS": 3})["notes"]
    assert notes["share of bound: bf16"] == pytest.approx(0.5)
    assert notes["time over 1.15 reads plus 5 us: bf16"] == pytest.approx(2 / 1.155)
    assert notes["speed over cuBLAS: bf16"] == 1.5


def test_a_rival_that_fails_costs_only_its_own_column(measure):
    right = Entrant(lambda: torch.ones(4), alone)
    wrong = Entrant(lambda: torch.full((4,), torch.nan), alone)
    broken = Entrant(deferred(lambda: 1 / 0), alone)
    w = last_workload("forward")
    row = measure(w, Contest(0, {OURS: right, "wrong": wrong, "broken": broken, "right": right}), {"right": 2})
    assert (row["ratios"], row["failed"]) == ({"right": 2}, ["wrong", "broken"])
    with pytest.raises(AssertionError, match=r"result 0 of fusemm is off by 0\.5"):
        measure(w, Contest(0, {OURS: right._replace(expected=lambda: [torch.full((4,), 2.0)])}))


@pytest.mark.parametrize("w", SUITES["fp8-gemm"].workloads()[5:7], ids=lambda w: w.name)
def test_the_timed_fp8_gemm_is_the_kernel_of_the_layer(w):
    w = tiny(w, rows=301, hidden=256, intermediate=256)
    x, weight = w.operands
    timed = fp8_suites.gemm(w).entrants[OURS].run
    weight = fusemm.quantize(weight, "fp8_block")
    with recording() as programs:
        timed()
        fusemm.linear(x, weight, group_ends=w.ends if w.experts else None, precision="fp8")
    ours, layers = (tuning.lower(p.steps[-1], Target("sm_90a", 132)).launches for p in programs)
    assert [launch.kernel for launch in ours] == [launch.kernel for launch in layers]


def _as_deepgemm_documents_it(a, b, out, owners=None):
    (values, scales), (weights, weight_scales) = a, b
    assert scales.stride() == (1, len(scales)) and len(scales) % (4 if owners is None else 128) == 0
    tokens = values.float() * scales.repeat_interleave(128, 1)
    weights = weights.float() * torch.kron(weight_scales, torch.ones(128, 128))[..., : out.shape[1], :]
    for start in range(0, len(out), 128):  # A tile's first row names its expert.
        weight = weights if owners is None else weights[owners[start]]
        out[start : start + 128] = tokens[start : start + 128] @ weight.T


@pytest.mark.parametrize("w", SUITES["fp8-gemm"].workloads()[5:7], ids=lambda w: w.name)
def test_deepgemm_gets_the_same_operands_padded(w, measure, monkeypatch):
    calls = dict.fromkeys(["fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous"], _as_deepgemm_documents_it)
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(set_pdl=bool, **calls))
    monkeypatch.setattr(peers, "find_spec", lambda module: module)
    w = tiny(w, rows=401, hidden=192, intermediate=160)
    row = measure(w, fp8_suites.gemm(w))
    assert row["peers"] == ["DeepGEMM"]
    for name in (OURS, "DeepGEMM"):
        assert row["notes"][f"error in thousandths: {name}"] == pytest.approx(1.66, abs=0.03)


def test_a_seed_draws_ten_uneven_shapes_that_every_suite_shares():
    drawn = SUITES["forward"].workloads(5)
    assert len({w.name for w in drawn}) == 10
    assert drawn == SUITES["wgrad"].workloads(5) != SUITES["wgrad"].workloads(6)
    for seed in range(40):
        for w in SUITES["forward"].workloads(seed):
            assert w.tokens % 2 and w.top_k <= max(w.experts, 1)
            assert 6 * max(w.experts, 1) * w.hidden * w.intermediate < 2**32


def test_the_command_selects_workloads_and_names_absent_peers(measure, monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
        return command.main()

    assert run("route", "fp8-gemm", "--only", "oss-20b-8-", "olmoe", "--skip", "olmoe-up", "--list") == 0
    assert capsys.readouterr().out == "route: gpt-oss-20b-8-token-decode\nfp8-gemm: olmoe-down\n"
    for arguments, message in (("route --only olmoe", "matches no workload"), ("host --seed 1", "draws no shapes")):
        with pytest.raises(SystemExit):
            run(*arguments.split())
        assert message in capsys.readouterr().err

    w = last_workload("fp8-gemm")
    monkeypatch.setattr(measuring, "run_suite", lambda *_: ([measure(w, fp8_suites.gemm(w))], 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    assert run("fp8-gemm", "--seed", "4", "--out", str(tmp_path)) == 0
    text = " ".join((tmp_path / "tables.md").read_text().split())
    assert "Shapes drawn with `--seed 4`. Not installed: DeepGEMM." in text


def test_a_replayed_step_generates_what_the_plain_model_does(measure, monkeypatch):
    monkeypatch.setattr(whole_models, "NEW_TOKENS", 5)
    w = last_workload("generate", rows=2, layers=2, vocabulary=64)
    assert "failed" not in measure(w, whole_models.generate(w))
    model = whole_models.made_up_model(qwen3_config(w, w.layers), w).float()
    prompt = torch.arange(whole_models.PROMPT_TOKENS)[None]
    wanted = copy.deepcopy(model).generate(prompt, max_new_tokens=5, do_sample=False)
    run = whole_models.generator(model, prompt)
    assert run().tolist() == run().tolist() == wanted.tolist()


def test_fine_tuning_sends_adapters_and_quantised_experts_through_our_layer(measure):
    w = last_workload("finetune", layers=2, vocabulary=64)
    contest = whole_models.finetune(w)
    with recording() as programs:
        assert measure(w, contest, {OURS: 10})["notes"]["tokens a second"] == 500
    assert any({"w_up_scales", "lora_up.A", "lora_down.B"} <= set(program.given) for program in programs)


def test_a_first_step_is_timed_in_a_new_process_with_its_own_cache(measure, monkeypatch, capsys):
    folders = []

    def in_this_process(command, env, cwd):
        folders.append(env["FUSEMM_CACHE_DIR"])
        monkeypatch.setattr(sys, "argv", command[2:])
        monkeypatch.setattr(first_step, "Workload", Tiny)
        first_step.main()
        return capsys.readouterr().out

    monkeypatch.setattr(overhead_suites.subprocess, "check_output", in_this_process)
    w = last_workload("cold-start")
    assert 0 < measure(w, overhead_suites.cold_start(w))["notes"]["seconds: empty cache"] < 100
    assert folders == [folders[0]] * 2


def test_both_precisions_learn_a_text_alike(tmp_path):
    (tmp_path / "text").write_text("to be or not to be " * 20)
    sizes = "--device cpu --steps 12 --batch 2 --context 16 --width 64 --layers 1"
    loss_curves.main([*sizes.split(), "--text", str(tmp_path / "text"), "--out", str(tmp_path)])
    plain, narrow = json.loads((tmp_path / "loss_curves.json").read_text())["curves"].values()
    assert plain[-1] < plain[0] - 1
    assert narrow != plain and narrow == pytest.approx(plain, rel=0.02)
    assert (tmp_path / "loss_curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_host_and_routing_calls_run(measure):
    for w in data.load("host"):
        result = host_calls.call_of(tiny(w))()
        assert (result[0] if "wrapper" in w.name else result).isfinite().all()
    w = last_workload("routing", experts=70)
    notes = measure(w, overhead_suites.routing(w), {OURS: 30, "chosen": 20})["notes"]
    assert notes == {"time over that with 64 experts": 1.5}


def test_a_baseline_is_timed_with_its_own_package(tmp_path, monkeypatch):
    (tmp_path / "python/fusemm").mkdir(parents=True)
    (tmp_path / "python/fusemm/__init__.py").write_text("MS = 3.0")
    child = f"""if True:
        import sys, fusemm
        print("noise\\n{host_calls.ANSWER}" + fusemm.__file__, flush=True)
        for line in sys.stdin:
            print("{host_calls.ANSWER}", getattr(fusemm, "MS", 1.0 if "torch.mm" in line else 2.0), flush=True)
    """
    monkeypatch.setattr(overhead_suites, "CHILD", (sys.executable, "-c", child))
    w = data.load("host")[0]
    row = measuring.measure(w, overhead_suites.host(w, baseline=tmp_path))
    assert (row["ms"], row["ratios"]) == (2.0, {"torch.mm": 0.5, "baseline": 1.5})
    with pytest.raises(RuntimeError, match="was to be timed, but"):
        overhead_suites.host(w, baseline=tmp_path / "python")
    overhead_suites._checkouts.cache_clear()  # Which closes the children's input, and so ends them.
