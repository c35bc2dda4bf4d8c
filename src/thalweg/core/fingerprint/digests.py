"""The digests that are made from the steps of one walk."""

import hashlib
from collections.abc import Callable
from typing import Any

import xxhash

from thalweg.core.fingerprint.bulk import Bulk, Reader, glimpse
from thalweg.core.fingerprint.large_collections import MANY
from thalweg.core.fingerprint.stand_ins import DataFile, Rows


class Digests:
    """Takes in the steps of a walk.

    Args:
        reader: None to read no data, so that only the outline has a meaning.
        ignoring: Tells the values that `steady` leaves out.

    Attributes:
        files: The paths of the `DataFile`s, each with its number.
    """

    def __init__(
        self, reader: Reader | None, ignoring: Callable[[Any], bool] | None = None
    ) -> None:
        self.files: dict[str, int] = {}
        self._reader, self._ignoring, self._steady = reader, ignoring, xxhash.xxh3_128()
        self._whole, self._outline = hashlib.sha256(), hashlib.sha256()
        self._data: set[bytes] = set()

    def add(self, item: Any, label: bytes, bulk: Bulk | None) -> None:
        """Take in one step."""
        if type(item) is DataFile:  # which of the listed files it is counts, but not its name
            label += b" %d" % self.files.setdefault(item.path, len(self.files))
        self._whole.update(b"%d:%b" % (len(label), label))
        self._outline.update(label)
        if self._ignoring:
            self._steady.update(b"ignored" if self._ignoring(item) else label + b",")
        if type(item) is Rows:
            self._outline.update(item.sample)
            self._add_content(label, item.digest, is_data=item.ordered)
        elif bulk is not None:
            self._outline.update(glimpse(bulk))
            if self._reader:
                is_small_text = isinstance(item, bytes) and len(item) < MANY
                self._add_content(label, self._reader.read(bulk), is_data=not is_small_text)
        elif label.startswith(b"mapped "):
            self._data.add(xxhash.xxh3_128_digest(label))

    def whole(self) -> str:
        """Return the digest of everything."""
        return self._whole.hexdigest()

    def steady(self) -> str:
        """Return the digest of everything but the ignored values."""
        return self._steady.hexdigest()

    def outline(self) -> str:
        """Return the digest of the labels, and of a glimpse of the data."""
        return self._outline.hexdigest()

    def content(self) -> str:
        """Return the digest of the data, sorted because the walk's order follows the bytecode."""
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._data)))

    def _add_content(self, label: bytes, content: bytes | memoryview, *, is_data: bool) -> None:
        self._whole.update(b"%d:" % len(content))
        self._whole.update(content)
        self._steady.update(content)
        if is_data:
            self._data.add(xxhash.xxh3_128_digest(label + xxhash.xxh3_128_digest(content)))
