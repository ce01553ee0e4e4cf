"""Turns the text of one PTX kernel into a list of instructions."""

import re
from typing import Any, NamedTuple

_PIECE = re.compile(r"\s*(?:(?P<open>\{)|(?P<close>\})|(?P<label>[$\w]+):(?!:)|(?P<statement>[^;]*);)")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|[^,\s]+")
_ADDRESS = re.compile(r"\[\s*(?P<base>[^]+,\s]+)\s*(?:\+\s*(?P<offset>-?\d+)|,\s*(?P<corner>\{.*\}))?\s*\]")
_BARE_NAME = re.compile(r"(?<![%$.\w])[a-zA-Z]\w*")


class Address(NamedTuple):
    """`[base+offset]`, or for a tensor map `[base, {corner}]`."""

    base: str
    offset: int
    corner: tuple[str, ...]


class Instruction(NamedTuple):
    opcode: str  # With its modifiers, such as `ld.shared.v2.b32`.
    operands: tuple[Any, ...]  # Each is a name or a number as written, a tuple of those, or an `Address`.
    guard: str | None
    text: str


class Code(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]  # The index of the instruction after each.
    map_parameters: list[str]  # Parameters are named `param_0`, `param_1` and so on. These are tensor maps.


def parse(ptx: str) -> Code:
    ptx = re.sub(r"//.*", "", ptx)
    ptx = re.sub(r"\b\w+_param_", "param_", ptx)
    entry = re.search(r"\.entry[^(]*\((?P<parameters>.*?)\)[^{]*\{(?P<body>.*)\}", ptx, re.DOTALL)
    if entry is None:
        raise ValueError("the PTX has no kernel")
    instructions, labels = _body(entry["body"])
    maps = re.findall(r"(param_\d+)\[128\]", entry["parameters"])
    return Code(instructions, labels, maps)


def _body(text: str) -> tuple[list[Instruction], dict[str, int]]:
    """Each piece of inline PTX declares the same few names inside its braces, so they are made unique here."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    scopes: list[dict[str, str]] = [{}]
    for number, piece in enumerate(_PIECE.finditer(text)):
        statement = piece["statement"]
        if piece["open"]:
            scopes.append(dict(scopes[-1]))
        elif piece["close"]:
            scopes.pop()
        elif label := piece["label"]:
            if len(scopes) > 1:
                scopes[-1][label] = f"{label}#{number}"
            labels[scopes[-1].get(label, label)] = len(instructions)
        elif statement.startswith(".reg"):
            scopes[-1] |= {name: f"{name}#{number}" for name in _BARE_NAME.findall(statement)}
        elif statement and not statement.startswith("."):
            instructions.append(_instruction(statement, scopes[-1]))
    return instructions, labels


def _instruction(statement: str, renamed: dict[str, str]) -> Instruction:
    text = _BARE_NAME.sub(lambda name: renamed.get(name[0], name[0]), statement) if renamed else statement
    parts = _STATEMENT.match(text)
    assert parts
    operands = tuple(map(_operand, _OPERAND.findall(parts["operands"])))
    return Instruction(parts["opcode"], operands, parts["guard"], statement)


def _operand(text: str) -> Any:
    if address := _ADDRESS.fullmatch(text):
        corner = _operand(address["corner"]) if address["corner"] else ()
        return Address(address["base"], int(address["offset"] or 0), corner)
    if text.startswith("{"):
        return tuple(name.strip() for name in text[1:-1].split(","))
    return text
