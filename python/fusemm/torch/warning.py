"""For what would otherwise be logged by every layer, on every call."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    """Logs the message the first time that it comes."""
    logging.getLogger("fusemm").warning(message)
