"""The lease that gives a stored run one writer, since a store has no locks."""

import os
import platform
import threading
import time
from dataclasses import replace
from typing import Any

from thalweg.core.notices import logger
from thalweg.core.units import parse_seconds
from thalweg.runs.errors import RunBusyError
from thalweg.runs.remote.commits import Commit, CommitLog, Holder

_VARIABLE, _DEFAULT = "THALWEG_LEASE", "30s"
_RENEWALS = 4  # within its duration
_LOOKS = 30  # at another's lease, within the duration


class Lease:
    """The right to append commits. Each commit renews it, and fails once another has taken over.

    Attributes:
        head: The last commit that this process has made.
        interval: The seconds after which it should be renewed.
    """

    def __init__(self, log: CommitLog, copy: str, head: Commit) -> None:
        """Take the lease after `head`, whose own has ended. Raises `RunBusyError` in a race."""
        self._log, self._copy, self._duration = log, copy, duration()
        self._lock = threading.RLock()
        self._lost: str | None = None
        self._sent: list[Commit] = []  # the last that has succeeded, and the tries since
        self._is_taken = False
        self.interval = self._duration / _RENEWALS
        self.head = replace(head, unsafe=head.unsafe | head.pending)
        self.commit()

    def commit(self, **changes: Any) -> None:
        """Append a commit that differs from the last in these fields."""
        with self._lock:
            while True:
                self.check()
                name = f"process {os.getpid()} on {platform.node()}"
                holder = Holder(name, self._copy, time.time() + self._duration)
                renewed = replace(self.head, number=self.head.number + 1, holder=holder)
                self._sent.append(commit := replace(renewed, **changes))
                if (newest := self._log.append(commit)) == commit:
                    self.head, self._sent, self._is_taken = newest, [commit], True
                    return
                if self._is_own(newest):
                    self.head = newest  # an earlier try has arrived, although it had failed here
                else:
                    self._lost = newest.holder.name if newest.holder else "another process"

    def renew(self) -> None:
        """Extend the lease, unless it has been given up."""
        with self._lock:
            if self.head.holder:
                self.commit()

    def settle(self) -> None:
        """Note that no name is pending any more, which the next commit will say."""
        with self._lock:
            self.head = replace(self.head, pending=frozenset())

    def check(self) -> None:
        """Raise if a commit has shown that another process has taken over."""
        if self._lost:
            raise RunBusyError(
                f"{self._log.url} has been taken over by {self._lost}, so this process stores "
                "nothing more."
            )

    def _is_own(self, commit: Commit) -> bool:
        """Tell whether this process has sent the commit.

        The copy's id is trusted only until the lease is taken, since a cloned disk has it too.
        """
        if commit.holder is None:
            return commit in self._sent
        if not self._is_taken:
            return commit.holder.copy == self._copy
        return any(commit.holder == sent.holder for sent in self._sent)


def is_held(head: Commit) -> bool:
    """Tell whether a commit's lease has yet to expire."""
    return head.holder is not None and time.time() < head.holder.expires


def wait_for_expiry(log: CommitLog, copy: str) -> Commit:
    """Return the newest commit once its lease has ended. Raises `RunBusyError` if that is renewed.

    Args:
        copy: The working copy that this process has locked, whose earlier user must be dead.
    """
    first, seconds = log.head(), duration()
    holder, head = first.holder, first
    if holder and holder.copy != copy and is_held(head):
        logger.info(
            f"{log.url} is leased to {holder.name}. Waiting {holder.expires - time.time():.0f} s "
            "at most, to see whether that process has died."
        )
        while head == first and is_held(head):
            time.sleep(seconds / _LOOKS)
            head = log.head()
        if head != first and head.holder:
            raise RunBusyError(
                f"{log.url} is being trained by {head.holder.name}. Wait for it to end, or stop it."
            )
    return head


def duration() -> float:
    """Return the seconds for which a lease lasts unless it is renewed."""
    return parse_seconds(_VARIABLE, os.environ.get(_VARIABLE) or _DEFAULT)
