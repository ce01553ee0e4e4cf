"""Installed outside the checkout, the demo runs with no framework, with torch alone and with JAX alone."""

import importlib.metadata
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from processes import ROOT, python, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it stands."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "python", folder / "python", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


def link_requirements(requirements, site, linked):
    """Only what is declared becomes importable. Linking it from this environment saves gigabytes of downloads."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            if distribution.name not in linked:
                linked.add(distribution.name)
                for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                    if not (site / top).exists():
                        (site / top).symlink_to(distribution.locate_file(top))
                link_requirements(distribution.requires or (), site, linked)


@pytest.mark.parametrize(("source", "frameworks"), [("wheel", ("numpy", "torch", "jax")), ("git", ("numpy",))])
def test_the_demo_runs_once_installed(repository, tmp_path, source, frameworks):
    if source == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, repository)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for framework in frameworks:
        home = tmp_path / framework
        python("-m", "venv", "--without-pip", home)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
        link_requirements(project["dependencies"] + project["optional-dependencies"].get(framework, []), site, set())
        run(
            sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", package, PYTHONPATH=""
        )
        demo = shutil.copy(ROOT / "samples/demo.py", home)
        assert f"from {framework}, on" in run(home / "bin/python", demo, cwd=home, PYTHONPATH="")
