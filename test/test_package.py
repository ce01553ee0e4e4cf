"""Names, signatures and the direction of imports."""

import ast
import inspect
import json
import re
from enum import Enum
from pathlib import Path

import pytest
from processes import ROOT, python

import fusemm

RECORDED = json.loads(Path(__file__).with_name("signatures.json").read_text())  # cuDNN frontend 1.28.0's.
PACKAGE = Path(fusemm.__file__).parent


def spelled(parameter):
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    if isinstance(default, type):
        return f"{parameter.name}={default.__module__.split('.')[0]}.{default.__name__}"
    return f"{parameter.name}={default if isinstance(default, Enum) else repr(default)}"


@pytest.mark.parametrize("name", list(RECORDED))
def test_signature_is_the_recorded_one(name):
    for method, recorded in RECORDED[name].items():
        function = getattr(fusemm, name) if method == "call" else getattr(getattr(fusemm, name), method)
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        assert [spelled(p) for p in parameters] == recorded
        assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


def test_every_fusion_has_a_jax_entry_point_and_is_documented():
    wrappers = [name for name in dir(fusemm) if name.endswith("_wrapper_sm100")]
    assert len(wrappers) == 18
    for name in wrappers:
        assert callable(getattr(fusemm, name.replace("_wrapper_", "_jax_")))
        assert f"`{name.removesuffix('_wrapper_sm100')}`" in (ROOT / "docs/fusions.md").read_text()


def test_imports_are_lazy():
    python(
        "-c",
        """if True:
        import sys, fusemm
        assert not {"torch", "jax", "cutlass", "numpy"} & set(sys.modules)
        fusemm.gemm_swiglu_wrapper_sm100, fusemm.moe, fusemm.tensor_adapter.detect_framework(1)
        assert not {"torch", "jax"} & set(sys.modules)
        assert callable(fusemm.jax.call) and "torch" not in sys.modules
    """,
    )


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_missing_framework_says_what_to_install(framework):
    script = f"import sys, fusemm; sys.modules[{framework!r}] = None; fusemm.{framework}"
    assert re.search(rf"ImportError: .*pip install {framework}", python("-c", script, fails=True))


def test_a_missing_dependency_is_an_import_error():
    output = python("-c", "import sys, fusemm; sys.modules['cutlass'] = None; fusemm.GemmSwigluSm100", fails=True)
    assert "ImportError: GemmSwigluSm100 requires optional dependencies." in output
    with pytest.raises(AttributeError, match=r"fusemm.*no_such"):
        fusemm.no_such  # noqa: B018


def imports(path):
    tree, package = ast.parse(path.read_text()), path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ".".join(
                [*package[: len(package) + 1 - node.level][: 99 * bool(node.level)], *filter(None, [node.module])]
            )
            yield from (f"{base}.{alias.name}" for alias in node.names)


# A module imports only from its own line and from those above it.
ORDER = (
    "_typing _optional _naming",
    "formats",
    "formula",
    "runtime",
    "tensor_adapter",
    "datatypes tensor_desc api_base",
    "program",
    "backends.host",
    "backends.cute",
    "backends.xla",
    "engine",
    "quantization",
    "fusions",
    "layers",
    "raw pushpull",
    "torch jax",
    "tools __main__",
)


def rank(module):
    for number, line in enumerate(ORDER):
        if any(f"{module}.".startswith(f"fusemm.{name}.") for name in line.split()):
            return number
    return None


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).as_posix()
        own = rank("fusemm." + place.removesuffix(".py").replace("/", "."))
        for name in imports(path):
            if None not in (own, rank(name)):
                assert rank(name) <= own, f"{place} imports {name}"


def test_info():
    output = python("-m", "fusemm", "info")
    assert re.search(r"nvidia-cutlass-dsl +\d", output) and "host back end" in output and "cuda" in output
