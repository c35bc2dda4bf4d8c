"""Digests of the user's objects: their values, their code, and the values that this code reads.

A digest is the same in every process and every release, since it is how a job finds its run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from thalweg.core.fingerprint.bulk import Reader
from thalweg.core.fingerprint.digests import Digests
from thalweg.core.fingerprint.paths import PathFinder, Paths
from thalweg.core.fingerprint.usage import Usage
from thalweg.core.fingerprint.walk import UnfingerprintableError, walk
from thalweg.core.seeding import Generator, is_global

__all__ = [
    "DIGEST",
    "Fingerprint",
    "Paths",
    "Reader",
    "UnfingerprintableError",
    "Usage",
    "fingerprint",
    "found_in",
    "generators_in",
    "outline_of",
]

DIGEST = "sha256:"  # starts every digest


@dataclass(frozen=True)
class Fingerprint:
    """A digest, and what was met on the way.

    Attributes:
        outline: What `outline_of` returns for the same options.
        content: A digest of the data alone: tensors, arrays, and large lists, tuples and dicts.
            It depends neither on the order in which code reads them nor on Python's version.
        steady: A digest without the values that `ignoring` has picked.
        mapped: The absolute paths of the files whose content the digests leave out.
        paths: The texts that could be names of files. Empty but for format 1.
    """

    digest: str
    outline: str
    content: str
    steady: str
    mapped: list[str]
    paths: Paths


def fingerprint(
    value: Any,
    name: str,
    *,
    known: Mapping[int, str] | None = None,
    reader: Reader | None = None,
    ignoring: Callable[[Any], bool] | None = None,
    usage: Usage | None = None,
    map_files: bool = False,
    format_1: bool = False,
) -> Fingerprint:
    """Digest everything that `value` is made of.

    Args:
        name: What to call `value` in an error.
        known: Objects, by `id`, that are digested elsewhere. Only their label counts here.
        reader: One that other calls have used, so that large tensors are not read again.
        ignoring: Tells the values that `steady` leaves out.
        usage: Leave out the plain values that it proves unread.
        map_files: Do not read large memory maps, or objects that stand for a file. Their files
            are listed in `mapped`, and the caller must watch them.
        format_1: Give the digest that runs of format 1 have, which no other option revises.

    Raises:
        UnfingerprintableError: Some object does not show its content.
    """
    digests, finder = Digests(reader or Reader(), ignoring), PathFinder()
    steps = walk(value, name, known or {}, usage=usage, map_files=map_files, format_1=format_1)
    for item, trail, label, bulk in steps:
        digests.add(item, label, bulk)
        if format_1:
            finder.visit(item, trail)
    digest = DIGEST + digests.whole()
    others = digests.outline(), digests.content(), digests.steady()
    return Fingerprint(digest, *others, [*digests.files], finder.paths())


def outline_of(
    value: Any,
    name: str,
    *,
    known: Mapping[int, str] | None = None,
    usage: Usage | None = None,
    map_files: bool = False,
    format_1: bool = False,
) -> str:
    """Digest `value` without reading its tensors, to tell cheaply if this process has changed it.

    It misses writes that torch does not count, as through `.data`, and a few in a large array or
    collection. The options are those of `fingerprint`.
    """
    digests = Digests(reader=None)
    for item, _, label, bulk in walk(
        value, name, known or {}, read=False, usage=usage, map_files=map_files, format_1=format_1
    ):
        digests.add(item, label, bulk)
    return digests.outline()


def found_in(
    value: Any, kinds: Any, *, known: Mapping[int, str] | None = None, usage: Usage | None = None
) -> list[Any]:
    """Find the objects of these kinds that `value` holds or reads, other than plain data."""
    found = (item for item, *_ in walk(value, "", known or {}, lenient=True, usage=usage))
    return [item for item in found if issubclass(type(item), kinds)]


def generators_in(value: Any, *, known: Mapping[int, str] | None = None) -> list[Generator]:
    """Find the random generators, other than the global ones, that `value` holds or reads."""
    return [g for g in found_in(value, get_args(Generator), known=known) if not is_global(g)]
