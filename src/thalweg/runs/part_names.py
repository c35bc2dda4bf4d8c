"""Which parts of an identity to name when runs differ. Nothing here needs torch."""

from collections.abc import Iterable, Mapping, Sequence

WEIGHTS, FROZEN, FORK = "initial weights", "frozen parameters", "fork"


def differing_keys(tables: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the keys whose values are not the same in all of the tables."""
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({repr(table.get(name)) for table in tables}) > 1]


def worth_naming(differing: Iterable[str], parameter_counts: Iterable[int]) -> list[str]:
    """Leave out `FROZEN` between models of other sizes, since any added layer changes that part."""
    resized = len(set(parameter_counts)) > 1
    return [name for name in differing if not (resized and name == FROZEN)]
