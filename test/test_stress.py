"""The machinery of the stress checks. The checks themselves need a GPU: `make stress`."""

import os
import re
from contextlib import nullcontext
from functools import partial

from stand_in_gpu import stand_in_gpu

from fusemm.runtime import device, verification
from fusemm.runtime.targets import Target
from fusemm.tools.comparison import IDLE_CLUSTERS
from fusemm.tools.examples import CALLS, on_host
from fusemm.tools.precompile import launches_of
from stress import __main__ as command_line
from stress import blocks, options, sanitizer, trials
from stress.tasks import Outcome, run_in_child

H100 = device.Facts("NVIDIA H100", (9, 0), 132)


def test_the_default_run_covers_every_example_and_config():
    dealt = blocks.deal(H100, blocks.DEFAULT_BLOCKS, seed=0)
    assert {block.label for block in dealt} == set(CALLS)
    assert {block.setting for block in dealt if blocks.has_offsets(block.label)} == set(blocks.settings(H100))
    assert len({(block.label, block.setting) for block in dealt}) == len(dealt)
    assert all(sanitizer.block_of(family, H100).setting.mainloop == family.mainloop for family in sanitizer.FAMILIES)


def test_a_block_passes_on_the_host_and_reports_wrong_numbers(monkeypatch):
    monkeypatch.setattr(device, "current", nullcontext)
    monkeypatch.setenv(verification.SETTING, "portable")  # So that what a block sets is undone afterwards.
    monkeypatch.setenv(IDLE_CLUSTERS, "0")
    block = blocks.Block("grouped_gemm_dglu:bfloat16", blocks.settings(H100)[0], seed=1)
    with stand_in_gpu(monkeypatch):
        outcomes = list(trials.run_block(block, ("random", "offsets"), draws=2))
        assert [(outcome.check, outcome.fault) for outcome in outcomes] == [("random", None), ("offsets", None)] * 2
        correct = trials._run_on_gpu
        monkeypatch.setattr(trials, "_run_on_gpu", lambda *args: {k: -x for k, x in correct(*args).items()})
        (outcome,) = trials.run_block(block, ("random",), draws=1)
    assert "d_row_tensor" in outcome.fault


def test_the_options_reach_their_kernels_and_wrong_numbers_are_reported(monkeypatch):
    def kernels(label, choose_rows=min):
        case = options.CASES[label]
        action = partial(options.example, case, choose_rows(case.rows), on_host)
        return repr([launch.kernel for launch in launches_of(action, Target("sm_90a", 132))])

    words = {"LoRA": "Addend", "split": r"split=[248]", "moe in FP8": "Squares", "FP8 on": "Convert"}
    words |= {"chunks": "PlaceChunks", "copies": "SpreadRows"}
    assert "EarlyScale" in kernels("moe with LoRA on nvfp4")
    for label in options.CASES:
        (word,) = [word for part, word in words.items() if part in label]
        assert re.search(word, kernels(label)), label
        if label.startswith("linear with a split"):  # With many rows, a second launch adds the slices.
            assert "Plane" in kernels(label, max), label
    monkeypatch.setattr(device, "current", nullcontext)
    monkeypatch.setitem(options.CASES, "mlp with LoRA", options.CASES["mlp with LoRA"]._replace(rows=(5,)))
    monkeypatch.setenv(verification.SETTING, "portable")
    with stand_in_gpu(monkeypatch):
        assert [outcome.fault for outcome in options.check("mlp with LoRA", "hopper")] == [None]
        monkeypatch.setattr(options, "on_host", lambda array: array[::-1])
        (outcome,) = options.check("mlp with LoRA", "hopper")
    assert "y is off by" in outcome.fault


def test_a_fault_a_crash_or_an_idle_check_fails_the_run(capsys):
    fine = partial(run_in_child, "random", "fine", partial(list, [Outcome("random", "a case", None)]))
    crash = partial(run_in_child, "random", "a block", partial(os._exit, 3))
    assert command_line.run(iter([fine]), ["random"], jobs=1) == 0
    assert command_line.run(iter([crash]), ["random"], jobs=1) == 1
    assert command_line.run(iter([lambda: [Outcome("cache", "a case", "wrong")]]), ["cache"], jobs=1) == 1
    assert command_line.run(iter([]), ["threads"], jobs=1) == 1
    output = capsys.readouterr().out
    assert "random: 1 cases, 0 faults" in output and "random: a block: exit status 3" in output
