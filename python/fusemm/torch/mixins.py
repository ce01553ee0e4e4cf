"""Adds behaviour to a module of somebody else's class, in place, by giving it a subclass made at run time."""

import functools
from typing import Any

import torch


class Mixin(torch.nn.Module):
    """Comes before the module's own class among the bases of its new one."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time, so it gets the bases."""
        return _new_instance, type(self).__bases__, self.__getstate__()


@functools.cache
def _subclass(mixin: type, own: type) -> Any:
    """It keeps the name, by which transformers and FSDP choose modules."""
    return type(own.__name__, (mixin, own), {"__module__": mixin.__module__})


def _new_instance(mixin: type, own: type) -> Mixin:
    return object.__new__(_subclass(mixin, own))


def own_class(module: Any) -> Any:
    """The class that it had before any `mix_in`."""
    kind = type(module)
    while issubclass(kind, Mixin):
        kind = kind.__bases__[-1]
    return kind


def mix_in(module: torch.nn.Module, mixin: type) -> None:
    """Makes the module an instance of `mixin` too."""
    if not isinstance(module, mixin):
        own: type = type(module)
        module.__class__ = _subclass(mixin, own)
