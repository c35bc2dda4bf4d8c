"""`thalweg landscape` and `thalweg diagnose`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from thalweg import figures, planes
from thalweg.cli.diagnostics import Code, Effort
from thalweg.cli.errors import explain
from thalweg.cli.flags import devices_of
from thalweg.cli.reports import write_report
from thalweg.cli.subject import Source, built, source_of
from thalweg.cli.text import print_line
from thalweg.core import files
from thalweg.diagnostics.curvature.results import Spectrum
from thalweg.diagnostics.diagnose import measure
from thalweg.diagnostics.embedding.result import Embedding
from thalweg.diagnostics.landscape.compute import landscape
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.parts import USUAL, Options, parts_of
from thalweg.diagnostics.stored import Result, Stored
from thalweg.parallel.launch import launch
from thalweg.runs.lookup import check_root
from thalweg.runs.snapshots import FEWEST

_PICTURES = (".png", ".svg", ".pdf")
_TABLES = (".npz", ".csv", ".vtk")
_WHOLE = ".safetensors"


def draw_landscape(
    names: Sequence[str],
    root: Path,
    code: Code,
    effort: Effort,
    plane: str | None,
    out: Sequence[Path],
    extras: dict[str, Any],
) -> int:
    """Measure one plane, and write it to each of the files `out`."""
    options, devices = _options(effort), devices_of(effort.devices)
    targets = [_target(path) for path in out]
    source = source_of(names, root)
    along = _plane(plane, source)
    settings = options.for_planes | extras
    store = targets[0].with_name(f".{targets[0].name}.points")  # for a start after a kill

    def finish(found: Landscape) -> None:
        for target in targets:
            _write(found, target)
            print_line(str(target))
        if store.exists():
            files.remove(store)

    def work() -> None:
        with built(code, source) as (subject, data):
            arguments = subject.model, subject.loss, data
            found = landscape(*arguments, along=along, devices=devices, store=store, **settings)
        _once(lambda: finish(found))

    return _explained(work, code)


def diagnose_source(
    name: str,
    root: Path,
    code: Code,
    effort: Effort,
    names: Sequence[str],
    layer: str | None,
    out: Path | None,
) -> int:
    """Measure the parts. A run then gets its report, and checkpoints get a picture of each."""
    options, devices = _options(effort, layer), devices_of(effort.devices)
    source = source_of([name], root)
    if source.run and out is not None:
        raise ValueError("A run holds its own diagnostics, so leave out --out.")
    folder = source.run.path if source.run else (out or Path()).expanduser().absolute()
    check_root(folder)
    stored = Stored(folder)

    def finish(found: dict[str, Result]) -> None:
        if source.run:
            write_report([source.run.path])
            return
        for key, result in found.items():
            _write(result, picture := stored.folder / f"{key}.png")
            print_line(str(picture))

    def work() -> None:
        with built(code, source) as (subject, data):
            parts = parts_of(subject, data, options, names or USUAL, {}, {})
            found = measure(subject, parts, stored, devices)
        _once(lambda: finish(found))

    return _explained(work, code)


def _options(effort: Effort, layer: str | None = None) -> Options:
    return Options(**{k: v for k, v in vars(effort).items() if k != "devices"}, layer=layer)


def _target(path: Path) -> Path:
    suffixes = (*_PICTURES, *_TABLES, _WHOLE)
    if path.suffix not in suffixes:
        raise ValueError(f"--out {path} must end in one of {', '.join(suffixes)}.")
    path = path.expanduser().absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for --out. Make it first.")
    return path


def _plane(name: str | None, source: Source) -> Any:
    count = len(source.checkpoints)
    match name or ("pca" if count >= FEWEST else "random"):
        case "pca":
            return source.along
        case "hessian":
            return planes.Hessian()
        case "through" if count != 3:
            raise ValueError(f"--plane through needs three checkpoints, got {count}.")
        case "through":
            return planes.Through(*source.checkpoints.values())
    return None


def _write(result: Result, path: Path) -> None:
    if isinstance(result, Landscape) and path.suffix in _TABLES:
        result.export(path)
    elif path.suffix == _WHOLE:
        result.save(path)
    else:
        with files.atomic(path) as temporary:
            _figure(result).savefig(temporary, dpi=200, bbox_inches="tight")


def _figure(result: Result) -> Any:
    if isinstance(result, Spectrum):
        return figures.spectrum(result)
    return figures.embedding(result) if isinstance(result, Embedding) else result.plot()


def _once(write: Callable[[], None]) -> None:
    """Under torchrun, leave the writing to the first rank."""
    launch(None, lambda ranks: ranks.on_rank_zero(write))


def _explained(work: Callable[[], None], code: Code) -> int:
    try:
        work()
    except Exception as error:
        explain(error, code.job)
        return 1
    return 0
