"""`fit` and what reads a run, with a root in a store that the test can break."""

import pickle
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from support import frozen_job
from support.comparing import assert_same_run
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, noisy_net, stop_at
from support.processes import wait_until
from support.stores import GatedFileSystem, unreachable
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.runs import maintenance
from thalweg.runs.directory import RunDirectory
from thalweg.runs.remote import cache, store, uploader
from thalweg.training.observers import Observers

ROOT = "gated://bucket/runs"
RECIPE = tw.Recipe(epochs=4, lr=0.05)
ACTIONS = {}  # global, since a hook's closure is part of the job's identity


def job(root=ROOT, at=None, **options):
    """Train for 20 steps, and call `at[step]` after those steps."""

    def hook(result):
        ACTIONS.pop(result.step, lambda: None)()

    ACTIONS.clear()
    ACTIONS.update(at or {})
    options = {"recipe": RECIPE, "checkpoint_every": 4, "hooks": [hook]} | options
    return fit(noisy_net, root=root, **options)


def stop():
    raise Stop


def stopped_at(step, **options):
    with pytest.raises(Stop):
        job(at={step: stop}, **options)


def stored_names():
    return [path.split("/", 4)[-1] for path in [*GatedFileSystem.store]]


def wait_for_upload(step):
    wait_until(lambda: f"checkpoints/step-{step:08}/manifest.json" in stored_names())


def finish_cut_off(monkeypatch):
    """Train to the end on a machine that loses the store after the checkpoint of step 4."""
    monkeypatch.setattr(uploader, "_LEAST_PATIENCE", 0.1)
    monkeypatch.setenv("THALWEG_LEASE", "0.5s")

    def cut():
        wait_for_upload(4)
        GatedFileSystem.gate = unreachable

    with pytest.raises(OSError, match="not stored yet"):
        job(at={5: cut})
    GatedFileSystem.gate = None


def only_url():
    (path,) = fsspec.filesystem("gated").ls("/bucket/runs", detail=False)
    return f"{ROOT}/{Path(path).name}"


def downloads():
    """Return a list that gets the name of each file that is downloaded from now on."""
    names = []
    GatedFileSystem.gate = lambda call, arguments: (
        names.append(arguments[0].split("/", 4)[-1]) if call == "get_file" else None
    )
    return names


@pytest.fixture(autouse=True)
def _short_retries(monkeypatch):
    monkeypatch.setattr(store, "_RETRY_SECONDS", 0.1)


@pytest.fixture
def unbroken():
    return job("local")


@pytest.mark.parametrize("root", ["memory://thalweg-test/runs/", "memory://", "file://{}/store"])
def test_a_finished_run_is_found_without_its_disk(root, machines, unbroken, tmp_path, request):
    request.addfinalizer(fsspec.filesystem("memory").store.clear)
    first = job(root := root.format(tmp_path))
    assert first.path.is_relative_to(machines.cache)
    machines.wipe()
    second = job(root)
    assert (first.steps_trained, second.steps_trained, second.id) == (20, 0, unbroken.id)
    assert_same_run(second, unbroken)
    machines.wipe()
    assert_same_run(tw.Run.open(first.url, model=noisy_net), unbroken)
    assert unbroken.url is None
    assert not [path for path in Path().iterdir() if ":" in path.name]


def test_a_stored_run_is_a_plain_folder_that_can_be_copied_either_way(tmp_path, unbroken):
    stored = job(f"file://{tmp_path}/store")
    assert_same_run(tw.Run.open(tmp_path / "store" / stored.id, model=noisy_net), unbroken)
    assert maintenance.damage(tmp_path / "store" / stored.id) == []

    stopped_at(10, root="by hand")
    shutil.copytree("by hand", "copied")
    resumed = job(f"file://{tmp_path}/copied")
    assert resumed.steps_trained == 12
    assert_same_run(resumed, unbroken)


