"""A tile's addends: shallow 16-bit products, such as LoRA's, which take stages of their own.

Those come before the stages of the tile's own depth, unless its product must be scaled first.
Their operands take the places of the tile's own in a stage, so a stage is as deep as a line of the weights is long.
Every K-loop takes them 16 of depth at a time and in the same order, and so gets the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from cutlass import Int32

from .....formats.layouts import ROWS
from ...core.arguments import TileArgs
from ...core.constants import STEP
from ...core.scheduler import Tile
from ...isa import instructions as isa
from ...isa.dsl import Scalar, least, loop, quotient
from ...operands.loaders import TmaLoader
from ...operands.passes import Pass
from ...spec import AddendSpec
from .early_scales import CellsByWeight, apply_early_scales
from .protocol import Consumer, KLoop, passes_of

Multiply = Callable[[AddendSpec, Scalar], None]  # Takes that many steps of the current stage, and waits for its MMAs.


class AddendPass(NamedTuple):
    name: str  # Among the kernel's arguments.
    spec: AddendSpec
    loaders: Pass
    stage_depth: int

    def _depth(self, args: TileArgs) -> Scalar:
        return Int32(args.addends[self.name].depth)

    def stage_count(self, args: TileArgs) -> Scalar:
        return quotient(self._depth(args) + (self.stage_depth - 1), self.stage_depth)

    def steps_in(self, args: TileArgs, stage: Scalar) -> Scalar:
        """Those past the depth would only add zeros."""
        left = self._depth(args) - stage * self.stage_depth
        return quotient(least(left, self.stage_depth) + (STEP - 1), STEP)


def addend_passes(k_loop: KLoop) -> Iterator[AddendPass]:
    shape = k_loop.shape
    weights = passes_of(k_loop)[0][1]
    ragged = ROWS if k_loop.spec.kind == "ragged_rows" else None
    for number, spec in enumerate(k_loop.spec.addends):
        name = str(number)
        a = TmaLoader(is_b=False, spec=spec.a, extent=shape.m, offset=0, ragged=ragged, addend=name)
        b = TmaLoader(
            is_b=True, spec=spec.b, extent=shape.n, offset=weights.offset, line_bytes=weights.line_bytes, addend=name
        )
        if spec.side is None:
            b_loaders = [replace(b, halves=shape.pairing == "halves")]
        else:
            half_bytes = shape.columns * b.line_bytes
            b_loaders = [
                replace(b, extent=shape.columns, offset=b.offset + side * half_bytes, blank=side != spec.side)
                for side in range(2)
            ]
        yield AddendPass(name, spec, (a, *b_loaders), stage_depth=b.line_bytes * 8 // spec.b.bits)


def with_addend_stages(count: Scalar, k_loop: KLoop, args: TileArgs) -> Scalar:
    """A tile's stages, given the `count` of its own."""
    for addend in addend_passes(k_loop):
        count = count + addend.stage_count(args)
    return count


@contextmanager
def between_addends(
    k_loop: KLoop, consumer: Consumer, tile: Tile, multiply: Multiply | None, cells: CellsByWeight
) -> Iterator[Consumer]:
    """Surrounds the tile's own stages, and gives the consumer for those. An idle warpgroup has no `multiply`."""
    if not k_loop.spec.early_scales:
        yield _consume(k_loop, consumer, multiply)
        return
    assert not consumer.takes_turns, "the turn would have passed on before the addends"
    yield consumer
    if multiply:
        apply_early_scales(k_loop, consumer.args, tile, cells)
    _consume(k_loop, consumer, multiply)


def _consume(k_loop: KLoop, consumer: Consumer, multiply: Multiply | None) -> Consumer:
    """Returns the consumer for any stages that follow."""
    stages = consumer.stages
    for addend in addend_passes(k_loop):
        for stage in loop(0, addend.stage_count(consumer.args)):
            consumer.await_stage(first=stage == 0, last=False)
            if multiply:
                multiply(addend.spec, addend.steps_in(consumer.args, stage))
            isa.sync_warp()  # One lane releases what all have read.
            stages.release(stages.index.get())
            stages.advance()
        consumer = replace(consumer, has_turn=True)
    return consumer
