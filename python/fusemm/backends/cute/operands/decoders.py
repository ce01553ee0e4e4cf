"""Brings weights from a stage into the registers of an MMA's first operand, expanding block-scaled ones exactly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutlass import Int32

from ....formats.dtypes import BF16, BITS, E8M0, FP4
from ....formats.layouts import ATOM_BLOCKS, ATOM_BYTES
from ..core.scheduler import Tile
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, greatest, instruction, least, ptx, quotient, shared_base
from ..plan import ATOM, LINE_BYTES, STRIP
from ..sm90.swapped_plan import SwappedPlan
from .loaders import read_strip
from .scale_loaders import locate_scales

_FP4_BIAS = 0x7E807E80  # 2^126, twice.
_pick_bytes, _dot_bytes = instruction("prmt.b32", Int32), instruction("dp4a.u32.u32", Int32)
_bit_mask = instruction("bmsk.clamp.b32", Int32)
_multiply, _multiply_add, _larger = (instruction(f"{name}.bf16x2", Int32) for name in ("mul", "fma.rn", "max"))


def fill_table(table: Scalar, byte: Scalar) -> None:
    """One thread for each byte. Looking a pair up takes two instructions, and working it out takes five."""
    pair = convert.recode_pair(byte, FP4, BF16)
    for piece in range(8):
        isa.store_shared(table + byte * LINE_BYTES + ((byte + piece) & 7) * 16, [pair] * 4)


def _fp4_pair(word: Scalar, byte: Scalar) -> Scalar:
    """Each nibble moves to the foot of a bf16's exponent, which reads as 2^-126 of its value, subnormal or not."""
    nibbles = _pick_bytes(word * 16, word, byte * 0x1111 + 0xC480)  # Each in a byte's top, with its sign above.
    return _multiply((nibbles * 4) & (0x81C081C0 - 2**32), _FP4_BIAS)


def _scale_pair(word: Scalar, upper: int, dtype: str) -> Scalar:
    """Two of a word's four scales, as bf16."""
    if dtype != E8M0:
        return convert.recode_pair(word, dtype, BF16, upper)
    powers = _pick_bytes(word, 0, 0x4342 if upper else 0x4140) << 7
    powers = _larger(powers, 0x00400040)  # Code 0 is 2^-127.
    return _multiply_add(powers, 0, powers)  # Code 255 has read as infinity, and is NaN.


def _times_half(pair: Scalar, factors: Scalar, half: int) -> Scalar:
    spread = f"mov.b32 {{h0, h1}}, $2; mov.b32 f, {{h{half}, h{half}}};"
    text = f"{{ .reg .b16 h0, h1; .reg .b32 f; {spread} mul.bf16x2 $0, $1, f; }}"
    return ptx(text, pair, factors, out=Int32, pure=True)


class WeightReader:
    """For one tile, and a warp whose strips of weights start at `row` plus each of `offsets`."""

    def __init__(
        self, plan: SwappedPlan, args: Mapping[str, Any], tile: Tile, row: Scalar, offsets: Sequence[int]
    ) -> None:
        self._plan, self._depth, self._row, self._offsets = plan, tile.depth_end, row, offsets
        self._base = isa.settled(shared_base())
        # Through a shuffle, or what follows from it would be kept between tiles, spilled, and reloaded in each stage.
        self._bits, lane = BITS[plan.b.dtype], isa.shuffle(isa.lane_index(), isa.lane_index())
        self._quarter, own = lane & 3, row + (lane >> 2)
        line, byte = (row + (lane & 15), lane & 16) if plan.a.shuffled else (own, self._quarter * 2 * (self._bits == 8))
        self._line = isa.swizzled(line * plan.line_bytes + byte, plan.line_bytes)
        self._table = self._base + plan.table_offset + lane * 4
        held = [offset + lower for offset in offsets for lower in (0, 8)]
        self._scale_places = {at: locate_scales(plan, tile, own, at, Int32(args["columns"])) for at in held}

    def open(self, index: Scalar, number: Scalar) -> None:
        """Turns to stage `index`, which is the tile's stage `number`."""
        plan, self._number = self._plan, number
        self._stage = self._base + index * plan.stage_bytes + plan.panels * plan.config.tile_m * LINE_BYTES
        self._scales = self._base + plan.scales_offset + index * plan.scale_bytes
        self._loaded: dict[tuple[str, int, int], list[Scalar]] = {}

    def read(self, step: int) -> list[list[Scalar]]:
        """The MMA's four registers for each strip, at that step of 16 into the stage's depth."""
        if self._bits == 16:
            return [read_strip(self._stage, self._plan.b, self._row + at, step, 8) for at in self._offsets]
        places = [(lower, further) for further in range(2) for lower in (0, 8)]
        return [[self._scaled(at + lower, step, further) for lower, further in places] for at in self._offsets]

    def _once(self, key: tuple[str, int, int], load: Callable[..., list[Scalar]], *arguments: Scalar) -> list[Scalar]:
        if key not in self._loaded:
            self._loaded[key] = load(*arguments)
        return self._loaded[key]

    def _unscaled(self, at: int, step: int, further: int) -> Scalar:
        if self._plan.a.shuffled:  # Shared memory is what limits large tiles, and this takes half of its time.
            strip, piece = at & -STRIP, step & -2
            address = self._stage + (self._line ^ (piece * 16)) + strip * self._plan.line_bytes
            word = self._once(("values", strip, piece), isa.load_matrices, address)[step % 2 * 2 + at % STRIP // 8]
            return convert.recode_pair(word, self._plan.b.dtype, BF16, further)
        piece = step * self._bits // 8
        address = self._stage + (self._line ^ (piece * 16)) + at * self._plan.line_bytes
        if self._bits == 8:
            return convert.recode_pair(isa.load_shared(address + 8 * further, 16)[0], self._plan.b.dtype, BF16)
        word = self._once(("values", at, piece), isa.load_shared, address, 32, 4)[step % 2 * 2 + further]
        if further and self._plan.config.tile_m > ATOM:  # The MMAs leave shared memory time for half of the look-ups.
            return _fp4_pair(word, self._quarter)
        # A dot product of bytes picks this lane's and multiplies it by the table's stride.
        return isa.load_shared(_dot_bytes(word, Int32(LINE_BYTES) << self._quarter * 8, self._table))[0]

    def _scale_word(self, at: int, atom: int, block: int) -> Scalar:
        """Four scales of a row. Those past the depth may hold NaN, and are cleared."""
        per_stage, address = self._plan.tile_depth // block, self._scales + self._scale_places[at] + atom * ATOM_BYTES
        if per_stage < ATOM_BLOCKS:  # Two stages share a word.
            address = address + (self._number & 1) * per_stage
        (word,) = self._once(("scales", at, atom), isa.load_shared, address, 8 * min(per_stage, ATOM_BLOCKS))
        live = quotient(self._depth + (block - 1), block) - self._number * per_stage - atom * ATOM_BLOCKS
        return word & _bit_mask(0, 8 * greatest(least(live, ATOM_BLOCKS), 0))

    def _scaled(self, at: int, step: int, further: int) -> Scalar:
        scales = self._plan.b.scales
        assert scales
        atom, place = divmod(step * 16 // scales.block, ATOM_BLOCKS)
        factors = _scale_pair(self._scale_word(at, atom, scales.block), place // 2, scales.dtype)
        pair = _times_half(self._unscaled(at, step, further), factors, place % 2)
        return convert.recode_pair(pair, BF16, self._plan.a.dtype)
