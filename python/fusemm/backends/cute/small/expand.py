"""A block-scaled operand as 16 bits. `Elementwise` would take several trips to memory."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....formats.layouts import ATOM_BYTES, COLUMNS, STRIDED, Atoms, Position
from ....program.steps import View
from ..core.arguments import Address, ScaleArgs, Size
from ..core.launch import Launch
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, quotient, when
from ..operands.copies import OperandPlan
from ..spec import AtomScales
from .flat import Flat, blocks_for, global_thread

_PIECE = 8  # The elements that a thread expands.


@dataclass(frozen=True)
class ExpandArgs:
    values: Address
    rows: Size
    pieces: Size  # In a row.
    groups: Size
    row_stride: Size
    group_stride: Size
    scales: ScaleArgs
    target: Address
    blocks: Size


@dataclass(frozen=True)
class ExpandRows(Flat):
    dtype: str
    scales: AtomScales
    wanted: str
    shuffled: bool

    Args = ExpandArgs

    def run(self, args: ExpandArgs) -> None:
        isa.await_earlier_kernels()
        line = quotient(Int32(global_thread()), args.pieces)
        group = quotient(line, args.rows)
        column = (Int32(global_thread()) - line * Int32(args.pieces)) * _PIECE
        at = Position(*map(Int64, (line - group * Int32(args.rows), column, group, 0, 0)))
        with when(group < Int32(args.groups)):
            scale_strides = (args.scales.row_stride, ATOM_BYTES, args.scales.group_stride)
            code = isa.load(args.scales.address + Atoms((1, self.scales.block)).offset(at, scale_strides), 8)
            offset = STRIDED.offset(at, (args.row_stride, 1, args.group_stride))
            coded_pairs = self._read(args.values + (offset * BITS[self.dtype] >> 3), column)
            scale = convert.decode(code, self.scales.dtype)
            pairs = (convert.decode_pair(codes, self.dtype) for codes in coded_pairs)
            results = [convert.encode_pair(low * scale, high * scale, self.wanted) for low, high in pairs]
            isa.store_vector(args.target + global_thread() * 16, results)

    def _read(self, source: Scalar, column: Scalar) -> list[Scalar]:
        """The codes of this thread's four pairs."""
        if self.shuffled:  # The even pairs of 16 elements, or the odd ones.
            return [(word >> (column & 8) * 2) & 0xFFFF for word in isa.load_vector(source & -16)]
        pair_bits = 2 * BITS[self.dtype]
        words = [isa.load(source + 4 * word) for word in range(pair_bits // 8)]
        return [(word >> shift) & (2**pair_bits - 1) for word in words for shift in range(0, 32, pair_bits)]


def launch_expand(plan: OperandPlan, target: View) -> Launch:
    values = plan.operand.values
    scales = plan.operand.scales
    assert scales
    rows, depth, groups = target.shape
    kernel = ExpandRows(values.dtype, AtomScales(scales.dtype, scales.layout.block[COLUMNS]), plan.dtype, plan.shuffled)
    args = ExpandArgs(
        values=values.buffer,
        rows=rows,
        pieces=depth // _PIECE,
        groups=groups,
        row_stride=values.strides[0],
        group_stride=values.strides[2],
        scales=ScaleArgs(scales.buffer, scales.strides[0], scales.strides[2]),
        target=target.buffer,
        blocks=blocks_for(rows * depth * groups // _PIECE),
    )
    return Launch(kernel, args, {target.buffer})
