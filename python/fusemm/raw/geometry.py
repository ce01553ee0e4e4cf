"""Reads and checks how many threads a user's kernel runs, and in what groups."""

import math
from numbers import Integral
from typing import Any

from ..program.call import Call

_DEFAULT_GROUPS = {1: (256,), 2: (32, 8), 3: (32, 4, 2)}
_MAX_GROUP_THREADS = 1024
_MAX_GROUP = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_COUNT = 2**31 - _MAX_GROUP_THREADS  # So that the ids of a last, partial group fit 32 bits too.


def _read_counts(call: Call, name: str, least: int) -> tuple[int, ...]:
    value = call.get(name)
    counts: Any = value if isinstance(value, tuple) else (value,)
    in_range = all(isinstance(count, Integral) and least <= int(count) < _MAX_COUNT for count in counts)
    if len(counts) not in _DEFAULT_GROUPS or not in_range:
        call.fail(name, f"must be one to three integers from {least} to about 2^31, got {value!r}")
    return tuple(map(int, counts))


def read_geometry(call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of threads along each axis, and the size of a group."""
    threads = _read_counts(call, "thread_count", least=0)
    axes = len(threads)
    group = _read_counts(call, "group_size", least=1) if call.has("group_size") else _DEFAULT_GROUPS[axes]
    too_long = any(size > limit for size, limit in zip(group, _MAX_GROUP, strict=False))
    if len(group) != axes or math.prod(group) > _MAX_GROUP_THREADS or too_long:
        call.fail("group_size", f"must have {axes} axes, at most 1024 threads, and at most 64 along z; got {group}")
    if any(count > size * limit for count, size, limit in zip(threads, group, _MAX_GRID, strict=False)):
        call.fail("thread_count", f"needs more than 65535 groups of {group} along y or z, got {threads}")
    return threads, group
