"""Learning of a signal in another thread, while the main thread is stuck in compiled code."""

import os
import signal
import socket
import threading
from contextlib import suppress
from functools import cache
from typing import Self

_STOPPING = {signal.SIGINT, signal.SIGTERM}
_open: list["SignalListener"] = []
_forking = threading.local()


class SignalListener:
    """Python runs handlers only between the main thread's instructions, but tells a socket at once.

    Enter it in the main thread. Otherwise it hears nothing, and only waits.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous = -1
        self._sent: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            _keep_forks_silent()
            self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            _open.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        if self in _open:
            _open.remove(self)
            signal.set_wakeup_fd(self._previous)
        self._reader.close()
        self._writer.close()

    def wait(self, seconds: float) -> list[int]:
        """Return the signals that have arrived, as soon as there are any, or after so long."""
        self._reader.settimeout(seconds)
        try:
            numbers = self._reader.recv(4096).replace(b"\0", b"")
        except TimeoutError:
            return []
        for own in [own for own in self._sent if own in numbers]:
            self._sent.remove(own)
            numbers = numbers.replace(bytes([own]), b"", 1)
        if self._previous >= 0:  # an event loop's, say
            with suppress(OSError):
                os.write(self._previous, numbers)
        return list(numbers)

    def send_to_main_thread(self, number: int) -> None:
        """Have its handler run. Neither `wait` nor an event loop takes that for a real signal."""
        self._sent.append(number)
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def wake(self) -> None:
        """End a `wait` now."""
        self._writer.send(b"\0")


@cache
def _keep_forks_silent() -> None:
    """Detach each forked child from the socket, where its signals would pass for the parent's."""

    def hold_signals() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING if _open else ())

    def release_signals() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def start_child() -> None:
        if _open:
            _open.clear()
            signal.set_wakeup_fd(-1)
        release_signals()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=hold_signals, after_in_parent=release_signals, after_in_child=start_child
        )
