"""The work of `thalweg replay`, `fork` and `explain`."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thalweg.analysis.explain import explain
from thalweg.cli import job_file, sweep
from thalweg.cli.errors import print_error
from thalweg.cli.flags import CodeFlags, JobFlags, devices_of
from thalweg.cli.job_file import CALLS, JobError, Table
from thalweg.cli.model_loading import settings_as_trained
from thalweg.cli.plan import Plan, plan_of
from thalweg.cli.report_command import write_report
from thalweg.cli.selection import one_run, root_of_job, shown_root
from thalweg.cli.text import print_line, print_table, spelled
from thalweg.cli.train_command import result_line
from thalweg.cli.user_code import in_job_folder
from thalweg.core import models
from thalweg.engine.recipe import Recipe
from thalweg.parallel.launch import launch
from thalweg.runs.errors import RunBusyError
from thalweg.runs.explanations import TITLES, read_explanations
from thalweg.runs.lookup import check_root
from thalweg.runs.record import Record
from thalweg.runs.run import Run, arguments_of
from thalweg.runs.serialization import save
from thalweg.training.recorded_recipe import CodeInRecipeError, recipe_of_run
from thalweg.training.replay import replay

_LENGTHS = {"epochs": "steps", "steps": "epochs"}


def replay_step(
    name: str, flags: JobFlags, overrides: Sequence[str], step: int, out: Path | None, exact: bool
) -> int:
    """Print a step that was made again, and perhaps write its weights and batches."""
    if folder := out and out.expanduser().absolute():
        check_root(folder)

    def work(run: Run, plan: Plan) -> Callable[[], None]:
        made = replay(run, **_arguments(run, plan, flags), step=step, exact=exact)

        def finish() -> None:
            values = vars(made.result) | dict(made.result.metrics)
            shown = {n: v for n, v in values.items() if not isinstance(v, dict | None)}
            print_table([[n, spelled(value)] for n, value in shown.items()])
            print_line(f"samples: {' '.join(map(str, made.samples))}")
            if folder:
                save(models.weights_of(made.model), folder / "model.safetensors")
                save(made.batches, folder / "batches.safetensors")
                print_line(f"Wrote model.safetensors and batches.safetensors to {folder}.")

        return finish

    return _with_job(name, flags, overrides, work)


def explain_step(
    name: str, flags: JobFlags, overrides: Sequence[str], step: int | None, exact: bool
) -> int:
    """Print a bad step's cause and the command for its remedy, and write the run's report."""

    def work(run: Run, plan: Plan) -> Callable[[], None]:
        found = explain(run, **_arguments(run, plan, flags), step=step, exact=exact)

        def finish() -> None:
            for line in (
                f"Step {found.step}: {TITLES[found.cause]}",
                found.evidence,
                found.next_step,
            ):
                print_line(line)
            if found.remedy:
                words = ["thalweg", "fork", name, *overrides, "--job", str(flags.job)]
                words += ["--root", shown_root(flags.root)] if flags.root else []
                print_line(f"To go on with it: {shlex.join(words)} --remedy {found.step}")
            write_report([run.path])

        return finish

    return _with_job(name, flags, overrides, work)


def fork_run(
    name: str, flags: JobFlags, overrides: Sequence[str], step: int | None, remedy: int | None
) -> int:
    """Train a fork, whose job is the run's own but for the overrides."""
    if (step is None) == (remedy is None):
        raise ValueError("Give either --step, or --remedy with a step that has been explained.")
    job = flags.job.expanduser().absolute()

    def work(run: Run, plan: Plan) -> Callable[[], None]:
        recipe, after = plan.recipe, step
        if remedy is not None:
            stored = read_explanations(run.path, run.history).get(remedy)
            if stored is None or stored.remedy is None:
                state = "has no remedy that works" if stored else "has not been explained"
                raise ValueError(f"Step {remedy} of {run.id} {state}. See `thalweg explain`.")
            recipe, after = stored.remedy.applied_to(recipe), stored.remedy.fork_step
        try:
            parent = plan_of_run(run, job, [])
        except CodeInRecipeError:  # the overrides may name the code that the run had
            parent = plan
        with suppress(CodeInRecipeError):  # it is needed only to reach a step without a checkpoint
            theirs = recipe_of_run(run, like=parent.recipe)
            arguments_of(run).update(recipe=theirs, callbacks=parent.built_callbacks())
        options = plan.options | {"root": run.path.parent, "fork": (run, after)}
        options |= {"devices": devices_of(flags.devices)} if flags.devices else {}
        fork = dataclasses.replace(plan, recipe=recipe, options=options).fit(resume=True)
        return lambda: print_table([["finished", fork.id, result_line(fork)]])

    return _with_job(name, flags, overrides, work)


