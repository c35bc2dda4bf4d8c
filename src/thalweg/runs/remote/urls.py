"""Splitting a URL, and keeping its credentials out of what is shown or stored."""

import re
from urllib.parse import parse_qsl, unquote

_LOGIN = re.compile(r"(?<=://)([^/@:]*):(?!\d+/)([^?]*)@")
_SHORTEST_SECRET = 4  # characters, below which a value is an option such as "1"


def public(url: str) -> str:
    """Return the URL without its login and its query, which may hold a signature."""
    return _LOGIN.sub("", url).partition("?")[0]


def redacted(text: str, url: str) -> str:
    """Hide the URL's credentials in another library's message."""
    secrets = [part for login in _LOGIN.findall(url) for part in login]
    secrets += [value for _, value in parse_qsl(url.partition("?")[2])]
    spellings = {url.partition("?")[2], *secrets, *map(unquote, secrets)}
    for secret in sorted(spellings, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    return text


def has_credentials_of(text: str, url: str) -> bool:
    """Tell whether a text holds the URL's login or its query."""
    parts = [f"{name}:{password}@" for name, password in _LOGIN.findall(url)]
    parts += [f"?{query}"] if (query := url.partition("?")[2]) else []
    return any(part in text for part in parts)


def split(url: str) -> tuple[str, str]:
    """Return the URL of the folder above, and the last name, which a bare bucket lacks."""
    place, mark, query = url.partition("?")
    protocol, _, path = place.rpartition("://")
    above, slash, name = path.rstrip("/").rpartition("/")
    return (f"{protocol}://{above}{mark}{query}", name) if slash else (url, "")