def test_a_job_that_raises_goes_on_elsewhere_at_once_from_one_checkpoint(
    machines, unbroken, caplog
):
    stopped_at(14)
    machines.use("second")
    assert tw.Run.open(only_url()).status == "failed"
    names = downloads()
    resumed = job()
    assert resumed.steps_trained == 8
    assert {name.split("/")[1] for name in names if "checkpoints" in name} == {"step-00000012"}
    assert "leased" not in caplog.text
    machines.use("third")
    assert_same_run(tw.Run.open(resumed.url, model=noisy_net), unbroken)
    assert sorted(path.name for path in (resumed.path / "checkpoints").iterdir()) == sorted(
        path.name for path in (unbroken.path / "checkpoints").iterdir()
    )
    assert maintenance.damage(tw.Run.open(resumed.url).path) == []


def test_an_outdated_working_copy_catches_up(machines, unbroken):
    stopped_at(6)
    machines.use("second")
    stopped_at(14)
    machines.use("first")
    resumed = job()
    assert resumed.steps_trained == 8
    assert_same_run(resumed, unbroken)


def test_all_steps_are_made_while_an_upload_hangs(unbroken):
    is_hanging, may_end = threading.Event(), threading.Event()

    def gate(call, arguments):
        if call == "put_file":
            is_hanging.set()
            assert may_end.wait(60)

    GatedFileSystem.gate = gate
    run = job(at={5: lambda: wait_until(is_hanging.is_set), 20: may_end.set})
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_an_outage_is_announced_once_and_training_goes_on(machines, unbroken, caplog):
    log = caplog.handler.stream  # a hook that held `caplog` would lead `fit` through all of pytest

    def mend():
        wait_until(lambda: "Training goes on" in log.getvalue())
        GatedFileSystem.gate = None
        wait_for_upload(12)

    run = job(at={2: lambda: setattr(GatedFileSystem, "gate", unreachable), 14: mend})
    assert caplog.text.count("the line is down") == caplog.text.count("stored again") == 1
    machines.wipe()
    assert_same_run(tw.Run.open(run.url, model=noisy_net), unbroken)


def test_a_result_that_cannot_be_stored_is_an_error_and_the_next_start_uploads_it(
    machines, unbroken, monkeypatch
):
    monkeypatch.setattr(uploader, "_LEAST_PATIENCE", 0.1)
    with pytest.raises(OSError, match="not stored yet") as raised:
        job(at={18: lambda: setattr(GatedFileSystem, "gate", unreachable)})
    (local,) = machines.cache.glob("*/*/model.safetensors")
    assert str(local.parent) in str(raised.value)

    GatedFileSystem.gate = None
    assert job().steps_trained == 0
    machines.wipe()
    run = job()
    assert run.steps_trained == 0
    assert_same_run(run, unbroken)


def test_steps_that_were_not_sent_are_void_once_another_machine_has_gone_on(
    machines, unbroken, monkeypatch
):
    finish_cut_off(monkeypatch)
    machines.use("second")
    stopped_at(10)
    machines.use("first")
    resumed = job()
    assert resumed.steps_trained == 12
    assert_same_run(resumed, unbroken)


def test_a_run_that_is_deleted_from_the_store_is_trained_again():
    first = job()
    GatedFileSystem.store.clear()
    with pytest.raises(FileNotFoundError, match=f"{first.url} is not a run"):
        tw.Run.open(first.url)
    assert job().steps_trained == 20


def test_files_that_the_store_loses_during_training_are_sent_again(machines, unbroken):
    def lose():
        wait_for_upload(8)
        for path in [path for path in [*GatedFileSystem.store] if "/snapshots/" in path]:
            del GatedFileSystem.store[path]

    run = job(at={10: lose})
    machines.wipe()
    assert_same_run(tw.Run.open(run.url, model=noisy_net), unbroken)


def test_a_damaged_checkpoint_in_the_store_is_passed_over(machines, unbroken):
    stopped_at(14)
    machines.wipe()
    (newest,) = (path for path in GatedFileSystem.store if "00012/state" in path)
    del GatedFileSystem.store[newest]
    with pytest.warns(UserWarning, match="Falling back to the checkpoint of step 8"):
        assert_same_run(job(), unbroken)


