"""`verify` names every damaged file, and no other."""

import json
import os
import random
import shutil
import signal
import threading
import zlib
from pathlib import Path

import pytest
from runs.test_frozen_storage import Net
from support import frozen_job, jobs
from support.jobs import Stop, Unsized, flip_bit, loader, only_run, stop_at
from support.processes import wait_until
from support.ranks import on_ranks
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.runs import checked_json, checksums
from thalweg.runs.maintenance import clean, damage
from thalweg.runs.record import Record

TESTS = Path(__file__).parents[1]
KILLED = -signal.SIGKILL
MASKS = (0x01, 0x02, 0x20, 0x80, 0xFF)
GROWING = {"metrics.jsonl", "digests.bin"}
AT_A_STOP = {"inputs.jsonl", "throughput.jsonl", "layers.safetensors"}

SCRIPT = f"""
import itertools, os, signal, sys
sys.path.insert(0, {str(TESTS)!r})
from runs import test_checksums
from support.processes import wait_until
from pathlib import Path

root, job, kill = sys.argv[1:]

def fsync(descriptor, calls=itertools.count(1)):
    if kill == str(next(calls)):
        os.kill(os.getpid(), signal.SIGKILL)

def hook(result):
    if kill == f"step {{result.step}}":
        wait_until(lambda: any(Path(root).glob("*/checkpoints/step-00000008")))
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
getattr(test_checksums, job)(root=root, hooks=[hook])
"""


class Notes:
    def after_step(self, state):
        if state.step % 4 == 0:
            state.log_text("notes", f"at step {state.step}")


def fit(epochs=2, **options):
    """Ten steps, which leave every kind of file but a base."""
    settings = {"snapshots": tw.Snapshots(count=3, steps=[2]), "checkpoint_every": 4}
    settings |= {"callbacks": [Notes()], "val": loader(seed=1), "histograms": 3}
    return jobs.fit(recipe=tw.Recipe(epochs=epochs, lr=0.05, ema=0.9), **settings | options)


def fit_thinned(epochs=2, checkpoint_every=5, **options):
    """Thins its snapshots, writes them again after step 4, and prunes its base at the end."""
    settings = {"snapshots": tw.Snapshots(count=3, steps=[6]), "checkpoint_every": checkpoint_every}
    job = lambda: Net("late"), jobs.loss, DataLoader(Unsized(), 8), tw.Recipe(epochs=epochs)
    return jobs.fit(*job, callbacks=[Notes()], histograms=2, **settings | options)


def fit_for_long(**options):
    return fit_thinned(12, 1, **options)


def stopped(step=10, job=fit, **options):
    with pytest.raises(Stop):
        job(hooks=[stop_at(step)], **options)
    return only_run().path


@pytest.fixture(params=["finished", "interrupted", "killed"])
def ended(request, script):
    """A run's folder, and the bytes of each file that must be covered."""
    if request.param == "killed":
        script(SCRIPT).run("runs", "fit", "step 9", code=KILLED)
    else:
        fit() if request.param == "finished" else stopped()
    folder = only_run().path
    sizes = {p: p.stat().st_size for p in sorted(folder.rglob("[!.]*")) if p.is_file()}
    assert {*GROWING, *AT_A_STOP, "named.json", "name.json"} <= {path.name for path in sizes}
    if request.param == "killed":
        sizes = {p: n for p, n in sizes.items() if p.name not in AT_A_STOP}
        sizes = {p: n for p, n in sizes.items() if not p.is_relative_to(folder / "media")}
        rows = (folder / "metrics.jsonl").read_bytes()
        sizes[folder / "metrics.jsonl"] = rows.index(b'{"step": 9')
        for name in ("digests.bin", "samples.bin"):
            sizes[folder / name] = sizes[folder / name] // 9 * 8
    assert damage(folder) == []
    return folder, sizes


def flips(path, places, masks):
    """Damage one byte of the file at a time."""
    content = path.read_bytes()
    with path.open("r+b") as file:
        for place in places:
            for mask in masks:
                os.pwrite(file.fileno(), bytes([content[place] ^ mask]), place)
                yield place, mask
            os.pwrite(file.fileno(), content[place : place + 1], place)


def names(folder, path):
    return any(
        problem.startswith(f"{path} ") or f" of {path} " in problem for problem in damage(folder)
    )


def listed(folder):
    return json.loads((folder / "checksums.json").read_text())["files"]


@pytest.mark.slow
def test_a_flipped_byte_in_any_file_is_named(ended):
    (folder, sizes), rng = ended, random.Random(0)
    for path, size in sizes.items():
        header = min(size, 400)
        places = {0, size - 1, *rng.choices(range(header), k=6), *rng.choices(range(size), k=6)}
        if path.name in ("name.json", "named.json"):
            places = range(size)
        for place in places:
            for flip in flips(path, [place], [rng.choice(MASKS)]):
                assert names(folder, path), (path, flip)
        if path.name in ("run.json", "checksums.json", "manifest.json"):
            # Through their own check, since all of `verify` for each byte would take minutes.
            for flip in flips(path, range(size), MASKS):
                assert checked_json.damage(path).startswith(f"{path} "), flip
    assert damage(folder) == []


