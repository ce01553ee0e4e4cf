"""One launch of a kernel: what is compiled, and what is passed."""

from typing import Any

from .arguments import Float, flatten

Signature = tuple[Any, tuple[str, ...], tuple[str, ...], tuple[str, ...]]


class Launch:
    """The compiled function takes a stream, then the addresses of `buffers`, then `sizes`, then `scalars`.

    `writes` names the buffers that change, or whose addresses lead to memory that does.
    """

    def __init__(self, kernel: Any, args: Any, writes: set[str]) -> None:
        self.kernel = kernel
        self.args = args
        self.writes = writes
        self.buffers: dict[str, str] = {}  # Argument name to buffer name.
        self.sizes: dict[str, int] = {}
        self.scalars: dict[str, float | None] = {}  # By the name that the call's arguments use.
        for name, value in flatten(args):
            if isinstance(value, str):
                self.buffers[name] = value
            elif isinstance(value, Float):
                self.scalars[name.removeprefix("scalar.")] = value.value
            else:
                self.sizes[name] = int(value)

    @property
    def signature(self) -> Signature:
        """All that the compiled code depends on, besides the architecture."""
        return self.kernel, tuple(self.buffers), tuple(self.sizes), tuple(f"scalar.{name}" for name in self.scalars)
