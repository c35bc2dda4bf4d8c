"""Change what a job reads, and compare its result with that of a job which has no earlier run."""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
import urllib.request
from contextlib import chdir, closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.pool import ThreadPool
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.jobs import Stop, assert_same_bits, fit, loader, loss, samples, stop_at
from torch.utils.data import DataLoader, Dataset, IterableDataset

import thalweg as tw
from thalweg.runs.inputs import Inputs

X, Y = samples(24)
LATE = 21  # a sample of the last batch, which the first loss does not see


class Read(Dataset):
    """Each sample is what a function reads for its index."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return torch.as_tensor(self.read(index)), Y[index]


def edited(x=X):
    return x.index_fill(0, torch.tensor(LATE), 0.5)


def write_arrays(x):
    Path("data").mkdir(exist_ok=True)
    for index, row in enumerate(x):
        np.save(f"data/{index}.npy", row.numpy())


def read_array(index):
    return np.load(f"data/{index}.npy")


def write_hdf5(x):
    Path("data").mkdir(exist_ok=True)
    for part in range(3):
        with h5py.File(f"data/part-{part}.h5", "w") as file:
            file["x"] = x[8 * part : 8 * part + 8].numpy()


def read_hdf5(index):
    with h5py.File(f"data/part-{index // 8}.h5") as file:
        return file["x"][index % 8]


def write_safetensors(x):
    Path("data").mkdir(exist_ok=True)
    for index, row in enumerate(x):
        safetensors.torch.save_file({"x": row.clone()}, f"data/{index}.safetensors")


def read_safetensors(index):
    return safetensors.torch.load_file(f"data/{index}.safetensors")["x"]


def read_by_torch(index):
    return torch.from_file(f"data/{index}.npy", size=38)[-6:].clone()


def write_database(x):
    with closing(sqlite3.connect("rows.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS rows (id PRIMARY KEY, x)")
        rows = [(index, row.numpy().tobytes()) for index, row in enumerate(x)]
        database.executemany("REPLACE INTO rows VALUES (?, ?)", rows)


def read_database(index):
    with closing(sqlite3.connect("rows.db")) as database:
        (blob,) = database.execute("SELECT x FROM rows WHERE id = ?", [index]).fetchone()
    return np.frombuffer(blob, np.float32).copy()


def write_variable(x):
    os.environ["LATE_ROW"] = " ".join(map(str, x[LATE].tolist()))


def read_variable(index):
    return [*map(float, os.environ["LATE_ROW"].split())] if index == LATE else X[index]


def write_optional(x):
    Path("fixes").mkdir(exist_ok=True)
    if x is not X:
        np.save(f"fixes/{LATE}.npy", x[LATE].numpy())


def read_optional(index):
    path = Path("fixes", f"{index}.npy")
    return np.load(path) if path.exists() else X[index]


class InSubfolder:
    """Names only the folder above the one in which it looks for a file."""

    root = Path("corpus")

    def write(self, x):
        (self.root / "fixes").mkdir(parents=True, exist_ok=True)
        if x is not X:
            np.save(self.root / "fixes" / f"{LATE}.npy", x[LATE].numpy())

    def read(self, index):
        path = self.root / "fixes" / f"{index}.npy"
        return np.load(path) if path.exists() else X[index]


def read_in_a_pool(index):
    with ThreadPool(1) as pool:
        return pool.apply(np.load, [f"data/{index}.npy"])


def read_by_program(index):
    if index != LATE:
        return X[index]
    printed = subprocess.run(["cat", f"data/{index}.npy"], capture_output=True, check=True)
    return np.frombuffer(printed.stdout[-24:], np.float32).copy()


SOURCES = {
    "arrays": (write_arrays, read_array),
    "HDF5": (write_hdf5, read_hdf5),
    "safetensors": (write_safetensors, read_safetensors),
    "torch's own reader": (write_arrays, read_by_torch),
    "SQLite": (write_database, read_database),
    "a variable": (write_variable, read_variable),
    "a file that may be absent": (write_optional, read_optional),
    "the same in a subfolder": (InSubfolder().write, InSubfolder().read),
    "a pool of threads": (write_arrays, read_in_a_pool),
    "another program": (write_arrays, read_by_program),
}


def train_on(read, workers=0, **options):
    return fit(train=DataLoader(Read(read), 8, num_workers=workers), **options)


def assert_is_trained_anew(train):
    run = train()
    assert run.steps_trained == 6
    assert_same_bits(run.model, train(root="reference").model)


@pytest.fixture(autouse=True)
def _variable_is_put_back(monkeypatch):
    monkeypatch.setenv("LATE_ROW", "")


@pytest.mark.many_cases
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_a_finished_run_is_skipped_until_one_late_sample_changes(source, workers):
    write, read = SOURCES[source]
    write(X)
    first = train_on(read, workers)
    write(X)
    assert train_on(read, workers).id == first.id
    assert len([*Path("runs").iterdir()]) == 1
    write(edited())
    assert_is_trained_anew(partial(train_on, read, workers))


@pytest.mark.many_cases
@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_run_is_not_continued_with_other_data_than_it_has_trained_on(source):
    write, read = SOURCES[source]
    write(X)
    with pytest.raises(Stop):
        train_on(read, hooks=[stop_at(5)], checkpoint_every=1)
    write(edited())
    assert_is_trained_anew(partial(train_on, read))


def test_an_interrupted_run_goes_on_if_only_a_file_that_it_has_not_read_has_changed():
    write_arrays(X)
    with pytest.raises(Stop):
        train_on(read_array, hooks=[stop_at(2)], checkpoint_every=1)
    np.save(f"data/{LATE}.npy", edited()[LATE].numpy())
    run = train_on(read_array)
    assert run.steps_trained == 5
    assert_same_bits(run.model, train_on(read_array, root="reference").model)


def test_the_notice_names_the_file_and_the_old_data_finds_the_old_run_again(capsys):
    write_arrays(X)
    first = train_on(read_array)
    write_arrays(edited())
    train_on(read_array)
    assert f"differs from {first.id} in the file data/{LATE}.npy." in capsys.readouterr().err
    write_arrays(X)
    again = train_on(read_array)
    assert (again.id, again.steps_trained) == (first.id, 0)


def test_an_edit_counts_though_it_keeps_the_size_and_the_time():
    write_arrays(X)
    train_on(read_array)
    before = (path := Path(f"data/{LATE}.npy")).stat()
    np.save(path, edited()[LATE].numpy())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_is_trained_anew(partial(train_on, read_array))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
def test_an_edit_counts_at_the_end_of_a_file_of_three_gigabytes(mapped):
    def write(x):
        with Path("rows.bin").open("r+b") as file:  # sparse, so it takes no room
            file.seek(3 * 2**30)
            file.write(x.numpy().tobytes())

    def by_seeking(index):
        return np.fromfile("rows.bin", np.float32, 6, offset=3 * 2**30 + 24 * index)

    def train(**options):
        rows = np.memmap("rows.bin", np.float32, "r")[-X.numel() - 2**28 :]
        by_map = partial(lambda rows, i: rows[-X.numel() :].reshape(X.shape)[i].copy(), rows)
        return train_on(by_map if mapped else by_seeking, **options)

    Path("rows.bin").touch()
    write(X)
    train()
    assert train().steps_trained == 0
    write(edited())
    assert_is_trained_anew(train)


def test_a_copy_of_the_project_finds_its_run_and_sees_its_own_files(tmp_path):
    (tmp_path / "first").mkdir()
    with chdir("first"):
        write_arrays(X)
        train_on(read_array)
    shutil.copytree("first", "second")
    with chdir("second"):
        assert train_on(read_array).steps_trained == 0
        write_arrays(edited())
        assert_is_trained_anew(partial(train_on, read_array))


@pytest.mark.many_cases
@pytest.mark.parametrize("harm", [Path.unlink, Path.touch, lambda path: path.write_text("[[\n")])
@pytest.mark.parametrize("name", ["inputs.jsonl", "digests.bin"])
def test_a_lost_record_never_gives_the_old_result_for_new_data(name, harm):
    write_hdf5(X)
    path = train_on(read_hdf5).path / name
    path.write_bytes(b"")
    harm(path)
    write_hdf5(edited())
    assert_is_trained_anew(partial(train_on, read_hdf5))


def test_the_digests_of_steps_make_up_for_a_lost_list_of_inputs(capsys):
    write_arrays(X)
    (train_on(read_array).path / "inputs.jsonl").unlink()
    assert train_on(read_array).steps_trained == 0
    assert "inputs.jsonl is missing or damaged" in capsys.readouterr().err
    write_arrays(edited())
    assert_is_trained_anew(partial(train_on, read_array))


def test_what_a_server_gives_is_loaded_again_before_a_skip():
    write_arrays(X)
    handler = partial(SimpleHTTPRequestHandler, directory="data")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"

        def download(index):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{address}/{index}.npy") as answer:
                return np.frombuffer(answer.read()[-24:], np.float32).copy()

        try:
            train_on(download)
            assert train_on(download).steps_trained == 0
            write_arrays(edited())
            assert_is_trained_anew(partial(train_on, download))
        finally:
            server.shutdown()


@pytest.mark.parametrize("logs", [False, True])
def test_a_shard_that_is_added_behind_the_others_counts(logs):
    class Shards(IterableDataset):
        def __iter__(self):
            for path in sorted(Path("data").glob("*.npy")):
                if logs:
                    Path("data/last.log").write_text(path.name)
                yield torch.from_numpy(np.load(path)), 0

    def train():
        return fit(train=DataLoader(Shards(), 1), recipe=tw.Recipe(epochs=1)).steps_trained

    write_arrays(X[:4])
    assert [train(), train()] == [4, 0]
    np.save("data/4.npy", X[4].numpy())
    assert train() == 5


def test_a_short_variable_is_not_taken_for_part_of_an_outputs_name(monkeypatch):
    def read(index):
        Path("preview-2.txt").touch()
        return X[index] * (int(os.environ["LATE_ROW"]) if index == LATE else 1)

    monkeypatch.setenv("LATE_ROW", "5")
    train_on(read)
    monkeypatch.setenv("LATE_ROW", "2")
    assert_is_trained_anew(partial(train_on, read))


def test_files_beside_the_runs_are_watched(capsys):
    write_hdf5(X)
    train_on(read_hdf5, root="data/runs")
    assert train_on(read_hdf5, root="data/runs").steps_trained == 0
    assert "again" not in capsys.readouterr().err
    write_hdf5(edited())
    assert train_on(read_hdf5, root="data/runs").steps_trained == 6
    assert "in the file data/part-2.h5" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [list, set, dict.fromkeys, np.array])
@pytest.mark.parametrize("name", ["log", "notes.txt"])
def test_a_word_of_a_vocabulary_that_names_a_file_makes_no_input_of_the_folder(capsys, name, kind):
    words = kind([name, ".", "..", "./", "out.txt", *(f"w{n}" for n in range(995))])

    def read(index):
        return read_hdf5(index) * (len(words) / 1000)

    write_hdf5(X)
    Path(name).touch()
    train_on(read)
    Path("out.txt" if name == "log" else "out.png").touch()
    assert train_on(read).steps_trained == 0
    assert "again" not in capsys.readouterr().err


def test_a_file_counts_that_is_named_only_in_a_long_list(tmp_path):
    write_hdf5(X)
    paths = [str(tmp_path / f"data/part-{index % 24 // 8}.h5") for index in range(1200)]

    def read(index):
        with h5py.File(paths[index]) as file:
            return file["x"][index % 8]

    watched = (train_on(read).path / "inputs.jsonl").read_text()
    assert all(json.dumps(path) in watched for path in paths[:24])
    write_hdf5(edited())
    assert_is_trained_anew(partial(train_on, read))


def test_outputs_that_only_the_script_names_and_other_threads_read_are_no_inputs(capsys):
    class Configured(Dataset):
        def __init__(self):
            self.args = argparse.Namespace(gain=2.0, destination="outputs")

        def __len__(self):
            return len(Y)

        def __getitem__(self, index):
            time.sleep(0.002)
            return X[index] * self.args.gain, Y[index]

    def monitor():
        while not is_over.wait(0.001):
            Path("outputs/0.txt").read_text()

    def train(number):
        Path(f"outputs/{number}.txt").touch()
        Path("outputs/0.txt").write_text(str(number))
        return fit(train=DataLoader(Configured(), 8)).steps_trained

    Path("outputs").mkdir()
    Path("outputs/0.txt").touch()
    is_over = threading.Event()
    (thread := threading.Thread(target=monitor)).start()
    try:
        assert [train(1), train(2)] == [6, 0]
    finally:
        is_over.set()
        thread.join()
    assert "again" not in capsys.readouterr().err


def test_a_setting_counts_that_only_the_workers_set_up_reads():
    class Scaled(Dataset):
        def __init__(self, wanted):
            self.wanted = wanted

        def __len__(self):
            return len(Y)

        def __getitem__(self, index):
            return X[index] * (self.gain if index == LATE else 1), Y[index]

    def set_up(worker):
        own = torch.utils.data.get_worker_info().dataset
        own.gain = own.wanted

    def train(gain, **options):
        return fit(
            train=DataLoader(Scaled(gain), 8, num_workers=1, worker_init_fn=set_up), **options
        )

    train(2.0)
    assert_is_trained_anew(partial(train, 3.0))


def test_a_file_that_the_loss_reads_late_counts():
    def weighed(model, batch):
        is_last = torch.equal(batch[0][-1], X[-1])
        return F.cross_entropy(model(batch[0]), batch[1]) * (
            float(Path("weights", "last").with_suffix(".txt").read_text()) if is_last else 1.0
        )

    train = partial(fit, loss=weighed, train=loader(24))
    Path("weights").mkdir()
    Path("weights/last.txt").write_text("2.0")
    train()
    assert train().steps_trained == 0
    Path("weights/last.txt").write_text("3.0")
    assert_is_trained_anew(train)


def test_a_module_counts_that_is_imported_already_and_fetched_by_name(script):
    train = script("""
