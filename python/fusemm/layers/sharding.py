"""The ways to share a layer's work among devices, read from its inputs' roles and axes. No framework is involved.

A `Split` cuts one lettered axis (see `Input`) into consecutive ranges. Each device runs the layer as usual, on its own
range of the arrays that have that axis and on all of the others. Gradients follow: that of a cut array is cut alike,
and any other is a partial sum. On a mesh, each mesh axis follows one split or none, whatever the others follow.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from ..formats.format import FORMATS, Encoding
from ..formats.layouts import ATOM_BLOCKS, ATOM_ROWS, FP8_BLOCK, ceil_div
from ..formula.record import RUN
from ..program.quantized import argument_names
from .activation import is_gated
from .layer import Layer, Options, Role, Shapes, second_half

TOKENS = "T"
EXPERTS = "E"


class Cut(NamedTuple):
    """Where a split's axis lies in one array.

    Attributes:
        dim: The array's dimension.
        step: How much of the axis one index stands for: 128 for block scales, or 1/2 with gate and up interleaved.
        halved: All of the gate comes before all of up, so a device needs the same range of both halves. No consecutive
            shard holds that: it has to be picked from the whole array.
    """

    dim: int
    step: Fraction = Fraction(1)
    halved: bool = False

    def index_at(self, position: int) -> int:
        """The index at which a range of the axis begins or ends. In a halved array, it counts within a half."""
        return ceil_div(position * self.step.denominator, self.step.numerator)


class Split(NamedTuple):
    """One way to share the work.

    Attributes:
        axis: The letter of the axis that is cut.
        extent: Its length.
        multiple: Ranges may begin only at multiples of this, or be empty.
        cuts: By the name of each array that has the axis, a quantised weight's parts among them.
        result_dim: The dimension of the result that is cut. None if each device makes a partial sum.
        added_once: Biases that every partial sum would include. All devices but one must use zeros for them.
        expert_ids: Arrays of experts' numbers, from which a device subtracts that of its first expert.
        group_ends: Running totals, of which each device needs all. Along tokens it subtracts its first row, and clips
            them to its rows. Along experts it keeps those of its own, after the end before them (`Options.has_start`).
    """

    axis: str
    extent: int
    multiple: int
    cuts: Mapping[str, Cut]
    result_dim: int | None
    added_once: tuple[str, ...]
    expert_ids: tuple[str, ...]
    group_ends: tuple[str, ...]

    def allows(self, starts: Iterable[int]) -> bool:
        """Whether the devices' ranges may begin at these positions."""
        return all(start % self.multiple == 0 or start == self.extent for start in starts)

    def keeps(self, name: str, dim: int) -> bool:
        """Whether an array that is sharded along `dim` can stay so."""
        cut = self.cuts.get(name)
        return cut is not None and cut.dim == dim and not cut.halved


def splits(layer: Layer, shapes: Shapes, options: Options) -> dict[str, Split]:
    """The splits of a valid call, by their letter. `shapes` are those of the whole arrays that were given."""
    axes = {name: input_axes(layer, name, shapes, options) for name in layer.inputs if name in shapes}
    found = (_split(layer, letter, axes, shapes, options) for letter in _letters(layer, shapes, options))
    return {split.axis: split for split in found if split is not None}


def cheapest(candidates: Iterable[Split], sharded_dims: Mapping[str, int], shapes: Shapes) -> Split | None:
    """The split that leaves most elements where they are, or None if each would move them all.

    `sharded_dims` has the dimension of each array that is sharded along the mesh axis in question.
    """

    def kept(split: Split) -> list[int]:
        return [math.prod(shapes[name]) for name, dim in sharded_dims.items() if split.keeps(name, dim)]

    return max(filter(kept, candidates), key=lambda split: sum(kept(split)), default=None)


def input_axes(layer: Layer, name: str, shapes: Shapes, options: Options) -> list[str]:
    """The letter of each dimension of an input, in this call."""
    declared = layer.inputs[name]
    is_grouped = any(ends in shapes for ends in layer.group_ends)
    letters = [letter.strip("2?") for letter in declared.axes.split() if is_grouped or not letter.endswith("?")]
    if declared.role is Role.WEIGHT and options.transposed:
        letters[-2:] = reversed(letters[-2:])
    return letters


def result_axes(layer: Layer) -> list[str]:
    """The letter of each dimension of the result. A layer without weights sums each group's tokens."""
    return [TOKENS, "N"] if layer.weights else [EXPERTS, "N", "K"]


