"""Runs from before evidence was recorded, which are found by their fingerprint alone."""

import os

from thalweg.core.notices import warn
from thalweg.runs.directory import RunDirectory
from thalweg.runs.record import Record
from thalweg.training.description import Description
from thalweg.training.job import Job
from thalweg.training.mended_faults import is_resumed, mended_faults


def warn_of_faults(run: RunDirectory, job: Job, described: Description, stored: Record) -> None:
    """Name what the release that made the run may have got wrong in it, if anything."""
    faults = [*mended_faults(job, stored, run), *_oversights(job, described, stored)]
    if faults:
        warn(
            f"An earlier release of Thalweg made {run.path.name}, which may not be this job's true "
            f"result. That release {'; it '.join(faults)}. "
            "To train it again, pass resume=False or --fresh."
        )


def _oversights(job: Job, described: Description, stored: Record) -> list[str]:
    """Name what this job depends on, and the fingerprint of format 1 leaves out."""
    evidence, surveys = described.evidence, described.surveys
    accesses = [*job.accesses()["data"], *job.accesses()["step"], *surveys["data"].files()]
    read = {os.path.normpath(name) for kind, name in accesses if kind == "read"}
    read -= {os.path.normpath(name) for kind, name in accesses if kind == "written"}
    unseen = {
        "the content of all files that the job reads": not read <= described.hashed_by_format_1,
        "what the job gets from outside": any(k in ("external", "variable") for k, _ in accesses),
        "hooks that can change the job": evidence.hooks,
        "the loader's workers": evidence.workers,
        "scripted or dispatched functions": any(s.has_hidden_code for s in surveys.values()),
    }
    faults = []
    if names := [name for name, applies in unseen.items() if applies]:
        faults.append(f"did not record {' or '.join(names)}")
    if is_resumed(stored) and job.source.trusts_state and surveys["data"].blind_spot:
        faults.append("did not check that a stream's state_dict restores its order")
    return faults
