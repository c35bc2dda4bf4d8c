"""Messages between ranks that need no collective, and so arrive while the collectives are stuck."""

import json
import queue
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from thalweg.core import torch_compat
from thalweg.parallel.context import DistContext

_PATIENCE = 1.0  # seconds


class SharedNotes:
    """JSON values by name, in the store through which the ranks have met. All create one together.

    No call waits for long, although the process that serves the store may be frozen or gone.
    For one process, and once the store has failed, nothing is written and nothing is found.
    """

    def __init__(self, ranks: DistContext) -> None:
        self._store = torch_compat.default_store() if ranks.size > 1 else None
        self._prefix = f"thalweg/{ranks.broadcast(uuid.uuid4().hex)}/"
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="thalweg-notes", daemon=True)
        if self._store is not None:
            self._thread.start()

    def write(self, name: str, value: object) -> None:
        """Set a value, soon."""
        if self._store is not None:
            self._calls.put(partial(self._store.set, self._prefix + name, json.dumps(value)))

    def read(self, names: Sequence[str]) -> list[Any] | None:
        """Return each value, or None in its place if it is not set. None if the store is silent."""
        if self._store is None:
            return None
        answer: Future[list[Any]] = Future()
        self._calls.put(lambda: answer.set_result(self._values(names)))
        with suppress(TimeoutError):
            return answer.result(_PATIENCE)
        return None

    def close(self) -> None:
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join(_PATIENCE)

    def _values(self, names: Sequence[str]) -> list[Any]:
        store: Any = self._store
        keys = [self._prefix + name for name in names]
        # Asking for a key that is not set would wait for it.
        known = keys if store.check(keys) else [key for key in keys if store.check([key])]
        found = dict(zip(known, store.multi_get(known) if known else (), strict=True))
        return [json.loads(found.get(key, "null")) for key in keys]

    def _serve(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except RuntimeError:  # each further call would print torch's own complaint
            self._store = None
