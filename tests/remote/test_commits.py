"""The protocol alone, on folders of a few bytes: kills, lost answers and stale holders."""

import itertools
import json
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.stores import GatedFileSystem

import thalweg as tw
from thalweg.runs.remote import lease, urls
from thalweg.runs.remote.push import Pusher
from thalweg.runs.remote.store import Store
from thalweg.runs.remote.working_copy import WorkingCopy

NAMES = ("run.json", "metrics.jsonl", "model.safetensors", "snapshots/step-1.safetensors")
contents = st.sets(st.sampled_from(NAMES)).map(lambda names: {"run.json", *names})
histories = st.lists(contents, min_size=1, max_size=3)


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _leases_end_at_once(monkeypatch):
    monkeypatch.setenv("THALWEG_LEASE", "0.000001s")


@contextmanager
def copies():
    GatedFileSystem.reset()
    with tempfile.TemporaryDirectory() as folder:
        yield (WorkingCopy(Store("gated://runs"), Path(folder, str(n), "run")) for n in range(9))


def everything(name):
    return True


def write(copy, names, label):
    """Make the folder hold just these files, each with new content, and return that."""
    for name in NAMES:
        (path := copy.path / name).unlink(missing_ok=True)
        if name in names:
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{name} {label}")
    return read(copy)


def read(copy):
    return {name: (copy.path / name).read_text() for name in copy.stamps()}


def stored(copy):
    copy.pull(everything)
    return read(copy)


def work(copy, history, label, states):
    pusher = Pusher(copy, copy.take_lease(everything), threading.Lock())
    for number, names in enumerate(history):
        states.append(write(copy, names, f"{label}{'+' * number}"))
        pusher.push()
    while not pusher.release():
        pusher.push()


def plain_files():
    found = {path.removeprefix("/runs/run/"): f for path, f in GatedFileSystem.store.items()}
    return {name: f.getvalue().decode() for name, f in found.items() if name[0] != "."}


@given(histories, st.integers(0, 90), histories)
def test_a_kill_at_any_request_leaves_the_last_state_or_the_next(before, moment, after):
    with copies() as machines:
        count, states = itertools.count(), [{}]

        def gate(name, arguments):
            if next(count) >= moment:
                raise Killed

        GatedFileSystem.gate = gate
        with suppress(Killed):
            work(next(machines), before, "old", states)
        GatedFileSystem.gate = None
        assert stored(next(machines)) in states[-2:]

        work(next(machines), after, "new", states)
        assert stored(next(machines)) == plain_files() == states[-1]


@given(histories, st.integers(0, 90), histories)
def test_a_holder_that_wakes_up_after_a_takeover_changes_nothing(before, moment, after):
    with copies() as machines:
        count, states, new_states = itertools.count(), [], []
        old, new = next(machines), next(machines)
        is_paused, may_go_on, own = threading.Event(), threading.Event(), set()

        def gate(name, arguments):
            # The successor works while the old holder's requests are on their way.
            is_old = not is_paused.is_set() or threading.current_thread() in own
            if is_old and next(count) >= moment:
                own.update(threading.enumerate())
                own.discard(threading.main_thread())
                is_paused.set()
                may_go_on.wait()

        def old_holder():
            with suppress(tw.RunBusyError):
                work(old, before, "old", states)
            is_paused.set()

        GatedFileSystem.gate = gate
        (thread := threading.Thread(target=old_holder)).start()
        is_paused.wait()
        had_lease = old.state().is_writing or bool(states)
        try:
            while not new_states:
                with suppress(tw.RunBusyError):  # a request of the old one was still arriving
                    work(new, after, "new", new_states)
        finally:
            may_go_on.set()
            thread.join()
        GatedFileSystem.gate = None
        # One that had not begun yet takes the lease after the other, and rightly so.
        assert stored(next(machines)) == (new_states if had_lease else states or new_states)[-1]


@given(histories, st.integers(0, 90))
def test_a_request_whose_answer_is_lost_does_no_harm(history, moment):
    with copies() as machines:
        count, states = itertools.count(), []

        def after(name, arguments):
            if next(count) == moment:
                raise ConnectionError("no answer")

        GatedFileSystem.after = after
        work(next(machines), history, "only", states)
        assert stored(next(machines)) == plain_files() == states[-1]
        assert len(GatedFileSystem.store) == len(states[-1]) + 1  # and one commit


