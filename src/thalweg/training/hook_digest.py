"""Digesting a hook's code and settings, without what it logs to."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from types import FunctionType, GeneratorType
from typing import Any

from thalweg.core import torch_compat
from thalweg.core.fingerprint import UnfingerprintableError, code, fingerprint, found_in
from thalweg.core.fingerprint.holders import is_leaf
from thalweg.core.fingerprint.origin import is_library_module, is_users_function
from thalweg.core.fingerprint.stamps import is_stamp
from thalweg.training.job import Job

# Objects of any other library are taken for clients and writers, whose state differs at each start.
_VALUES = {"builtins", "types", "collections", "functools", "itertools", "argparse", "pathlib"}
_VALUES |= {"enum", "decimal", "fractions", "re", "random", "torch", "numpy", "scipy", "thalweg"}


def hook_digests(job: Job) -> list[str]:
    """Digest each hook that can change the job, and each that torch calls for all modules."""
    hooks = [*job.hooks, *torch_compat.global_forward_hooks()]
    if not hooks:
        return []
    known, holders = job.identity.known(), job.user_state().holders()
    return [_digest(hook, known, holders) for hook in hooks]


def _digest(hook: Any, known: Mapping[int, str], holders: Iterable[Any]) -> str:
    """Time stamps do not count.

    Args:
        known: The job's objects that have digests of their own, by `id`.
        holders: The job's objects with attributes, some of which only the hook may read.
    """
    reached = found_in(hook, object, known=known)
    functions = [*filter(is_users_function, reached)]
    outputs = [*filter(_is_client, reached), *_only_appended_to(functions)]
    left_out = {id(value): type(value).__name__ for value in outputs if value is not hook}
    names = {name for function in functions for name in code.mentions(function)}
    read = [{k: v for k, v in vars(h).items() if k in names and is_leaf(v)} for h in holders]
    try:
        found = fingerprint((hook, read), "hook", known=left_out | dict(known), ignoring=is_stamp)
    except UnfingerprintableError:
        return uuid.uuid4().hex  # matches nothing, since it may have changed
    return found.steady


def _is_client(value: Any) -> bool:
    module = type(value).__module__
    is_foreign = is_library_module(module) and module.partition(".")[0] not in _VALUES
    return is_foreign or isinstance(value, GeneratorType)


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
