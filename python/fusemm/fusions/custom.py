"""`@fusemm.epilogue`: a user's formula as a whole fusion, built with the calls that the catalogue's definitions use."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, get_args, get_type_hints, overload

from .._naming import NamedAfterFunction
from .._typing import Array, DType, GateLayout, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, F32, FP8, HALF, WIDE
from ..formats.layouts import COLUMNS
from ..formula.declarations import KINDS, GateAndUp, Reduction
from ..formula.values import Node, Value, as_number, as_value, where
from ..program.call import GROUPS, Call
from ..program.epilogue import Epilogue
from .base import Fusion, FusionAPI
from .products import NARROW, dense_product, grouped_product, input_dtype
from .results import store_result

UserFormula = Callable[..., Any]

_OPERANDS = ("a_tensor", "b_tensor", "padded_offsets", "sfa_tensor", "sfb_tensor", "sf_vec_size")
_RESERVED = (*_OPERANDS, "out_dtype", "current_stream", "n", "b_major", "b_ptrs", "sfb_ptrs")
_TILE_DTYPES = (*WIDE, *FP8)
# What the instructions that read neighbouring elements are to find past the problem's edge.
_PADDING = {"block_max": -math.inf, "swap": 0.0}


class _Input(NamedTuple):
    kind: str
    default: float | None


class _Result(NamedTuple):
    kind: str  # "store", or that of a `Reduction`.
    sides: tuple[Value, ...]  # One value, or gate and up.


def _with_padding(e: Epilogue, value: Value) -> Value:
    """Masks the inputs of `block_max` and `swap`, which the catalogue's formulas do for themselves."""
    rewritten: dict[Node, Node] = {}

    def rewrite(node: Node) -> Node:
        if node not in rewritten:
            inputs = tuple(map(rewrite, node.inputs))
            if node.op in _PADDING:
                inside = e.masked(as_value(1.0)) > 0.0
                inputs = where(inside, Value(*inputs), _PADDING[node.op]).parts
            rewritten[node] = Node(node.op, inputs, node.detail)
        return rewritten[node]

    return Value(*map(rewrite, value.parts))


def _write(e: Epilogue, name: str, result: _Result) -> None:
    call = e.call
    sides = [_with_padding(e, side) for side in result.sides]
    is_wide = len(sides) == 2
    value = e.join(*sides) if is_wide else sides[0]
    if result.kind == "store":
        default_dtype = input_dtype(e) if input_dtype(e) in HALF else BF16
        store_result(e, name, e.output_dtype(name, "out_dtype", _TILE_DTYPES, default_dtype), value)
        return
    rows, width, batch = e.shape(is_wide)
    groups = e.problem.groups
    if result.kind == "row_sum":
        batched_shape = (batch, rows) if call.groups_first else (rows, batch)
        call.allocate(name, F32, (rows,) if batch == 1 else batched_shape, fill=0)
        e.add_row_sums(e.row_view(name), value)
    elif result.kind == "column_sum":
        call.allocate(name, F32, (groups, width), fill=0)
        e.add_column_sums(call.vector(name, WIDE, (GROUPS, groups), (COLUMNS, width)), value)
    else:
        call.allocate(name, F32, (groups,), fill=0)
        e.raise_amax(call.vector(name, (F32,), (GROUPS, groups)), value)
    call.output(name)


