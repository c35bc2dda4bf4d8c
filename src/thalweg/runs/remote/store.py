"""A root's URL as a store of objects, through fsspec."""

import errno
import hashlib
import re
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from thalweg.core.files import OWN_THREAD
from thalweg.runs.remote import urls

T = TypeVar("T")
R = TypeVar("R")

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_PACKAGES |= {"az": "adlfs", "abfs": "adlfs", "abfss": "adlfs"}
_RETRY_SECONDS = 2.0
_FIRST_PAUSE = 0.05  # seconds
_THREADS = 16


class StoreError(OSError):
    """The store cannot be reached, or has refused. The message holds no credentials."""


class Store:
    """Names objects by keys below the root. Every method may be called from any thread.

    Attributes:
        url: Without credentials.
    """

    def __init__(self, url: str) -> None:
        self._given, self.url = url, re.sub(r"(?<=[^:/])/+$", "", urls.public(url))

    @property
    def label(self) -> str:
        """A name for a local folder, which differs from store to store."""
        digest = hashlib.sha256(ascii((self.url, self._root)).encode()).hexdigest()[:12]
        return f"{self.url.partition(':')[0]}-{digest}"

    def names(self, folder: str = "", *, kind: str = "file") -> list[str]:
        """Return the names of the files directly in a folder, or with `kind`, of its folders."""
        with suppress(FileNotFoundError):
            listed = self._call(self._fs.ls, self._path(folder), detail=True)
            paths = (entry["name"].rstrip("/") for entry in listed if entry["type"] == kind)
            return [path.rpartition("/")[2] for path in paths if path != self._path(folder)]
        return []

    def find(self, folder: str) -> dict[str, dict[str, Any]]:
        """Return what the store says of each file at any depth, by its path within the folder."""
        start = f"{self._path(folder)}/"
        found = self._call(self._fs.find, self._path(folder), detail=True).items()
        return {p.removeprefix(start): info for p, info in found if info["type"] == "file"}

    def read(self, key: str) -> bytes:
        """Return a small object."""
        return bytes(self._call(self._fs.cat_file, self._path(key)))

    def create(self, key: str, content: bytes) -> None:
        """Write a small object, or raise `FileExistsError`. Of two writers, one fails."""
        self._write(key, lambda path: self._create(path, content))

    def upload(self, source: Path, key: str) -> None:
        """Write an object, or replace it."""
        self._write(key, lambda path: self._fs.put_file(str(source), path))

    def download(self, key: str, target: Path) -> None:
        """Write an object's content to a local file."""
        self._call(self._fs.get_file, self._path(key), str(target))

    def copy(self, source: str, key: str) -> None:
        """Write an object with the content of another, if that exists."""
        self._write(key, lambda path: self._copy(self._path(source), path))

    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""
        with suppress(FileNotFoundError):
            self._call(self._fs.rm_file, self._path(key))
        if self._has_folders and key.count("/") > 1:
            with suppress(OSError):  # it is not empty
                self._fs.rmdir(self._path(key.rpartition("/")[0]))

    def check_writable(self) -> None:
        """Make sure that the bucket exists, and that the credentials may write and delete."""
        self.create(probe := f".probe-{uuid.uuid4().hex}", b"")
        self.delete(probe)

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        # Late, since some protocols log in at once, and a rank that rank 0 starts has no login.
        return _file_system(self._given)

    @property
    def _fs(self) -> Any:
        return self._opened[0]

    @property
    def _root(self) -> str:
        return self._opened[1].rstrip("/")

    @property
    def _has_folders(self) -> bool:
        # Object stores have none, and asked for one, s3fs would create a mistyped bucket.
        return not self._fs.async_impl and "memory" not in self._fs.protocol

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _write(self, key: str, write: Callable[[str], object]) -> None:
        def within_folder(path: str) -> None:
            if self._has_folders:
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            write(path)

        try:
            self._call(within_folder, self._path(key))
        except FileNotFoundError as error:
            raise StoreError(
                f"Cannot write to {self.url}: {error}. Check the bucket's name, or create it."
            ) from None

    def _create(self, path: str, content: bytes) -> None:
        if "local" in self._fs.protocol:  # whose `pipe_file` first looks and then writes
            with self._fs.open(path, "xb") as file:
                file.write(content)
            return
        try:
            self._fs.pipe_file(path, content, mode="create")
        except OSError as error:  # s3fs raises `FileExistsError` only for Amazon's wording
            if error.errno == errno.EINVAL and self._fs.exists(path):
                raise FileExistsError(path) from None
            raise

    def _copy(self, source: str, target: str) -> None:
        with suppress(FileNotFoundError):
            try:
                self._fs.cp_file(source, target)
            except NotImplementedError:  # as for SFTP
                with self._fs.open(source, "rb") as old, self._fs.open(target, "wb") as new:
                    shutil.copyfileobj(old, new)

    def _call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call with retries for a moment, and turn each back end's own errors into ours."""
        deadline, pause = time.monotonic() + _RETRY_SECONDS, _FIRST_PAUSE
        while True:
            try:
                return function(*arguments, **options)
            except (FileNotFoundError, FileExistsError) as error:
                kind = FileExistsError if isinstance(error, FileExistsError) else FileNotFoundError
                raise kind(urls.redacted(str(error), self._given)) from None
            except Exception as error:
                lacks_login = "Credentials" in repr(type(error))
                is_refused = lacks_login or isinstance(error, PermissionError)
                if is_refused or time.monotonic() + pause > deadline:
                    cause = urls.redacted(str(error) or repr(error), self._given).rstrip(".")
                    advice = " Check the credentials and their rights." * is_refused
                    raise StoreError(f"Cannot use {self.url}: {cause}.{advice}") from None
            time.sleep(pause)
            pause *= 2


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call `function` on several items at once, since each call mostly waits for the network."""
    with ThreadPoolExecutor(_THREADS, thread_name_prefix=OWN_THREAD) as threads:
        return list(threads.map(function, items))


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec  # late, since local runs never need it

    shown, protocols = urls.public(url), url.partition("://")[0].split("::")
    if unknown := [name for name in protocols if name not in _known_protocols()]:
        raise ValueError(
            f"{shown} has the protocol {unknown[0]!r}, which fsspec does not know. Use one such "
            "as s3://, gs://, az:// or sftp://, or the path of a folder."
        )
    # No caches: a listing must show other machines' writes, and credentials may have changed.
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if _PACKAGES.get(protocols[-1]) == "s3fs":
        options[protocols[-1]] = {"config_kwargs": _botocore_config()}
    try:
        fs, root = fsspec.url_to_fs(url, **options)
    except ImportError as error:
        if package := _PACKAGES.get(protocols[-1]):
            command = shlex.join([sys.executable, "-m", "pip", "install", package])
            raise ModuleNotFoundError(
                f"{shown} needs the package {package}. Install it with: {command}", name=package
            ) from error
        raise ModuleNotFoundError(f"{shown} needs a further package. {error}") from error
    except Exception as error:
        raise StoreError(f"Cannot use {shown}: {urls.redacted(str(error), url)}.") from None
    if not root.strip("/") and fs.async_impl:
        raise ValueError(f"{shown} names no bucket. Give one, as in {protocols[-1]}://bucket/runs.")
    if "://" not in root and urls.has_credentials_of(root, url):
        raise ValueError(
            f"{shown} was given with credentials or options, but {protocols[-1]}:// takes no login "
            "and no query. Put them into the environment, or into fsspec's configuration."
        )
    return fs, root


def _botocore_config() -> dict[str, Any]:
    """Leave the retries to s3fs and to us: botocore's draw from the job's `random` to pause."""
    import fsspec

    configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
    return {"retries": {"total_max_attempts": 1}, **configured.get("config_kwargs", {})}


def _known_protocols() -> set[str]:
    import fsspec

    return {*fsspec.available_protocols(), *fsspec.registry}
