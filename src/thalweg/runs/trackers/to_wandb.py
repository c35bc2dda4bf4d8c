"""Writing one run to Weights & Biases."""

import html
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import wandb

from thalweg.runs.trackers.protocol import Point, RunInfo
from thalweg.runs.trackers.run_reader import BEST
from thalweg.runs.trackers.settings import WandB

_EXIT_CODES = {"failed": 1, "interrupted": 255}
# Otherwise W&B would record this process, which does not train.
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def prepare(tracker: WandB) -> None:
    """Create the folder, since W&B would fall back on a temporary one in silence."""
    Path(str(tracker.dir)).mkdir(parents=True, exist_ok=True)


class Writer:
    """Gives each step one row. W&B takes rows only in order, and never adds to one."""

    def __init__(self, tracker: WandB, info: RunInfo) -> None:
        with suppress(Exception):  # an error may have left a run open, or W&B's service dead
            wandb.teardown(exit_code=1)
        is_online = (tracker.mode or wandb.setup().settings.mode) in ("online", "run")
        self._run = wandb.init(
            project=tracker.project,
            entity=tracker.entity,
            group=tracker.group,
            dir=str(tracker.dir),
            mode=cast(Any, tracker.mode),
            id=info.identity[:16],
            name=info.name,
            resume="allow" if is_online else None,
            settings=wandb.Settings(**_SETTINGS),
        )
        self._run.config.update(info.params, allow_val_change=True)
        self._note(info)
        self._step, self._row = -1, dict[str, Any]()
        self.held = self._run.step - 1 if is_online else -1
        self.where = f"run {self._run.id}"
        if self._run.offline:
            # Folders with one id overwrite each other when they are uploaded. So the whole run
            # goes into this one, and the earlier ones go.
            folder = Path(self._run.dir).parent
            self.where = f"offline folder {folder}"
            for earlier in set(folder.parent.glob(f"offline-run-*-{self._run.id}*")) - {folder}:
                shutil.rmtree(earlier)

    def log(self, points: Sequence[Point]) -> None:
        """Send the steps that are complete, which a later step shows."""
        for name, value, step, time in points:
            if name.startswith(BEST):
                self._run.summary.update({name: value, f"{BEST}step": step})
                continue
            if step > self._step:
                self._commit()
                self._step, self._row = step, {"_timestamp": time}
            self._row[name] = _as_wandb(value)

    def finish(self, info: RunInfo) -> None:
        """Send the last step and the status, and wait until W&B has everything."""
        if info.status == "finished" or self._run.offline:
            self._commit()
        else:  # the resumed run may yet validate this step, and will send its row
            self._run.summary.update({k: v for k, v in self._row.items() if isinstance(v, float)})
        self._note(info)
        self._run.finish(exit_code=_EXIT_CODES.get(info.status, 0))
        wandb.teardown()

    def _commit(self) -> None:
        if self._row:
            self._run.log(self._row, step=self._step, commit=True)

    def _note(self, info: RunInfo) -> None:
        self._run.summary.update({f"thalweg/{key}": text for key, text in info.notes.items()})


def _as_wandb(value: float | str | Path) -> Any:
    if isinstance(value, str):
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">\n{html.escape(value)}'
        return wandb.Html(f"{page}</pre>", inject=False)
    return wandb.Image(str(value)) if isinstance(value, Path) else value