class CustomFusion(NamedAfterFunction):
    """A user's fusion, as `fusemm.epilogue` makes it. Call it as a wrapper, on NumPy, torch or JAX arrays.

    Attributes:
        API: Its class, whose constructor and `execute` take the wrapper's arguments by name, outputs included.
        wrapper, jax: The fusion itself, under the names of the catalogue's other two forms.
    """

    def __init__(self, formula: UserFormula, gated: bool, gate_layout: GateLayout) -> None:
        if gate_layout not in get_args(GateLayout):
            raise ValueError(f"gate_layout must be one of {', '.join(get_args(GateLayout))}; got {gate_layout!r}")
        super().__init__(formula)
        self._formula = formula
        self._gated = gated
        self._gate_layout = gate_layout
        self._inputs = self._declared_inputs()
        self._outputs = self._output_names()
        self._fusion = Fusion(self._define, *self._outputs)
        self.wrapper = self
        self.jax = self
        self.API: type[CustomAPI] = type(self.__name__, (CustomAPI,), {"fusion": self._fusion, "owner": self})

    def __repr__(self) -> str:
        return f"<fusemm.epilogue {self.__name__}>"

    def __reduce__(self) -> Any:
        if self._has_replaced_function():
            return self.__qualname__
        return CustomFusion, (self._formula, self._gated, self._gate_layout)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CustomFusion":
        """Like a function, it never changes."""
        return self

    def _declared_inputs(self) -> dict[str, _Input]:
        hints = get_type_hints(self._formula, include_extras=True)
        inputs = {}
        for parameter in list(inspect.signature(self._formula).parameters.values())[1:]:
            name = parameter.name
            annotation = get_args(hints.get(name))
            if not annotation or annotation[-1] not in KINDS:
                raise TypeError(f"{self.__name__}'s parameter {name} needs an annotation such as formula.RowVector")
            if name in _RESERVED:
                raise TypeError(f"{self.__name__}'s parameter {name} has a name that the fusion's own arguments use")
            default = None if parameter.default is parameter.empty else float(parameter.default)
            inputs[name] = _Input(annotation[-1], default)
        return inputs

    def _output_names(self) -> list[str]:
        """Runs the formula on constants, which also shows its mistakes where it is defined."""
        inputs = {name: _constant(1.0, self._is_wide(declared.kind)) for name, declared in self._inputs.items()}
        return list(self._results(_constant(1.0, self._gated), inputs))

    def _results(self, acc: Value | GateAndUp, inputs: dict[str, Any]) -> dict[str, _Result]:
        returned = self._formula(acc, **inputs)
        named = returned if isinstance(returned, dict) else {"d": returned}
        if not named or set(named) & {*self._inputs, *_OPERANDS, "out_dtype", "current_stream"}:
            raise TypeError(f"{self.__name__} must return at least one result, and none named like a parameter")
        return {name: self._checked_result(name, result) for name, result in named.items()}

    def _checked_result(self, name: str, result: Any) -> _Result:
        kind = result.kind if isinstance(result, Reduction) else "store"
        value = result.value if isinstance(result, Reduction) else result
        is_pair = isinstance(value, tuple) and len(value) == 2 and kind in ("store", "column_sum")
        try:
            return _Result(kind, tuple(map(as_number, value if is_pair else [value])))
        except TypeError:
            raise TypeError(
                f"{self.__name__}'s result {name} must be a value, a pair of values, a row_sum or amax of a value, "
                f"or a column_sum of either; got {result!r}"
            ) from None

    def _is_wide(self, kind: str) -> bool:
        return kind == "wide_tile" or (kind == "per_column" and self._gated)

    def _read(self, e: Epilogue, name: str, declared: _Input) -> Value | GateAndUp:
        is_wide = self._is_wide(declared.kind)
        if not e.call.has(name):
            if declared.default is None:
                e.call.fail(name, "is required")
            return _constant(declared.default, is_wide)
        if declared.kind == "scalar":
            return e.scalar(name, 0.0)
        if declared.kind in ("tile", "wide_tile"):
            value = e.tile(name, _TILE_DTYPES, is_wide)
        else:
            value = getattr(e, declared.kind)(name)  # The other kinds are named after the method that reads them.
        return GateAndUp(e.split(value)) if is_wide else value

    def _product(self, call: Call) -> Epilogue:
        scaled = call.has("sfa_tensor")
        options: dict[str, Any] = {"gated": self._gated, "gate_layout": self._gate_layout, "has_precision": False}
        if call.has("padded_offsets"):
            e, _ = grouped_product(call, NARROW if scaled else HALF, **options)
        else:
            e, _ = dense_product(call, NARROW if scaled else (*HALF, *FP8), scaled=scaled, **options)
        return e

    def _define(self, call: Call) -> None:
        e = self._product(call)
        inputs = {name: self._read(e, name, declared) for name, declared in self._inputs.items()}
        acc = GateAndUp(e.split(e.acc)) if self._gated else e.acc
        for name, result in self._results(acc, inputs).items():
            _write(e, name, result)
        e.finish()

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
        """Computes the formula of `a @ b.T`, and returns its results by name.

        Args:
            a_tensor, b_tensor: The operands, shaped as for the catalogue.
            padded_offsets: The running total of rows for each expert, which makes the product a grouped one.
            out_dtype: That of the stored results. By default it is the inputs' if that has 16 bits, or bfloat16.
            current_stream: Where to launch, if not on the library's current stream.
            **named: The formula's own parameters; `sfa_tensor`, `sfb_tensor` and `sf_vec_size` for block-scaled
                operands; and any outputs that are allocated already.
        """
        self._check_names(named)
        operands = {"a_tensor": a_tensor, "b_tensor": b_tensor, "padded_offsets": padded_offsets}
        return self._fusion.wrap(operands | named | {"out_dtype": out_dtype, "current_stream": current_stream})


