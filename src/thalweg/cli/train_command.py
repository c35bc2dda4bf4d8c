"""`thalweg train`: check every experiment, then do what is left of each."""

import gc
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thalweg.cli.errors import print_error
from thalweg.cli.plan import Plan, checked_plan
from thalweg.cli.sweep import Experiment
from thalweg.cli.text import print_table, spelled
from thalweg.cli.user_code import in_job_folder
from thalweg.core.notices import logger
from thalweg.runs.errors import RunBusyError
from thalweg.runs.run import Run

_TERMINATED = 143  # the exit status after SIGTERM
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds: each look at a busy run builds its data again


@dataclass
class _Task:
    label: str
    plan: Plan
    status: str = "not started"
    run: str = ""
    result: str = ""


def train_all(path: Path, experiments: Sequence[Experiment], resume: bool | str) -> bool:
    """Train from the job file's folder, and tell whether every experiment has finished."""
    with in_job_folder(path):
        try:
            tasks = [
                _Task(experiment.label, checked_plan(experiment)) for experiment in experiments
            ]
        except Exception as error:
            print_error(error, path)
            return False
        try:
            _run_all(tasks, path, resume)
        finally:
            gc.unfreeze()
            print_table([[t.status, t.run, t.label, t.result] for t in tasks])
    if len(tasks) > 1 and (failed := sum(task.status == "failed" for task in tasks)):
        logger.info(
            f"{failed} of {len(tasks)} experiments failed. Start the job again to retry them."
        )
    runs = Counter(task.run for task in tasks if task.run)
    for run in (run for run, count in runs.items() if count > 1):
        logger.info(
            f"{runs[run]} experiments share the run {run}: what tells them apart changes neither "
            "the model, the loss, the training data nor the recipe."
        )
    return all(task.status == "finished" for task in tasks)


def result_line(run: Run) -> str:
    """Return a run's validation metrics, or else its loss."""
    summary = run.summary
    names = [name for name in summary if name.startswith("val/")] or ["train/loss"]
    return " ".join(f"{name}={spelled(summary.get(name), 4)}" for name in names)


def _run_all(tasks: Sequence[_Task], path: Path, resume: bool | str) -> None:
    gc.freeze()  # so that the collection after each experiment skips the imported modules
    for number, task in enumerate(tasks, 1):
        if len(tasks) > 1:
            logger.info(f"Experiment {number} of {len(tasks)}: {task.label or 'the job as it is'}")
        _attempt(task, path, resume)
    if len(tasks) > 1:
        _wait_for_others(tasks, path, resume)


def _wait_for_others(tasks: Sequence[_Task], path: Path, resume: bool | str) -> None:
    """Retry the runs that other processes hold, since those processes may yet die or fail."""
    pause = _FIRST_PAUSE
    while busy := [task for task in tasks if task.status == "busy"]:
        if pause == _FIRST_PAUSE:
            logger.info(
                f"Other processes hold {len(busy)} of the experiments. Waiting, to take over."
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        for task in busy:
            _attempt(task, path, resume)


def _attempt(task: _Task, path: Path, resume: bool | str) -> None:
    before, task.status = task.status, "interrupted"
    try:
        run = task.plan.fit(resume)
    except RunBusyError as error:
        task.status = "busy"
        if before != "busy":
            logger.info(str(error))
    except (Exception, SystemExit) as error:
        # An exit by the user's code must neither end the sweep nor pass for success.
        if isinstance(error, SystemExit) and error.code == _TERMINATED:
            raise
        print_error(error, path)
        task.status, task.result = "failed", type(error).__name__
    else:
        task.status, task.run, task.result = "finished", run.id, result_line(run)
        del run
    gc.collect()  # the next model may need this one's memory
