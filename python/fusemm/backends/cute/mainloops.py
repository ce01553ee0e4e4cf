"""Hands a product to the generation of mainloop that runs it."""

from typing import Any

from ...program.steps import FusedStep
from ...runtime.targets import BLACKWELL, HOPPER, PORTABLE, Target
from .operands.product import Chosen
from .sm80 import config as sm80_config
from .sm80 import plan as sm80
from .sm90 import config as sm90_config
from .sm90 import plan as sm90
from .sm100 import plan as sm100
from .spec import Choice

# What sizes or tuning may choose. Blackwell's mainloop follows the caller's hints instead.
CONFIGS: dict[str, tuple[Any, ...]] = {PORTABLE: sm80_config.CONFIGS, HOPPER: sm90_config.CONFIGS, BLACKWELL: ()}


def choose(step: FusedStep, target: Target, wanted: Choice | None) -> tuple[str, Chosen]:
    """Also names the mainloop, since Blackwell's leaves some products to the portable one."""
    if target.mainloop == HOPPER:
        return HOPPER, sm90.choose(step, target, wanted)
    if target.mainloop == BLACKWELL and (chosen := sm100.choose(step, target)):
        return BLACKWELL, chosen
    return PORTABLE, sm80.choose(step, target, wanted)
