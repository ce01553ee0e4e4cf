"""How each family of checkpoints stores a weight, and how its tensors become the arguments of `from_parts`.

Tensors go by their role, which `files.py` reads from their names. A weight's shape is `(N, K)`, or `(E, N, K)` where
the file holds a stack of experts. Dtypes are spelled as in safetensors' headers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._typing import FormatName
from ...formats.format import FORMATS, Encoding, Shape
from ...formats.layouts import ceil_div

Parts = dict[str, Any]

E4M3 = ("F8_E4M3",)
WIDE = ("F32", "BF16", "F16")
_E8M0 = ("F8_E8M0", "U8")
_BYTES = ("U8", "I8")
_WORDS = ("I32",)
_INTEGERS = ("I32", "I64")

_CODES_PER_WORD = 8
_DEFAULT_ZERO_POINT = 8
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLE_OF_ROW = (0, 4, 1, 5, 2, 6, 3, 7)  # A word's nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7.


class Expected(NamedTuple):
    """What the tensor of one role must be."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]  # Any of these.
    required: bool = True


class WrongValues(Exception):
    """A tensor of the right shape holds something that cannot be loaded."""

    def __init__(self, role: str, problem: str) -> None:
        super().__init__(problem)
        self.role = role


@dataclass(frozen=True)
class Layout:
    """One way to store a weight."""

    format: FormatName

    def expected(self, shape: Shape) -> dict[str, Expected]:
        """Every role that may be present."""
        raise NotImplementedError

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        """The keyword arguments of `from_parts`, from tensors that are as expected."""
        raise NotImplementedError


def _scalars(shape: Shape) -> tuple[Shape, ...]:
    """The shapes of one number for each matrix."""
    stack = shape[:-2]
    return tuple(dict.fromkeys([stack, (*stack, 1), (*stack, 1, 1), (), (1,)]))


def _check_symmetric(tensors: dict[str, torch.Tensor]) -> None:
    if "zero_points" in tensors and tensors["zero_points"].float().any():
        raise WrongValues("zero_points", "must be all zeros for floating-point weights")


@dataclass(frozen=True)
class FP8(Layout):
    """E4M3 values with a scale for each block, each row or, with `per_tensor`, each matrix."""

    per_tensor: bool = False

    def expected(self, shape: Shape) -> dict[str, Expected]:
        if self.per_tensor:
            scale_shapes = _scalars(shape)
        elif self.format == "fp8_channel":
            scale_shapes = ((*shape[:-1], 1), shape[:-1])
        else:
            scale_shapes = (Encoding(self.format).grid(shape),)
        return {
            "values": Expected(E4M3, (shape,)),
            "scales": Expected(_E8M0 if self.format == "mxfp8" else WIDE + _E8M0, scale_shapes),
            "zero_points": Expected(E4M3 + WIDE, scale_shapes, required=False),
        }

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        _check_symmetric(tensors)
        scales = _e8m0_as_bytes(tensors["scales"])
        if self.per_tensor:
            scales = scales.reshape(-1, 1).expand(shape[0] if len(shape) == 3 else 1, shape[-2])
        if self.format == "fp8_channel":
            scales = scales.reshape(*shape[:-1], 1).contiguous()
        return {"values": tensors["values"], "scales": scales}


def _e8m0_as_bytes(scales: torch.Tensor) -> torch.Tensor:
    """Bytes mean the same to `from_parts`, and torch can do more with them."""
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