def test_verifying_reads_the_store_and_not_the_working_copy():
    run = job()
    (path,) = (path for path in GatedFileSystem.store if path.endswith("metrics.jsonl"))
    fsspec.filesystem("gated").pipe_file(path, b"{}\n")
    good = (run.path / "metrics.jsonl").read_bytes()
    assert f"{run.url}/metrics.jsonl" in " ".join(maintenance.damage(run.path))
    assert (run.path / "metrics.jsonl").read_bytes() == good


def test_a_fresh_run_and_a_longer_one_are_found_by_other_machines(machines):
    first = job()
    machines.use("second")
    assert job(resume=False).id == f"{first.id}-2"
    machines.use("third")
    longer = {"recipe": tw.Recipe(epochs=5, lr=0.05)}
    assert job(resume=first.url, **longer).steps_trained == 5
    machines.use("first")
    assert job(resume=first.id, **longer).steps_trained == 0
    assert_same_run(tw.Run.open(first.url, model=noisy_net), job("local", **longer), series=False)


def test_frozen_weights_survive_a_change_of_machine(machines):
    expected = frozen_job.fit("frozen", root="local")
    with pytest.raises(Stop):
        frozen_job.fit("frozen", root=ROOT, checkpoint_every=2, hooks=[stop_at(7)])
    machines.wipe()
    run = frozen_job.fit("frozen", root=ROOT, checkpoint_every=2)
    assert run.steps_trained == 3
    machines.wipe()
    opened = tw.Run.open(run.url)
    for own, other in zip(opened.snapshots.values(), expected.snapshots.values(), strict=True):
        torch.testing.assert_close(tw.load(own), tw.load(other), rtol=0, atol=0)
    assert maintenance.damage(opened.path) == []


def test_replays_forks_and_landscapes_download_what_they_need(machines):
    local, url = fit(root="local"), fit(root=ROOT).url
    given, lower = (mlp, loss, loader(shuffle=True)), tw.Recipe(epochs=2, lr=0.01)
    machines.wipe()
    assert tw.replay(url, *given, step=8).result == tw.replay(local, *given, step=8).result
    machines.wipe()
    fork = fit(recipe=lower, root=ROOT, fork=(url, 7))
    assert_same_run(fork, fit(recipe=lower, root="local", fork=(local, 7)))
    machines.wipe()
    assert tw.first_difference(url, fork.url).step == 8
    machines.wipe()
    planes = (
        tw.landscape(local.model, loss, loader(), along=source, size=3, progress=False)
        for source in (url, local)
    )
    assert next(planes).loss.tolist() == next(planes).loss.tolist()
    machines.wipe()
    assert fork.id in tw.report(url).read_text()


def test_diagnostics_and_the_report_are_stored_and_need_no_weights(machines):
    run = fit(root=ROOT)
    tw.diagnose(run, loss, loader(), parts=["pca"], size=3, progress=False)
    machines.wipe()
    names = downloads()
    assert "Along the training path" in tw.report(run.url).read_text()
    assert [name for name in names if name.endswith(".safetensors")] in (
        ["layers.safetensors", "diagnostics/landscape-pca.safetensors"],
        ["diagnostics/landscape-pca.safetensors", "layers.safetensors"],
    )
    assert "report.html" in stored_names()


class Sampling:
    def after_validation(self, state):
        state.log_text("sample", f"after {state.step}")


def test_samples_and_the_best_weights_survive_a_change_of_machine(machines):
    recipe = tw.Recipe(epochs=4, lr=0.05, keep_best="val/loss")
    options = {"recipe": recipe, "val": loader(), "callbacks": [Sampling()]}
    expected = job("local", **options)
    stopped_at(14, **options)
    machines.wipe()
    url = job(**options).url
    machines.wipe()
    assert_same_run(run := tw.Run.open(url), expected)
    samples = {step: path.read_text() for step, path in run.media["sample"].items()}
    assert samples == {step: f"after {step}" for step in (5, 10, 15, 20)}


def test_an_explanation_is_stored(machines):
    x = torch.randn(120, 6)
    x[100] = torch.nan
    flawed = DataLoader(TensorDataset(x, torch.arange(120) % 3), 4)
    url = tw.fit(mlp, loss, flawed, tw.Recipe(epochs=1), root=ROOT, progress=False).url
    machines.wipe()
    assert tw.explain(url, mlp, loss, flawed).samples == [100]
    assert "explanations/step-00000026.json" in stored_names()


