"""`install_as_cudnn`, beside a small package that stands for an installed cuDNN frontend, and without one."""

import importlib
import importlib.machinery
import sys

import pytest
from test_signatures import CURRENT

import fusemm

# Like the real one, it loads its fusions on first use, and keeps them.
INSTALLED = """
__version__ = "1.30.0"


def pygraph():
    return "cuDNN's graph"


def __getattr__(name):
    if "gemm" not in name.lower():
        raise AttributeError(name)
    return globals().setdefault(name, "cuDNN's fusion")
"""


def cudnn_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "cudnn"]


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    """`cudnn` is looked for in `tmp_path` alone, and whatever the test imports or installs is undone."""
    real_search = importlib.machinery.PathFinder.find_spec

    def search(name, path=None, target=None):
        return real_search(name, [str(tmp_path)] if name == "cudnn" else path, target)

    monkeypatch.setattr(importlib.machinery.PathFinder, "find_spec", search)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in cudnn_modules():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in cudnn_modules():
        del sys.modules[name]


def assert_every_name_is_ours():
    for path in CURRENT:
        module, _, name = f"cudnn.{path}".rpartition(".")
        assert getattr(importlib.import_module(module), name) is getattr(
            fusemm.ops if "ops" in module else fusemm, name
        )


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_installed_frontend_keeps_all_but_its_fusions(tmp_path, imported_first):
    (tmp_path / "cudnn").mkdir()
    (tmp_path / "cudnn/__init__.py").write_text(INSTALLED)
    (tmp_path / "cudnn/ops.py").write_text("rms_norm = gemm_glu_forward = 'its own'")
    (tmp_path / "cudnn/api_base.py").write_text("APIBase = 'its own'")
    if imported_first:
        import cudnn.ops

        assert cudnn.gemm_swiglu_wrapper_sm100 == "cuDNN's fusion"
    fusemm.install_as_cudnn()
    import cudnn.ops
    from cudnn.api_base import APIBase

    assert_every_name_is_ours()
    assert (cudnn.pygraph(), cudnn.__version__) == ("cuDNN's graph", "1.30.0")
    assert cudnn.ops.rms_norm == APIBase == "its own"
    assert not hasattr(cudnn, "moe")


def test_without_a_frontend_the_fusions_stand_alone():
    with pytest.raises(ModuleNotFoundError):
        import cudnn
    fusemm.install_as_cudnn()
    finders = list(sys.meta_path)
    fusemm.install_as_cudnn()
    assert sys.meta_path == finders
    import cudnn
    from cudnn.api_base import TupleDict

    assert TupleDict is fusemm.TupleDict and cudnn.jax.call is fusemm.jax.call and cudnn.__version__ == "1.35.1"
    assert_every_name_is_ours()
    with pytest.raises(AttributeError, match=r"'pygraph'.*not installed.*GEMM fusions only"):
        cudnn.pygraph()
    with pytest.raises(ModuleNotFoundError, match=r"cudnn\.gemm"):
        import cudnn.gemm


def test_an_installed_frontend_that_cannot_load_is_not_hidden(tmp_path):
    (tmp_path / "cudnn.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    with pytest.raises(OSError, match="libcudnn"):
        fusemm.install_as_cudnn()