def _projected_axis(layer: Layer) -> str:
    """The columns of the first projection, as declared. Gate and up lie along them."""
    return layer.inputs[layer.weights[0]].axes.split()[-2]


def _letters(layer: Layer, shapes: Shapes, options: Options) -> Iterator[str]:
    yield TOKENS
    if not layer.weights:
        yield from "NK"
        return
    yield EXPERTS
    # Without a gate, a pair's results lie side by side. A range of those is no range of each weight.
    if is_gated(options.activation) or second_half(layer.weights[0]) not in shapes:
        yield _projected_axis(layer).strip("2")
    if not options.activation:  # The activation of a partial sum is of no use.
        yield "K"


def _split(layer: Layer, letter: str, axes: Mapping[str, list[str]], shapes: Shapes, options: Options) -> Split | None:
    def with_role(role: Role) -> tuple[str, ...]:
        return tuple(name for name in axes if layer.inputs[name].role is role)

    cuts: dict[str, Cut] = {}
    extent = 0
    # Rounding to FP8 goes by blocks, which must be the same ones as in the whole call.
    multiple = FP8_BLOCK if options.precision and letter not in (TOKENS, EXPERTS) else 1
    for name, letters in axes.items():
        if letter not in letters or name in layer.group_ends:
            continue
        cut = Cut(letters.index(letter))
        encoding = options.encoding(name)
        extent = (encoding.shape_of(shapes[name]) if encoding else shapes[name])[cut.dim]
        if _holds_gate_and_up(layer, name, letter, shapes, options):
            extent //= 2
            cut = cut._replace(halved=True) if options.gate_layout == "halves" else cut._replace(step=Fraction(1, 2))
            multiple = math.lcm(multiple, RUN if options.gate_layout == "blocks32" else 1)
        parts = _part_cuts(name, encoding, cut, shapes) if encoding else {name: cut}
        if parts is None:
            return None
        cuts |= parts
    if not cuts:
        return None
    multiple = math.lcm(multiple, *(cut.step.numerator for cut in cuts.values()))
    if any(cut.halved for cut in cuts.values()) and extent % multiple:  # Up would begin within a block.
        return None

    result = result_axes(layer)
    result_dim = result.index(letter) if letter in result else None
    return Split(
        axis=letter,
        extent=extent,
        multiple=multiple,
        cuts=cuts,
        result_dim=result_dim,
        added_once=tuple(name for name in with_role(Role.BIAS) if result_dim is None and name not in cuts),
        expert_ids=with_role(Role.INDEX) if letter == EXPERTS else (),
        group_ends=with_role(Role.GROUP_ENDS) if letter in (TOKENS, EXPERTS) else (),
    )


def _holds_gate_and_up(layer: Layer, name: str, letter: str, shapes: Shapes, options: Options) -> bool:
    """Whether an input has two indices for each position along that axis."""
    if not is_gated(options.activation):
        return False
    projected = _projected_axis(layer)
    is_half_of_pair = layer.inputs[name].is_half or second_half(name) in shapes
    return letter == projected.strip("2") and projected in layer.inputs[name].axes.split() and not is_half_of_pair


def _part_cuts(name: str, encoding: Encoding, cut: Cut, shapes: Shapes) -> dict[str, Cut] | None:
    """The cut of a quantised weight, in each of its arrays that differs along that axis. None if it cannot be cut."""
    names = {part: argument for part, argument in argument_names(name).items() if argument in shapes}
    stack_dims = len(shapes[name]) - 2
    if cut.dim < stack_dims:
        return dict.fromkeys(names.values(), cut)

    is_depth = cut.dim > stack_dims
    has_scale_by_half = "tensor_scale" in names and tuple(shapes[names["tensor_scale"]][stack_dims:]) == (2,)
    if has_scale_by_half and not is_depth and not cut.halved:  # A range of rows has other halves than all of them.
        return None

    format = FORMATS[encoding.format]
    steps = {"values": format.values_per_element if is_depth else 1}
    block = encoding.block[is_depth]
    if block is not None:
        steps["scales"] = steps["zero_points"] = block
        if format.scale.in_atoms:
            steps["scales"] = block * ATOM_BLOCKS if is_depth else ATOM_ROWS
    return {names[part]: cut._replace(step=cut.step * step) for part, step in steps.items() if part in names}