def test_a_store_that_may_only_be_read_still_gives_results_and_reports(machines):
    url = job().url
    machines.wipe()

    def gate(call, arguments):
        if call in ("pipe_file", "put_file", "rm_file"):
            raise PermissionError("Access Denied")

    GatedFileSystem.gate = gate
    assert job().steps_trained == 0
    with pytest.warns(UserWarning, match="not in the store yet.*Access Denied"):
        assert tw.report(url).is_file()
    with pytest.raises(OSError, match="Check the credentials"):
        job(name="another", at={1: stop})


@pytest.mark.slow
def test_credentials_in_a_url_reach_no_file_and_no_message(machines, caplog):
    secret, log = "sig=very-secret-signature", caplog.handler.stream

    def gate(call, arguments):
        raise ConnectionError(f"GET /bucket?{secret} failed")

    def mend():
        wait_until(lambda: "Training goes on" in log.getvalue())
        GatedFileSystem.gate = None

    run = job(f"{ROOT}?{secret}", at={2: lambda: setattr(GatedFileSystem, "gate", gate), 6: mend})
    tw.report(run)
    texts = [path.read_bytes() for path in machines.cache.rglob("*") if path.is_file()]
    texts += [file.getvalue() for file in GatedFileSystem.store.values()]
    texts += [f"{caplog.text} {run!r} {run.url} {run.path}".encode()]
    assert not any(b"very-secret" in text for text in texts)
    GatedFileSystem.gate = gate
    with pytest.raises(OSError, match=r"GET /bucket\?\*\*\* failed") as raised:
        job(f"{ROOT}?{secret}")
    assert raised.value.__suppress_context__


def test_a_folder_outside_the_cache_never_leads_to_a_store():
    run = job()
    shutil.copytree(run.path.parent, "received")
    GatedFileSystem.gate = unreachable
    assert tw.Run.open(Path("received", run.id), model=noisy_net).url is None


@pytest.mark.parametrize(
    ("root", "message"),
    [("nosuchstore://bucket/runs", "fsspec does not know"), (Path("s3://b/runs"), "as text")],
)
def test_a_url_is_never_taken_for_a_folder(root, message):
    with pytest.raises(ValueError, match=message):
        job(root)
    assert [*Path().iterdir()] == []


def test_a_url_is_refused_where_a_report_or_a_state_is_written():
    run = job("local")
    with pytest.raises(ValueError, match="is a URL"):
        tw.report(run, path="s3://bucket/report.html")
    with pytest.raises(ValueError, match="is a URL"):
        tw.save({}, "s3://bucket/state.safetensors")


def test_runs_that_an_earlier_release_put_into_a_local_folder_are_mentioned_and_open():
    Path("gated:").mkdir()
    old = job("./gated:/bucket/runs")
    with pytest.warns(UserWarning, match="local folder gated:"):
        job()
    assert tw.Run.open(old.path).status == "finished"


@pytest.mark.slow
def test_several_processes_share_one_working_copy(machines):
    expected = job("local", devices=2)
    stopped_at(10, devices=2)
    machines.wipe()
    resumed = job(devices=2)
    assert resumed.steps_trained == 12
    assert_same_run(resumed, expected)


@pytest.mark.parametrize("command", ["report", "clean"])
def test_looking_at_a_run_never_takes_it_from_a_machine_that_is_cut_off(
    command, machines, monkeypatch
):
    finish_cut_off(monkeypatch)
    machines.use("laptop")
    run = tw.Run.open(only_url())
    wait_until(lambda: run.status == "interrupted")
    if command == "report":
        with pytest.warns(UserWarning, match="not in the store yet"):
            tw.report(run)
    else:
        with pytest.raises(maintenance.StillNeededError):
            maintenance.clean(run.path, ["snapshots"])
    machines.use("first")
    assert job().steps_trained == 0


