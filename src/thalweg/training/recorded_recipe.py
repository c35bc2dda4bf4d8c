"""A run's recipe, built again from the plain values in `run.json`."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from thalweg.core.fingerprint import DIGEST
from thalweg.engine.amp.precision import Precision
from thalweg.engine.boost.freezing import Freeze
from thalweg.engine.boost.less_bn import LessBN
from thalweg.engine.boost.settings import Boost
from thalweg.engine.boost.wrappers import Lars
from thalweg.engine.clipping import Clip
from thalweg.engine.early_stopping import Best, EarlyStopping
from thalweg.engine.groups import Group
from thalweg.engine.recipe import Recipe, identity_of, recorded_fields, require_recipe
from thalweg.engine.spikes import SpikeGuard
from thalweg.optim.schedules import Lowered, WarmupCosine
from thalweg.runs import identity
from thalweg.runs.record import Record, plain
from thalweg.runs.run import Run, arguments_of

_KINDS = {
    kind.__name__: kind
    for kind in (
        *(Best, Boost, Clip, EarlyStopping, Freeze, Lars, LessBN, Precision, SpikeGuard),
        *(Lowered, WarmupCosine),
    )
}


class CodeInRecipeError(ValueError):
    """Some of the run's settings are code or tensors, which its folder does not hold."""

    def __init__(self, run: str, fields: list[str]) -> None:
        super().__init__(run, fields)

    def __str__(self) -> str:
        run, fields = self.args
        return f"The folder of {run} cannot hold its recipe's {' and '.join(fields)}."


def recipe_of_run(run: Run, given: Recipe | None = None, *, like: Recipe | None = None) -> Recipe:
    """Return the recipe that is given, else the one that `run` remembers, else its record's.

    Args:
        like: A recipe to take settings from where they match the record, since they may be code.

    Raises:
        CodeInRecipeError: It names the settings that are lacking.
    """
    if given is not None:
        return require_recipe(given)
    if remembered := arguments_of(run).get("recipe"):
        return require_recipe(remembered)
    record = Record.read(run.path)
    names = [field.name for field in dataclasses.fields(Recipe) if field.name in record.recipe]
    theirs = plain(recorded_fields(like)) if like else {}
    shared = [name for name in names if _under(theirs, name) == _under(record.recipe, name)]
    lacking = _fields_of([n for n, part in record.fingerprint.items() if part.startswith(DIGEST)])
    with suppress(TypeError, ValueError):  # the name of a function is no value for its field
        recipe = Recipe(
            **{
                name: getattr(like, name) if name in shared else _value(record, name)
                for name in names
            }
        )
        if not (lacking := differing_fields(record, recipe)):
            return recipe
    raise CodeInRecipeError(run.id, lacking or ["settings"])


def differing_fields(record: Record, recipe: Recipe) -> list[str]:
    """Name the recipe's fields that are not the run's."""
    own = identity.setting_parts(identity_of(recipe), {}, format_1=record.evidence is None)
    return _fields_of([*identity.differences(record.fingerprint, own)])


def _fields_of(parts: list[str]) -> list[str]:
    return [*dict.fromkeys(part.split(".")[1] for part in parts if part.startswith("recipe."))]


def _value(record: Record, name: str) -> Any:
    value, prefix = record.recipe[name], f"{name}."
    if name == "groups":
        tables = [_members(record, f"groups.{index}.") for index in range(value)]
        return [Group(*table.pop("patterns"), **table) for table in tables]
    if members := _members(record, prefix):
        return _KINDS.get(value, dict)(**members)
    is_code = record.fingerprint.get(f"recipe.{name}", "").startswith(DIGEST)
    if is_code and name.endswith("optimizer") and value[:1].isupper():
        return getattr(torch.optim, value, value)
    return value


def _members(record: Record, prefix: str) -> dict[str, Any]:
    names = (name.removeprefix(prefix) for name in record.recipe if name.startswith(prefix))
    return {name: _value(record, prefix + name) for name in names if "." not in name}


def _under(recipe: Mapping[str, Any], field: str) -> dict[str, Any]:
    return {name: value for name, value in recipe.items() if name.partition(".")[0] == field}
