import importlib
import re


def require(package: str, oldest: tuple[int, int]) -> None:
    """Raises an ImportError that says what to install."""
    advice = f"This part of fusemm needs {package} {oldest[0]}.{oldest[1]} or newer: pip install {package}"
    try:
        version = importlib.import_module(package).__version__
    except ImportError as error:
        raise ImportError(advice) from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(f"{advice} (found {version})")