@pytest.mark.parametrize("is_earlier", [False, True], ids=["during it", "before it"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl-c"])
def test_a_signal_ends_the_wait_for_an_outage_to_pass(monkeypatch, caplog, number, is_earlier):
    monkeypatch.setattr(uploader, "_LEAST_PATIENCE", 10.0)
    late, send = [], partial(signal.raise_signal, number)
    if is_earlier:  # but after the last batch
        monkeypatch.setattr(Observers, "finish", lambda observers: send())

    def gate(call, arguments):
        if threading.current_thread() is threading.main_thread():  # so training has ended
            late.append(call)
            if len(late) == 1 and not is_earlier:
                send()
        unreachable(call, arguments)

    monkeypatch.setattr(store, "_RETRY_SECONDS", 0.0)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as ended:
        job(at={18: lambda: setattr(GatedFileSystem, "gate", gate)})
    expected = "SystemExit(143)" if number == signal.SIGTERM else "KeyboardInterrupt()"
    assert repr(ended.value) == expected
    assert len(late) == 1
    assert "not stored yet" in caplog.text


def test_a_resumed_run_with_frozen_weights_finishes_in_an_outage(machines, monkeypatch):
    monkeypatch.setattr(uploader, "_LEAST_PATIENCE", 0.1)
    options = {"root": ROOT, "checkpoint_every": 2, "hooks": [_act]}
    ACTIONS[7] = stop
    with pytest.raises(Stop):
        frozen_job.fit("frozen", **options)
    machines.wipe()
    ACTIONS[8] = lambda: setattr(GatedFileSystem, "gate", unreachable)
    with pytest.raises(OSError, match="not stored yet"):
        frozen_job.fit("frozen", **options)
    GatedFileSystem.gate = None
    (local,) = machines.cache.glob("*/*/model.safetensors")
    assert tw.Run.open(local.parent).status == "finished"
    assert maintenance.damage(frozen_job.fit("frozen", **options).path) == []


def _act(result):
    ACTIONS.pop(result.step, lambda: None)()


def test_a_pickled_run_opens_on_another_machine(machines):
    run = fit(root=ROOT)
    pickled, summary = pickle.dumps(run), run.summary
    machines.wipe()
    machines.use("second")
    received = pickle.loads(pickled)
    assert (received.url, received.summary) == (f"{ROOT}/{run.id}", summary)
    assert received.path.is_relative_to(machines.cache)


def test_the_roots_credentials_are_left_out_of_a_config_that_holds_it():
    def start(signature):
        root = f"{ROOT}?sig={signature}"
        return fit(root=root, config={"root": root, "data": {"from": "gated://data?split=train"}})

    run = start("very-secret")
    assert run.config == {"root": ROOT, "data": {"from": "gated://data?split=train"}}
    assert not any(b"very-secret" in file.getvalue() for file in GatedFileSystem.store.values())
    assert start("renewed-secret").steps_trained == 0


def test_a_rank_that_rank_0_has_started_needs_no_login(monkeypatch):
    run = fit(root=ROOT)
    sent = pickle.dumps(RunDirectory(run.path))
    monkeypatch.setattr(cache, "_given", {})
    monkeypatch.setattr(GatedFileSystem, "__init__", unreachable)  # SFTP logs in at once
    pickle.loads(sent).load_weights(model := mlp())
    assert_same_bits(model, run.model)


def test_a_url_is_refused_where_weights_are_read_or_points_are_kept():
    url = "sftp://name:very-secret@127.0.0.1/folder/file"
    plane = partial(tw.landscape, mlp(), loss, loader(), size=3, progress=False)
    for use in (tw.load, lambda url: plane(store=url), lambda url: plane(along=[url] * 3)):
        with pytest.raises(ValueError, match="is a URL") as raised:
            use(url)
        assert "secret" not in str(raised.value)
    assert [*Path().iterdir()] == []


def test_a_url_that_the_jobs_data_holds_is_recorded_without_its_password():
    train = loader()
    train.dataset.arguments = {"root": "sftp://name:very-secret@127.0.0.1/folder/runs"}
    run = fit(root="local", train=train)
    assert "127.0.0.1/folder" in (inputs := (run.path / "inputs.jsonl").read_text())
    assert "very-secret" not in inputs