def _constant(number: float, is_wide: bool) -> Value | GateAndUp:
    value = as_value(number)
    return GateAndUp((value, value)) if is_wide else value


class CustomAPI(FusionAPI):
    """The class of a user's fusion. The constructor and `execute` take arguments by name, every output included."""

    owner: ClassVar[CustomFusion]

    def __init__(self, **samples: Any) -> None:
        self.owner._check_names(samples)
        arguments = {}
        for name, value in samples.items():
            is_array = len(getattr(value, "shape", ())) > 0
            arguments[f"sample_{name}" if is_array else name] = value
        super().__init__(arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`pickle` cannot find a class that was made at run time, but it can find the fusion that holds it."""
        if type(self) is self.owner.API:
            return _blank_instance, (self.owner,), vars(self)
        return super().__reduce_ex__(protocol)

    def _execute_name(self, sample: str) -> str:
        return sample

    def execute(self, current_stream: Stream = None, **arrays: Any) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self.owner._check_names(arrays)
        self._execute({"self": self, **arrays, "current_stream": current_stream})


def _blank_instance(owner: CustomFusion) -> CustomAPI:
    return object.__new__(owner.API)


@overload
def epilogue(formula: UserFormula, *, gated: bool = False, gate_layout: GateLayout = "halves") -> CustomFusion: ...


@overload
def epilogue(
    formula: None = None, *, gated: bool = False, gate_layout: GateLayout = "halves"
) -> Callable[[UserFormula], CustomFusion]: ...


def epilogue(
    formula: UserFormula | None = None, *, gated: bool = False, gate_layout: GateLayout = "halves"
) -> CustomFusion | Callable[[UserFormula], CustomFusion]:
    """Fuses `formula(acc, **inputs)` into the GEMM that makes `acc`. Use it as a decorator, or call it.

    Args:
        formula: Each of its inputs is annotated with its kind, from `fusemm.formula`. It returns one result, which is
            named "d", or a dict of them: a value, a pair to be stored as gate and up, or a `row_sum`, `column_sum` or
            `amax`.
        gated: Whether `acc` is the pair `(gate, up)`.
        gate_layout: Where gate and up lie along the columns of a wide tensor.

    Example:
        @fusemm.epilogue(gated=True)
        def reglu(acc, limit: formula.Scalar = 7.0):
            gate, up = acc
            return formula.clamp(gate, 0.0, limit) * up

        d = reglu(a, b, limit=3.0)["d"]
    """
    if formula is None:
        return partial(CustomFusion, gated=gated, gate_layout=gate_layout)
    return CustomFusion(formula, gated, gate_layout)
