"""Describing a job before its run is searched for: fingerprint, evidence and first loss."""

import dataclasses
import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from thalweg.core.access_log import Access
from thalweg.core.fingerprint import UnfingerprintableError, code, fingerprint
from thalweg.core.thinned import thinning_of
from thalweg.data.indexed import IndexedSource
from thalweg.engine.recipe import Recipe, identity_of, recorded_fields
from thalweg.parallel import devices
from thalweg.runs import identity, lookup
from thalweg.runs.data_files import DataFiles
from thalweg.runs.evidence import Evidence
from thalweg.runs.file_hashing import content_digest, stamp_of
from thalweg.runs.inputs import READERS, Reader
from thalweg.runs.record import Record, model_name, plain
from thalweg.runs.survey import Survey
from thalweg.training.hook_digest import hook_digests
from thalweg.training.job import Job
from thalweg.training.options import FitOptions
from thalweg.training.whole_weights import weights_digest


@dataclass(frozen=True)
class Description:
    """What `describe` finds.

    Attributes:
        record: The record that a new run of the job would get.
        format_1: That record with the fingerprint of format 1. None if no such run may match.
        surveys: Of the objects behind each reader of inputs.
        hashed_by_format_1: The files whose content is in the fingerprint of `format_1`.
    """

    record: Record
    evidence: Evidence
    format_1: Record | None
    surveys: Mapping[Reader, Survey]
    hashed_by_format_1: set[str]
    root: Path
    ranks: int

    def as_for(self, stored: Record) -> Record:
        """Return the record whose fingerprint can be compared with this run's."""
        return self.format_1 if stored.evidence is None and self.format_1 else self.record

    def is_on_platform_of(self, stored: Record) -> bool:
        """Tell whether each start of the run would have loaded a batch with today's bits."""
        own = self.ranks, devices.processor(), torch.__version__, np.__version__
        return all(
            own == (s.get("ranks"), s.get("processor"), *map(s["versions"].get, ("torch", "numpy")))
            for s in stored.starts
        )

    def named_inputs(self, reader: Reader, observed: list[Access]) -> list[Access]:
        """Return the files that this reader may use unobserved, for a run to watch."""
        survey = self.surveys[reader]
        is_loading = reader != "step" or survey.has_reader
        named = survey.data_files(self.root, observed) if is_loading else survey.opened()
        return [*(("named", path) for path in self.evidence.mapped[reader]), *named]


def may_have_format_1_run(options: FitOptions, recipe: Recipe) -> bool:
    """Tell whether finding the job's run takes the fingerprint of format 1 as well."""
    if isinstance(options.resume, Path):
        return Record.read(options.resume).evidence is None
    with suppress(UnfingerprintableError):  # then that release has refused the job
        settings = identity.setting_parts(identity_of(recipe), options.config, format_1=True)
        return options.resume and lookup.has_format_1_run(options.root, options.name, settings)
    return False


def describe(job: Job, options: FitOptions, callbacks: identity.Parts) -> Description:
    """Fingerprint the job, and try its loss on the first batch of each loader.

    Args:
        callbacks: The callbacks' parts of the fingerprint.
    """
    later = callbacks | (
        {"val_every": str(job.val.every)} if job.follows_val and job.val.every else {}
    )
    parent = options.fork.parent if options.fork else None
    if parent:
        later[identity.FORK] = f"{parent.id} after step {parent.step}"
    # Before any of the user's code runs, since that may fill caches or open files.
    settings = identity.setting_parts(identity_of(job.recipe), options.config)
    weights = {identity.WEIGHTS: weights_digest(job)}
    parts = settings | job.identity.parts() | weights | later
    old_parts = None
    if job.format_1_identity:
        with suppress(UnfingerprintableError):  # then that release has refused the job
            settings = identity.setting_parts(
                identity_of(job.recipe), options.config, format_1=True
            )
            old_parts = settings | job.format_1_identity.parts() | weights | later
            old_files = DataFiles(job.format_1_identity.paths)
    val_mapped = job.digest_val()
    job.select_hooks(options.hooks)
    surveys = {reader: Survey(*job.objects_of(reader), job.identity.usage) for reader in READERS}
    evidence = _evidence(job, surveys, val_mapped, callbacks)
    if parent:
        evidence = dataclasses.replace(evidence, since=parent.step)

    first_loss = job.try_first_batches()
    removed, head = thinning_of(job.model)
    record = Record(
        name=options.name,
        model=model_name(job.model, options.factory),
        parameters=sum(p.numel() for p in job.model.parameters()),
        thinned={"removed": removed, "head": head} if removed or head else None,
        recipe=plain(recorded_fields(job.recipe)),
        config=plain(dict(options.config)),
        batch_size=getattr(job.source.loader.batch_sampler, "batch_size", None),
        fingerprint=parts,
        first_loss=first_loss,
        planned_steps=job.planned_steps,
        val=job.val_key,
        val_every=job.val.every,
        evidence=evidence,
        parent=parent,
    )
    format_1, hashed = None, set[str]()
    if old_parts is not None:
        old_parts, hashed = old_parts | old_files.parts(), old_files.hashed
        format_1 = dataclasses.replace(record, fingerprint=old_parts, evidence=None)
    return Description(record, evidence, format_1, surveys, hashed, options.root, job.ranks.size)


def _evidence(
    job: Job, surveys: Mapping[Reader, Survey], val_mapped: list[str], callbacks: identity.Parts
) -> Evidence:
    was_used = "a cache that an earlier job may have filled" if job.identity.were_used else None
    return Evidence(
        content=job.identity.content(),
        sources=_sources(
            [*surveys["data"].functions, *surveys["step"].functions],
            job.identity.steady() + "".join(callbacks.values()),
        ),
        hooks=hook_digests(job),
        workers=_workers(job, surveys["data"]),
        mapped=job.identity.mapped() | {"val": val_mapped},
        blind_spot=surveys["data"].note_blind_spot(was_used),
    )


def _sources(functions: list[FunctionType], steady: str) -> str:
    """Digest which functions a job uses, the whole of their files, and its steady values."""
    paths = {function.__code__.co_filename for function in functions}
    checksums = sorted(filter(None, (content_digest(path, stamp_of(path)) for path in paths)))
    outlines = sorted(code.outline(function.__code__) for function in functions)
    return hashlib.sha256(ascii((checksums, outlines, steady)).encode()).hexdigest()


def _workers(job: Job, survey: Survey) -> list[Any] | None:
    """Describe the loader's workers, unless no batch can depend on them."""
    loader = job.source.loader
    is_aware = loader.worker_init_fn or "get_worker_info" in survey.names
    if not loader.num_workers or (isinstance(job.source, IndexedSource) and not is_aware):
        return None
    try:
        set_up = fingerprint(loader.worker_init_fn, "", known=job.identity.known()).digest
    except UnfingerprintableError:
        set_up = uuid.uuid4().hex  # matches nothing, since it may have changed
    return [loader.num_workers, loader.persistent_workers, set_up]
