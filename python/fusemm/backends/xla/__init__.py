"""Runs programs inside XLA. Any call on JAX arrays comes through here, so this checks JAX and registers our pytrees."""

from ..._optional import require

require("jax", (0, 9))

from . import pytrees  # noqa: E402, F401
