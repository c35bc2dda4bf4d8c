"""Observing what the user's code reads and writes: files, folders, variables and connections.

Python's audit events show what goes through Python. Compiled libraries open files unseen.
"""

import opcode
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from thalweg.core.files import OWN_THREAD
from thalweg.core.fingerprint.origin import is_library_file

# A "named" file may have been read. An "external" source has no content that could be checked.
Kind = Literal["read", "named", "written", "folder", "variable", "external"]
Access = tuple[Kind, str]


_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/std", "/dev/tty", "/dev/fd/")
# What these open is code or plumbing, whoever has called them.
_MACHINERY = (
    *("importlib", "zipimport", "_frozen_importlib", "linecache", "logging", "multiprocessing"),
    *("torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "triton", "numba"),
    *("ctypes.util", "platform", "tempfile", "filelock"),
)
_IMPORT = opcode.opmap["IMPORT_NAME"]
_ENVIRON = os.environ
_PLAIN_ENVIRON: Any = type(_ENVIRON)

_active: "AccessLog | None" = None


class AccessLog:
    """Collects the accesses within its `with` blocks. An inner log takes over from an outer one.

    Args:
        libraries: Also collect what a library does when no code of the user's has called it, as
            a ready-made dataset does.
    """

    def __init__(self, *, libraries: bool) -> None:
        self._libraries = libraries
        self._accesses: dict[Access, None] = {}
        self._thread, self._unrelated = 0, set(threading.enumerate())
        self._outer: AccessLog | None = None

    def __enter__(self) -> None:
        global _active
        _install()
        self._outer, self._thread, _active = _active, threading.get_ident(), self
        if self._outer is None:
            _ENVIRON.__class__ = _ObservedEnviron

    def __exit__(self, *error: object) -> None:
        global _active
        _active, self._outer = self._outer, None
        if _active is None:
            _ENVIRON.__class__ = _PLAIN_ENVIRON

    def __reduce__(self) -> Any:
        return _empty_log, (self._libraries,)

    def add(self, kind: Kind, name: str) -> None:
        """Note an access."""
        self._accesses[kind, name] = None

    def take(self) -> list[Access]:
        """Return the accesses since the last call, in order."""
        taken, self._accesses = self._accesses, {}
        return list(taken)

    def _observe(self, accesses: list[Access], frame: FrameType | None) -> None:
        if not accesses or frame is None:
            return
        caller = _caller(frame)
        if threading.get_ident() == self._thread:
            if caller == "user" or (caller == "thalweg" and self._libraries):
                self._accesses |= dict.fromkeys(accesses)
        elif (one := threading.current_thread()) in self._unrelated or one.name.startswith(
            OWN_THREAD
        ):
            return  # a monitor, say
        elif caller == "user" or (caller is None and self._libraries):
            # It may load for the job, or have nothing to do with it.
            for kind, name in accesses:
                if kind != "external":
                    self.add("named" if kind == "read" else kind, name)


def _empty_log(libraries: bool) -> AccessLog:
    return AccessLog(libraries=libraries)


class _ObservedEnviron(_PLAIN_ENVIRON):  # type: ignore[misc]
    """The class of `os.environ` while a log is active, since reading it raises no audit event."""

    def __getitem__(self, name: str) -> str:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if _active is not None and frame and _owner(frame) == "user":
            _active.add("variable", name)
        return super().__getitem__(name)  # type: ignore[no-any-return]


@cache
def _install() -> None:
    """Add the hook, which stays for the life of the process."""
    busy: set[int] = set()  # threads within the hook, which opens files to tell a library's code

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and (log := _active) and (thread := threading.get_ident()) not in busy:
            busy.add(thread)
            try:
                frame = sys._getframe().f_back
                log._observe(
                    _EVENTS[event](*arguments), _importer(frame) if event == "exec" else frame
                )
            finally:
                busy.discard(thread)

    sys.addaudithook(hook)


def _caller(frame: FrameType | None) -> str | None:
    """Name whose code is nearest on the stack, other than a library's."""
    while frame:
        if owner := _owner(frame):
            return owner
        frame = frame.f_back
    return None


def _importer(frame: FrameType | None) -> FrameType | None:
    """Return the user's code that imports by name. An `import` statement is in the fingerprint."""
    while frame and "importlib" in str(frame.f_globals.get("__name__")):
        frame = frame.f_back
    is_users = frame is not None and _owner(frame) == "user"
    return frame if frame and is_users and frame.f_code.co_code[frame.f_lasti] != _IMPORT else None


def _owner(frame: FrameType) -> str | None:
    return _owner_of(frame.f_globals.get("__name__"), frame.f_code.co_filename)


@cache
def _owner_of(module: object, filename: str) -> str | None:
    if not is_library_file(filename):
        return "user"
    dotted = f"{module}."
    if dotted.startswith(tuple(f"{name}." for name in _MACHINERY)):
        return "machinery"
    return "thalweg" if dotted.startswith("thalweg.") else None


def _on_disk(kind: Kind, path: Any) -> list[Access]:
    if isinstance(path, int):  # a descriptor, whose opening was an event of its own
        return []
    name = os.fsdecode("." if path is None else path)
    return [] if name.startswith(_SYSTEM) or "site-packages" in name else [(kind, name)]


def _opened(path: Any, mode: object, flags: int) -> list[Access]:
    return _on_disk("written" if flags & _WRITES else "read", path)


def _executed(code: Any) -> list[Access]:
    path = getattr(code, "co_filename", "<>")
    return [] if path.startswith("<") or is_library_file(path) else [("named", local_name(path))]


def local_name(path: str) -> str:
    """Name a file relative to the working folder if it is in it, so that a copy reads its own."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))  # noqa: PTH109, PTH118


def _database(target: Any) -> list[Access]:
    name = os.fsdecode(target)
    name = unquote(urlsplit(name).path) if name.startswith("file:") else name
    return [] if name in ("", ":memory:") else [("named", name), ("named", f"{name}-wal")]


def _external(what: str) -> Callable[..., list[Access]]:
    return lambda *_: [("external", what)]


_EVENTS: dict[str, Callable[..., list[Access]]] = {
    "open": _opened,
    "exec": _executed,
    "os.rename": lambda source, target, *_: _on_disk("written", target),
    "os.listdir": lambda path: _on_disk("folder", path),
    "os.scandir": lambda path: _on_disk("folder", path),
    "sqlite3.connect": _database,
    "socket.connect": _external("a network connection"),
    "http.client.send": _external("a network connection"),
    "subprocess.Popen": _external("another program"),
    "os.system": _external("another program"),
}
