"""What a layer declares, so that one piece of code can hand any of them to torch or to JAX."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from .._typing import Array, GateLayout
from ..engine.operation import Operation
from ..engine.overlap import check_separate
from ..formats.format import Encoding
from ..program.call import Call
from .activation import NEUTRAL, Constants
from .outlook import LayerOutlook

Shape = tuple[Any, ...]  # Under torch.compile the extents are symbolic.
Shapes = Mapping[str, Shape]  # Of each given array, as it is stored.


class Role(Enum):
    """What an input is to its layer. Everything that treats inputs differently asks this, and never a name."""

    TOKENS = "tokens"
    WEIGHT = "weight"  # May be quantised, may accumulate its gradient, and gives that gradient its own layout.
    FP8_COPY = "FP8 copy"  # Of a weight, and always quantised. It stands in for the weight in one product.
    ADAPTER = "adapter"  # One matrix of a LoRA pair, in any wide dtype.
    BIAS = "bias"
    ROUTER_WEIGHT = "router weight"
    INDEX = "index"
    GROUP_ENDS = "group ends"  # Running totals, which the kernels read as compact int32.


class Input(NamedTuple):
    """One array argument of a layer.

    `axes` has a letter for each: T for tokens, C for a token's choices, E for experts, K for the input's width, H for
    the width between two projections, N for the result's, and R for an adapter's rank. "E?" is there only with
    `group_ends`, and "2H" is H or, with a gate, twice that. `Options.transposed` swaps the last two axes of a `WEIGHT`.
    """

    name: str
    role: Role
    axes: str
    may_be_pair: bool = False  # Of gate and up. The gate then goes by this name, and up by `second_half` of it.
    is_half: bool = False  # Along N or 2H it has only gate's rows or up's, as that second member has.

    @property
    def is_differentiable(self) -> bool:
        """Whether it gets a gradient, unless it is quantised."""
        return self.role not in (Role.INDEX, Role.GROUP_ENDS, Role.FP8_COPY)

    @property
    def is_operand(self) -> bool:
        """Whether it is a side of a product. These share one dtype, which autocast chooses."""
        return self.role in (Role.TOKENS, Role.WEIGHT)

    @property
    def is_per_token(self) -> bool:
        """Whether it has a row for each token."""
        return self.axes.startswith("T")

    def has_column_major_gradient(self, strides: Sequence[Any]) -> bool:
        """A weight's gradient takes the weight's own major. Any other is row-major."""
        return self.role is Role.WEIGHT and len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


PAIR_TYPES = (tuple, list)  # What a user may hold two arrays in.


def second_half(name: str) -> str:
    """What up is called, where a weight is given as the pair (gate, up)."""
    return f"{name}[1]"


class Packing(NamedTuple):
    """How a quantised weight is to be read. Its values go by its own name, and its other parts by longer ones."""

    weight: str
    encoding: Encoding


class Options(NamedTuple):
    """All of a call but its arrays. Fields may be numbers, strings, None, and tuples or named tuples of those."""

    activation: str = ""
    constants: Constants = NEUTRAL
    gate_layout: GateLayout = "halves"
    transposed: bool = False  # Weights are (K, N).
    out_dtype: str = ""
    has_start: bool = False  # `group_ends` begins with the first group's start.
    idle_sms: int = 0
    packings: tuple[Packing, ...] = ()
    precision: str | None = None
    total_experts: int = 0  # That the ids range over, if some are held elsewhere.
    lora_scale: float = 1.0
    batch_invariant: bool = True
    exchange: tuple[Any, ...] = ()  # How tokens reach experts that other ranks hold.

    def encoding(self, name: str) -> Encoding | None:
        """That of the weight `name`, if it is quantised."""
        for packing in self.packings:
            if packing.weight == name:
                return packing.encoding
        return None

    def weight_sizes(self, shapes: Shapes, name: str) -> Shape:
        """(N, K), of both halves together if it is a pair."""
        encoding = self.encoding(name)
        if encoding is not None:
            width, depth = encoding.shape_of(shapes[name])[-2:]
        elif self.transposed:
            depth, width = shapes[name][-2:]
        else:
            width, depth = shapes[name][-2:]
        return (2 * width, depth) if second_half(name) in shapes else (width, depth)


class Result(NamedTuple):
    """An array that the forward pass makes."""

    shape: Shape
    dtype: str = ""  # Empty for that of the tokens.


Results = dict[str, Result]


def gradient_name(name: str) -> str:
    """What an input's gradient is called among the arrays of a backward pass."""
    return f"grad.{name}"


