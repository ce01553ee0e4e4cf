"""Runs a program on host memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...formats.dtypes import F32, I32
from ...program.steps import (
    BlockMax,
    ChooseExperts,
    Combine,
    ConvertRows,
    Custom,
    Fill,
    LogitGradient,
    Program,
    QuantizeRows,
    QuantizeSquares,
    Route,
    Spread,
)
from . import fp8
from .fused import run_fused
from .memory import Memory, Rows
from .router import choose_experts, logit_gradient

_ALIGNMENT = 16


def run(program: Program, addresses: Mapping[str, int], scalars: Mapping[str, float]) -> None:
    """`addresses` has each buffer's, and `scalars` the value of each float argument."""
    memory = Memory(addresses)
    _check_pointers(program, memory)
    with np.errstate(all="ignore"):
        for step in program.steps:
            if isinstance(step, Fill):
                _fill(step, memory)
            elif isinstance(step, Custom):
                _custom(step, memory, scalars)
            elif isinstance(step, BlockMax):
                _block_max(step, memory)
            elif isinstance(step, QuantizeRows):
                fp8.quantize_rows(step, memory)
            elif isinstance(step, QuantizeSquares):
                fp8.quantize_squares(step, memory)
            elif isinstance(step, ConvertRows):
                fp8.convert_rows(step, memory)
            elif isinstance(step, ChooseExperts):
                choose_experts(step, memory)
            elif isinstance(step, LogitGradient):
                logit_gradient(step, memory)
            elif isinstance(step, Route):
                _route(step, memory)
            elif isinstance(step, Combine):
                _combine(step, memory)
            elif isinstance(step, Spread):
                _spread(step, memory)
            else:
                run_fused(step, memory, scalars)


def _check_pointers(program: Program, memory: Memory) -> None:
    """Before any step, so that a refused call changes nothing."""
    for view in program.indirect_views():
        addresses = memory.flat(view.buffer, "uint64", view.shape[2])
        if (addresses == 0).any() or (addresses % _ALIGNMENT).any():
            raise ValueError(f"{view.buffer} must hold non-null, 16-byte-aligned addresses")


def _fill(step: Fill, memory: Memory) -> None:
    target = memory.flat(step.buffer, "uint8", step.count * step.unit_bytes)
    for place, byte in enumerate(step.word.to_bytes(4, "little")):
        target[place::4] = byte


def _custom(step: Custom, memory: Memory, scalars: Mapping[str, float]) -> None:
    assert step.host
    values: dict[str, Any] = {name: scalars[name] if value is None else value for name, value in step.scalars.items()}
    values.update(step.others)
    for name, info in step.arrays.items():
        values[name] = memory.array(name, info.dtype, info.shape, info.strides)
    step.host(*(values[parameter.name] for parameter in step.kernel.parameters))


def _block_max(step: BlockMax, memory: Memory) -> None:
    source, target = step.source, step.target
    for group in range(source.shape[2]):
        largest = np.abs(memory.read(source, Rows.all_of(source, group)))
        if largest.size:
            for axis, size in enumerate(step.block):
                largest = np.maximum.reduceat(largest, np.arange(0, largest.shape[axis], size), axis)
        else:
            largest = np.zeros(target.shape[:2], F32)
        memory.write(target, Rows.all_of(target, group), None, largest)


def _route(step: Route, memory: Memory) -> None:
    ids = memory.codes(step.ids, Rows.all_of(step.ids)).view(step.ids.dtype).ravel()
    weights = memory.read(step.weights, Rows.all_of(step.weights)).ravel()
    top_k = max(step.ids.shape[1], 1)
    is_local = (ids >= 0) & (ids < step.experts)
    order = np.argsort(np.where(is_local, ids, step.experts), kind="stable")
    memory.flat(step.ends, I32, step.experts)[:] = np.bincount(ids[is_local], minlength=step.experts).cumsum()
    memory.flat(step.sources, I32, len(ids))[:] = order // top_k
    memory.flat(step.sorted_weights, F32, len(ids))[:] = weights[order]
    memory.flat(step.places, I32, len(ids))[:] = np.where(is_local, np.argsort(order), -1)


def _combine(step: Combine, memory: Memory) -> None:
    source = memory.read(step.source, Rows.all_of(step.source))
    rows, columns, _ = step.target.shape
    places = memory.flat(step.places, I32, rows * step.count).reshape(rows, step.count)
    total = np.zeros((rows, columns), F32)
    for terms in places.T:
        present = terms >= 0
        total[present] += source[terms[present]]
    memory.write(step.target, Rows.all_of(step.target), None, total)


def _spread(step: Spread, memory: Memory) -> None:
    source = memory.read(step.source, Rows.all_of(step.source))
    places = memory.flat(step.places, I32, len(source) * step.count)
    (choices,) = np.nonzero(places >= 0)
    copy = np.zeros(step.target.shape[:2], F32)
    copy[places[choices]] = source[choices // step.count]
    memory.write(step.target, Rows.all_of(step.target), None, copy)
