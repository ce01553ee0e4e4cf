"""Turns accumulators of weights by tokens into the epilogue's tokens by weights."""

from ...core.constants import MMA_ROWS, STRIP
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_bits, as_float
from .protocol import Consumer

_BLOCK_BYTES = STRIP * STRIP * 4
_STRIP_BYTES = 4 * _BLOCK_BYTES  # 16 tokens by an MMA's 64 weights.


def transposed(accumulators: list[list[Var]], tokens: int, consumer: Consumer) -> list[list[Scalar]]:
    """Works 64 by 64, through the warpgroup's idle store slots.

    Of a 16 by 16 block, weights (w, w + 8) by tokens (t, t + 8) lie in one thread both before and after, and so move as
    16 bytes. Their place, 8 w + (w ^ t), is free of bank conflicts both ways.
    """
    warp = consumer.warp
    lane = isa.lane_index()
    strip = warp & 3
    strips = min(tokens, MMA_ROWS) // STRIP
    consumer.driver.await_slots()
    memory = consumer.driver.slots_of(warp & 4)
    row = lane >> 2  # A weight before, and a token after.
    columns = [(lane & 3) * 2 + odd for odd in range(2)]  # And the reverse.
    targets = [memory + strip * _BLOCK_BYTES + (row * 8 + (row ^ token)) * 16 for token in columns]
    sources = [
        memory + (strip & (strips - 1)) * _STRIP_BYTES + (weight * 8 + (weight ^ row)) * 16 for weight in columns
    ]
    turned: list[list[Scalar]] = [[] for _ in accumulators]
    for accumulator, results in zip(accumulators, turned, strict=True):
        for first in range(0, len(accumulator), MMA_ROWS // 2):
            isa.sync_warpgroup(warp)
            for block in range(strips):
                for odd, target in enumerate(targets):
                    cells = (accumulator[first + 8 * block + place + odd] for place in (0, 4, 2, 6))
                    isa.store_shared(target + block * _STRIP_BYTES, [as_bits(cell.get()) for cell in cells])
            isa.sync_warpgroup(warp)
            for block in range(4):
                even, odd_words = (isa.load_shared(source + block * _BLOCK_BYTES, count=4) for source in sources)
                results += [as_float(word) for pair in zip(even, odd_words, strict=True) for word in pair]
    isa.sync_warpgroup(warp)
    return turned
