"""What editors, mypy and `help()` see of the package, although its exports load lazily."""

import ast
import doctest
import inspect
import pydoc
import re
from pathlib import Path

import pytest
from processes import ROOT, python

import fusemm
from devtools import reference

PUBLIC = [entry for entries in reference.sections().values() for entry in entries if reference.is_ours(entry.value)]
MEMBERS = [member for entry in PUBLIC for member in reference.members(entry)]

CORRECT_SCRIPT = """
from typing import assert_type

import numpy as np

import fusemm
from fusemm import formula

x = np.ones((4, 32), np.float32)
q = fusemm.quantize(x, "mxfp8")
assert_type(q, fusemm.QuantizedTensor)
y: np.ndarray = fusemm.linear(x, q, activation="swiglu", gate_layout="pairs")
fusemm.mlp(x, x, x, activation=fusemm.Activation("gpt_oss", limit=7.0))
fusemm.moe(x, x, x, x, x, idle_sms=8)
fusemm.gemm_swiglu_wrapper_sm100(x, x, alpha=2.0)
fusemm.torch.expert_parallel_moe(x, x, x, x, x, activation="relu")
fusemm.jax.expert_parallel_moe(x, x, x, x, x, axis_name="experts")
fusemm.pushpull.pull(x, x, spline=3)


@fusemm.epilogue(gated=True, gate_layout="blocks32")
def capped(acc: tuple[formula.Value, formula.Value]) -> formula.Value:
    return formula.minimum(acc[0], acc[1])
"""
# Each mistake, and what mypy's complaint must hold.
MISTAKES = {
    "fusemm.liner(x, x)": '"liner"',
    "from fusemm import quantise": '"quantise"',
    "fusemm.torch.grouped_nm(x, x)": '"grouped_nm"',
    "fusemm.linear(x, x, bais=x)": '"bais"',
    "fusemm.gemm_swiglu_wrapper_sm100(x, x, alhpa=2.0)": '"alhpa"',
    "fusemm.torch.expert_parallel_moe(x, x, x, x, x, idle_sm=8)": '"idle_sm"',
    "fusemm.jax.expert_parallel_moe(x, x, x, x, x, axis_name='e', activaton='relu')": '"activaton"',
    "fusemm.pushpull.pull(x, x, splin=3)": '"splin"',
    "fusemm.mlp(x, x, x, activation='swish')": "'swish'",
    "fusemm.Activation('gpt-oss')": "'gpt-oss'",
    "fusemm.moe(x, x, x, x, x, gate_layout='interleaved')": "'interleaved'",
    "fusemm.epilogue(gated=True, gate_layout='half')": "overload",
    "fusemm.quantize(x, 'mxfp6')": "'mxfp6'",
    "text: str = fusemm.linear(x, x)": '"str"',
}


def test_mypy_accepts_a_correct_script_and_catches_each_mistake(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(CORRECT_SCRIPT + "\n".join(MISTAKES))
    output = python("-m", "mypy", script, fails=True, MYPYPATH=str(ROOT / "python"))
    complaints = {}
    for line, text in re.findall(r"script\.py:(\d+): error: (.*)", output):
        complaints.setdefault(script.read_text().splitlines()[int(line) - 1], text)
    assert [*complaints] == [*MISTAKES], output
    for mistake, cause in MISTAKES.items():
        assert cause in complaints[mistake], output


def test_type_checkers_see_the_same_exports_as_python():
    tree = ast.parse(Path(fusemm.__file__).read_text())
    (typed,) = (node for node in tree.body if isinstance(node, ast.If))
    seen = {alias.asname: node.module for node in typed.body for alias in node.names}
    assert seen == fusemm._HOMES | dict.fromkeys(fusemm._MODULES)


def test_a_star_import_gives_every_export_and_no_submodule():
    names = {}
    exec("from fusemm import *", names)
    assert set(names) - {"__builtins__"} == set(fusemm._HOMES) and len(names) > 69


def test_help_lists_every_export():
    text = pydoc.render_doc(fusemm, renderer=pydoc.plaintext)
    assert not [name for name in fusemm.__all__ if not re.search(rf"^    (class )?{name}\b", text, re.MULTILINE)]


def own_docstring(value):
    """Not the one that `dataclass` or `NamedTuple` makes up. A method may rely on its base class's."""
    if inspect.isclass(value):
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")
    return inspect.getdoc(value)


def test_every_public_name_has_a_docstring():
    assert len(PUBLIC) > 100
    assert not [entry.path for entry in PUBLIC + MEMBERS if not own_docstring(entry.value)]


# Someone else names their keywords: a subclass, the user's own function, or whoever fills the dict.
OPEN_ENDED = {"from_pretrained", "APIBase.execute", "call", "TupleDict"}


def test_every_public_signature_names_its_parameters():
    hiding = []
    for entry in PUBLIC + MEMBERS:
        if reference.has_signature(entry.value):
            kinds = {parameter.kind for parameter in inspect.signature(entry.value).parameters.values()}
            if inspect.Parameter.VAR_KEYWORD in kinds and entry.value.__qualname__ not in OPEN_ENDED:
                hiding.append(entry.path)
    assert not hiding


@pytest.mark.parametrize("name", ["linear", "mlp", "moe"])
def test_a_layer_describes_each_parameter_and_gives_an_example(name):
    layer = getattr(fusemm, name)
    described = re.findall(r"^    ([\w, ]+):", inspect.getdoc(layer).partition("Args:")[2], re.MULTILINE)
    assert set(inspect.signature(layer).parameters) <= {word for names in described for word in names.split(", ")}
    assert ">>> " in layer.__doc__


def test_the_examples_in_docstrings_run():
    runner = doctest.DocTestRunner()
    for entry in PUBLIC + MEMBERS:
        text = inspect.getdoc(entry.value) or ""
        runner.run(doctest.DocTestParser().get_doctest(text, {}, entry.path, None, 0))
    assert runner.tries > 10 and not runner.failures
