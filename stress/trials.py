"""The catalogue's examples at random sizes, strides and group splits under every config, between guard bytes."""

import multiprocessing
import os
import random
import re
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

from fusemm.backends.cute.plan import Config
from fusemm.backends.cute.sm80 import kernel as portable
from fusemm.backends.cute.sm90 import cost_model as config
from fusemm.backends.cute.sm90.cost_model import Choice, Order
from fusemm.runtime import device, verification
from fusemm.runtime.targets import ARCHITECTURES, HOPPER, PORTABLE
from fusemm.tensor_adapter import register
from fusemm.tools.comparison import GpuCopyAdapter, disagreement
from fusemm.tools.examples import EXAMPLES, USUAL, Sizes, on_host
from fusemm.tools.forcing import forcing

DRAWS = 8  # Of sizes in one block, which shares its kernels.


class Block(NamedTuple):
    label: str
    mainloop: str
    config: Config
    seed: int


def selectable() -> list[tuple[str, Config]]:
    configs = {HOPPER: config.CONFIGS, PORTABLE: portable.CONFIGS}
    return [(name, x) for name in ARCHITECTURES[device.facts(0).arch].mainloops for x in configs.get(name, ())]


def blocks(labels: list[str], count: int, seed: int) -> list[Block]:
    """Every config and every example comes up early, and every pair of them in the end."""
    labels, options = random.Random(seed).sample(labels, len(labels)), selectable()
    pairs = [
        (labels[(turn * 7 + shift) % len(labels)], x) for shift in range(len(labels)) for turn, x in enumerate(options)
    ]
    return [Block(pairs[n % len(pairs)][0], *pairs[n % len(pairs)][1], seed * count + n) for n in range(count)]


def draw_sizes(label: str, chance: random.Random) -> Sizes:
    small = chance.random() < 0.5
    menu = (0, 0, 1, 2, 7, 15, 16, 17, 33) if small else (0, 1, 31, 64, 65, 128, 191, 257, 400)
    counts = chance.choices(menu, k=chance.choice((1, 2, 5, 40) if small else (1, 3, 6)))
    if re.search("grouped.*fp8|hadamard|rope", label):  # These have blocks along the tokens.
        counts = chance.choices((0, 128, 256), k=chance.choice((1, 2, 4)))
    counts[chance.randrange(len(counts))] += 0 if any(counts) else 128
    ends = tuple(np.cumsum(counts).tolist())
    n_step = 192 if "rope" in label else 2 if re.search("linear|mlp|moe|wgrad", label) else 64
    k_step = 32 if label.endswith(("fp4", "fp8")) else chance.choice((1, 8, 64))
    return Sizes(ends[-1], chance.randrange(n_step, 641, n_step), chance.randrange(k_step, 801, k_step), ends, ends)


def restrided(array, style: int):
    """A matrix with its rows spread out, on or off 16-byte boundaries, or with its major flipped."""
    if isinstance(array, list) or array.ndim not in (2, 3) or min(array.shape[:2]) < 2:
        return array
    kind = zlib.crc32(repr((style, array.ndim, array.dtype.name)).encode()) % 5
    order = sorted(range(array.ndim), key=lambda axis: (array.shape[axis] > 1, -array.strides[axis]))
    if kind == 0:
        order[-2:] = order[:-3:-1]
    shape = [array.shape[axis] for axis in order]
    spread = np.zeros([*shape[:-1], shape[-1] + (0, 0, 16, 48, 3)[kind]], array.dtype)[..., : shape[-1]]
    spread = spread.transpose(np.argsort(order))
    spread[...] = array
    return spread


def run_on_gpu(block: Block, chance: random.Random, example, sanitized: bool) -> dict[str, np.ndarray]:
    """Idle clusters leave the others many tiles each, even at small sizes.

    A sanitizer gets one cluster that claims its tiles, so that every ring wraps, and arrays of their true size.
    """
    os.environ[verification.SETTING] = block.mainloop
    os.environ["CUDNNFE_CLUSTER_OVERLAP_MARGIN"] = str(1000 if sanitized else chance.choice((0, 60, 64, 129, 1000)))
    adapter = register(GpuCopyAdapter(0, guard=0 if sanitized else 4096))
    order = Order(chance.choice((2, 4, 16)), sanitized or chance.random() < 0.5)
    with device.current(0), forcing(Choice(block.config, order)):
        return adapter.run(example)


def with_places(label: str, sizes: Sizes, change, place):
    return EXAMPLES[label](lambda array: place(change(array)), sizes)


def compare(block: Block, chance: random.Random, sizes: Sizes, sanitized: bool = False) -> str | None:
    """Strides that a fusion refuses on the host are replaced by plain ones."""
    example = partial(with_places, block.label, sizes, partial(restrided, style=block.seed))
    try:
        wanted = example(on_host)
    except ValueError:
        example = partial(with_places, block.label, sizes, lambda array: array)
        wanted = example(on_host)
    found = run_on_gpu(block, chance, example, sanitized)
    faults = {key: disagreement(found[key], x) for key, x in wanted.items() if x is not None}
    return "; ".join(f"{key}: {fault}" for key, fault in faults.items() if fault) or None


def survive_wrong_offsets(block: Block, chance: random.Random, sizes: Sizes, sanitized: bool = False) -> None:
    """Such results are unspecified, but every kernel must end and keep within its arrays."""
    menu = (-(2**31), -129, -1, 0, 5, 128, 300, sizes.rows, sizes.rows + 1, 10**6, 2**31 - 1)

    def spoil(array):
        is_index = isinstance(array, np.ndarray) and array.dtype.kind == "i"
        return np.array(chance.choices(menu, k=array.size), array.dtype).reshape(array.shape) if is_index else array

    run_on_gpu(block, chance, partial(with_places, block.label, sizes, spoil), sanitized)


def _run_block(block: Block, offsets: bool) -> list[tuple[str, str | None]]:
    chance, outcomes = random.Random(block.seed), []
    for _ in range(DRAWS):
        sizes = USUAL if offsets else draw_sizes(block.label, chance)
        try:
            fault = (survive_wrong_offsets if offsets else compare)(block, chance, sizes)
        except (MemoryError, RuntimeError, ValueError) as error:
            fault = repr(error)
        outcomes.append((f"{block} at {sizes}", fault))
    return outcomes


def _in_workers(work: list[Block], offsets: bool, jobs: int):
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        results = [pool.apply_async(_run_block, (block, offsets)) for block in work]
        for block, result in zip(work, results, strict=True):
            try:
                yield from result.get(timeout=300)
            except multiprocessing.TimeoutError:
                yield str(block), "hung or crashed"
                return


def random_sizes(args):
    return _in_workers(blocks(list(EXAMPLES), args.blocks, args.seed), False, args.jobs)


def wrong_offsets(args):
    labels = [label for label in EXAMPLES if "grouped" in label or label == "moe"]
    return _in_workers(blocks(labels, max(args.blocks // 4, len(selectable())), args.seed), True, args.jobs)
