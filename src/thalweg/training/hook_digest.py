"""Digesting the code and settings of a hook or a callback, without what it logs to."""

import socket
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import pairwise
from types import FunctionType, GeneratorType
from typing import Any

from thalweg.core import torch_compat
from thalweg.core.fingerprint import UnfingerprintableError, code, fingerprint, found_in
from thalweg.core.fingerprint.holders import is_leaf
from thalweg.core.fingerprint.origin import is_library_module, is_users_function
from thalweg.core.fingerprint.stamps import is_stamp, is_stamp_of_this_start
from thalweg.training.job import Job
from thalweg.training.user_state import UserState

# Objects of any other library are taken for clients and writers, whose state differs at each start.
_VALUES = {"builtins", "types", "collections", "functools", "itertools", "argparse", "pathlib"}
_VALUES |= {"enum", "decimal", "fractions", "re", "random", "torch", "numpy", "scipy", "thalweg"}
# A callback's steps are not made again for a check, so there only known clients are left out.
_CLIENTS = {"aim", "boto3", "botocore", "clearml", "comet_ml", "logging", "mlflow", "neptune"}
_CLIENTS |= {"optuna", "ray", "rich", "tensorboardX", "tqdm", "wandb"}
_RESOURCES = (socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))


def hook_digests(job: Job) -> list[str]:
    """Digest each hook that can change the job, and each that torch calls for all modules."""
    hooks = [*job.hooks, *torch_compat.global_forward_hooks()]
    if not hooks:
        return []
    known, holders = job.identity.known(), job.user_state().holders()
    return [_digest(hook, known, holders) for hook in hooks]


def callback_digest(callback: Any, name: str, job: Job) -> str:
    """Digest a callback. Time stamps do not count, nor lists that it only appends to."""
    known = job.identity.known()
    reached = found_in(callback, object, known=known)
    functions = [*filter(is_users_function, reached)]
    # A `datetime` that is only ignored would still count through its bytes.
    times = (value for value in reached if isinstance(value, datetime))
    outputs = [*filter(_is_known_client, reached), *filter(is_stamp_of_this_start, times)]
    outputs += [*_only_appended_to(functions), *_attributes_only_appended_to(callback, functions)]
    left_out = {id(value): type(value).__name__ for value in outputs if value is not callback}
    found = fingerprint(callback, name, known=left_out | known, ignoring=is_stamp_of_this_start)
    return found.steady


def values_read_by(callback: Any, job: Job) -> list[dict[str, Any]]:
    """Return the attributes of the job's objects that a callback names, as no other code may."""
    reached = found_in(callback, object, known=job.identity.known())
    holders = UserState(job.identity.objects.values()).holders()
    return _read_from(holders, filter(is_users_function, reached))


def _digest(hook: Any, known: Mapping[int, str], holders: Iterable[Any]) -> str:
    """Digest a hook, without its time stamps and what it logs to.

    Args:
        known: The job's objects that have digests of their own, by `id`.
        holders: The job's objects with attributes, some of which only the hook may read.
    """
    reached = found_in(hook, object, known=known)
    functions = [*filter(is_users_function, reached)]
    outputs = [*filter(_is_client, reached), *_only_appended_to(functions)]
    left_out = {id(value): type(value).__name__ for value in outputs if value is not hook}
    read = _read_from(holders, functions)
    try:
        found = fingerprint((hook, read), "hook", known=left_out | dict(known), ignoring=is_stamp)
    except UnfingerprintableError:
        return uuid.uuid4().hex  # matches nothing, since it may have changed
    return found.steady


def _read_from(holders: Iterable[Any], functions: Iterable[FunctionType]) -> list[dict[str, Any]]:
    names = {name for function in functions for name in code.mentions(function)}
    return [{k: v for k, v in vars(h).items() if k in names and is_leaf(v)} for h in holders]


def _is_client(value: Any) -> bool:
    module = type(value).__module__
    is_foreign = is_library_module(module) and module.partition(".")[0] not in _VALUES
    return is_foreign or isinstance(value, GeneratorType)


def _is_known_client(value: Any) -> bool:
    if not _is_client(value):
        return False
    held = [value, *getattr(value, "__dict__", {}).values()]
    is_listed = type(value).__module__.partition(".")[0] in _CLIENTS
    return is_listed or any(isinstance(part, (*_RESOURCES, GeneratorType)) for part in held)


def _only_appended_to(functions: Iterable[FunctionType]) -> Iterator[list[Any]]:
    """Yield the lists that serve as logs. In a notebook, they grow with each run of the cell."""
    lists: dict[int, list[Any]] = {}
    uses: dict[int, set[object]] = defaultdict(set)
    for function in functions:
        variables = code.reads(function)
        for load, following in pairwise(code.all_instructions(function)):
            is_variable = load.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            if is_variable and type(value := variables.get(load.argval)) is list:
                lists[id(value)] = value
                uses[id(value)].add(following.argval)
    return (lists[key] for key, own in uses.items() if own == {"append"})


def _attributes_only_appended_to(owner: Any, functions: Iterable[FunctionType]) -> Iterator[Any]:
    """Yield the logs among an object's attributes. One in its `state_dict` is state instead."""
    uses: dict[str, set[object]] = defaultdict(set)
    for function in functions:
        for load, following in pairwise(code.all_instructions(function)):
            if load.opname == "LOAD_ATTR":
                uses[load.argval].add(following.argval)
    attributes = getattr(owner, "__dict__", {})
    return (v for name, v in attributes.items() if type(v) is list and uses[name] == {"append"})
