"""Finding the functions and classes that a job file names."""

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from thalweg.cli.job_file import JobError
from thalweg.core.checks import suggestion
from thalweg.core.seeding import RNGState


def is_reference(value: object) -> bool:
    """Tell `module:function` from a name such as "adamw"."""
    return isinstance(value, str) and ":" in value


def resolve(reference: object, key: str) -> Any:
    """Import `module:function` or `file.py:function`. Errors of the code itself pass through."""
    source, _, name = (part.strip() for part in str(reference).rpartition(":"))
    if not (is_reference(reference) and source and name):
        raise JobError(key, f'Expected "file.py:function" or "module:function", got {reference!r}.')
    with _importing():
        found: Any = (_file if source.endswith(".py") else _module)(source, key)
    for part in name.split("."):
        if not hasattr(found, part):
            offered = [n for n, v in getattr(found, "__dict__", {}).items() if callable(v)]
            raise JobError(key, f"{source} has no {part!r}.{suggestion(part, offered)}")
        found = getattr(found, part)
    if not callable(found):
        raise JobError(key, f"{reference} must be a function or a class, not {type(found)}.")
    return found


@contextmanager
def in_job_folder(job: Path | None) -> Iterator[None]:
    """Work as a script in the job file's folder would, or without one, in the present folder.

    So relative paths work in the user's code too, and stay relative in the fingerprint.
    """
    folder = Path.cwd() if job is None else job.expanduser().absolute().parent.resolve()
    _make_importable(folder)
    with chdir(folder):
        yield


def _make_importable(folder: Path) -> None:
    """Put the folder on `sys.path`, which DataLoader workers and other ranks inherit."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@contextmanager
def _importing() -> Iterator[None]:
    # Cached bytecode hides an edit that keeps the size and falls in the same second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with RNGState().seeded("import"):  # or random globals would make each start a new run
            yield
    finally:
        sys.dont_write_bytecode = before


def _module(name: str, key: str) -> ModuleType:
    if all(part.isidentifier() for part in name.split(".")):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module is there, and its own import failed
    raise JobError(
        key,
        f"There is no module {name!r}, installed or beside the job file. "
        'For a file, write "path/to/file.py:function".',
    )


def _file(name: str, key: str) -> ModuleType:
    path = Path(name.replace("\\", "/")).expanduser().resolve()
    if not path.is_file():
        hint = suggestion(path.name, [found.name for found in path.parent.glob("*.py")])
        raise JobError(key, f"{path} does not exist. Paths start at the job file's folder.{hint}")
    folder, parts = path.parent, [path.stem]
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder, parts = folder.parent, [folder.name, *parts]
    _make_importable(folder)
    # Under its own name, its siblings and spawned workers get this module and not a copy of it.
    if not any("." in part for part in parts) and _is_found_in(folder, parts[0]):
        return importlib.import_module(".".join(parts))
    return _under_an_alias(path)


def _is_found_in(folder: Path, name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # loaded without a spec, as `__main__` is
        return False
    places = (folder / f"{name}.py", folder / name / "__init__.py")
    return bool(spec and spec.origin and Path(spec.origin).resolve() in places)


def _under_an_alias(path: Path) -> ModuleType:
    """Load a file whose name is taken, such as `code.py`, or cannot be a module's."""
    for number in itertools.count():
        alias = f"_thalweg_file_{number}"
        if alias not in sys.modules:
            break
        if sys.modules[alias].__file__ == str(path):
            return sys.modules[alias]
    spec = importlib.util.spec_from_file_location(alias, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[alias] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
