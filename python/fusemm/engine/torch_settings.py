"""Carries any options through an operator's schema, so that a new option needs no new schema.

They travel as JSON with every number taken out, beside a list of the integers and one of the floats. torch.compile
can trace that even where it holds the numbers as symbols.
"""

import importlib
import json
import sys
import uuid
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch

SCHEMA = "str settings, int[] integers, float[] numbers"

_INT64_LIMIT = 2**63
# What JSON cannot spell stays in this process, under a token.
_tokens: dict[Hashable, str] = {}
_objects: dict[str, Any] = {}


def encode(value: Any) -> tuple[str, list[int], list[float]]:
    """The arguments that `SCHEMA` names."""
    integers: list[int] = []
    numbers: list[float] = []
    return _spell(value, integers, numbers), integers, numbers


def _spell(value: Any, integers: list[int], numbers: list[float]) -> str:
    if value is None:
        return "null"
    if isinstance(value, Enum):  # It may be a string or an integer too, and must come back as itself.
        return _reference(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, int) and -_INT64_LIMIT <= value < _INT64_LIMIT:
        integers.append(value)
        return "0"
    if isinstance(value, float):
        numbers.append(value)
        return "0.0"
    if isinstance(value, tuple):
        return _spell_tuple(value, integers, numbers)
    if isinstance(value, list):
        return '{"list":' + _spell(tuple(value), integers, numbers) + "}"
    if isinstance(value, torch.dtype):
        return '{"global":' + _spell(tuple(str(value).split(".")), integers, numbers) + "}"
    if isinstance(value, torch.SymInt):
        return _spell(int(value), integers, numbers)
    if isinstance(value, np.number):
        return _spell(value.item(), integers, numbers)
    return _reference(value)


def _spell_tuple(value: tuple[Any, ...], integers: list[int], numbers: list[float]) -> str:
    if not hasattr(value, "_fields"):
        return "[" + ",".join([_spell(member, integers, numbers) for member in value]) + "]"
    kind = type(value)
    if not kind.__module__.startswith("fusemm."):
        return _reference(value)
    return '{"record":' + _spell((kind.__module__, kind.__name__, *value), integers, numbers) + "}"


@torch.compiler.assume_constant_result
def _reference(value: Any) -> str:
    """A class by its name, and any other object by a token."""
    if isinstance(value, type):
        place = [value.__module__, value.__name__]
        if getattr(sys.modules.get(value.__module__), value.__name__, None) is value:
            return json.dumps({"global": place})
    identity = (type(value), value) if isinstance(value, Hashable) else id(value)
    token = _tokens.setdefault(identity, uuid.uuid4().hex)
    _objects[token] = value
    return json.dumps({"object": token})


def decode(settings: str, integers: Sequence[int], numbers: Sequence[float]) -> Any:
    """The value that `encode` was given."""
    return _decode(settings, tuple(integers), tuple(numbers))


@lru_cache(1024)
def _decode(settings: str, integers: tuple[int, ...], numbers: tuple[float, ...]) -> Any:
    next_integer = iter(integers).__next__
    next_number = iter(numbers).__next__
    parsed = json.loads(settings, parse_int=lambda _: next_integer(), parse_float=lambda _: next_number(), strict=False)
    return _rebuild(parsed)


def _rebuild(parsed: Any) -> Any:
    match parsed:
        case list():
            return tuple(map(_rebuild, parsed))
        case {"list": members}:
            return list(_rebuild(members))
        case {"global": [module, name]}:
            return getattr(sys.modules[module], name)
        case {"record": [module, name, *fields]} if module.startswith("fusemm."):
            return getattr(importlib.import_module(module), name)._make(_rebuild(fields))
        case {"object": token} if token in _objects:
            return _objects[token]
        case dict():
            raise RuntimeError("this graph holds an option that only the process which traced it knows")
    return parsed
