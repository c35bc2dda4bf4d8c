"""Checks of the user's arguments, worded the same way everywhere."""

import difflib
import inspect
import math
import numbers
import unicodedata
from collections.abc import Callable, Collection, Iterable

_MOST_CHOICES = 24


def known_name(kind: str, name: object, names: Collection[str]) -> str:
    """Return the entry of `names` that `name` spells, in any letter case.

    Example:
        >>> known_name("optimizer", "AdamW", ["adam", "adamw"])
        'adamw'
    """
    if not isinstance(name, str):
        raise TypeError(f"The {kind} must be a name, got {name!r}. {_choices(names)}")
    if name.lower() not in names:
        raise unknown(kind, name, names)
    return name.lower()


def unknown(kind: str, name: str, names: Collection[str]) -> ValueError:
    """Return the error for a name that is not among `names`, with the nearest that is."""
    return ValueError(f"Unknown {kind} {name!r}.{suggestion(name, names)} {_choices(names)}")


def suggestion(name: str, names: Iterable[str]) -> str:
    """Return a sentence to append that names the nearest of `names`, if one is near.

    Example:
        >>> suggestion("relu6", ["GELU", "ReLU"])
        " Did you mean 'ReLU'?"
        >>> suggestion("learning_rate", ["early_stopping", "lr"])
        " Did you mean 'lr'?"
    """
    spellings = {known.lower(): known for known in names}
    typed = unicodedata.normalize("NFKC", name).lower()  # full-width letters become plain ones
    initials = "".join(word[:1] for word in typed.split("_"))
    if len(initials) > 1 and initials in spellings:
        typed = initials
    nearest = difflib.get_close_matches(typed, spellings, n=1, cutoff=0.4)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


class TooNewError(ValueError):
    """A later Thalweg wrote the file. It is not damaged, and so must not be replaced."""


def too_new(path: object, version: object, known: int, purpose: str = "open it") -> TooNewError:
    """Return the error for such a file."""
    return TooNewError(
        f"{path} has format {version}, but this Thalweg reads formats up to {known}. "
        f"Upgrade Thalweg to {purpose}."
    )


def check_int(name: str, value: object, *, least: int, most: float = math.inf) -> int:
    """Return `value` as an int within the inclusive bounds."""
    wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    message = f"{name} must be a whole number {wanted}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if not least <= int(value) <= most:
        raise ValueError(message)
    return int(value)


def check_ints(name: str, values: object, *, least: int) -> tuple[int, ...]:
    """Return the distinct whole numbers in `values`, ascending."""
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list of numbers, as in {name}=[1, 5], got {values!r}.")
    return tuple(sorted({check_int(f"Each of {name}", value, least=least) for value in values}))


def check_nonnegative(name: str, value: object) -> float:
    """Return `value` as a finite float that is zero or more."""
    return _finite_number(name, value, ">=")


def check_positive(name: str, value: object) -> float:
    """Return `value` as a finite float above zero."""
    return _finite_number(name, value, ">")


def check_fraction(name: str, value: object) -> float:
    """Return `value` as a float from 0 up to, but not including, 1."""
    if (number := check_nonnegative(name, value)) >= 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}.")
    return number


def check_bool(name: str, value: object) -> bool:
    """Return `value`, which must be a bool: the text "false" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def takes(function: Callable[..., object], argument: str) -> bool:
    """Tell whether `function` has a parameter of this name."""
    return argument in inspect.signature(function).parameters


def takes_one_argument(function: Callable[..., object]) -> bool:
    """Tell whether `function(x)` would bind. True for a built-in without a signature."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def known_arguments(
    owner: str, function: Callable[..., object], given: Collection[str], supplied: Collection[str]
) -> None:
    """Refuse keywords that `function` does not take, and missing ones that it needs.

    Args:
        supplied: The arguments that the caller adds itself.
    """
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    accepted = [p.name for p in named if p.name not in supplied]
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        for name in given:
            if not accepted:
                raise ValueError(f"{owner} takes no arguments, got {name!r}.")
            if name not in accepted:
                raise unknown(f"argument of {owner}", name, accepted)
    needed = [p.name for p in named if p.default is p.empty and p.name not in supplied]
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"{owner} needs {' and '.join(missing)}, for which it has no default.")


def _finite_number(name: str, value: object, relation: str) -> float:
    message = f"{name} must be a finite number {relation} 0, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    number = float(value)
    if not 0 <= number < math.inf or (number == 0 and relation == ">"):
        raise ValueError(message)
    return number


def _choices(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, sorted(names)[:_MOST_CHOICES]))
    return f"Choose from {listed}{' and others' if len(names) > _MOST_CHOICES else ''}."
