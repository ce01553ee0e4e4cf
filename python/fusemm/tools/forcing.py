"""Overrides the choice of config, for checks and experiments."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..backends.cute import tuned
from ..backends.cute.spec import Choice
from ..engine import operation


@contextmanager
def forcing(choice: Choice) -> Iterator[None]:
    """Every product that can take this choice does, in all threads."""
    tuned.forced.append(choice)
    operation.forget_programs()
    try:
        yield
    finally:
        tuned.forced.pop()
        operation.forget_programs()
