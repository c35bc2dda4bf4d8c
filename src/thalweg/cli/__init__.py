"""The `thalweg` command. Each command imports its work, so that `--help` stays quick."""

import io
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter

from thalweg.cli.flags import RENAMED, CodeFlags, JobFlags, MeasureFlags, PartName, devices_of
from thalweg.cli.selection import ROOT, chosen_runs, one_run, root_of_job
from thalweg.cli.sweep import read_experiments
from thalweg.core.notices import printable
from thalweg.deprecation import with_new_flags

app = App(
    name="thalweg",
    help="Train PyTorch models so that no run is lost, and see the terrain each run crossed.",
    version=lambda: version("thalweg"),
    default_parameter=Parameter(negative=()),
    help_format="plaintext",  # Markdown would add its parser's import to every `--help`
)


@app.command
def train(
    job: Path,
    /,
    *overrides: str,
    fresh: bool = False,
    resume: str | None = None,
    devices: str | None = None,
) -> int:
    """Train what a job file describes. Started again, it does only what is left.

    Args:
        job: A TOML file. Paths in it, and in overrides, start at its folder.
        overrides: Changes to the file's settings, such as recipe.lr=3e-4.
        fresh: Start new runs, even where the job has some.
        resume: Continue this run, although the job has changed: its path, its id, or a part of it.
        devices: A count, or a list such as cuda:0,cuda:1. It replaces the file's.
    """
    job = job.expanduser()
    if fresh and resume is not None:
        raise ValueError("--fresh starts a new run and --resume continues an old one. Give one.")
    experiments = read_experiments(job, overrides, devices_of(devices))
    if resume is not None:
        if len(experiments) > 1:
            raise ValueError(
                f"--resume continues one run, but {job} has {len(experiments)} experiments. "
                "Pick one by overriding the keys of the sweep."
            )
        root = root_of_job(job, experiments[0].settings)
        # Absolute, since training changes the directory.
        resume = str(one_run(resume, root).absolute())

    from thalweg.cli.train_command import train_all

    return 0 if train_all(job, experiments, resume or not fresh) else 1


@app.command
def check(job: Path, /, *overrides: str, budget: str | None = None) -> int:
    """Look for silent mistakes in a job, before training it. A problem gives exit status 1.

    Args:
        job: A TOML file. Paths in it, and in overrides, start at its folder.
        overrides: Changes to the file's settings, such as data.batch_size=8.
        budget: The time for each experiment, such as 2min. By default a few seconds.
    """
    job = job.expanduser()
    experiments = read_experiments(job, overrides)

    from thalweg.cli.check_command import check_all

    return 0 if check_all(job, experiments, budget) else 1


@app.command
def runs(
    root: str = ROOT,
    *,
    sort: str = "started",
    reverse: bool = False,
    filters: Annotated[tuple[str, ...], Parameter(name="--filter", show_default=False)] = (),
    group: bool = False,
    json: bool = False,
) -> None:
    """List runs, with their results and the settings in which they differ.

    Args:
        root: The folder that holds the runs, or its URL.
        sort: A field, such as val/loss, recipe.lr or model.width.
        reverse: Put the largest first.
        filters: Such as status=finished or 'val/loss<0.3'. Repeat it for several.
        group: One row for the runs that differ only by seed, with mean and standard deviation.
        json: Print JSON, with every field.
    """
    from thalweg.cli.inspect_commands import list_runs

    list_runs(root, sort=sort, reverse=reverse, filters=filters, group=group, as_json=json)


@app.command
def show(run: str, /, *, root: str = ROOT, json: bool = False) -> None:
    """Print a run's status, settings and results, and its parent and forks.

    Args:
        run: Its path, its id, or a part of its id.
        root: The folder that holds the runs, or its URL.
        json: Print JSON.
    """
    from thalweg.cli.inspect_commands import show_run

    show_run(one_run(run, root), as_json=json)


