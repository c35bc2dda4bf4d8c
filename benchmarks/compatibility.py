"""Check on the CPU that the working tree trains bit for bit as an earlier commit did.

The commit trains each job twice: to the end, and until a SIGKILL after a checkpoint. The working
tree must then give the finished run's id, weights, metrics, events, snapshots and layer statistics:

  fresh      when it trains the job itself
  hook       when it does so with a hook, which must also see the same step results
  finished   when it finds the finished run, and trains nothing
  killed     when it finds the killed run, and trains only the steps after the checkpoint

The exit status is 1 if anything differs. The jobs are in compatibility_jobs.py.
"""

import argparse
import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

RELEASE = "f6157de"
REPOSITORY = Path(__file__).resolve().parents[1]
JOBS_FILE = Path(__file__).with_name("compatibility_jobs.py")
SHOWN = 4  # differences printed for each comparison

Result = dict[str, Any]


class JobError(Exception):
    """A job did not end as it should, so there is nothing to compare."""


class Worker:
    """A process that has imported Thalweg from `source`, and forks to train each job."""

    def __init__(self, source: Path) -> None:
        env = {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        self._source = source
        self._process = subprocess.Popen(
            [sys.executable, JOBS_FILE, source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | env,
        )
        self.jobs: list[str] = self._reply()

    def train(self, name: str, folder: Path, mode: str, *, runs: Path | None = None) -> None:
        """Start a job in a new folder, with a copy of `runs` if given."""
        folder.mkdir(parents=True)
        if runs:
            shutil.copytree(runs, folder / "runs")
        else:
            (folder / "runs").mkdir()
        request = {"name": name, "folder": str(folder), "mode": mode}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if (code := self._reply()) != (-signal.SIGKILL if mode == "kill" else 0):
            ending = "timed out" if code is None else f"exited with {code}"
            raise JobError(f"{ending} under {self._source}:\n{(folder / 'log').read_text()}")

    def close(self) -> None:
        self._process.communicate()

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"The process that trains under {self._source} has ended.")
        return json.loads(line)


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", REPOSITORY, *arguments], capture_output=True)
    if done.returncode:
        sys.exit(f"git {' '.join(arguments)} failed: {done.stderr.decode().strip()}")
    return done.stdout


def extract(commit: str, folder: Path) -> Path:
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "src"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "src"


def cache_key(commit: str) -> str:
    """Change with the commit, the jobs and the libraries, so that no stale result is used."""
    parts = [JOBS_FILE.read_text(), sys.version, version("torch"), version("numpy")]
    full = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode()
    return f"{full[:12]}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


def result_in(folder: Path) -> Result:
    return json.loads((folder / "result.json").read_text())


def record(old: Worker, name: str, folder: Path) -> None:
    """Leave a finished and a killed run of the old code in `folder`, which appears whole."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    old.train(name, partial / "finished", "hook")
    if not result_in(partial / "finished")["covered"]:
        raise JobError("its history under the old code does not show what the job is to test")
    old.train(name, partial / "killed", "kill")
    partial.rename(folder)


def checkpoint_step(runs: Path) -> int:
    """Return the step from which a killed run must go on."""
    return max(int(path.name[5:]) for path in runs.glob("*/checkpoints/step-????????"))


def differences(expected: Result, actual: Result) -> Iterator[str]:
    for key in expected | actual:
        old, new = expected.get(key, "nothing"), actual.get(key, "nothing")
        if old == new:
            continue
        if not isinstance(old, list) or not isinstance(new, list):
            yield f"{key}: {old} became {new}"
        elif len(old) != len(new):
            yield f"{key}: {len(old)} steps became {len(new)}"
        else:
            at = next(index for index in range(len(old)) if old[index] != new[index])
            yield f"{key}, first at step {at + 1}: {old[at]} became {new[at]}"


def compare(new: Worker, name: str, recorded: Path, scratch: Path) -> Iterator[str]:
    """Train a job in the four ways under the working tree, and describe what differs."""
    hooked = result_in(recorded / "finished")
    plain = {key: value for key, value in hooked.items() if not key.startswith("hook/")}
    finished, killed = recorded / "finished" / "runs", recorded / "killed" / "runs"
    steps_left = plain["steps_trained"] - checkpoint_step(killed)
    cases = {
        "fresh": ("plain", None, plain),
        "hook": ("hook", None, hooked),
        "finished": ("plain", finished, plain | {"steps_trained": 0}),
        "killed": ("plain", killed, plain | {"steps_trained": steps_left}),
    }
    for case, (mode, runs, expected) in cases.items():
        try:
            new.train(name, scratch / case, mode, runs=runs)
        except JobError as error:
            yield f"{case}: {error}"
            continue
        found = list(differences(expected, result_in(scratch / case)))
        yield from (f"{case}: {difference}" for difference in found[:SHOWN])
        if len(found) > SHOWN:
            yield f"{case}: and {len(found) - SHOWN} more"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--jobs", help="names, separated by commas; by default, all")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the commit's runs")
    parser.add_argument(
        "--source", type=Path, default=REPOSITORY / "src", help="in place of the working tree's src"
    )
    args = parser.parse_args()

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        recorded = (args.cache or scratch).resolve() / cache_key(args.against)
        new = stack.enter_context(closing(Worker(args.source.resolve())))
        names = list(dict.fromkeys(args.jobs.split(","))) if args.jobs else new.jobs
        if unknown := [name for name in names if name not in new.jobs]:
            parser.error(f"no job is called {unknown[0]}. The jobs are {', '.join(new.jobs)}.")

        @cache
        def old() -> Worker:
            return stack.enter_context(closing(Worker(extract(args.against, scratch / "old"))))

        failed = []
        for name in names:
            try:
                if not (recorded / name).exists():
                    record(old(), name, recorded / name)
                problems = list(compare(new, name, recorded / name, scratch / "new" / name))
            except JobError as error:
                problems = [str(error)]
            print(f"{name:20} {'DIFFERS' if problems else 'same'}", flush=True)
            for problem in problems:
                print(f"    {problem}", flush=True)
            if problems:
                failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} jobs have the bits of {args.against}.")
    if failed:
        sys.exit(f"To repeat the others: --jobs {','.join(failed)}")


if __name__ == "__main__":
    main()
