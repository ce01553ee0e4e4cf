"""Lets what a decorator makes of a function pass for that function, in `help` and in `pickle`."""

import sys
from collections.abc import Callable
from typing import Any


def find_by_name(module_name: str, qualified_name: str) -> Any:
    """What a loaded module holds under that dotted name, or None."""
    found: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


class NamedAfterFunction:
    """A base for objects that take the place of a function in its module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self.__qualname__: str = getattr(function, "__qualname__", self.__name__)
        self.__module__ = function.__module__
        self.__doc__ = function.__doc__

    def _has_replaced_function(self) -> bool:
        """If so, `pickle` cannot find the function by its name, but it can find this object."""
        return find_by_name(self.__module__, self.__qualname__) is self