@app.command
def diff(first: str, second: str, /, *, root: str = ROOT, group: bool = False) -> None:
    """Print what differs between two runs: settings, code, data, results and the first step.

    Args:
        first: A run's path, its id, or a part of its id.
        second: Another.
        root: The folder that holds the runs, or its URL.
        group: Average each with the runs that differ from it only by seed.
    """
    from thalweg.cli.inspect_commands import diff_groups, diff_runs

    (diff_groups if group else diff_runs)(one_run(first, root), one_run(second, root))


@app.command
def replay(
    run: str,
    /,
    *overrides: str,
    step: int,
    flags: JobFlags,
    out: Path | None = None,
    inexact: bool = False,
) -> int:
    """Make a step of a run again, bit for bit, and print its result and its samples.

    Args:
        run: Its path, its id, or a part of its id.
        overrides: Settings that the run had and its folder cannot hold, such as a callback's.
        step: Counted from 1.
        out: A folder for the weights after the step, and for its batches.
        inexact: Go on where the bits differ, as on other hardware.
    """
    from thalweg.cli.replay_commands import replay_step

    return replay_step(run, flags, overrides, step, out, not inexact)


@app.command
def explain(
    run: str, /, *overrides: str, flags: JobFlags, step: int | None = None, inexact: bool = False
) -> int:
    """Find the cause of a spike or a non-finite step, try remedies, and write the run's report.

    Args:
        run: Its path, its id, or a part of its id.
        overrides: Settings that the run had and its folder cannot hold, such as a callback's.
        step: By default the gravest.
        inexact: Go on where the bits differ, as on other hardware.
    """
    from thalweg.cli.replay_commands import explain_step

    return explain_step(run, flags, overrides, step, not inexact)


@app.command
def fork(
    run: str,
    /,
    *overrides: str,
    flags: JobFlags,
    step: int | None = None,
    remedy: int | None = None,
) -> int:
    """Train a new run from the state that another had after some step.

    Args:
        run: Its path, its id, or a part of its id.
        overrides: What the fork changes, such as recipe.lr=1e-4.
        step: The last that the fork shares with the run.
        remedy: In place of --step: a step that has been explained. The fork applies its remedy.
    """
    from thalweg.cli.replay_commands import fork_run

    return fork_run(run, flags, overrides, step, remedy)


@app.command
def verify(*runs: str, root: str = ROOT) -> int:
    """Check the files of runs, and name those that are damaged.

    Args:
        runs: Paths, ids or folders of runs. Without any, all under the root.
        root: The folder that holds the runs, or its URL.
    """
    folders = chosen_runs(runs, root)

    from thalweg.cli.maintenance_commands import verify_runs

    return 0 if verify_runs(folders) else 1


@app.command
def clean(
    *runs: str,
    root: str = ROOT,
    checkpoints: bool = False,
    snapshots: bool = False,
    force: bool = False,
) -> int:
    """Drop the checkpoints or snapshots of finished runs, and keep their results.

    Without --checkpoints or --snapshots, it lists their sizes and deletes nothing.

    Args:
        runs: Paths, ids or folders of runs. Without any, all under the root.
        root: The folder that holds the runs, or its URL.
        checkpoints: Drop the checkpoints. The run can no longer be continued, replayed or forked.
        snapshots: Drop the snapshots. The run's path can no longer be computed.
        force: Clean unfinished runs too, which then start over.
    """
    folders = chosen_runs(runs, root)

    from thalweg.cli.maintenance_commands import clean_runs

    asked = {"checkpoints": checkpoints, "snapshots": snapshots}
    kinds = [kind for kind in asked if asked[kind]]
    return 0 if clean_runs(folders, kinds, force=force) else 1


@app.command
def sync(
    *runs: str,
    root: str = ROOT,
    mlflow: str | None = None,
    experiment: str | None = None,
    tensorboard: Path | None = None,
    wandb: str | None = None,
) -> int:
    """Send trackers what they are missing: those that each run was trained with, or those given.

    Args:
        runs: Paths, ids or folders of runs. Without any, all under the root.
        root: The folder that holds the runs, or its URL.
        mlflow: The URI of an MLflow server or database.
        experiment: The MLflow experiment.
        tensorboard: A folder for event files.
        wandb: A project of Weights & Biases.
    """
    if experiment is not None and mlflow is None:
        raise ValueError("--experiment names an experiment in MLflow, so it needs --mlflow URI.")
    folders = chosen_runs(runs, root)

    from thalweg.cli.maintenance_commands import sync_runs

    sent = sync_runs(
        folders, mlflow=mlflow, experiment=experiment, tensorboard=tensorboard, wandb=wandb
    )
    return 0 if sent else 1


