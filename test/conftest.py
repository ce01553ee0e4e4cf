import logging
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already fill the cores.
os.environ.setdefault("FUSEMM_COMPILE_JOBS", "1")

import pytest
from libraries import library

from fusemm.runtime import device

HAS_GPU = device.count() > 0 and device.facts(0).capability in device.ARCHITECTURES
if not HAS_GPU:  # `cutlass.jax` only compiles for the GPU that it believes to be there.
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")

# A test that expects no warning may be the first to compile.
logging.getLogger("fusemm.compiling").setLevel(logging.ERROR)

INTERPRETED = pytest.StashKey[str]()


def _libraries(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.endswith("cuda")) for name in names]


def pytest_addoption(parser):
    parser.addoption(
        "--interpret",
        choices=["sm_80", "sm_89", "sm_90a"],
        help="run calls on NumPy arrays and torch's CPU tensors through this GPU's kernels, in the PTX interpreter",
    )


@pytest.fixture(scope="session", autouse=True)
def _interpreter(request):
    arch = request.config.getoption("--interpret")
    if arch is None:
        yield
        return
    from devtools.interpreter import TARGETS, interpreting

    with interpreting(TARGETS[arch]) as launched:
        yield
    request.config.stash[INTERPRETED] = f"{len(launched)} launches of {len(set(map(repr, launched)))} kernels"


def pytest_terminal_summary(terminalreporter, config):
    """A test that launches nothing passes under `--interpret` too."""
    if INTERPRETED in config.stash:
        terminalreporter.write_line(f"interpreted {config.stash[INTERPRETED]}")


def pytest_collection_modifyitems(config, items):
    """Without a GPU its tests are deselected, so that any skip in a report means something."""
    if not HAS_GPU:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(params=_libraries("numpy", "torch-cpu", "jax-cpu", "torch-cuda", "jax-cuda"))
def lib(request):
    """Every array library on every back end."""
    return library(request.param)


@pytest.fixture(params=_libraries("numpy", "torch-cpu", "torch-cuda"))
def mutable(request):
    """Those that classes can write into."""
    return library(request.param)


@pytest.fixture(params=_libraries("cpu", "cuda"))
def where(request):
    return request.param


@pytest.fixture(params=["torch", "jax"])
def framework(request, where):
    """Those that differentiate."""
    return library(f"{request.param}-{where}")
