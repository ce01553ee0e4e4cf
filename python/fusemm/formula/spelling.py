"""A function of elements and its derivatives, as one string.

That is how a user's activation travels among a layer's options. A string can key a cache, be a constant of a compiled
graph, and be saved with an exported one for a process that never saw the function.
"""

import json
from collections.abc import Sequence

from .derivatives import derivative
from .record import Listing
from .values import Node, Value, as_number, leaf

# By the number of arguments. JSON follows: the instructions, and the numbers of the result and of each derivative.
_PREFIXES = {1: "formula(x):", 2: "formula(gate, up):"}
_ANY_PREFIX = tuple(_PREFIXES.values())


def is_spelled(text: object) -> bool:
    """Whether `spell` made it."""
    return isinstance(text, str) and text.startswith(_ANY_PREFIX)


def takes_two(text: str) -> bool:
    """Whether it spells a function of two arguments."""
    return text.startswith(_PREFIXES[2])


def arguments(count: int) -> list[Value]:
    """What to compute the result from."""
    return [leaf("argument", position) for position in range(count)]


def spell(result: Value, given: Sequence[Value]) -> str:
    """The function that gives `result` for those `arguments`."""
    result = as_number(result)
    listing = Listing()
    values = [result, *(derivative(result, argument) for argument in given)]
    sources = [listing.number(value.parts[0]) for value in values]
    return _PREFIXES[len(given)] + json.dumps([listing.instructions, sources], separators=(",", ":"))


def replay(text: str, given: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The function's result for other values, and its derivative by each."""
    instructions, sources = json.loads(text.removeprefix(_PREFIXES[len(given)]))
    nodes: list[Node] = []
    for op, inputs, detail in instructions:
        if op == "argument":
            nodes.append(given[detail].parts[0])
        else:
            nodes.append(Node(op, tuple(nodes[number] for number in inputs), detail))
    result, *slopes = (Value(nodes[source]) for source in sources)
    return result, slopes
