"""`install_as_cudnn`: lets code that says `import cudnn` reach fusemm's fusions."""

import importlib
import sys
from collections.abc import Iterable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import fusemm

from . import ops
from ._optional import when_imported

_FOLLOWED_VERSION = "1.35.1"  # Of cuDNN frontend.
_SUBMODULES = ("api_base", "datatypes", "jax", "ops", "tensor_adapter")  # Those that both packages have.


def _copy_names(source: ModuleType, names: Iterable[str], target: str) -> None:
    vars(sys.modules[target]).update({name: getattr(source, name) for name in names})


def _stand_in_attribute(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"cudnn.{name}")
    raise AttributeError(
        f"module 'cudnn' has no attribute {name!r}: cuDNN frontend is not installed, and fusemm stands in for its GEMM "
        "fusions only"
    )


class _StandIn(MetaPathFinder, Loader):
    """Supplies `cudnn` and its submodules. It is asked last, so whatever is really installed comes first."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        if package != "cudnn" or (submodule and submodule not in _SUBMODULES):
            return None
        return ModuleSpec(name, self, is_package=not submodule)

    def exec_module(self, module: ModuleType) -> None:
        _, _, submodule = module.__name__.partition(".")
        if submodule:
            sys.modules[module.__name__] = getattr(fusemm, submodule)  # An import returns what it finds here.
        else:
            vars(module).update(__version__=_FOLLOWED_VERSION, __getattr__=_stand_in_attribute)


def install_as_cudnn() -> None:
    """Makes `cudnn.<fusion>` and `from cudnn import <fusion>` give fusemm's fusions, for the rest of this process.

    Call it before other code takes those names. If cuDNN frontend is installed, it is imported and only its GEMM
    fusions are replaced: graphs, attention and `cudnn.__version__` stay its own. If it is not, `import cudnn` gives a
    module with the fusions alone.
    """
    if not any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        sys.meta_path.append(_StandIn())
        when_imported("cudnn.ops", partial(_copy_names, ops, ops.__all__, "cudnn.ops"))
    importlib.import_module("cudnn")
    _copy_names(fusemm, fusemm._CATALOGUE, "cudnn")
