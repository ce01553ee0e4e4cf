"""Brings weights from a stage into the registers of an MMA's first operand, expanding block-scaled ones exactly."""

from collections.abc import Mapping, Sequence
from typing import Any

from cutlass import Int32, Int64

from ...formats.dtypes import BF16, BITS, E8M0, FP4
from ...formats.layouts import ATOM_BLOCKS, ATOM_BYTES, Atoms, Position
from . import convert
from . import instructions as isa
from .dsl import Scalar, greatest, instruction, least, ptx, quotient, select
from .loaders import GATHER_THREADS, Issue, read_strip
from .plan import ATOM, LINE_BYTES
from .scheduler import Tile
from .swapped_plan import SwappedPlan

_FP4_BIAS = 0x7E807E80  # 2^126, twice.
_pick_bytes, _dot_bytes = instruction("prmt.b32", Int32), instruction("dp4a.u32.u32", Int32)
_multiply, _multiply_add, _larger = (instruction(f"{name}.bf16x2", Int32) for name in ("mul", "fma.rn", "max"))


def begin_scales(plan: SwappedPlan, args: Mapping[str, Any], tile: Tile) -> Issue:
    """Each thread copies a row's scales, four to a word. Those past the depth may hold NaN, and arrive as zeros."""
    assert plan.b.scales
    block, height, thread = plan.b.scales.block, plan.config.tile_n, isa.thread_index()
    base = args["b.scales"] + Int64(tile.group) * args["b.scales.between"]
    if plan.b.indirect:
        base = isa.load(args["b.scales"] + Int64(tile.group) * 8, 64)
    lines = []
    for line in range(0, height, GATHER_THREADS):
        row = plan.first_b_row(tile.column) + line + thread
        if plan.pairing == "halves":
            row = row + select(line + thread < height // 2, 0, Int32(args["columns"]) - height // 2)
        first = Atoms((1, block)).offset(Position(Int64(row), 0, 0, 0, 0), (args["b.scales.down"], ATOM_BYTES, 0))
        blocks = select(row < Int32(args["b.rows"]), quotient(tile.depth_end + (block - 1), block), 0)
        lines.append((line, base + first, blocks))

    def issue(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
        for word in range(plan.scale_bytes // (height * ATOM_BLOCKS)):
            passed = (quotient(depth, block * ATOM_BLOCKS) + word) * ATOM_BLOCKS
            for line, first, blocks in lines:
                source, live = first + Int64(passed * (ATOM_BYTES // ATOM_BLOCKS)), blocks - passed
                target = shared + (word * height + line + thread) * 4
                isa.copy_word_async(target, source, live_bytes=greatest(least(live, ATOM_BLOCKS), 0))

    return issue


def fill_table(table: Scalar, byte: Scalar) -> None:
    """One thread for each byte. Looking a pair up takes two instructions, and working it out takes six."""
    pair = convert.recode_pair(byte, FP4, BF16)
    for piece in range(8):
        isa.store_shared(table + byte * LINE_BYTES + ((byte + piece) & 7) * 16, [pair] * 4)


def _fp4_pair(word: Scalar, byte: Scalar) -> Scalar:
    """Each nibble moves to the foot of a bf16's exponent, which reads as 2^-126 of its value, subnormal or not."""
    nibbles = (_pick_bytes(word, 0, byte + 0x4440) * 0x40040) & 0x03C003C0
    return _multiply((nibbles * 65) & (0x81C081C0 - 2**32), _FP4_BIAS)


def _scale_pair(word: Scalar, upper: int, dtype: str) -> Scalar:
    """Two of a word's four scales, as bf16."""
    if dtype != E8M0:
        return convert.recode_pair(word >> 16 * upper, dtype, BF16)
    powers = _pick_bytes(word, 0, 0x4342 if upper else 0x4140) << 7
    powers = _larger(powers, 0x00400040)  # Code 0 is 2^-127.
    return _multiply_add(powers, 0, powers)  # Code 255 has read as infinity, and is NaN.


def _times_half(pair: Scalar, factors: Scalar, half: int) -> Scalar:
    spread = f"mov.b32 {{h0, h1}}, $2; mov.b32 f, {{h{half}, h{half}}};"
    text = f"{{ .reg .b16 h0, h1; .reg .b32 f; {spread} mul.bf16x2 $0, $1, f; }}"
    return ptx(text, pair, factors, out=Int32, pure=True)


class WeightReader:
    """For stage `index`, which is a tile's stage `number`, and a warp whose first strip of weights starts at `row`."""

    def __init__(self, plan: SwappedPlan, base: Scalar, index: Scalar, number: Scalar, row: Scalar) -> None:
        self._plan, self._row, self._bits, lane = plan, row, BITS[plan.b.dtype], isa.lane_index()
        self._stage = base + index * plan.stage_bytes + plan.panels * plan.config.tile_m * LINE_BYTES
        self._quarter, own = lane & 3, row + (lane >> 2)
        self._line = isa.swizzled(own * plan.line_bytes + self._quarter * 2 * (self._bits == 8), plan.line_bytes)
        self._table = base + plan.table_offset + lane * 4
        self._scales, self._scale_bits = base + plan.scales_offset + index * plan.scale_bytes + own * 4, 32
        if plan.b.scales and plan.tile_depth < ATOM_BLOCKS * plan.b.scales.block:  # Two stages share a word.
            self._scales, self._scale_bits = self._scales + (number & 1) * 2, 16
        self._loaded: dict[tuple[str, int, int], list[Scalar]] = {}

    def read(self, offsets: Sequence[int], steps: Sequence[int]) -> list[list[list[Scalar]]]:
        """For each step of 16 in depth and each strip, the MMA's four registers."""
        if self._bits == 16:
            return [[read_strip(self._stage, self._plan.b, self._row + at, k, 8) for at in offsets] for k in steps]
        places = [(row, further) for further in range(2) for row in (0, 8)]
        return [[[self._scaled(at + row, k, further) for row, further in places] for at in offsets] for k in steps]

    def _once(self, key: tuple[str, int, int], address: Scalar, bits: int, count: int) -> list[Scalar]:
        if key not in self._loaded:
            self._loaded[key] = isa.load_shared(address, bits, count)
        return self._loaded[key]

    def _unscaled(self, at: int, step: int, further: int) -> Scalar:
        piece = step * self._bits // 8
        address = self._stage + (self._line ^ (piece * 16)) + at * self._plan.line_bytes
        if self._bits == 8:
            return convert.recode_pair(isa.load_shared(address + 8 * further, 16)[0], self._plan.b.dtype, BF16)
        word = self._once(("values", at, piece), address, 32, 4)[step % 2 * 2 + further]
        if further and self._plan.config.tile_m > ATOM:  # The MMAs leave shared memory time for half of the look-ups.
            return _fp4_pair(word, self._quarter)
        # A dot product of bytes picks this lane's and multiplies it by the table's stride.
        return isa.load_shared(_dot_bytes(word, Int32(LINE_BYTES) << self._quarter * 8, self._table))[0]

    def _scaled(self, at: int, step: int, further: int) -> Scalar:
        scales, height = self._plan.b.scales, self._plan.config.tile_n
        assert scales
        index, place = divmod(step * 16 // scales.block, ATOM_BLOCKS)
        (word,) = self._once(("scales", at, index), self._scales + (at + index * height) * 4, self._scale_bits, 1)
        pair = _times_half(self._unscaled(at, step, further), _scale_pair(word, place // 2, scales.dtype), place % 2)
        return convert.recode_pair(pair, BF16, self._plan.a.dtype)
