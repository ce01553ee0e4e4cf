"""Checks and hooks for the frameworks that only some parts of fusemm need."""

import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def require(package: str, oldest: tuple[int, int]) -> None:
    """Raises an ImportError that says what to install, unless `package` is there in version `oldest` or newer."""
    advice = f"This part of fusemm needs {package} {oldest[0]}.{oldest[1]} or newer: pip install {package}"
    try:
        version = importlib.import_module(package).__version__
    except ImportError as error:
        raise ImportError(advice) from error
    major_and_minor = re.findall(r"\d+", version)[:2]
    if tuple(map(int, major_and_minor)) < oldest:
        raise ImportError(f"{advice} (found {version})")


def when_imported(package: str, action: Callable[[], object]) -> None:
    """Runs `action` now if `package` is imported, and otherwise right after somebody imports it."""
    watcher = _ImportWatcher(package, action)
    if sys.modules.get(package) is None:
        sys.meta_path.insert(0, watcher)
    else:
        watcher.act()


class _ImportWatcher:
    """An import finder that leaves the finding to the others, and only learns when one package has loaded."""

    def __init__(self, package: str, action: Callable[[], object]) -> None:
        self._package = package
        self._action = action
        self._searching = False
        self._done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._package or self._searching or self._done:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        load = loader.exec_module

        def load_then_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == self._package and not self._done:  # A loader may serve other modules too.
                self.act()

        loader.exec_module = load_then_act

    def act(self) -> None:
        self._done = True
        try:
            self._action()
        except Exception as error:  # Importing the package must work for programs that never use it with fusemm.
            warnings.warn(f"fusemm could not register its types with {self._package}: {error!r}", stacklevel=2)