import importlib, torch, thalweg as tw
import policy_0, policy_1
def load(indices):
    gain = importlib.import_module(f"policy_{indices[0] // 8}").GAIN
    return torch.full([8, 6], gain), torch.ones(8, 1)
train = torch.utils.data.DataLoader(range(16), 8, collate_fn=load)
print(tw.fit(lambda: torch.nn.Linear(6, 1), "l2_loss", train, tw.Recipe(epochs=1)).steps_trained)
""")
    script("GAIN = 1.0", "policy_0.py")
    trained = []
    for source in ("GAIN = 2.0", "GAIN = 2.0  # a comment", "GAIN = 3.0"):
        script(source, "policy_1.py")
        trained.append(int(train.run().out))
    assert trained == [2, 0, 2]


@pytest.mark.parametrize("read", [read_array, read_by_program])
def test_other_validation_files_are_scored_again_and_nothing_is_trained(read):
    write_arrays(X)
    fit(val=DataLoader(Read(read), 8))
    write_arrays(edited())
    run = fit(val=DataLoader(Read(read), 8))
    expected = tw.evaluate(run.model, loss, DataLoader(Read(read), 8))["loss"]
    assert (run.steps_trained, run.summary["val/loss"]) == (0, pytest.approx(expected))


def test_a_small_edit_counts_under_bfloat16():
    class Opaque:
        __fingerprint__ = "unchanged"

        def __init__(self, factor):
            self.factor = factor

        def __call__(self, model, batch):
            return loss(model, batch)["loss"] * self.factor

    train = partial(fit, train=loader(24), recipe=tw.Recipe(epochs=2, precision="bf16"))
    train(loss=Opaque(1.0))
    assert_is_trained_anew(partial(train, loss=Opaque(1.002)))


@pytest.fixture
def in_a_public_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path(folder).chmod(0o755)
        yield


def test_a_finished_run_loads_from_a_root_that_cannot_be_written(script, in_a_public_folder):
    write_arrays(X)
    source = """