def test_of_two_that_see_the_same_lease_end_one_gets_it():
    with copies() as machines:
        first, second = next(machines), next(machines)
        head = first.log.head()
        lease.Lease(first.log, "first", head)
        with pytest.raises(tw.RunBusyError, match="taken over"):
            lease.Lease(second.log, "second", head)


def test_the_newest_checkpoint_is_stored_before_older_ones():
    with copies() as machines:
        copy = next(machines)
        pusher = Pusher(copy, copy.take_lease(everything), threading.Lock())
        for step in (1, 2, 3):
            (folder := copy.path / f"checkpoints/step-{step:08}").mkdir(parents=True)
            (folder / "state.safetensors").write_text("state")
        assert pusher.push()
        assert [*copy.log.head().files] == ["checkpoints/step-00000003/state.safetensors"]
        assert [pusher.push(), pusher.push()] == [True, False]
        assert len(copy.log.head().files) == 3


def test_a_commit_that_was_cut_short_is_passed_over():
    with copies() as machines:
        work(copy := next(machines), [{"run.json"}], "old", states := [])
        number = copy.log.head().number + 1
        copy.log.store.create(f"run/.store/commits/{number:012}.json", b'{"format": 1, "fi')
        assert stored(next(machines)) == states[-1]
        work(next(machines), [{"run.json"}], "new", states)
        assert stored(next(machines)) == states[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": {"../../escaped": ["run.json", 1, "v"]}}, "outside the run"),
        ({"files": {"run.json": ["../other/run.json", 1, "v"]}}, "outside the run"),
        ({"files": None}, "is damaged"),
        ({"format": 2}, "Upgrade Thalweg"),
    ],
)
def test_a_commit_that_cannot_be_followed_is_refused(change, message):
    with copies() as machines:
        copy = next(machines)
        content = {"format": 1, "files": {}, "holder": None, "pending": [], "unsafe": []} | change
        copy.log.store.create("run/.store/commits/000000000001.json", _json(content))
        with pytest.raises(ValueError, match=message):
            copy.pull(everything)


def test_a_commit_of_format_1_keeps_opening():
    commit = {
        "format": 1,
        "number": 7,
        "files": {
            "run.json": [".store/versions/0a", 3, "0a"],
            "model.safetensors": ["model.safetensors", 7, "0b"],
        },
        "holder": ["process 1 on node", "c0ffee", 1.5],
        "pending": ["run.json"],
        "unsafe": [],
    }
    objects = {".store/versions/0a": b"new", "run.json": b"old", "model.safetensors": b"weights"}
    with copies() as machines:
        copy = next(machines)
        for key, content in (objects | {".store/commits/000000000007.json": _json(commit)}).items():
            copy.log.store.create(f"run/{key}", content)
        assert stored(copy) == {"run.json": "new", "model.safetensors": "weights"}


def _json(content):
    return json.dumps(content).encode()


secrets = st.text("abcXYZ019+/=%-_", min_size=8, max_size=20).map(lambda text: f"k{text}")


@given(secrets, secrets, st.sampled_from(["sftp", "s3", "simplecache::sftp"]))
def test_no_spelling_of_a_url_shows_its_credentials(password, signature, protocol):
    url = f"{protocol}://name:{password}@host/runs/one?sig={signature}"
    assert urls.public(url) == f"{protocol}://host/runs/one"
    assert urls.split(url) == (url.replace("/one?", "?"), "one")
    hidden = urls.redacted(f"{url} failed for {password}", url)
    assert password not in hidden
    assert signature not in hidden


@pytest.mark.parametrize("url", ["sftp://host:22/a@b", "abfs://box@account/runs", "hf://a/b@main"])
def test_a_url_without_credentials_is_shown_as_it_is(url):
    assert urls.public(url) == url


def test_a_release_whose_answer_is_lost_is_no_takeover():
    with copies() as machines:
        own = lease.Lease(log := next(machines).log, "only", log.head())
        GatedFileSystem.after = kill
        with pytest.raises(Killed):
            own.commit(holder=None)
        GatedFileSystem.after = None
        own.renew()
        own.commit(holder=None)
        assert log.head() == own.head


def kill(name, arguments):
    raise Killed


def test_of_two_machines_with_clones_of_one_disk_only_the_later_writes():
    with copies() as machines:
        first = lease.Lease(log := next(machines).log, "cloned", log.head())
        second = lease.Lease(log, "cloned", log.head())
        with pytest.raises(tw.RunBusyError, match="taken over"):
            first.renew()
        second.renew()
