"""`thalweg verify`, `clean` and `sync`. Each goes past a bad run, and tells if all went well."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from thalweg.cli.text import print_line
from thalweg.core.notices import logger
from thalweg.core.units import format_bytes
from thalweg.runs import remote
from thalweg.runs.directory import RunDirectory
from thalweg.runs.errors import RunBusyError
from thalweg.runs.maintenance import KINDS, StillNeededError, clean, damage, size_in_run
from thalweg.runs.trackers import index
from thalweg.runs.trackers.mirror import sync
from thalweg.runs.trackers.settings import BuiltIn, MLflow, TensorBoard, WandB


def verify_runs(folders: Iterable[Path]) -> bool:
    """Print each run's damaged files, and tell whether there were none."""
    sound = True
    for folder in folders:
        problems = damage(folder)
        print_line(f"{folder.resolve().name}: {'DAMAGED' if problems else 'ok'}")
        for problem in problems:
            print_line(f"  {problem}")
        sound &= not problems
    return sound


def clean_runs(folders: Mapping[Path, bool], kinds: Sequence[str], *, force: bool) -> bool:
    """Drop the `kinds`, or list their sizes if there are none.

    Args:
        folders: Each run, and whether the user named it. Failing to clean such a run is an error.
    """
    done, freed = True, 0
    for folder, named in folders.items():
        run = folder.resolve().name
        try:
            if kinds:
                freed += (size := clean(folder, kinds, force=force))
                print_line(f"{run}: freed {format_bytes(size)}")
            else:
                sizes = [f"{k} {format_bytes(size_in_run(folder, folder / k))}" for k in KINDS]
                if shared := size_in_run(folder, RunDirectory(folder).base.path):
                    sizes.append(f"the frozen weights of both {format_bytes(shared)}")
                print_line(f"{run}: {', '.join(sizes)}")
        except (ValueError, RunBusyError, OSError) as error:
            forcible = isinstance(error, StillNeededError)
            hint = " To drop them anyway, add --force." if forcible else ""
            print_line(f"{run}: left as it is. {error}{hint}")
            done &= not (named or isinstance(error, OSError))
    if kinds:
        print_line(f"Freed {format_bytes(freed)} in all.")
    else:
        print_line("Nothing was deleted. Say what to drop: --checkpoints, --snapshots or both.")
    return done


def sync_runs(
    folders: Iterable[Path],
    *,
    mlflow: str | None,
    experiment: str | None,
    tensorboard: Path | None,
    wandb: str | None,
) -> bool:
    """Send what is missing to the trackers given, or else to those that each run recorded."""
    chosen: list[BuiltIn] = []
    if mlflow is not None:
        chosen.append(MLflow(mlflow) if experiment is None else MLflow(mlflow, experiment))
    if tensorboard is not None:
        chosen.append(TensorBoard(tensorboard))
    if wandb is not None:
        chosen.append(WandB(wandb))
    done, sent = True, False
    for folder in folders:
        run = folder.resolve().name
        try:
            remote.fetch_records(folder)
            if not chosen and not index.read(folder).trackers:
                print_line(
                    f"{run}: has no tracker. Name one with --mlflow, --tensorboard or --wandb."
                )
                continue
            sent = True
            for line in sync(folder, chosen or None):
                print_line(f"{run}: {line}")
        except (OSError, ValueError, ImportError, RunBusyError) as error:
            logger.info(f"{run}: {error}")
            done = False
    return done and sent
