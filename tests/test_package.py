"""What can be known of the package without installing it. `make package` does the rest."""

import ast
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest

import thalweg as tw

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "thalweg"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def names_of(requirements):
    return {re.match(r"[\w.-]+", text)[0].lower().replace("_", "-") for text in requirements}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_the_source_imports_what_is_declared_and_an_extra_only_in_its_own_file():
    distributions, used = packages_distributions(), set()
    distributions["pydantic_core"] = ["pydantic"]  # which pins it, and documents its names
    for path in SOURCE.rglob("*.py"):
        allowed = names_of(PROJECT["dependencies"] + EXTRAS.get(path.stem.removeprefix("to_"), []))
        for module in set(imported_by(path)) - sys.stdlib_module_names - {"thalweg"}:
            providers = names_of(distributions.get(module, ())) & allowed
            assert providers, f"{path} imports {module}, which is not a dependency"
            used |= providers
    assert not names_of(PROJECT["dependencies"]) - used


def test_core_holds_only_what_three_packages_use():
    graph = grimp.build_graph("thalweg", cache_dir=None)

    def users(module):
        """The packages that import it, directly or through other modules of core."""
        inside = {module, *graph.find_descendants(module)}
        importers = set().union(*map(graph.find_modules_that_directly_import, inside)) - inside
        names = [name.split(".") for name in importers if name != "thalweg"]
        through_core = (users(".".join(name[:3])) for name in names if name[1] == "core")
        return {name[1] for name in names if name[1] != "core"}.union(*through_core)

    found = {module: users(module) for module in graph.find_children("thalweg.core")}
    assert {module: packages for module, packages in found.items() if len(packages) < 3} == {}


def test_the_version_is_the_projects():
    assert tw.__version__ == PROJECT["version"]


def test_every_dependency_is_pinned_for_the_tests():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    wanted = names_of([*PROJECT["dependencies"], *(r for extra in EXTRAS.values() for r in extra)])
    assert wanted - names_of(pins) == {"thalweg"}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_ignores_no_file_of_the_package_since_the_wheel_would_lack_it():
    command = ["git", "ls-files", "--cached", "--others", "--ignored", "--exclude-standard", "src"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not [name for name in listed.splitlines() if "__pycache__" not in name]


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        (tw.trackers.MLflow, "sqlite:///a.db"),
        (tw.trackers.TensorBoard, "boards"),
        (tw.trackers.WandB, "digits"),
    ],
)
def test_a_missing_extra_gives_a_command_that_needs_no_clone(monkeypatch, kind, place):
    extra = kind.__name__.lower()
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        kind(place)
    command = str(caught.value).partition("Install it with: ")[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *EXTRAS[extra]]
