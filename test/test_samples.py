"""Each sample checks its own result, and runs on the GPU if there is one."""

import os
import re

import pytest
from conftest import HAS_GPU
from processes import ROOT, python, torchrun

pytestmark = [pytest.mark.gpu] * HAS_GPU


def compare_formats(script, folder):
    """On a tiny model, in place of its download."""
    import transformers
    from checkpoint_writers import random_model

    random_model(vocab_size=384).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    (folder / "text").write_text("A few words.")
    output = python(script, folder, "--formats", "fp8_block", "int4", "--text", folder / "text")
    rows = re.findall(r"\| (?:bf16|fp8_block|int4) \| \S+ \| (\S+)", output)
    plain, eight_bits, four_bits = map(float, rows)
    assert plain == 0 < eight_bits < four_bits < 0.1
    return output


# This one downloads a large model, so test_peft.py runs it on a tiny one.
SAMPLES = sorted({path.stem for path in (ROOT / "samples").glob("*.py")} - {"finetune_lora"})


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, tmp_path):
    script = f"samples/{name}.py"
    if name == "expert_parallel_torch":
        output = torchrun(1 if HAS_GPU else 2, script)
    elif name == "compare_formats":
        output = compare_formats(script, tmp_path)
    else:  # On a machine without a network, FUSEMM_TEST_LAYER names a file that smollm2_mlp.py saved elsewhere.
        output = python(script, *filter(None, [os.environ.get("FUSEMM_TEST_LAYER")]))
    assert re.search("cuda|gpu|GPU|NVIDIA" if HAS_GPU else "cpu|host back end", output)


def test_the_readmes_example():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    python("-c", f"{example}\nassert w_up.grad.abs().sum() > 0")
