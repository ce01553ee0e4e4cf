"""`python -m fusemm verify`, and the choice of mainloop that follows from it."""

import sys

import numpy as np
import pytest
from processes import python

import fusemm
from fusemm.__main__ import describe
from fusemm.runtime import device, verification
from fusemm.tools import comparison, examples, verify

B200, H100 = device.Facts("NVIDIA B200", (10, 0), 148), device.Facts("NVIDIA H100", (9, 0), 132)
WRONG_NUMBERS = """if True:
    import sys
    from fusemm.tools.comparison import EXAMPLES, compare, on_host
    found, wanted = (EXAMPLES[sys.argv[1]](on_host) for _ in range(2))
    found["wgrad_tensor"][3, -1] *= 2
    sys.exit(compare(found, wanted))
"""
CHILDREN = {
    "import time; time.sleep(60)": "no answer in 1 s",
    "import os; os.abort()": "exit status -6",
    WRONG_NUMBERS: "wrong numbers in wgrad_tensor",
}


@pytest.fixture(autouse=True)
def no_verdicts_yet(tmp_path, monkeypatch):
    monkeypatch.delenv(verification.SETTING, raising=False)
    monkeypatch.setattr(verification, "_folder", lambda: tmp_path)


def verify_with(monkeypatch, child, gpu, mainloop, timeout=60):
    monkeypatch.setattr(verify, "CHILD", (sys.executable, "-c", child))
    monkeypatch.setattr(verify, "EXAMPLES", ["grouped_gemm_wgrad"])
    return verify.verify(gpu, 0, mainloop, 1, timeout)


def test_blackwell_is_off_until_it_passes_on_that_model_and_version(monkeypatch):
    assert verification.mainloop(B200) == "portable" and "blackwell: unverified" in describe(B200)
    assert verify_with(monkeypatch, "import os; assert os.environ['FUSEMM_MAINLOOP'] == 'blackwell'", B200, "blackwell")
    assert verification.mainloop(B200) == "blackwell"
    assert verification.mainloop(B200._replace(name="NVIDIA GB200")) == "portable"
    monkeypatch.setattr(verification, "__version__", "99")
    assert verification.mainloop(B200) == "portable"


@pytest.mark.parametrize("child", list(CHILDREN), ids=["hangs", "crashes", "wrong numbers"])
def test_a_failing_child_leaves_the_path_off(monkeypatch, capsys, child):
    verification.record(B200, "blackwell", True)
    assert not verify_with(monkeypatch, child, B200, "blackwell", 1 if "sleep" in child else 120)
    assert CHILDREN[child] in capsys.readouterr().out and verification.mainloop(B200) == "portable"


def test_the_choice_of_mainloop(monkeypatch, tmp_path):
    assert verification.mainloop(H100) == "hopper"
    verification.record(H100, "hopper", False)
    assert verification.mainloop(H100) == "portable"
    verification.record(H100, "portable", False)
    with pytest.raises(RuntimeError, match="Every mainloop failed"):
        verification.mainloop(H100)
    for path in tmp_path.iterdir():
        path.write_text("{")
    assert verification.mainloop(H100) == "hopper"
    monkeypatch.setenv(verification.SETTING, "portable")
    assert verification.mainloop(H100) == "portable"
    monkeypatch.setenv(verification.SETTING, "blackwell")
    with pytest.raises(ValueError, match="FUSEMM_MAINLOOP must be hopper or portable"):
        verification.mainloop(H100)


def test_the_examples_cover_every_fusion_and_leave_nothing_unwritten():
    wrappers = {name.removesuffix("_wrapper_sm100") for name in dir(fusemm) if name.endswith("_wrapper_sm100")}
    assert wrappers <= {label.partition(":")[0] for label in examples.EXAMPLES}
    for label, example in examples.EXAMPLES.items():
        first, second = example(examples.on_host), example(examples.on_host)
        assert comparison.compare(first, second) == 0, label
        assert all(np.any(x) for x in first.values() if x is not None), label


@pytest.mark.gpu
def test_a_real_child_agrees():
    python("-m", "fusemm.tools.comparison", "grouped_gemm_dglu:bfloat16", "0")
