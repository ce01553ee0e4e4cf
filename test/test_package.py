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


# What may be imported, and only from where.
RESTRICTED = {
    "torch": ("torch/", "tensor_adapter/"),
    "jax": ("jax/", "tensor_adapter/"),
    "transformers": ("torch/transformers",),
    "cutlass.cute": ("backends/cute/", "runtime/", "jax/", "raw/", "pushpull/kernels", "pushpull/backends"),
    "cutlass._mlir": ("backends/cute/dsl", "backends/cute/compat"),
    "fusemm.fusions": ("fusions/",),
    "fusemm.backends": (
        "backends/",
        "runtime/",
        "engine/runners",
        "jax/",
        "tools/",
        "raw/",
        "pushpull/kernels",
        "pushpull/backends",
        "__main__",
    ),
    "fusemm.backends.cute.hopper": ("backends/cute/mainloops", "backends/cute/swapped"),
    "fusemm.backends.cute.wgmma": ("backends/cute/hopper", "backends/cute/swapped", "backends/cute/tcgen05"),
    "cutlass._mlir.dialects.nvvm": ("backends/cute/compat",),
    "quack": (),
}


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).as_posix()
        for name in imports(path):
            for module, allowed in RESTRICTED.items():
                assert not f"{name}.".startswith(f"{module}.") or place.startswith(allowed), f"{place} imports {name}"
            if place.startswith(("formula/", "formats/")) and name.startswith("fusemm."):
                assert name.startswith(("fusemm.formula", "fusemm.formats")), f"{place} imports {name}"
            if place == "backends/cute/scheduler.py":
                assert not re.search("epilogue|formula|plan", name), f"{place} imports {name}"


def test_info():
    output = python("-m", "fusemm", "info")
    assert re.search(r"nvidia-cutlass-dsl +\d", output) and "host back end" in output and "cuda" in output
