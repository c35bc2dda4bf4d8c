"""The work of `thalweg landscape` and `thalweg diagnose`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from thalweg import figures, planes
from thalweg.analysis.checks.budget import seconds_of
from thalweg.analysis.diagnose import CHECKS
from thalweg.analysis.run_checks import check_run
from thalweg.analysis.run_stability import stability_of_run
from thalweg.cli.errors import print_error
from thalweg.cli.flags import CodeFlags, MeasureFlags, devices_of
from thalweg.cli.job_file import JobError
from thalweg.cli.model_loading import Loaded, WeightSource, loaded, source_of
from thalweg.cli.replay_commands import plan_of_run
from thalweg.cli.report_command import write_report
from thalweg.cli.text import print_line
from thalweg.core import files
from thalweg.diagnostics.curvature.results import Spectrum, Stability
from thalweg.diagnostics.embedding.result import Embedding
from thalweg.diagnostics.landscape.api import landscape
from thalweg.diagnostics.landscape.result import Landscape
from thalweg.diagnostics.measure import measure
from thalweg.diagnostics.parts import DEFAULT_PARTS, Options, parts_of
from thalweg.diagnostics.store import DiagnosticsStore, Result
from thalweg.parallel.launch import launch
from thalweg.reporting.charts.stability import describe_stability
from thalweg.runs.lookup import check_root
from thalweg.runs.run import Run, arguments_of
from thalweg.runs.snapshots import FEWEST
from thalweg.training.recorded_recipe import CodeInRecipeError

T = TypeVar("T")
_IMAGES = (".png", ".svg", ".pdf")
_TABLES = (".npz", ".csv", ".vtk")
_SAFETENSORS = ".safetensors"


def draw_landscape(
    names: Sequence[str],
    root: str,
    code: CodeFlags,
    flags: MeasureFlags,
    plane: str | None,
    out: Sequence[Path],
    extras: dict[str, Any],
) -> int:
    """Measure one plane, and write it to each of the files `out`."""
    options, devices = _options(flags), devices_of(flags.devices)
    targets = [_target(path) for path in out]
    source = source_of(names, root)
    along = _plane(plane, source)
    settings = options.for_planes | extras
    store = targets[0].with_name(f".{targets[0].name}.points")  # lets a killed command resume

    def finish(found: Landscape) -> None:
        for target in targets:
            _write(found, target)
            print_line(str(target))
        if store.exists():
            files.remove(store)

    def compute(job: Loaded) -> Landscape:
        arguments = job.model, job.trained.loss, job.data
        return landscape(*arguments, along=along, devices=devices, store=store, **settings)

    return _run(code, source, compute, finish)


def diagnose_source(
    name: str,
    root: str,
    code: CodeFlags,
    flags: MeasureFlags,
    names: Sequence[str],
    layer: str | None,
    budget: str | None,
    out: Path | None,
) -> int:
    """Measure the parts. A run then gets its report, and checkpoints get a picture of each."""
    options, devices = _options(flags, layer), devices_of(flags.devices)
    source = source_of([name], root)
    if source.run and out is not None:
        raise ValueError("A run holds its own diagnostics, so leave out --out.")
    others = [one for one in names or DEFAULT_PARTS if one != CHECKS]
    needs_checks = CHECKS in names or budget is not None
    if needs_checks and not source.run:
        raise ValueError("The checks are of a run. For a job file, use `thalweg check`.")
    seconds = None if budget is None else seconds_of(budget)
    job_file = code.job and code.job.expanduser().absolute()  # the work is done in its folder
    folder = source.run.path if source.run else (out or Path()).expanduser().absolute()
    check_root(folder)
    store = DiagnosticsStore(folder)

    def finish(found: dict[str, Result]) -> None:
        if source.run:
            write_report([source.run.path])
            return
        for key, result in found.items():
            if isinstance(result, Stability):  # a few numbers, which need no picture
                print_line(describe_stability(result))
                continue
            _write(result, picture := store.folder / f"{key}.png")
            print_line(str(picture))

    def compute(job: Loaded) -> dict[str, Result]:
        found = {}
        if others or layer is not None:
            trained = job.trained
            if source.run:
                trained = replace(trained, stability=partial(stability_of_run, source.run))
            parts = parts_of(trained, job.data, options, others, {}, {})
            found = measure(trained, parts, store, devices)
        match job.built:
            case (DataLoader() as train, val):
                is_of_run = True
            case train:  # a lone loader that --data names need not be the training set
                val, is_of_run = None, isinstance(train, DataLoader) and code.data is None
        if source.run and (needs_checks or (is_of_run and not names)):
            run = _with_fit_arguments(source.run, job, val, job_file)
            check_run(run, job.loss, job.data, train, seconds, devices)
        return found

    return _run(code, source, compute, finish)


def _with_fit_arguments(opened: Run, job: Loaded, val: Any, job_file: Path | None) -> Run:
    """Return the run with the arguments of its `fit`, as far as the job file has them."""
    run = Run(opened.path, job.model)
    arguments_of(run).update(model=job.factory, val=val)
    if job_file:
        with suppress(CodeInRecipeError, JobError):  # the checks then name what they lack
            plan = plan_of_run(run, job_file, [])
            built = {"callbacks": plan.built_callbacks(), "hooks": plan.built_hooks()}
            arguments_of(run).update(built, recipe=plan.recipe)
    return run


def _options(flags: MeasureFlags, layer: str | None = None) -> Options:
    return Options(**{k: v for k, v in vars(flags).items() if k != "devices"}, layer=layer)


def _target(path: Path) -> Path:
    suffixes = (*_IMAGES, *_TABLES, _SAFETENSORS)
    if path.suffix not in suffixes:
        raise ValueError(f"--out {path} must end in one of {', '.join(suffixes)}.")
    path = path.expanduser().absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for --out. Make it first.")
    return path


def _plane(name: str | None, source: WeightSource) -> Any:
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
    elif path.suffix == _SAFETENSORS:
        result.save(path)
    else:
        with files.atomic(path) as temporary:
            _figure(result).savefig(temporary, dpi=200, bbox_inches="tight")


def _figure(result: Result) -> Any:
    if isinstance(result, Spectrum):
        return figures.spectrum(result)
    assert not isinstance(result, Stability)
    return figures.embedding(result) if isinstance(result, Embedding) else result.plot()


def _run(
    code: CodeFlags,
    source: WeightSource,
    compute: Callable[[Loaded], T],
    finish: Callable[[T], None],
) -> int:
    """Compute on the user's model and write the result, from rank 0 alone. Return the exit code."""
    try:
        with loaded(code, source) as job:
            found = compute(job)
        launch(None, lambda ranks: ranks.on_rank_zero(lambda: finish(found)))
    except Exception as error:
        print_error(error, code.job)
        return 1
    return 0
