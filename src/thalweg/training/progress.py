"""A progress bar on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Self

from thalweg.core.notices import logger, printable
from thalweg.core.units import format_seconds
from thalweg.engine.result import Overflow, StepResult

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30.0
_FIRST_LINES = 20  # validations that always get a line. Later ones get at most one a second
_FIRST_SKIPS = 3


class Progress:
    """Shows the mean loss since the last update, the step and learning rates, and the time left.

    Args:
        quiet: Do not report bad steps, since they are known.
    """

    def __init__(
        self, shown: bool, first: int, total: int | None, epochs: int | None, *, quiet: bool = False
    ) -> None:
        self._shown, self._is_quiet = shown, quiet
        self._first, self._total = first, total
        self._of_epochs = f"/{epochs}" if epochs else ""
        self._bar = _Bar(first, total) if shown and sys.stderr.isatty() else None
        self._started = self._summarised = time.monotonic()
        self._refreshed = -math.inf if self._bar else self._started
        self._recent, self._interval = _Mean(), _Mean()
        self._step, self._lr = first, math.nan
        self._skips = self._lines = 0

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.display.start()
            self._bar.display.console.show_cursor()  # or a kill would leave it hidden
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.display.stop()
        if self._skips > _FIRST_SKIPS:
            logger.info(f"Skipped {self._skips} non-finite steps; the run's history lists them.")

    def step(self, epoch: int, result: StepResult, next_scale: float) -> None:
        """Take note of a step. A bad one is reported even if progress is not shown.

        Args:
            next_scale: The loss scale now. It falls now and then while it looks for its limit.
        """
        self._step, self._lr = result.step, result.lr
        rescaled = next_scale < result.loss_scale
        if result.skipped and self._is_quiet:
            return
        if result.rolled_back_to is not None:
            logger.info(
                f"The loss spiked to {result.loss:.4g} at step {result.step}. Going on from the "
                f"result of step {result.rolled_back_to}, without the batches in between."
            )
        elif result.phase is not None and not (rescaled and result.phase == "backward"):
            self._skips += 1
            if self._skips <= _FIRST_SKIPS:
                place = Overflow(result.phase, result.culprit, rank=result.bad_rank)
                logger.info(f"Skipped step {result.step}, which went non-finite in {place}.")
        elif not result.skipped:
            self._recent.add(result.loss)
            self._interval.add(result.loss)
        pause = _BAR_SECONDS if self._bar else _LINE_SECONDS
        if self._shown and time.monotonic() - self._refreshed >= pause:
            self._refreshed = time.monotonic()
            status = self._status(self._recent.take())
            if self._bar:
                self._bar.show(self._step, f"epoch {epoch}{self._of_epochs}", status)
            else:
                self._print(epoch, status)

    def validation(self, epoch: int, val: Mapping[str, float], *, last: bool) -> None:
        """Print a validation's metrics, if any, with the mean loss since the one before."""
        now, loss = time.monotonic(), self._interval.take()
        self._lines += 1
        if self._shown and (last or self._lines <= _FIRST_LINES or now - self._summarised >= 1):
            self._summarised = now
            self._refreshed = self._refreshed if self._bar else now
            metrics = "".join(f"  {name} {value:.4g}" for name, value in val.items())
            self._print(epoch, self._status(loss, metrics))

    def _status(self, loss: float | None, metrics: str = "") -> str:
        if loss is None:
            return metrics.strip()
        rate = (self._step - self._first) / max(time.monotonic() - self._started, 1e-9)
        status = (
            f"loss {loss:.4g}{metrics}  lr {self._lr:.2g}  {rate:.{0 if rate > 9 else 2}f} steps/s"
        )
        if self._total is not None and self._step < self._total:
            status += f"  {format_seconds((self._total - self._step) / rate)} left"
        return status

    def _print(self, epoch: int, status: str) -> None:
        of_steps = f"/{self._total}" if self._total else ""
        line = f"epoch {epoch}{self._of_epochs}  step {self._step}{of_steps}  {status}"
        print(printable(line), file=sys.stderr, flush=True)


class _Bar:
    def __init__(self, first: int, total: int | None) -> None:
        from rich import console, progress, table  # not needed without a terminal

        text = table.Column(no_wrap=True)
        # Refreshed from the loop: a thread could hold a lock while a DataLoader forks.
        self.display = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.fields[status]}", table_column=text),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self.display.add_task("", total=total, completed=first, status="")

    def show(self, step: int, title: str, status: str) -> None:
        self.display.update(
            self._task, completed=step, description=title, status=status, refresh=True
        )


class _Mean:
    def __init__(self) -> None:
        self._sum, self._count = 0.0, 0

    def add(self, value: float) -> None:
        self._sum += value
        self._count += 1

    def take(self) -> float | None:
        """Return the mean, if there were values, and start a new one."""
        mean = self._sum / self._count if self._count else None
        self._sum, self._count = 0.0, 0
        return mean