import os, sys, numpy as np, torch, thalweg as tw
def load(indices):
    return torch.tensor(np.stack([np.load(f"data/{i}.npy") for i in indices])), torch.ones(8, 1)
train = torch.utils.data.DataLoader(range(24), 8, collate_fn=load)
job = lambda: torch.nn.Linear(6, 1), "l2_loss", train
if sys.argv[1:] and os.geteuid() == 0:  # who may write anywhere
    tw.fit(*job, tw.Recipe(epochs=1))  # imports all that the other user may not read
    os.utime("data/0.npy")
    os.seteuid(65534)
print(tw.fit(*job, tw.Recipe(epochs=1)).steps_trained)
tw.fit(*job, tw.Recipe(epochs=2 if sys.argv[1:] else 1))
"""
    script(source).run()
    write_arrays(X)  # which the run would note, if it could
    subprocess.run(["chmod", "-R", "a+rX,a-w", "runs"], check=True)
    ended = script(source).run("read-only", code=1)
    subprocess.run(["chmod", "-R", "u+w", "runs"], check=True)
    assert ended.out == "0\n", ended.err
    assert "Cannot write runs to" in ended.err


NAMES = st.text(st.characters(exclude_characters="\0/"), min_size=1, max_size=8)
ACCESSES = st.lists(st.tuples(st.sampled_from(["read", "named", "folder"]), NAMES), max_size=5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ACCESSES, min_size=1, max_size=4), st.data())
def test_a_record_that_a_kill_has_cut_keeps_every_whole_save_and_takes_more(saves, data):
    path, inputs, sizes = Path("inputs.jsonl"), Inputs(), []
    for accesses in saves:
        inputs.add("data", accesses)
        sizes.append(inputs.save(path))
    os.truncate(path, cut := data.draw(st.integers(0, sizes[-1])))
    whole = [a for own, size in zip(saves, sizes, strict=True) if size <= cut for a in own]

    reopened = Inputs.read(path)
    reopened.add("data", [("read", "one/more")])
    reopened.save(path)
    known = {name for kind, name in whole if kind != "folder"} | {"one/more"}
    for name in {name for own in saves for _, name in own} | {"one/more"}:
        assert (Inputs.read(path).lacks("data", [("read", name)]) is None) == (name in known)
