"""The benchmarks' bookkeeping. Their timings need a GPU, and are no test."""

import json
import sys
from dataclasses import replace

import pytest

from benchmarks import data, host_calls, measuring, overhead_suites, publish, report
from benchmarks.suites import SUITES

RECORDED = json.loads(publish.RECORDED.read_text())


def test_the_page_shows_the_recorded_results():
    assert set(RECORDED) <= set(SUITES)
    assert publish.PAGE.read_text() == publish.page(RECORDED), "run `make docs`"


def test_recorded_rows_are_of_todays_workloads_and_give_their_means():
    for name, tables in RECORDED.items():
        for table in tables:
            assert {row["workload"] for row in table["rows"]} <= {w.name for w in SUITES[name].workloads()}
            assert report.means(table["rows"]) == pytest.approx(table["means"], abs=0.01)


def test_a_new_run_replaces_only_its_own_suite_and_card():
    first, *others = RECORDED["decode"]
    new = first | {"commit": "1234567", "rows": first["rows"][:1]}
    assert publish.merged(RECORDED, {"decode": [new]}) == RECORDED | {"decode": [new, *others]}
    elsewhere = new | {"gpu": "NVIDIA B200"}
    assert publish.merged(RECORDED, {"decode": [elsewhere]})["decode"] == [elsewhere, first, *others]
    with pytest.raises(ValueError, match="--commit"):
        publish.merged(RECORDED, {"decode": [new | {"commit": None}]})


def small(w):
    """On the CPU, where a workload leaves its tensors unwritten."""
    w = replace(w, rows=64, hidden=64, intermediate=64, device="cpu")
    for tensor in (w.x, w.w_up, w.w_down):
        tensor.normal_()
    return w


def test_the_host_and_routing_calls_run():
    for w in data.load("host"):
        result = host_calls.call_of(small(w))()
        assert (result[0] if "wrapper" in w.name else result).isfinite().all()
    w = small(replace(data.load("routing")[-1], experts=70))
    contest = overhead_suites.routing(w)
    contest.timer = lambda run, count, flush: 30.0 if len(run.args[1]) == 70 else 20.0
    contest.rounds = 1
    assert measuring.measure(w, contest)["notes"] == {"time over that with 64 experts": 1.5}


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