def _with_job(
    name: str,
    flags: JobFlags,
    overrides: Sequence[str],
    work: Callable[[Run, Plan], Callable[[], None]],
) -> int:
    """Call `work` in the job file's folder, then what it returns on rank 0. Give the exit code."""
    job = flags.job.expanduser().absolute()
    try:
        changes = [*map(job_file.parse_override, overrides)]
        run = Run.open(one_run(name, flags.root or root_of_job(job, job_file.read(job))))
        with in_job_folder(job):
            finish = work(run, plan_of_run(run, job, changes))
        launch(None, lambda ranks: ranks.on_rank_zero(finish))
    except RunBusyError as error:
        raise ValueError(str(error)) from None
    except Exception as error:
        print_error(error, job if isinstance(error, JobError) else None)
        return 1
    return 0


def plan_of_run(run: Run, job: Path, changes: sweep.Changes) -> Plan:
    """Return the job with the settings that the run has recorded, and then these changes."""
    record = Record.read(run.path)
    tables = [experiment.settings for experiment in sweep.experiments(job_file.read(job))]
    table = max(tables, key=lambda own: _likeness(own, record))
    as_trained = settings_as_trained(CodeFlags(job=job), run)
    table = table | {name: as_trained[name] for name in CALLS} | {"fork": False}
    table |= {"name": record.name or False, "val_every": record.val_every or False}
    table["config"] = {name: value for name, value in record.config.items() if name not in CALLS}
    in_file = plan_of(table).recipe
    for key, value in changes:
        table = job_file.assign(table, key, value)
    fields = {key[1] for key, _ in changes if key[0] == "recipe" and key[1:]}
    for length in fields & _LENGTHS.keys():
        if (other := _LENGTHS[length]) not in fields:
            table["recipe"] = {n: v for n, v in table["recipe"].items() if n != other}
    plan = plan_of(table)
    return dataclasses.replace(plan, recipe=_changed_recipe(run, in_file, plan.recipe, fields))


def _changed_recipe(run: Run, in_file: Recipe, changed: Recipe, fields: set[str]) -> Recipe:
    try:
        own = recipe_of_run(run, like=in_file)
    except CodeInRecipeError as error:
        if not fields.issuperset(error.args[1]):
            error.add_note("Name it as the run had it, as in recipe.schedule=file.py:function.")
            raise
        own = recipe_of_run(run, like=changed)
    fields = fields | (_LENGTHS.keys() if fields & _LENGTHS.keys() else set())
    return dataclasses.replace(own, **{name: getattr(changed, name) for name in fields})


def _likeness(table: Table, record: Record) -> int:
    """Count the settings in which an experiment agrees with the run's record."""
    recorded = {"recipe": record.recipe, "config": record.config}
    tables = {name: own for name in recorded if isinstance(own := table.get(name), dict)}
    return sum(recorded[name].get(k) == v for name, own in tables.items() for k, v in own.items())


def _arguments(run: Run, plan: Plan, flags: JobFlags) -> dict[str, Any]:
    arguments_of(run)["hooks"] = plan.built_hooks()
    train, val = plan.loaders()
    return {
        "model": plan.model,
        "loss": plan.built_loss(),
        "train": train,
        "recipe": plan.recipe,
        "val": val,
        "callbacks": plan.built_callbacks(),
        "devices": devices_of(flags.devices),
        "progress": plan.options.get("progress", True),
    }
