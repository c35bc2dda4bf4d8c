"""What the flags of several commands share."""

from thalweg.core.checks import check_int

# For each command, its old flags and their successors, as in {"runs": {"--old": "--new"}}.
RENAMED: dict[str, dict[str, str]] = {}


def devices_of(text: str | None) -> int | list[int | str] | None:
    """Read `--devices`: one number is a count, and anything else is a list of devices.

    Example:
        >>> devices_of("2"), devices_of("2,"), devices_of("0,1"), devices_of("cuda:1")
        (2, [2], [0, 1], ['cuda:1'])
    """
    if text is None:
        return None
    if text.strip().isdecimal():
        return check_int("--devices", int(text), least=1)
    if not (names := text.replace(",", " ").split()):
        raise ValueError(f"--devices takes a count or a list such as cuda:0,cuda:1, got {text!r}.")
    return [int(name) if name.isdecimal() else name for name in names]
