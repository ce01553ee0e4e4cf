"""The operations that exist, and how many programs each keeps."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .operation import Operation

MAX_PROGRAMS = 1024  # Keys per operation. Programs hold sizes, not code, and one takes milliseconds to rebuild.

operations: dict[str, "Operation"] = {}
"""Every operation by its name, which is how a graph of torch refers to one."""
