"""Each sample checks its own result, and runs on the GPU if there is one."""

import os
import re

import pytest
from conftest import HAS_GPU
from processes import ROOT, python, torchrun

pytestmark = [pytest.mark.gpu] * HAS_GPU


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "samples").glob("*.py")))
def test_sample(name):
    script = f"samples/{name}.py"
    if name == "expert_parallel_torch":
        output = torchrun(1 if HAS_GPU else 2, script)
    else:  # On a machine without a network, FUSEMM_TEST_LAYER names a file that smollm2_mlp.py saved elsewhere.
        output = python(script, *filter(None, [os.environ.get("FUSEMM_TEST_LAYER")]))
    assert re.search("cuda|gpu|GPU|NVIDIA" if HAS_GPU else "cpu|host back end", output)


def test_the_readmes_example():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    python("-c", f"{example}\nassert w_up.grad.abs().sum() > 0")
