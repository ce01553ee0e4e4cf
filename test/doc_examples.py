"""Runs the Python blocks of Markdown pages, and prints as JSON what went wrong on each page.

A page's blocks run in order and share their names. A `text` block right after one is what it must print. A block
that cannot run, as it needs a GPU or leaves out its inputs, has the line `<!-- fragment -->` above it.
"""

import io
import json
import math
import re
import sys
import tempfile
import traceback
import types
from contextlib import redirect_stdout
from pathlib import Path

BLOCK = re.compile(
    r"^(?P<fragment><!-- fragment -->\n)?```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)
DECIMAL = re.compile(r"(\d+\.\d+)")


def prints_the_same(printed, shown):
    """Decimals may differ by a fifth or by their last digit, since rounding and random numbers vary by machine."""
    printed, shown = DECIMAL.split(printed), DECIMAL.split(shown)
    return printed[::2] == shown[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.2, abs_tol=1.01 * 10 ** -len(b.partition(".")[2]))
        for a, b in zip(printed[1::2], shown[1::2], strict=True)
    )


def problem_of(page, folder):
    text = page.read_text()
    module = sys.modules["page"] = types.ModuleType("page")
    for block in BLOCK.finditer(text):
        if block["fragment"]:
            continue
        line = text.count("\n", 0, block.start("code")) + 1
        source = Path(folder, f"{page.stem}_{line}.py")  # The DSL reads the source of a user's kernel.
        source.write_text(block["code"])
        try:
            with redirect_stdout(io.StringIO()) as printed:
                exec(compile(block["code"], source, "exec"), vars(module))
        except Exception:
            return f"the block at line {line} failed:\n{traceback.format_exc(limit=-2)}"
        if block["output"] is not None and not prints_the_same(printed.getvalue(), block["output"]):
            return f"the block at line {line} printed:\n{printed.getvalue()}"
    return None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        problems = {name: problem_of(Path(name), folder) for name in sys.argv[1:]}
    print(f"\nproblems: {json.dumps(problems)}")