@dataclass(frozen=True)
class FP4(Layout):
    """E2M1 values, two a byte. NVFP4 has a global scale, whose role says whether it multiplies or divides."""

    global_role: str | None = None

    def expected(self, shape: Shape) -> dict[str, Expected]:
        grid = Encoding(self.format).grid(shape)
        block = FORMATS[self.format].scale.block[1] or 0
        in_rows = (*shape[:-1], shape[-1] // 2)
        in_blocks = (*grid, block // 2)  # gpt-oss
        expected = {
            "values": Expected(_BYTES, (in_rows,) if shape[-1] % block else (in_rows, in_blocks)),
            "scales": Expected(E4M3 if self.format == "nvfp4" else _E8M0, (grid,)),
            "zero_points": Expected(E4M3 + WIDE, (grid,), required=False),
            "shape": Expected(_INTEGERS, ((len(shape),),), required=False),
        }
        if self.global_role:
            expected[self.global_role] = Expected(WIDE, _scalars(shape))
        return expected

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        _check_symmetric(tensors)
        _check_shape(tensors, shape)
        values = tensors["values"].view(torch.uint8).reshape(*shape[:-1], -1)
        parts = {"values": values, "scales": _e8m0_as_bytes(tensors["scales"])}
        if self.global_role:
            factor = tensors[self.global_role].float().reshape(-1)
            parts["tensor_scale"] = 1 / factor if self.global_role == "divisor" else factor
        return parts


def _check_shape(tensors: dict[str, torch.Tensor], shape: Shape) -> None:
    if "shape" in tensors and tuple(tensors["shape"].tolist()) != shape:
        raise WrongValues("shape", f"is {tensors['shape'].tolist()}, but the model's weight is {list(shape)}")


@dataclass(frozen=True)
class Int4(Layout):
    """What the layouts of 4-bit integers share."""

    group_size: int | None = None  # None is one group a row.
    order_setting: str = ""  # The key and value that say whether groups are shuffled, for a message.

    def groups(self, depth: int) -> int:
        """How many a row has."""
        return ceil_div(depth, self.group_size or depth)

    def finish(self, parts: Parts, tensors: dict[str, torch.Tensor], depth: int) -> Parts:
        """Adds the group size, once the groups are known to be consecutive."""
        group_size = self.group_size or depth
        if "group_index" in tensors:
            index = tensors["group_index"]
            if (index != torch.arange(depth, device=index.device) // group_size).any():
                problem = f"shuffles the groups ({self.order_setting}), and fusemm reads only consecutive ones"
                raise WrongValues("group_index", problem)
        return parts | {"group_size": group_size}


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """The codes in little-endian words, one a byte, along the last axis."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def _bytes(words: torch.Tensor) -> torch.Tensor:
    # Flattened first: an axis of length 1 may have any stride, which `view` refuses.
    return words.contiguous().flatten().view(torch.uint8).reshape(*words.shape[:-1], -1)


@dataclass(frozen=True)
class PackedInt4(Int4):
    """compressed-tensors: words along K, and zero points in words along N."""

    symmetric: bool = True

    def expected(self, shape: Shape) -> dict[str, Expected]:
        *stack, rows, depth = shape
        groups = self.groups(depth)
        zero_point_shape = (*stack, ceil_div(rows, _CODES_PER_WORD), groups)
        scale_shapes = ((*stack, rows, groups), (*stack, rows)) if groups == 1 else ((*stack, rows, groups),)
        return {
            "values": Expected(_WORDS, ((*stack, rows, ceil_div(depth, _CODES_PER_WORD)),)),
            "scales": Expected(WIDE, scale_shapes),
            "zero_points": Expected(_WORDS, (zero_point_shape,), required=not self.symmetric),
            "shape": Expected(_INTEGERS, ((len(shape),),), required=False),
            "group_index": Expected(_INTEGERS, ((*stack, depth),), required=False),
        }

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        _check_shape(tensors, shape)
        rows, depth = shape[-2:]
        parts = {
            "values": _bytes(tensors["values"])[..., : depth // 2].contiguous(),
            "scales": tensors["scales"].reshape(*shape[:-1], -1),
        }
        if "zero_points" in tensors:
            parts["zero_points"] = _nibbles(tensors["zero_points"].mT)[..., :rows].mT.contiguous()
        return self.finish(parts, tensors, depth)


@dataclass(frozen=True)
class GPTQ(Int4):
    """Everything is transposed. Words run along K, and those of the zero points along N."""

    stores_zero_minus_one: bool = True  # Version 1 does.

    def expected(self, shape: Shape) -> dict[str, Expected]:
        *stack, rows, depth = shape
        groups = self.groups(depth)
        return {
            "values": Expected(_WORDS, ((*stack, ceil_div(depth, _CODES_PER_WORD), rows),)),
            "scales": Expected(WIDE, ((*stack, groups, rows),)),
            "zero_points": Expected(_WORDS, ((*stack, groups, ceil_div(rows, _CODES_PER_WORD)),)),
            "group_index": Expected(_INTEGERS, ((*stack, depth),), required=False),
        }

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        rows, depth = shape[-2:]
        zero_words = tensors["zero_points"]
        if self.stores_zero_minus_one:
            # To the whole word: where a zero point is 0, the subtraction borrowed from its neighbour.
            zero_words = (zero_words.long() + _ONE_IN_EACH_NIBBLE).int()
        parts = {
            "values": _bytes(tensors["values"].mT)[..., : depth // 2].contiguous(),
            "scales": tensors["scales"].mT.contiguous(),
            "zero_points": _nibbles(zero_words)[..., :rows].mT.contiguous(),
        }
        return self.finish(parts, tensors, depth)


@dataclass(frozen=True)
class AWQ(Int4):
    """Everything is transposed, and all words run along N, in an order of their own."""

    def expected(self, shape: Shape) -> dict[str, Expected]:
        *stack, rows, depth = shape
        groups = self.groups(depth)
        words = ceil_div(rows, _CODES_PER_WORD)
        return {
            "values": Expected(_WORDS, ((*stack, depth, words),)),
            "scales": Expected(WIDE, ((*stack, groups, rows),)),
            "zero_points": Expected(_WORDS, ((*stack, groups, words),)),
        }

    def parts(self, tensors: dict[str, torch.Tensor], shape: Shape) -> Parts:
        rows, depth = shape[-2:]
        codes = _awq_codes(tensors["values"], rows)
        pairs = codes[..., 0::2, :] | (codes[..., 1::2, :] << 4)
        parts = {
            "values": pairs.mT.contiguous(),
            "scales": tensors["scales"].mT.contiguous(),
            "zero_points": _awq_codes(tensors["zero_points"], rows).mT.contiguous(),
        }
        return self.finish(parts, tensors, depth)


def _awq_codes(words: torch.Tensor, rows: int) -> torch.Tensor:
    by_word = _nibbles(words).unflatten(-1, (-1, _CODES_PER_WORD))
    return by_word[..., list(_AWQ_NIBBLE_OF_ROW)].flatten(-2)[..., :rows]


def join(matrices: list[Parts], experts: int) -> Parts:
    """The parts of a stack of experts, from those of its matrices: each expert's one, or its gate and then its up."""
    joined = {name: value for name, value in matrices[0].items() if not isinstance(value, torch.Tensor)}
    if any("zero_points" in parts for parts in matrices):
        for parts in matrices:
            parts.setdefault("zero_points", torch.full_like(parts["scales"], _DEFAULT_ZERO_POINT, dtype=torch.uint8))
    for name in [name for name in matrices[0] if name not in joined]:
        arrays = [parts.pop(name) for parts in matrices]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [_as_float32(array) for array in arrays]
        # As bytes, since not every release of torch can concatenate FP8.
        whole = torch.cat([_bytes(array) for array in arrays]).view(arrays[0].dtype)
        joined[name] = whole.unflatten(0, (experts, -1))
    return joined


def _as_float32(scales: torch.Tensor) -> torch.Tensor:
    """Exact for every dtype that scales are stored in."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def without_default_zero_points(parts: Parts) -> Parts:
    """A symmetric GPTQ model stores zero points that are all 8, which kernels need not read."""
    if "zero_points" in parts and (parts["zero_points"] == _DEFAULT_ZERO_POINT).all():
        return {name: value for name, value in parts.items() if name != "zero_points"}
    return parts
