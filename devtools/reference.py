"""Writes `docs/reference.md` from the signatures and docstrings of every public name."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fusemm

PAGE = Path(__file__).parent.parent / "docs/reference.md"
_WIDTH = 110
_HEAD = """# API reference

<!-- `make docs` writes this page from the docstrings. -->

`help()` shows the same, and your editor also shows the types."""
_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises|Examples?|Note):")


class Public(NamedTuple):
    """Something that users may name."""

    path: str  # Such as "fusemm.torch.grouped_mm".
    value: Any


def is_ours(value: Any) -> bool:
    """Whether it is a function or class that fusemm defines, rather than a constant or another package's."""
    defined = inspect.isclass(value) or inspect.isroutine(inspect.unwrap(value))
    return defined and value.__module__.startswith("fusemm")


def _is_in_catalogue(name: str) -> bool:
    return "sm100" in name.lower() or "sm90" in name.lower() or name.endswith(("_jax_forward", "WGradInputOrder"))


def _names_of(module: Any) -> list[str]:
    if hasattr(module, "__all__"):
        return sorted(module.__all__, key=str.lower)
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return sorted(name for name in own if not name.startswith("_"))


def sections() -> dict[str, list[Public]]:
    """Every public name, under the heading of its part of the page."""
    top_level = {name: Public(f"fusemm.{name}", getattr(fusemm, name)) for name in _names_of(fusemm)}
    found = {"fusemm": [entry for name, entry in top_level.items() if not _is_in_catalogue(name)]}
    for name in fusemm._MODULES:
        module = importlib.import_module(f"fusemm.{name}")
        found[module.__name__] = [Public(f"{module.__name__}.{x}", getattr(module, x)) for x in _names_of(module)]
    found["The catalogue"] = [entry for name, entry in top_level.items() if _is_in_catalogue(name)]
    return found


def members(entry: Public) -> Iterator[Public]:
    """The public methods and properties that a class defines itself."""
    if not (inspect.isclass(entry.value) and is_ours(entry.value)):
        return
    for name in vars(entry.value):
        member = getattr(entry.value, name, None)
        function = getattr(member, "fget", None) or getattr(member, "func", member)  # That of a property.
        if not name.startswith("_") and inspect.isroutine(function) and is_ours(function):
            yield Public(f"{entry.path}.{name}", member)


class _Spelt(str):
    """A default as a caller would write it. The reprs of classes and functions name paths that vary."""

    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return _Spelt(f"{type(value).__name__}.{value.name}")
    if inspect.isclass(value) or inspect.isroutine(value):
        return _Spelt(f"{value.__module__.partition('.')[0]}.{value.__name__}")
    return value


def _signature(entry: Public) -> str:
    parameters = []
    for parameter in inspect.signature(entry.value).parameters.values():
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=_default(parameter.default)))
    words = f"{entry.path}{inspect.Signature(parameters)}".split(", ")
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < _WIDTH:
            lines[-1] += f", {word}"
        else:
            lines[-1] += ","
            lines.append(f"    {word}")
    return "```\n" + "\n".join(lines) + "\n```"


def _listed(lines: list[str]) -> list[str]:
    """The body of "Args:" or the like, with a bullet for each name."""
    return [re.sub(r"^(\*{0,2}\w[\w, ]*):", r"- `\1`:", line) for line in lines]


def _markdown(docstring: str) -> str:
    """Each section of a docstring gets a heading in bold, and its examples a fence."""
    prose, *rest = re.split(rf"^{_SECTION.pattern}$", docstring, flags=re.MULTILINE)
    parts = [re.sub(r"(?m)^>>> .*(?:\n.+)*", lambda found: f"```pycon\n{found[0]}\n```", prose.strip())]
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        lines = [line.removeprefix("    ") for line in body.strip("\n").splitlines()]
        parts.append(f"**{title}**")
        if title.startswith("Example"):
            parts.append("\n".join(["```pycon" if ">>> " in body else "```", *lines, "```"]))
        else:
            parts.append("\n".join(lines if title in ("Returns", "Yields", "Note") else _listed(lines)))
    return "\n\n".join(parts)


def has_signature(value: Any) -> bool:
    """Whether users call it with arguments that it defines."""
    if inspect.isclass(value):
        return not (issubclass(value, enum.Enum | BaseException) or inspect.isabstract(value))
    return callable(value)


def _describe(entry: Public) -> list[str]:
    parts = []
    if has_signature(entry.value):
        parts.append(_signature(entry))
    parts.append(_markdown(inspect.getdoc(entry.value) or ""))
    if isinstance(entry.value, enum.EnumType):
        parts.append("Members: " + ", ".join(f"`{member.name}`" for member in entry.value) + ".")
    return parts


def page() -> str:
    """The whole page."""
    found = sections()
    contents = ", ".join(f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})" for title in found)
    parts = [_HEAD, f"Contents: {contents}."]
    described: dict[int, str] = {}
    for title, entries in found.items():
        parts.append(f"## {title}")
        others = [entry for entry in entries if not is_ours(entry.value)]
        if others:
            names = ", ".join(f"`{entry.path.rpartition('.')[2]}`" for entry in others)
            parts.append(f"Constants, annotations and names from other packages: {names}.")
        for entry in (entry for entry in entries if entry not in others):
            parts.append(f"### `{entry.path}`")
            if id(entry.value) in described:
                parts.append(f"The same as `{described[id(entry.value)]}`.")
                continue
            described[id(entry.value)] = entry.path
            parts += _describe(entry)
            for member in members(entry):
                parts += [f"#### `{member.path.removeprefix('fusemm.')}`", *_describe(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