def test_no_value_of_any_byte_passes_a_files_own_checksum():
    checked_json.write(path := Path("own.json"), {"format": 1, "text": "é", "rate": 1e-05})
    assert checked_json.damage(path) is None
    content = path.read_bytes()
    stated = json.loads(content)["checksum"]
    assert int(stated, 16) == zlib.crc32(content.replace(stated.encode(), b""))
    for flip in flips(path, range(len(content)), range(1, 256)):
        assert checked_json.damage(path), flip


def test_a_damaged_dtype_of_an_array_is_named():
    path = fit().path / "layers.safetensors"
    start = path.read_bytes().index(b"<f4")
    for flip in flips(path, range(start, start + 3), [1 << bit for bit in range(8)]):
        assert names(path.parent, path), flip


def test_each_missing_snapshot_is_named(ended):
    folder, _ = ended
    snapshots = sorted((folder / "snapshots").iterdir())
    assert len(snapshots) >= 4
    for path in (*snapshots, folder / "checksums.json"):
        path.rename("aside")
        assert damage(folder) == [f"{path} is missing"]
        Path("aside").rename(path)
    shutil.rmtree(folder / "snapshots")
    assert damage(folder) == [f"{path} is missing" for path in snapshots]


def test_the_index_has_the_size_and_crc_of_each_whole_file():
    stopped(7)
    folder = fit().path
    assert listed(folder).keys() >= GROWING | AT_A_STOP
    for name, entry in listed(folder).items():
        content = (folder / name).read_bytes()
        assert entry == {"size": len(content), "crc32": f"{zlib.crc32(content):08x}"}


def test_bytes_added_to_a_finished_runs_file_are_named():
    path = fit().path / "digests.bin"
    path.write_bytes(path.read_bytes() + bytes(24))
    assert damage(path.parent) == [f"{path} does not match its checksum"]


def test_a_finished_runs_base_is_covered_also_after_cleaning():
    folder = fit_thinned().path
    for kinds in ([], ["checkpoints"]):
        clean(folder, kinds)
        assert damage(folder) == []
        base = folder / "base.safetensors"
        for flip in flips(base, range(0, 120, 5), [0x01]):
            assert any(base.name in problem for problem in damage(folder)), flip
        assert base.name in listed(folder)


def change_a_digit(path, after):
    """Leave a file that can be read as before."""
    flip_bit(path, path.read_bytes().index(after) + len(after))


HARMS = {
    "metrics.jsonl": lambda path: change_a_digit(path, b'"lr": 0.0'),
    "digests.bin": lambda path: flip_bit(path, 50),
    "run.json": lambda path: change_a_digit(path, b'"time": "2'),
    "checksums.json": lambda path: change_a_digit(path, b'"size": '),
    "layers.safetensors": flip_bit,
    "snapshots/step-00000002.safetensors": flip_bit,
    "snapshots/step-00000000.safetensors": Path.unlink,
    "snapshots/named.json": lambda path: change_a_digit(path, b"["),
    "media/*/000000004.txt": flip_bit,
}


@pytest.mark.many_cases
@pytest.mark.parametrize(("name", "harm"), [*HARMS.items(), ("checksums.json", Path.unlink)])
def test_damage_is_still_named_after_the_run_goes_on(name, harm):
    folder = stopped()
    harm(path := next(folder.glob(name)))
    later = tw.Snapshots(count=3, steps=[2, 9])
    for go_on in (lambda: fit(snapshots=later), lambda: fit(3, resume=folder)):
        assert go_on().path == folder
        (problem,) = damage(folder)
        assert problem.startswith(f"{path} ")


def test_damage_in_files_that_a_resume_makes_again_is_gone():
    folder = stopped(7)
    flip_bit(folder / "snapshots/step-00000005.safetensors")
    assert len(damage(folder)) == 1
    fit()
    assert damage(folder) == []


def test_an_edited_record_opens_and_is_named_until_its_checksum_is_removed():
    path = fit().path / "run.json"
    content = json.loads(path.read_text()) | {"config": {"note": "mine"}}
    path.write_text(json.dumps(content))
    assert Record.read(path.parent).config == {"note": "mine"}
    assert damage(path.parent) == [f"{path} does not match its checksum"]
    del content["checksum"], content["checksum_type"]
    path.write_text(json.dumps(content))
    assert damage(path.parent) == []


