"""Turns accumulators of weights by tokens into the epilogue's tokens by weights."""

from itertools import product

from .....formula.record import RUN
from ...core.constants import MMA_ROWS, STRIP
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_bits, as_float
from .protocol import Consumer

_PAIR_BYTES = 8
_BLOCK_BYTES = STRIP * STRIP * 4
_STRIP_BYTES = 4 * _BLOCK_BYTES  # 16 tokens by an MMA's 64 weights, or 8 tokens by four runs.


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


def transposed_by_runs(
    accumulators: list[list[Var]], first_weights: list[Scalar], tokens: int, consumer: Consumer
) -> list[list[Scalar]]:
    """The same where each warp holds a run of weights, and a lane two adjacent ones from each of `first_weights`.

    Returns all of the warpgroup's weights for each 64 tokens. They move as pairs, half of each strip at a time.
    """
    warp = consumer.warp
    lane = isa.lane_index()
    strip = warp & 3
    strips = min(tokens, MMA_ROWS) // STRIP
    consumer.driver.await_slots()
    memory = consumer.driver.slots_of(warp & 4)

    def place(token: Scalar, pair: Scalar) -> Scalar:
        """Of one of eight tokens. No half of a warp meets a bank twice, whether it stores or loads."""
        swizzle = (((token & 3) ^ (token >> 2)) << 2) | (token >> 2)
        return memory + token * (_STRIP_BYTES // 8) + (pair ^ swizzle) * _PAIR_BYTES

    own_pairs = [(strip * RUN + weight) >> 1 for weight in first_weights]
    turned = []
    for first in range(0, len(accumulators[0]), MMA_ROWS // 2):
        halves = []
        for half in range(2):
            isa.sync_warpgroup(warp)
            for accumulator, pair in zip(accumulators, own_pairs, strict=True):
                for block, odd in product(range(strips), range(2)):
                    cells = (accumulator[first + 8 * block + 4 * half + lower + odd] for lower in (0, 2))
                    target = place((lane & 3) * 2 + odd, pair) + block * _STRIP_BYTES
                    isa.store_shared(target, [as_bits(cell.get()) for cell in cells])
            isa.sync_warpgroup(warp)
            sources = [place(lane >> 2, 4 * eight + (lane & 3)) for eight in range(4 * RUN // 8)]
            own_strip = (strip & (strips - 1)) * _STRIP_BYTES
            halves.append([isa.load_shared(source + own_strip, count=2) for source in sources])
        turned.append([as_float(word) for upper, lower in zip(*halves, strict=True) for word in upper + lower])
    isa.sync_warpgroup(warp)
    return turned
