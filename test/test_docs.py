"""The docs' examples run, their links lead somewhere, and what is generated is fresh."""

import json
import re

import pytest
from doc_examples import problem_of
from processes import ROOT, python

from devtools import reference

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def test_every_example_runs_on_the_cpu():
    """In one process of their own, since some change global settings."""
    settings = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    output = python("test/doc_examples.py", *PAGES, **settings)
    problems = json.loads(re.search(r"^problems: (.*)", output, re.MULTILINE)[1])
    assert len(problems) == len(PAGES)
    assert not any(problems.values()), "\n".join(f"{page}: {text}" for page, text in problems.items() if text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("```python\nx = 0.5\n```\n```python\nprint('loss', x)\n```\n\n```text\nloss 0.52\n```", None),
        ("```python\nprint('loss', 0.5)\n```\n\n```text\nloss 0.25\n```", "line 2 printed"),
        ("```python\nprint((6, 64))\n```\n\n```text\n(6, 65)\n```", "line 2 printed"),
        ("```python\nmodel(batch)\n```\n", "NameError"),
        ("<!-- fragment -->\n```python\nmodel(batch)\n```\n", None),
    ],
)
def test_a_wrong_example_is_noticed(tmp_path, text, problem):
    (tmp_path / "page.md").write_text(text)
    found = problem_of(tmp_path / "page.md", tmp_path)
    assert problem in found if problem else found is None


def test_the_reference_is_fresh():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert not {page.resolve() for page in (ROOT / "docs").rglob("*.md")} - linked
