"""The arithmetic of `QuantizeRows`, which its own kernel and the epilogue share so that they give the same bits."""

from ....formats.dtypes import E4M3, FLOAT32_TINY, LARGEST
from . import convert
from .dsl import Scalar


def scale_and_inverse(largest: Scalar) -> tuple[Scalar, Scalar]:
    scale = convert.larger(largest * (1 / LARGEST[E4M3]), FLOAT32_TINY)
    return scale, convert.reciprocal(scale)


def encode_four(values: list[Scalar], inverse: Scalar) -> Scalar:
    """A word of four codes."""
    low, high = (convert.encode_pair(values[i] * inverse, values[i + 1] * inverse, E4M3) for i in (0, 2))
    return low | (high << 16)


def encode_words(values: list[Scalar], inverse: Scalar) -> list[Scalar]:
    return [encode_four(values[first : first + 4], inverse) for first in range(0, len(values), 4)]
