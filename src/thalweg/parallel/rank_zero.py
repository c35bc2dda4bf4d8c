"""Running a function on rank 0 alone, while the other ranks wait for its calls and its result."""

import pickle
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class _Ranks(Protocol):
    @property
    def is_rank_zero(self) -> bool: ...
    def broadcast(self, value: T) -> T: ...


class RankZero:
    """Lets rank 0 decide when every rank calls a method of its own `target`."""

    def __init__(self, ranks: _Ranks, target: object) -> None:
        self._ranks = ranks
        self._target = target and weakref.proxy(target)  # it holds us, and a cycle would keep it
        self._is_in_sync = True

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and have all return its result or raise its error."""
        if not self._ranks.is_rank_zero:
            return self._follow()  # type: ignore[no-any-return]
        try:
            result = function()
        except Exception as error:
            if self._is_in_sync:
                self._ranks.broadcast(("raise", picklable(error)))
            raise
        self._ranks.broadcast(("return", result))
        return result

    def call_on_all(self, method: Callable[..., T], *arguments: Any) -> T:
        """From within `run`, call one of the target's methods on every rank."""
        self._is_in_sync = False  # after an error in there, the other ranks' state is unknown
        self._ranks.broadcast(("call", (method.__name__, arguments)))
        result = method(*arguments)
        self._is_in_sync = True
        return result

    def _follow(self) -> Any:
        while True:
            message: Any = self._ranks.broadcast(None)
            match message:
                case "call", (name, arguments):
                    getattr(self._target, name)(*arguments)
                case "raise", error:
                    raise error
                case _, result:
                    return result


def picklable(error: BaseException) -> BaseException:
    """Return the error, or a `RuntimeError` with its text if another process cannot rebuild it."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
