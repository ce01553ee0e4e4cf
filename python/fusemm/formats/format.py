"""Weight formats as data. A weight is `(value - zero point) * scale * tensor scale`.

One `declare(Format(...))` is all that a format needs to run in `quantize`, `dequantize` and the layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .dtypes import BF16, BITS, E4M3, E8M0, F32, FP4, U4, U8, WIDE
from .layouts import ATOM_SHAPE, atom_counts, ceil_div

Shape = tuple[int, ...]
Block = tuple[int | None, int | None]  # How many elements share a number along (N, K). None is the whole axis.

PART_NAMES = ("values", "scales", "zero_points", "tensor_scale")


class Part(NamedTuple):
    """What one array of a quantised tensor must be."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]  # Any of these.
    required: bool = True


@dataclass(frozen=True)
class Scale:
    """One number for each block of a matrix. The last blocks may be cut short."""

    dtype: str  # The one that `quantize` makes.
    block: Block
    in_atoms: bool = False  # Stored as the fusions take it. The block must then be (1, 16) or (1, 32).

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those that it may be stored in. Bytes stand for E8M0."""
        if self.dtype == E8M0:
            return (E8M0, U8)
        if self.dtype in WIDE:
            return (*WIDE, E8M0, U8)
        return (self.dtype,)


@dataclass(frozen=True)
class Format:
    """How a weight of shape `(N, K)` or `(E, N, K)` is stored."""

    name: str
    values: str  # A dtype. Those of 4 bits lie two a byte along K, the first in the low bits.
    scale: Scale
    zero_point: int | None = None  # Of unsigned codes. A tensor may bring its own, one for each scale.
    has_group_size: bool = False  # Each tensor chooses its block along K; the scale's is the default.
    needs_tensor_scale: bool = False  # The scales have little range, so `quantize` adds a factor for each expert.

    @property
    def values_per_element(self) -> int:
        """How many values an element of the stored array holds."""
        return 2 if BITS[self.values] == 4 else 1

    @property
    def stored_dtype(self) -> str:
        """Of the array of values."""
        return U8 if BITS[self.values] == 4 else self.values


FORMATS: dict[str, Format] = {}


def declare(format: Format) -> Format:
    """Makes a format known by its name."""
    if FORMATS.setdefault(format.name, format) != format:
        raise ValueError(f"format {format.name!r} is already declared otherwise")
    return format


def format_named(name: str) -> Format:
    """The declared format, or an error that lists them."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(repr(known) for known in FORMATS)}; got {name!r}")
    return FORMATS[name]


declare(Format("mxfp8", E4M3, Scale(E8M0, (1, 32), in_atoms=True)))
declare(Format("mxfp4", FP4, Scale(E8M0, (1, 32), in_atoms=True)))
declare(Format("nvfp4", FP4, Scale(E4M3, (1, 16), in_atoms=True), needs_tensor_scale=True))
declare(Format("fp8_block", E4M3, Scale(F32, (128, 128))))
declare(Format("fp8_channel", E4M3, Scale(F32, (1, None))))
declare(Format("int4", U4, Scale(BF16, (1, 128)), zero_point=8, has_group_size=True))


class Encoding(NamedTuple):
    """All of a quantised tensor but its arrays. It is hashable, and `Encoding(*json.loads(json.dumps(e))) == e`.

    It holds no sizes, so that it stays true when the arrays are sliced, stacked or sharded. `shape_of` gives them.
    """

    format: str
    group_size: int | None = None  # Only if the format has one. There, None is one group a row.
    norm_const: float = 1.0  # Divides every weight.
    folds_tensor_scale: bool = False  # `QuantizedTensor.scales` includes the tensor scale.
    shares_tensor_scale: bool = False  # It was given as one number, and is stored for each expert.

    @property
    def block(self) -> Block:
        """The elements that share a scale and a zero point."""
        format = FORMATS[self.format]
        if format.has_group_size:
            return (format.scale.block[0], self.group_size)
        return format.scale.block

    def shape_of(self, stored_shape: Sequence[int]) -> Shape:
        """The weight's shape, from that of its array of values."""
        return (*stored_shape[:-1], stored_shape[-1] * FORMATS[self.format].values_per_element)

    def grid(self, shape: Shape) -> Shape:
        """The shape of a plain array with one element for each block."""
        block_rows, block_depth = self.block
        down = 1 if block_rows is None else ceil_div(shape[-2], block_rows)
        across = 1 if block_depth is None else ceil_div(shape[-1], block_depth)
        return (*shape[:-2], down, across)

    def parts(self, shape: Shape) -> dict[str, Part]:
        """The arrays that a weight of this shape is stored in. In a stack, each has the experts on its first axis."""
        format = FORMATS[self.format]
        stack = shape[:-2]
        scale_shape = self.grid(shape)
        if format.scale.in_atoms:
            scale_shape = (*stack, *atom_counts(scale_shape[-2], scale_shape[-1], block=1), *ATOM_SHAPE)
        tensor_scale_shapes = [stack, (*stack, 1)]
        if shape[-2] % 2 == 0:
            tensor_scale_shapes.append((*stack, 2))
        parts = {
            "values": Part((format.stored_dtype,), ((*shape[:-1], shape[-1] // format.values_per_element),)),
            "scales": Part(format.scale.dtypes, (scale_shape,)),
            "tensor_scale": Part(WIDE, tuple(tensor_scale_shapes), required=False),
        }
        if format.zero_point is not None:
            parts["zero_points"] = Part((U8,), (self.grid(shape),), required=False)
        return parts


def stored_group_size(format: Format, group_size: int | None, depth: int) -> int | None:
    """A caller's `group_size`, checked, as an `Encoding` holds it."""
    if not format.has_group_size:
        if group_size is not None:
            raise ValueError(f"group_size must be None for {format.name!r}, whose blocks are fixed; got {group_size!r}")
        return None
    if group_size is None:
        group_size = format.scale.block[1]
    elif isinstance(group_size, bool) or not hasattr(group_size, "__index__") or group_size < 1:
        raise ValueError(f"group_size must be a positive integer, got {group_size!r}")
    # Kernels are compiled for a block size, so a row's length must not pass for one.
    return None if group_size is None or group_size >= depth else int(group_size)
