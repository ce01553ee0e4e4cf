"""A warp's registers. Each is a NumPy vector with one element for each lane."""

import re
from collections.abc import Iterable
from functools import cache

import ml_dtypes
import numpy as np

from .parsing import Address

WARP = 32
LANES = np.arange(WARP)
ALL_LANES = np.ones(WARP, bool)  # A mask of all lanes is always this object, so that `is` can tell.

_INTEGERS = {f"{kind}{8 * size}": f"{code}{size}" for kind, code in ("si", "uu", "bu") for size in (1, 2, 4, 8)}
_FLOATS = {"f16": "f2", "f32": "f4", "f64": "f8", "bf16": ml_dtypes.bfloat16}
_FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TYPES = {name: np.dtype(kind) for name, kind in (_INTEGERS | _FLOATS | _FP8 | {"pred": bool}).items()}
PRED, U8, U16, U32, U64, S32, S64, F32, F64 = (
    TYPES[name] for name in ("pred", "u8", "u16", "u32", "u64", "s32", "s64", "f32", "f64")
)
UNSIGNED = {dtype.itemsize: dtype for dtype in (U8, U16, U32, U64)}

_DECLARED = re.compile(r"%(p|r|rs|rd|f|fd)\d+|\w+#\d+")


class Registers:
    """A register keeps the type that it was written with. Reading it as another type keeps the bits."""

    def __init__(self, values: dict[str, np.ndarray]) -> None:
        self._values = values

    def read(self, operand: str, dtype: np.dtype) -> np.ndarray:
        value = self._values.get(operand)
        if value is None:
            return ~self.read(operand[1:], dtype) if operand[0] == "!" else _constant(operand, dtype)
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            value = value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[dtype.itemsize])
        return value.view(dtype)

    def write(self, name: str, value: np.ndarray, lanes: np.ndarray) -> None:
        """Vectors are replaced and never changed, so several registers may share one."""
        if lanes is not ALL_LANES:
            value = np.where(lanes, value, self.read(name, value.dtype))
        self._values[name] = value

    def read_many(self, operands: Iterable[str], dtype: np.dtype) -> np.ndarray:
        """One row for each."""
        return np.array([self.read(operand, dtype) for operand in operands])

    def write_many(self, names: Iterable[str], rows: np.ndarray, lanes: np.ndarray) -> None:
        for name, row in zip(names, np.ascontiguousarray(rows), strict=True):
            self.write(name, row, lanes)

    def number(self, operand: str, dtype: np.dtype = U32, lane: int = 0) -> int:
        return int(self.read(operand, dtype)[lane])

    def address(self, operand: Address) -> np.ndarray:
        """Sums wrap at the width of the register."""
        base = self._values.get(operand.base)
        if base is not None and base.itemsize == 8:
            return base.view(S64) + operand.offset
        return (self.read(operand.base, S32) + operand.offset).astype(S64)


@cache
def _constant(operand: str, dtype: np.dtype) -> np.ndarray:
    """A number as PTX writes it. The compiler also reads registers that nothing wrote, where any value will do."""
    if _DECLARED.fullmatch(operand):
        bits = 0
    elif operand.startswith(("0f", "0d")):
        bits = int(operand[2:], 16)
    elif re.match(r"-?\d", operand):
        bits = int(operand.removesuffix("U"), 0)
    else:
        raise NotImplementedError(f"the interpreter has no register {operand}")
    if dtype == PRED:
        return np.full(WARP, bits != 0)
    return np.full(WARP, bits % 256**dtype.itemsize, UNSIGNED[dtype.itemsize]).view(dtype)
