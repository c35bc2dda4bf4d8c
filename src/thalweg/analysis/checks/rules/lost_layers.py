"""Layers that a model has built, but has not registered, called or used."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from thalweg.analysis.checks.job import CheckedJob
from thalweg.analysis.checks.source import location_of
from thalweg.analysis.checks.tracing.graph import Trace, Value, uses_of
from thalweg.core import models
from thalweg.core.fingerprint import found_in
from thalweg.engine.strategies.single import parameters_behind
from thalweg.runs.finding import Finding
from thalweg.runs.wording import counted, listed


def unregistered(job: CheckedJob, values: list[Value]) -> Iterator[Finding]:
    """Find tensors that get a gradient, but that the optimizer does not know."""
    holders = {
        id(leaf): (module, attribute)
        for module in job.model.modules()
        for attribute, content in vars(module).items()
        if isinstance(content, list | tuple | dict | Tensor) and not attribute.startswith("_")
        for tensor in found_in(content, Tensor)
        for leaf in (tensor, *parameters_behind(tensor))
    }
    # Any other tensor that needs a gradient may be an input, as in a gradient penalty.
    values = [v for v in values if isinstance(v.leaf, nn.Parameter) or id(v.leaf) in holders]
    if not values:
        return
    call, place = values[0].uses[0], dict[str, Any]()
    if holder := holders.get(id(values[0].leaf)):
        name = f"{job.definitions.name_of(holder[0])}.{holder[1]}".lstrip(".")
        place = location_of(job.definitions.of_attribute(*holder)) | {"layers": (name,)}
        where = f"They are in the plain attribute “{name}”."
        fix = (
            "Keep layers in an nn.ModuleList or an nn.ModuleDict. Assign an nn.Parameter as it "
            "is, without .to() or arithmetic after it."
        )
    elif call.module is not None:
        where = "They are made in forward, or kept outside the model."
        fix = "Make the layer in __init__, and assign it to an attribute."
    else:
        where = "They belong to the loss."
        fix = "Make them part of the model. If they are a teacher's, freeze them."
    yield Finding(
        kind="no_gradient",
        severity="warning" if call.module is None else "problem",
        title="Some weights are not among the model's parameters, so they are not trained.",
        evidence=f"The loss depends on {counted(len(values), 'trainable tensor')} that "
        f"model.parameters() does not list. {where} No step changes them, and none is saved.",
        next_step=fix,
        **job.at(call, definition=False) | place,
    )


def discarded(job: CheckedJob, trace: Trace, stuck: dict[Value, str]) -> Iterator[Finding]:
    """Find a layer that the user's `forward` calls, but whose result it then drops."""
    for value, name in stuck.items() if trace.returned else ():
        call, later = value.uses[0], trace.after([value])
        is_kept = any(
            one.module is None
            or one.cuts_gradient
            or one in trace.used
            or not (trace.returned or set()).isdisjoint(one.outputs)
            for one in later
        )
        if call.is_layer and not is_kept and job.definitions.is_in_users_module(call.module):
            yield Finding(
                kind="no_gradient",
                severity="problem",
                title=f"The result of {quoted(layers_of([name]))} is dropped.",
                evidence="The model calls it, but nothing that the model returns depends on it. So "
                "it gets no gradient.",
                next_step="Assign its result, and pass that on to the next layer.",
                **job.at(call, definition=False),
            )
            return


def never_called(job: CheckedJob, trace: Trace, unused: dict[Tensor, str]) -> Iterator[Finding]:
    """Find a layer that lies unused while its twin is called twice. A spare head has no twin."""
    named = models.parameters_of(job.model)
    repeated = {
        value.leaf: calls[1]
        for call in trace.used
        for value in call.inputs
        if value.leaf is not None and (calls := [c for c in uses_of([value]) if c.is_layer])[1:]
    }
    for name, twin in named.items():
        if twin not in repeated:
            continue
        if same := [n for p, n in unused.items() if p.shape == twin.shape and _are_twins(n, name)]:
            layers, (called,) = layers_of(same), layers_of([name])
            yield Finding(
                kind="no_gradient",
                severity="problem",
                title=f"No gradient reaches {quoted(layers)}, which the model never calls.",
                evidence=f"“{called}”, which has the same shape, is called more than once.",
                next_step="Call each layer in its place. If they are meant to share their "
                "weights, delete the one that is not used.",
                **job.at(repeated[twin], definition=False, layers=layers),
            )
            return


def _are_twins(first: str, second: str) -> bool:
    parts = first.split("."), second.split(".")
    return len(parts[0]) == len(parts[1]) and sum(a != b for a, b in zip(*parts, strict=True)) == 1


def layers_of(names: Iterable[str]) -> tuple[str, ...]:
    """Name the layers that hold these parameters."""
    return tuple(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def quoted(layers: tuple[str, ...]) -> str:
    """Name some layers within a sentence."""
    return f"layer{'s' if layers[1:] else ''} {listed([f'“{layer}”' for layer in layers])}"
