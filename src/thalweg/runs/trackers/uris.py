"""MLflow's tracking URIs: checking them, and keeping their credentials out of sight."""

import re
from pathlib import Path
from urllib.parse import unquote

_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]*)(.*)", re.DOTALL)
# Up to the last "@", since people paste passwords without escaping them.
_LOGIN = re.compile(r"^([\w+.-]+://)?(.*)@", re.DOTALL)
_HOST_AND_PATH = re.compile(r"([^:/]*|\[.*\])(:\d+)?(/.*)?")
_SECRET_OPTION = re.compile(r"pass|pwd|secret|token|key|credential|auth|sig|odbc_connect", re.I)
_SAGEMAKER = re.compile(r"arn:aws[\w-]*:sagemaker:[\w-]+:\d+:mlflow-[\w-]+/[\w-]+")
_EXAMPLES = 'Use a database, as in "sqlite:///mlflow.db", or a server, as in "http://host:5000".'


def resolved(uri: object) -> str:
    """Check a tracking URI, and make a SQLite file's path absolute."""
    if not isinstance(uri, str):
        raise TypeError(f"MLflow's uri must be text, got {type(uri).__name__}. {_EXAMPLES}")
    match = _SQLITE.fullmatch(uri)
    if match and match[2] not in ("", ":memory:"):
        path = Path(unquote(match[2])).expanduser().resolve().as_posix()
        return f"{match[1]}{path.replace('%', '%25').replace('?', '%3F')}{match[3]}"
    if uri == "databricks" or is_sagemaker(uri) or re.match(r"(?!file:|sqlite)[\w+.-]+://.", uri):
        return uri.rstrip("/")
    raise ValueError(f"MLflow cannot keep runs at {public(uri)!r}. {_EXAMPLES}")


def is_sagemaker(uri: str) -> bool:
    """Tell whether `uri` is the ARN of a tracking server or an MLflow app on SageMaker."""
    return bool(_SAGEMAKER.fullmatch(uri))


def sqlite_file(uri: str) -> Path | None:
    """Return the database's file, if `uri` names one."""
    return Path(unquote(match[2])) if (match := _SQLITE.fullmatch(uri)) else None


def public(uri: str) -> str:
    """Return `uri` without its credentials. A database's user name stays: it picks the account.

    Example:
        >>> public("https://token@host/mlflow")
        'https://host/mlflow'
        >>> public("postgresql://ada:p@ss@host/db?sslmode=require&sslpassword=x")
        'postgresql://ada@host/db?sslmode=require'
    """
    return _split(uri)[0]


def scrubbed(message: str, uri: str) -> str:
    """Take the credentials of `uri` out of another library's message."""
    shown, secrets = _split(uri)
    message = message.replace(uri, shown)
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        message = message.replace(secret, "***")
    return message


def _split(uri: str) -> tuple[str, list[str]]:
    if _SQLITE.fullmatch(uri):
        return uri, []
    address, options = _address_and_options(uri)
    kept, secrets = [], []
    for option in options:
        name, _, value = option.partition("=")
        if _SECRET_OPTION.search(name):
            secrets.append(value)
        else:
            kept.append(option)
    if login := _LOGIN.match(address):
        scheme, (user, _, password) = login[1] or "", login[2].partition(":")
        keeps_user = scheme.startswith(("postgresql", "mysql", "mssql"))
        secret = password or ("" if keeps_user else user)
        # A parser that stumbles over an unescaped password quotes a piece of it.
        secrets += [secret, *(piece for piece in re.split(r"[@/?#:]", secret) if len(piece) > 3)]
        address = scheme + (f"{user}@" if keeps_user else "") + address[login.end() :]
    return address + (f"?{'&'.join(kept)}" if kept else ""), secrets


def _address_and_options(uri: str) -> tuple[str, list[str]]:
    # A "?" that follows no host is part of a password.
    for mark in re.finditer(r"\?(?=[\w.-]+=)", uri):
        address = uri[: mark.start()]
        if _HOST_AND_PATH.fullmatch(re.split("://|@", address)[-1]):
            return address, uri[mark.end() :].split("&")
    return uri, []
