"""Checks for the frameworks that only some parts of fusemm need."""

import importlib
import re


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