def test_an_index_cannot_name_a_file_outside_its_run():
    path = fit().path / "checksums.json"
    entries = {"../other": {"size": 0, "crc32": "0"}}
    checked_json.write(path, {"format": 1, "files": entries, "damaged": []})
    assert damage(path.parent) == [f"{path} is damaged"]


def test_no_false_alarm_through_the_life_of_a_run():
    def check():
        assert damage(folder) == []
        stored = {p.relative_to(folder).as_posix() for p in folder.glob("snapshots/*")}
        assert listed(folder).keys() >= stored | GROWING | AT_A_STOP

    for step in (3, 9, 7):
        folder = stopped(step, fit_thinned)
        check()
    for options in (
        {},
        {"val": loader(seed=2)},
        {"val": loader(seed=3)},
        {"epochs": 5, "resume": folder},
    ):
        assert fit_thinned(**options).path == folder
        check()
    clean(folder, ["snapshots"])
    check()
    with pytest.warns(UserWarning, match="No snapshot of step 6"):
        fit_thinned(6, resume=folder)
    check()
    clean(folder, ["checkpoints", "snapshots"])
    check()


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_leave_a_covered_run(shard):
    def train():
        with pytest.raises(Stop):
            fit(shard=shard, hooks=[stop_at(7)])
        return fit(shard=shard).path

    folder = on_ranks(2, train)[0]
    assert damage(folder) == []
    flip_bit(path := folder / "snapshots/step-00000005.safetensors")
    assert damage(folder) == [f"{path} does not match its checksum"]


def test_no_false_alarm_after_any_change_to_the_folder(monkeypatch):
    """Each check sees what a kill at that moment would leave."""
    lock, seen = threading.Lock(), []

    def checked(change):
        def call(*args, **kwargs):
            with lock:  # the other thread must not mend it meanwhile
                change(*args, **kwargs)
                seen.extend(damage(path.parent) for path in Path("runs").glob("*/run.json"))

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", checked(os.replace))
        patch.setattr(os, "unlink", checked(os.unlink))
        folder = stopped(9, fit_thinned)
        fit_thinned()
        fit_thinned(val=loader(seed=2))
        fit_thinned(3, resume=folder)
        clean(folder, ["snapshots", "checkpoints"])
    assert len(seen) > 50
    assert not [problems for problems in seen if problems]


def test_no_false_alarm_after_kills_inside_writes(script):
    train, calls = script(SCRIPT), iter(range(11, 999, 4))
    while (code := train.start("runs", "fit_thinned", next(calls)).wait().code) == KILLED:
        assert damage(only_run().path) == []
    assert (code, damage(only_run().path)) == (0, [])
    assert len(Record.read(only_run().path).starts) > 3


def test_no_false_alarm_while_the_run_trains(script):
    training, checks = script(SCRIPT).start("runs", "fit_for_long", "never"), 0
    try:
        wait_until(lambda: any(Path("runs").glob("*/run.json")))
        (folder,) = Path("runs").iterdir()
        while training.process.is_alive():
            assert damage(folder) == []
            checks += 1
    finally:
        ended = training.wait()
    assert ended.code == 0, ended.err
    assert checks > 5


def test_a_snapshot_that_is_thinned_while_it_is_checked_is_no_damage(monkeypatch):
    folder, crc32 = fit().path, zlib.crc32
    digests = (folder / "digests.bin").read_bytes()

    def cleaning_meanwhile(block, *start):
        if block == digests:
            clean(folder, ["snapshots"])
        return crc32(block, *start)

    monkeypatch.setattr(zlib, "crc32", cleaning_meanwhile)
    assert checksums.damaged_files(folder) == {}
    assert not (folder / "snapshots").exists()


@pytest.mark.parametrize(
    "record", sorted(TESTS.glob("stored/*/*/run.json")), ids=lambda p: p.parent.name
)
def test_runs_of_earlier_releases_are_sound(record):
    assert damage(record.parent) == []


def test_an_earlier_releases_run_gets_checksums_when_it_trains_on():
    shutil.copytree(TESTS / "stored" / "format-1-base", "runs")
    skipped, resumed = frozen_job.fit("finished"), frozen_job.fit("killed")
    assert damage(skipped.path) == damage(resumed.path) == []
    assert not (skipped.path / "checksums.json").exists()
    flip_bit(path := resumed.snapshots[0])
    assert damage(resumed.path) == [f"{path} does not match its checksum"]


def test_an_index_that_an_earlier_release_has_left_outdated_is_replaced():
    folder = stopped(7)
    content = json.loads((folder / "run.json").read_text())
    del content["has_checksums"], content["checksum"], content["checksum_type"]
    (folder / "run.json").write_text(json.dumps(content))
    (folder / "snapshots/step-00000000.safetensors").unlink()
    assert damage(folder) == []
    fit()
    assert damage(folder) == []
    assert "snapshots/step-00000002.safetensors" in listed(folder)