@app.command
def landscape(
    *checkpoints: str,
    plane: Literal["pca", "random", "hessian", "through"] | None = None,
    span: float | None = None,
    normalization: Literal["filter", "layer", "none"] | None = None,
    out: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (Path("landscape.png"),),
    root: str = ROOT,
    code: CodeFlags | None = None,
    flags: MeasureFlags | None = None,
) -> int:
    """Draw the loss landscape around checkpoints, whatever has trained them.

    Args:
        checkpoints: A folder, a quoted pattern, several files, or a run.
        plane: By default pca for three checkpoints or more, and else random, through the last.
        span: The plane reaches from -span to span on both axes.
        normalization: Of a random plane's directions.
        out: A .png, .svg, .pdf, .npz, .csv, .vtk or .safetensors file. By default landscape.png.
        root: The folder that holds the runs, or its URL.
    """
    from thalweg.cli.diagnostics_commands import draw_landscape

    options = {"span": span, "normalization": normalization}
    return draw_landscape(
        checkpoints, root, code or CodeFlags(), flags or MeasureFlags(), plane, out, options
    )


@app.command
def diagnose(
    run: str,
    /,
    *,
    parts: Annotated[tuple[PartName, ...], Parameter(name="--part", show_default=False)] = (),
    layer: str | None = None,
    budget: str | None = None,
    out: Path | None = None,
    root: str = ROOT,
    code: CodeFlags | None = None,
    flags: MeasureFlags | None = None,
) -> int:
    """Check a run, and measure its landscapes, curvature and embedding, or those of checkpoints.

    Args:
        run: Its path, its id, or a part of its id. Or a folder or a quoted pattern of checkpoints.
        parts: What to measure. Repeat it for several. By default pca, random, spectrum, embedding,
            and for a run with its training data, checks.
        layer: The layer whose output is embedded. By default the last one's input.
        budget: The time for the checks, such as 5min.
        out: For checkpoints, where to make the folder of results. By default here.
        root: The folder that holds the runs, or its URL.
    """
    from thalweg.cli.diagnostics_commands import diagnose_source

    return diagnose_source(
        run, root, code or CodeFlags(), flags or MeasureFlags(), parts, layer, budget, out
    )


@app.command
def report(*runs: str, root: str = ROOT, out: Path | None = None) -> None:
    """Write one HTML file that explains a run, or compares several. Print its findings and path.

    Args:
        runs: Paths, ids or folders of runs. Without any, all under the root.
        root: The folder that holds the runs, or its URL.
        out: The file to write. By default it goes beside the runs' own files.
    """
    folders = list(chosen_runs(runs, root))

    from thalweg.cli.report_command import write_report

    write_report(folders, out)


@app.command
def demo(*, root: str = ROOT, compile: bool = False) -> None:
    """Train a small convolutional network on handwritten digits, and write its report.

    Args:
        root: The folder that holds the runs, or its URL.
        compile: Train with Recipe(compile=True).
    """
    from thalweg.cli.demo_command import run_demo

    run_demo(root, compile=compile)


def main() -> None:
    """Run the command. A problem with the user's files gets a line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names, where the locale is ASCII
    try:
        app(with_new_flags(sys.argv[1:], RENAMED), print_error=False, exit_on_error=False)
    except CycloptsError as error:
        _fail(" ".join(str(error).split("\n")), 2)
    except BrokenPipeError:  # as after `thalweg runs | head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (OSError, ValueError, ImportError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    # Not through logging, which the user's code may have switched off.
    print(f"thalweg: {printable(message)}", file=sys.stderr)
    sys.exit(status)
