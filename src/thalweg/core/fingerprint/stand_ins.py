"""Parts that stand for data which the walk does not enter."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Rows:
    """The content of a large collection or table.

    Attributes:
        digest: Of every row. Empty unless the walk reads data.
        sample: A digest of a few rows, for an outline.
        ordered: False for a set.
    """

    digest: bytes
    sample: bytes = b""
    ordered: bool = True


@dataclass(frozen=True, eq=False)
class DataFile:
    """The content of a file, which the caller watches. Its absolute `path` does not count."""

    path: str
