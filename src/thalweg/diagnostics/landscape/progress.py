"""Progress of a landscape: a bar on a terminal, and an occasional log line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from thalweg.core.notices import logger

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30.0


@contextmanager
def point_progress(title: str, most: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of points done, of at most `most`."""
    last = time.monotonic()

    def due(pause: float) -> bool:
        nonlocal last
        if ready := shown and time.monotonic() - last >= pause:
            last = time.monotonic()
        return ready

    def text(done: int) -> str:
        return f"{title}: {done} of at most {most} points"

    if not (shown and sys.stderr.isatty()):
        yield lambda done: logger.info(f"{text(done)}.") if due(_LINE_SECONDS) else None
        return

    from rich import console, progress  # not needed without a terminal

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        bar.console.show_cursor()  # or a kill would leave it hidden
        task = bar.add_task(text(0), total=most)
        yield lambda done: bar.update(
            task, completed=done, description=text(done), refresh=due(_BAR_SECONDS)
        )
