"""`route` over random sizes, options and strides, between guard bytes."""

import random
from collections.abc import Iterator

from fusemm.formats.dtypes import WIDE
from fusemm.program.steps import RouterRule
from fusemm.runtime import device
from fusemm.tensor_adapter import register
from fusemm.tools.bounds import bounds_of, disagreements
from fusemm.tools.examples import Example, Place, Results
from fusemm.tools.guarded import GUARD_BYTES, GpuCopyAdapter
from fusemm.tools.router_examples import router_example

from .tasks import Outcome
from .trials import restrided


def _draw(chance: random.Random) -> tuple[str, Example]:
    groups = chance.choice((1, 1, 1, 2, 3, 8, 32, 33))
    group_size = chance.choice((2, 3, 8, 20, 32) if groups > 3 else (2, 7, 32, 60, 128, 384, 1024, 1100))
    top_groups = chance.randint(1, groups)
    top_k = min(chance.choice((1, 2, 6, 8, 32, 33)), top_groups * group_size)
    rule = RouterRule(top_k, chance.choice(("softmax", "sigmoid")), chance.random() < 0.5, groups, top_groups, 1.5)
    settings = (rule, groups * group_size, chance.choice(WIDE), chance.choice((None, None, *WIDE)))
    tokens = chance.choice((1, 7, 9, 100))
    style = chance.randrange(1000)

    def example(place: Place) -> Results:
        return router_example(*settings, lambda array: place(restrided(array, style)), tokens)

    return f"route {settings} on {tokens} tokens, strides {style}", example


def draws(seed: int, count: int = 40, guard: int = GUARD_BYTES) -> Iterator[Outcome]:
    """The outcome of each draw. A sanitizer wants arrays of their true size, with no `guard`."""
    chance = random.Random(seed)
    for _ in range(count):
        case, example = _draw(chance)
        bounds = bounds_of(example)
        adapter = GpuCopyAdapter(0, guard)
        register(adapter)
        with device.current(0):
            problems = disagreements(adapter.run(example), bounds)
        yield Outcome("random", case, "; ".join(f"{name}: {problem}" for name, problem in problems.items()) or None)
