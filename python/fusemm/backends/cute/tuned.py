"""What `fusemm.tuning` found on each model of GPU. Like the compile cache it is disposable: a bad entry is a miss."""

import hashlib
import json
import math
from dataclasses import astuple, replace
from pathlib import Path

from ...formats.layouts import COLUMNS, ROWS
from ...program.steps import FusedStep, Operand
from ...runtime import cache
from ...runtime.device import Facts
from ...runtime.targets import ARCHITECTURES, HOPPER
from .core.constants import MAX_STAGES
from .core.order import Order
from .epilogue.plan import EpiloguePlan
from .sm90.config import CONFIGS, Config
from .spec import Choice

forced: list[Choice] = []  # By `tools.forcing`; the last one counts.


def _operand_facts(operand: Operand | None) -> object:
    """All but its sizes."""
    if operand is None:
        return None
    parts = [
        (name, view.dtype, view.layout, view.indirect, view.vectorizes(ROWS), view.vectorizes(COLUMNS))
        for name, view in operand.parts.items()
    ]
    return parts, operand.gather is None, _operand_facts(operand.second_half)


def key(gpu: Facts, step: FusedStep) -> str:
    """Token counts change from call to call. They are the rows, or a weight gradient's depth, so both are rounded."""
    problem = step.problem
    rungs = [round(2 * math.log2(max(size, 1))) for size in (problem.busy_rows, problem.depth)]
    sizes = (problem.kind, problem.columns, problem.groups, rungs)
    code = (_operand_facts(step.a), _operand_facts(step.b), step.pairing, step.tf32, EpiloguePlan.of(step))
    addends = [(_operand_facts(addend.a), _operand_facts(addend.b), addend.side) for addend in step.addends]
    facts = (gpu, sizes, code, addends, step.early_scales, step.spares_memory)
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
