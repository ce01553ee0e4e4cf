"""The attributes by which callers of cuDNN frontend ask a wrapper what it can do."""

from collections.abc import Callable
from typing import Any, TypeVar

from .gates import GLU_LAYOUTS

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def supports(*, bf16: bool = False, gated: bool = False, **others: bool) -> Callable[[Wrapper], Wrapper]:
    """Sets the `supports_…` attributes of a grouped wrapper that takes `bf16` inputs or not, and is `gated` or not."""
    features: dict[str, Any] = {"canonical_layouts": True, **others}
    if bf16:
        features["bf16_canonical_layouts"] = True
    if gated:
        features["glu_layouts"] = tuple(GLU_LAYOUTS)
        features["gate_then_up_precisions"] = ("bf16", "nvfp4", "mxfp8") if bf16 else ("nvfp4", "mxfp8")

    def mark(wrapper: Wrapper) -> Wrapper:
        for name, value in features.items():
            setattr(wrapper, f"supports_{name}", value)
        return wrapper

    return mark
