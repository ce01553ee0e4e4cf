"""How the MMAs of Hopper and of Blackwell are told where in a stage an operand lies."""

from ..core.constants import LINE_BYTES
from ..isa.dsl import Scalar
from ..spec import OperandSpec
from .loaders import PANEL_BYTES

MMAS_PER_LINE = 4


def descriptor(address: Scalar, spec: OperandSpec) -> Scalar:
    """The lower word, which counts 16-byte units and so can be advanced by adding."""
    between_panels = 1 if spec.depth_major else PANEL_BYTES >> 4
    return ((address & 0x3FFFF) >> 4) + (between_panels << 16)


def descriptor_step(spec: OperandSpec) -> int:
    """From one MMA's depth to the next's."""
    if spec.depth_major:
        return LINE_BYTES // MMAS_PER_LINE >> 4
    return spec.line_depth // MMAS_PER_LINE * LINE_BYTES >> 4
