"""The numbered commits that say which objects in a store are a run, and who may change it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from thalweg.core.checks import too_new
from thalweg.runs.checksums import inside_run
from thalweg.runs.remote.store import Store

FORMAT = 1
RECORD = "run.json"
VERSIONS = ".store/versions"
_COMMITS = ".store/commits"


class StoredFile(NamedTuple):
    """One of a run's files.

    Attributes:
        key: Where its content is, within the run: under its own name, or in `VERSIONS`.
        version: Changes whenever the content does.
    """

    key: str
    size: int
    version: str


class Holder(NamedTuple):
    """The process that has a run's lease.

    Attributes:
        copy: The id of its working copy.
        expires: In seconds since 1970, by its own clock.
    """

    name: str
    copy: str
    expires: float


@dataclass(frozen=True, kw_only=True)
class Commit:
    """The state of a stored run. Only the one with the highest number counts.

    Attributes:
        pending: The names under which the holder may be writing or deleting objects.
        unsafe: The names that were pending when a lease was taken over. Its old holder may still
            write there, so nothing relies on them again.
    """

    number: int = 0
    files: Mapping[str, StoredFile] = field(default_factory=dict)
    holder: Holder | None = None
    pending: frozenset[str] = frozenset()
    unsafe: frozenset[str] = frozenset()

    @property
    def is_blank(self) -> bool:
        """Whether the store has nothing of the run."""
        return not (self.number or self.files)


class CommitLog:
    """Reads and appends the commits of the run `name`."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name, self.url = store, name, f"{store.url}/{name}"

    def key(self, path: str) -> str:
        """Return the store's key for a path within the run."""
        return f"{self.name}/{path}"

    def head(self) -> Commit:
        """Return the newest commit. A run that was copied into the store has its files as one."""
        return self._head(self._numbers())

    def append(self, commit: Commit) -> Commit:
        """Try to add a commit, and return the newest, which is another's if that came first."""
        content = {"format": FORMAT} | asdict(commit)
        with suppress(FileExistsError):
            self.store.create(
                self._key(commit.number), json.dumps(content, default=sorted).encode()
            )
        # Having created it proves nothing, since the number may have been used and deleted before.
        if (head := self._head(numbers := self._numbers())) == commit:
            for number in numbers[1:]:
                self.store.delete(self._key(number))
        return head

    def _head(self, numbers: list[int]) -> Commit:
        try:
            return self._newest_whole(numbers)
        except FileNotFoundError:
            if (listed := self._numbers()) == numbers:
                raise
            return self._head(listed)  # a newer one has just replaced it

    def _numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self.store.names(self.key(_COMMITS)))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def _key(self, number: int) -> str:
        return self.key(f"{_COMMITS}/{number:012}.json")

    def _newest_whole(self, numbers: list[int]) -> Commit:
        """Pass over a commit that a kill has cut short, in a store whose writes are not atomic."""
        for number in numbers:
            with suppress(json.JSONDecodeError, UnicodeDecodeError):
                return self._parsed(json.loads(self.store.read(self._key(number))), numbers[0])
        return Commit(number=max(numbers, default=0), files=self._plain_files())

    def _parsed(self, content: Any, number: int) -> Commit:
        try:
            if (version := content["format"]) <= FORMAT:
                files = {inside_run(name): StoredFile(*f) for name, f in content["files"].items()}
                return Commit(
                    number=number,
                    files={name: f._replace(key=inside_run(f.key)) for name, f in files.items()},
                    holder=content["holder"] and Holder(*content["holder"]),
                    pending=frozenset(map(inside_run, content["pending"])),
                    unsafe=frozenset(content["unsafe"]),
                )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The newest file in {self.url}/{_COMMITS} is damaged ({error!r}). Delete that "
                "folder, and the run is read from its plain files."
            ) from None
        raise too_new(self.url, version, FORMAT)

    def _plain_files(self) -> dict[str, StoredFile]:
        if RECORD not in self.store.names(self.name):  # it may be a huge folder of something else
            return {}
        return {
            inside_run(name): StoredFile(name, info["size"], _version_of(info))
            for name, info in self.store.find(self.name).items()
            if not is_hidden(name) and not name.endswith("/")
        }


def is_hidden(name: str) -> bool:
    """Tell whether a path leads to a lock, a partial write or the like, which is never stored."""
    return name.startswith(".") or "/." in name


def _version_of(info: Mapping[str, Any]) -> str:
    return hashlib.sha256(ascii(sorted(info.items())).encode()).hexdigest()[:16]
