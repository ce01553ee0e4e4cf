"""The range in which each element of an example's results must lie, and how a GPU's results stand to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

from ..backends.host import evaluator
from ..formats import codec
from ..formats.dtypes import F32, F64, FP4
from ..program.steps import ChooseExperts, FusedStep, LogitGradient, Program
from ..tensor_adapter import ArrayInfo, Device, TensorAdapter, register
from ..tensor_adapter.protocol import Shape
from . import intervals
from .examples import Example, on_host
from .guarded import NUMPY, poisoned
from .intervals import Interval
from .router_examples import allow_error

_run_on_host = evaluator.run


class Bounds(NamedTuple):
    """The least and the greatest value that a correct GPU can give for each element of one result, as stored."""

    low: np.ndarray
    high: np.ndarray
    packed: bool = False  # Each byte holds two FP4 values.

    def decode(self, array: np.ndarray) -> np.ndarray:
        """The values of an array that is stored like this result."""
        if self.packed:
            codes = array.view(np.uint8)
            return codec.decode(np.stack([codes & 15, codes >> 4], axis=-1), FP4)
        return array.astype(F32)


class _Twins:
    """Stands in for one array: each step writes the low ends of its results to one twin, and the high to the other."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low = low
        self.high = high


class _TwinsAdapter(TensorAdapter):
    name = "bounds"

    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        # By the low twin's address. Holding them here keeps an address from being used again.
        self._twins: dict[int, _Twins] = {}
        self._packed: set[int] = set()

    def matches(self, tensor: Any) -> bool:
        return isinstance(tensor, _Twins)

    def describe(self, tensor: Any) -> ArrayInfo:
        return NUMPY.describe(tensor.low)

    def address(self, tensor: Any) -> int:
        address = NUMPY.address(tensor.low)
        self._twins[address] = tensor
        return address

    def allocator(self, dtype: str, shape: Shape, strides: Shape, device: Device) -> Callable[[], Any]:
        return lambda: _Twins(poisoned(dtype, shape, strides), poisoned(dtype, shape, strides))

    def place(self, array: Any) -> _Twins:
        """An input is exact, and so is its own twin."""
        exact = on_host(array)
        return _Twins(exact, exact)

    def run(self, program: Program, addresses: Mapping[str, int], scalars: Mapping[str, float]) -> None:
        """Takes the place of the host back end."""
        if not all(address in self._twins for address in addresses.values()):  # The example is making its inputs.
            _run_on_host(program, addresses, scalars)
            return
        high = {name: NUMPY.address(self._twins[address].high) for name, address in addresses.items()}
        for step in program.steps:
            if isinstance(step, FusedStep):
                self._packed |= {addresses[view.buffer] for view in step.views.values() if view.dtype == FP4}
                intervals.run_step(step, Interval(addresses, high), scalars, self._allowance)
            else:  # Fills, routing and sums in a fixed order are exact, and keep the order of values.
                _run_on_host(replace(program, steps=[step]), addresses, scalars)
                _run_on_host(replace(program, steps=[step]), high, scalars)
            if isinstance(step, ChooseExperts | LogitGradient):  # Their exponentials are approximate.
                allow_error(step, addresses, -self._allowance)
                allow_error(step, high, self._allowance)

    def bounds(self, result: _Twins) -> Bounds:
        return Bounds(result.low, result.high, packed=NUMPY.address(result.low) in self._packed)


def bounds_of(example: Example, allowance: float = 1.0) -> dict[str, Bounds]:
    """Runs an example on intervals. No other thread may use the host back end meanwhile.

    `allowance` multiplies every error that a GPU is allowed. With zero, both ends are the host's own result.
    """
    adapter = _TwinsAdapter(allowance)
    register(adapter)
    with mock.patch.object(evaluator, "run", adapter.run), np.errstate(all="ignore"):
        results = example(adapter.place)
    return {name: adapter.bounds(result) for name, result in results.items() if result is not None}


def _error_over_bound(values: np.ndarray, low: np.ndarray, high: np.ndarray, dtype: str) -> np.ndarray:
    """Both count from the middle of the range. The bound ends short of the next number that the dtype holds."""
    middle = (low.astype(F64) + high) / 2
    limits = ml_dtypes.finfo(dtype if "float" in dtype else F32)
    part_of_a_step = float(limits.eps) / 4 * np.maximum(np.abs(middle), float(limits.smallest_normal))
    ratios = np.abs(values - middle) / (high - middle + part_of_a_step)
    return np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)


def disagreement(found: np.ndarray, wanted: Bounds | np.ndarray) -> str | None:
    """Describes the elements that lie outside their bounds, if any do. A plain array allows only its own values."""
    bounds = wanted if isinstance(wanted, Bounds) else Bounds(wanted, wanted)
    if (found.shape, found.dtype) != (bounds.low.shape, bounds.low.dtype):
        return f"it is {found.dtype} {found.shape}, not {bounds.low.dtype} {bounds.low.shape}"
    with np.errstate(all="ignore"):
        values, low, high = map(bounds.decode, (found, bounds.low, bounds.high))
        wrong = ~((low <= values) & (values <= high))  # A NaN is always wrong.
        if not wrong.any():
            return None
        ratios = _error_over_bound(values, low, high, FP4 if bounds.packed else found.dtype.name)
    worst = np.unravel_index(np.argmax(np.where(wrong, ratios, -1)), wrong.shape)
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} elements are out of bounds; the worst error is "
        f"{ratios[worst]:.3g} times its bound, at {tuple(map(int, worst))}: "
        f"{values[worst]:.9g} is not in [{low[worst]:.9g}, {high[worst]:.9g}]"
    )


def disagreements(found: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, str]:
    """`disagreement` for each result that has one."""
    described = {name: disagreement(found[name], bounds) for name, bounds in wanted.items() if bounds is not None}
    return {name: text for name, text in described.items() if text}
