"""`@fusemm.epilogue`: a user's formula as a whole fusion, built with the calls that the catalogue's definitions use."""

import inspect
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

from .._typing import Array, DType, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, F32, FP8, HALF, WIDE
from ..formats.layouts import COLUMNS
from ..formula.declarations import KINDS, Reduction
from ..formula.values import Value, as_value
from ..program.call import GROUPS, Call
from ..program.epilogue import GATE_LAYOUTS, Epilogue
from .base import Fusion, FusionAPI
from .products import NARROW, dense_product, grouped_product, input_dtype
from .results import store_result

_OPERANDS = ("a_tensor", "b_tensor", "padded_offsets", "sfa_tensor", "sfb_tensor", "sf_vec_size")
_RESERVED = (*_OPERANDS, "out_dtype", "current_stream", "n", "b_major", "b_ptrs", "sfb_ptrs")


class CustomFusion:
    """Call it as a wrapper, with NumPy, torch or JAX arrays, under `jit` too. `API` is its class."""

    def __init__(self, formula: Callable[..., Any], gated: bool, gate_layout: Any) -> None:
        if gate_layout not in GATE_LAYOUTS:
            raise ValueError(f"gate_layout must be one of {', '.join(GATE_LAYOUTS)}; got {gate_layout!r}")
        self._formula, self._gated, self._gate_layout = formula, gated, gate_layout
        self.__doc__, self.__name__ = formula.__doc__, formula.__name__
        hints, self._inputs = get_type_hints(formula, include_extras=True), {}
        for name, parameter in [*inspect.signature(formula).parameters.items()][1:]:
            kind = (get_args(hints.get(name)) or [None])[-1]
            if kind not in KINDS:
                raise TypeError(f"{self.__name__}'s parameter {name} needs an annotation such as formula.RowVector")
            if name in _RESERVED:
                raise TypeError(f"{self.__name__}'s parameter {name} has a name that the fusion's own arguments use")
            self._inputs[name] = str(kind), None if parameter.default is parameter.empty else float(parameter.default)
        one = as_value(1.0)  # A dry run finds the results' names.
        samples = {name: (one, one) if self._is_wide(kind) else one for name, (kind, _) in self._inputs.items()}
        self._outputs = list(self._results(samples, (one, one) if gated else one))
        self._fusion = Fusion(self._define, *self._outputs)
        self.wrapper = self.jax = self
        self.API = type(self.__name__, (_CustomAPI,), {"fusion": self._fusion, "_known": self._check_names})

    def _results(self, inputs: dict[str, Any], acc: Any) -> dict[str, Any]:
        results = self._formula(acc, **inputs)
        results = results if isinstance(results, dict) else {"d": results}
        if not results or set(results) & set(self._inputs):
            raise TypeError(f"{self.__name__} must return at least one result, and none named like a parameter")
        return results

    def _is_wide(self, kind: str) -> bool:
        return kind == "wide_tile" or (kind == "per_column" and self._gated)

    def _read(self, e: Epilogue, name: str, kind: str, default: float | None) -> Any:
        if not e.call.has(name):
            if default is None:
                e.call.fail(name, "is required")
            return (as_value(default),) * 2 if self._is_wide(kind) else as_value(default)
        if kind == "scalar":
            return e.scalar(name, 0.0)
        value = e.tile(name, (*WIDE, *FP8), kind == "wide_tile") if kind.endswith("tile") else getattr(e, kind)(name)
        return e.split(value) if self._is_wide(kind) else value

    def _define(self, call: Call) -> None:
        scaled, shape = call.has("sfa_tensor"), {"gated": self._gated, "gate_layout": self._gate_layout}
        if call.has("padded_offsets"):
            e, _ = grouped_product(call, NARROW if scaled else HALF, **shape)
        else:
            e, _ = dense_product(call, NARROW if scaled else (*HALF, *FP8), scaled=scaled, **shape)
        inputs = {name: self._read(e, name, *declared) for name, declared in self._inputs.items()}
        for name, result in self._results(inputs, e.split(e.acc) if self._gated else e.acc).items():
            self._write(e, name, *(result if isinstance(result, Reduction) else ("store", result)))
        e.finish()

    def _write(self, e: Epilogue, name: str, kind: str, result: Any) -> None:
        call, groups, sides = e.call, e.problem.groups, result if isinstance(result, tuple) else (result,)
        if not all(isinstance(side, Value) for side in sides) or len(sides) > (1 + (kind in ("store", "column_sum"))):
            raise TypeError(f"{self.__name__}'s result {name} must be a formula of its parameters, got {result!r}")
        value = e.join(*sides) if len(sides) == 2 else sides[0]
        if kind == "store":
            usual = input_dtype(e) if input_dtype(e) in HALF else BF16
            return store_result(e, name, e.output_dtype(name, "out_dtype", (*WIDE, *FP8), usual), value)
        rows, width, batch = e.shape(len(sides) == 2)
        if kind == "row_sum":
            call.allocate(
                name, F32, (rows,) if batch == 1 else (batch, rows) if call.groups_first else (rows, batch), fill=0
            )
            e.add_row_sums(e.row_view(name), value)
        elif kind == "column_sum":
            call.allocate(name, F32, (groups, width), fill=0)
            e.add_column_sums(call.vector(name, WIDE, (GROUPS, groups), (COLUMNS, width)), value)
        else:
            call.allocate(name, F32, (groups,), fill=0)
            e.raise_amax(call.vector(name, (F32,), (GROUPS, groups)), value)
        return call.output(name)

    def _check_names(self, given: dict[str, Any]) -> None:
        if unknown := set(given) - {*_OPERANDS, *self._inputs, *self._outputs}:
            raise TypeError(f"{self.__name__} got unexpected arguments: {', '.join(sorted(unknown))}")

    def __call__(
        self,
        a_tensor: Array,
        b_tensor: Array,
        padded_offsets: Array = None,
        *,
        out_dtype: DType = None,
        current_stream: Stream = None,
        **named: Any,
    ) -> TupleDict:
        """Grouped if `padded_offsets` is given. `named` holds the formula's inputs, scales, and any ready outputs."""
        self._check_names(named)
        operands = {"a_tensor": a_tensor, "b_tensor": b_tensor, "padded_offsets": padded_offsets}
        return self._fusion.wrap(operands | named | {"out_dtype": out_dtype, "current_stream": current_stream})


class _CustomAPI(FusionAPI):
    """The constructor and `execute` both take the wrapper's arguments by name, every output included."""

    _known: Any

    def __init__(self, **samples: Any) -> None:
        self._known(samples)
        is_array = {name: hasattr(value, "shape") and len(value.shape) > 0 for name, value in samples.items()}
        super().__init__({f"sample_{name}" if is_array[name] else name: value for name, value in samples.items()})

    def _execute_name(self, sample: str) -> str:
        return sample

    def execute(self, current_stream: Stream = None, **arrays: Any) -> None:
        self._known(arrays)
        self._execute({"self": self, **arrays, "current_stream": current_stream})


def epilogue(formula: Callable[..., Any] | None = None, *, gated: bool = False, gate_layout: str = "halves") -> Any:
    """Makes a fusion of `formula(acc, **inputs)`. With `gated`, `acc` is the pair `(gate, up)`.

    Each input is annotated with its kind, from `fusemm.formula`. The formula returns one result, or a dict of them: a
    value, a pair to be stored as gate and up, or a `row_sum`, `column_sum` or `amax`.
    """
    if formula is None:
        return lambda function: CustomFusion(function, gated, gate_layout)
    return CustomFusion(formula, gated, gate_layout)
