"""What `fusemm.tuning` found on each model of GPU. Like the compile cache it is disposable: a bad entry is a miss."""

import hashlib
import json
import math
from dataclasses import astuple, replace
from pathlib import Path

from ...program.steps import FusedStep
from ...runtime import cache
from ...runtime.device import Facts
from ...runtime.targets import ARCHITECTURES, HOPPER
from .plan import MAX_STAGES, Config
from .sm90.cost_model import CONFIGS, Choice, Order

forced: list[Choice] = []  # By `tools.forcing`; the last one counts.


def key(gpu: Facts, step: FusedStep) -> str:
    """Token counts change from call to call. They are the rows, or a weight gradient's depth, so both are rounded."""
    kind, rows, columns, groups, depth, *_ = step.problem
    problem = (kind, columns, groups, [round(2 * math.log2(max(size, 1))) for size in (rows, depth)])
    operands = [(x.values, x.scales, x.gather is None) for x in (step.a, step.b) if x]
    kinds = [(x.dtype, x.strides[1] == 1, scales and scales.dtype, direct) for x, scales, direct in operands]
    facts = (gpu, problem, kinds, step.pairing, step.formula, [view.dtype for view in step.views.values()])
    return hashlib.sha256(cache.toolchain() + repr(facts).encode()).hexdigest()


def _path(gpu: Facts, step: FusedStep) -> Path:
    return cache.directory() / "tuned" / f"{key(gpu, step)}.json"


def record(gpu: Facts, step: FusedStep, choice: Choice) -> None:
    cache.write_whole(_path(gpu, step), json.dumps([astuple(choice.config), choice.order]).encode())


def lookup(gpu: Facts, step: FusedStep) -> Choice | None:
    if forced:
        return forced[-1]
    if HOPPER not in ARCHITECTURES[gpu.arch].mainloops:
        return None
    try:
        fields, (band, dynamic) = json.loads(_path(gpu, step).read_bytes())
        config = Config(*fields)
        known = replace(config, stages=MAX_STAGES) in CONFIGS and config.stages in range(3, MAX_STAGES + 1)
        return Choice(config, Order(int(band), bool(dynamic))) if known and band in range(2, 2**16, 2) else None
    except (OSError, ValueError, TypeError):
        return None