class Layer:
    """A differentiable function, declared once for every framework.

    Args:
        name: Also that of its operators in torch.
        inputs: The first holds the tokens, and decides the framework and the dtype.
        results: From shapes, options and `save`: "y" first, and with `save` what the backward pass needs.
        forward: The definition that makes those.
        backward: The definition that takes them and "grad", and makes the gradients that are wanted.
    """

    def __init__(
        self,
        name: str,
        inputs: Iterable[Input],
        results: Callable[[Shapes, Options, bool], Results],
        forward: Callable[[Call], None],
        backward: Callable[[Call], None],
    ) -> None:
        self.name = name
        self.inputs: dict[str, Input] = {}
        for declared in inputs:
            self.inputs[declared.name] = declared
            if declared.may_be_pair:
                second = second_half(declared.name)
                self.inputs[second] = Input(second, declared.role, declared.axes, is_half=True)
        self.results = results
        self.forward = Operation(forward)
        self.backward = Operation(backward)
        # Worked out here, since every call asks.
        self.first = next(iter(self.inputs))
        self.forward.outlook = LayerOutlook(self)
        self.weights = self._names(lambda declared: declared.role is Role.WEIGHT)
        self._projections = sum(not self.inputs[name].is_half for name in self.weights)
        self.adapters = self._names(lambda declared: declared.role is Role.ADAPTER)
        self.group_ends = self._names(lambda declared: declared.role is Role.GROUP_ENDS)
        self.operands = self._names(lambda declared: declared.is_operand)
        self.differentiable = self._names(lambda declared: declared.is_differentiable)

    def _names(self, chosen: Callable[[Input], bool]) -> tuple[str, ...]:
        return tuple(name for name, declared in self.inputs.items() if chosen(declared))

    def trainable(self, options: Options) -> tuple[str, ...]:
        """The inputs that can have a gradient: quantised weights are frozen."""
        if not options.packings:
            return self.differentiable
        return tuple([name for name in self.differentiable if options.encoding(name) is None])

    def run_forward(self, arrays: Mapping[str, Array], options: Options, save: bool) -> dict[str, Array]:
        """The arrays of `results`. Seeing to torch's dispatch modes is left to the caller, here and below."""
        arguments = {**arrays, "options": options, "save": save}
        return self.forward.runner(arguments, True, False)(arguments, None)

    def run_into(self, arrays: Mapping[str, Array], options: Options, out: Array) -> None:
        """Writes the result into `out`. Between two projections the tokens are done with, so it may overlap those."""
        arguments = {**arrays, "out": out, "options": options, "save": False}
        runner = self.forward.runner(arguments, True, False)
        check_separate(runner, arguments, "out", exempt=(self.first,) if self._projections > 1 else ())
        runner(arguments, None)

    def run_backward(self, arrays: dict[str, Any], options: Options, wanted: tuple[str, ...]) -> dict[str, Array]:
        """`arrays` holds the inputs, what was saved, and "grad". A weight's gradient among them is added to.

        The dictionary is changed: what was saved leaves it, to be freed after its last use if nothing else holds it.
        """
        arrays["options"] = options
        arrays["wanted"] = wanted
        return self.backward.runner(arrays, True, False)(arrays, None)
