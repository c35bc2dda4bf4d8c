import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.jobs import fit

from thalweg.runs.trackers import names, uris
from thalweg.trackers import MLflow, TensorBoard, Tracker, WandB


def test_relative_paths_are_resolved_when_the_tracker_is_made(tmp_path):
    assert MLflow("sqlite:///a b/é.db?timeout=9").uri == f"sqlite:///{tmp_path}/a b/é.db?timeout=9"
    assert TensorBoard("boards") == TensorBoard(tmp_path / "boards")
    with pytest.raises(dataclasses.FrozenInstanceError):
        TensorBoard("boards").path = "elsewhere"
    assert not list(tmp_path.iterdir())


def test_the_built_in_trackers_follow_the_protocol():
    for tracker in (MLflow("sqlite:///a.db"), TensorBoard("b"), WandB("c")):
        assert isinstance(tracker, Tracker)


def test_the_folder_that_wandb_leaves_is_not_taken_for_its_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ModuleNotFoundError, match="needs the package wandb"):
        WandB("digits")


def test_neither_trackers_nor_their_process_import_anything_heavy_to_start():
    code = (
        "import sys, thalweg.runs.trackers.sender; from thalweg.trackers import *;"
        "MLflow('sqlite:///a.db'), TensorBoard('b'), WandB('c');"
        "assert not {'torch', 'numpy', 'mlflow', 'tensorboard', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MLflow("mlruns"), ValueError, "'mlruns'.*sqlite:///mlflow.db"),
        (lambda: MLflow("file:///mlruns"), ValueError, "sqlite:///mlflow.db"),
        (lambda: MLflow("127.0.0.1:5000"), ValueError, "http://host:5000"),
        (lambda: MLflow("sqlite:///:memory:"), ValueError, "cannot keep runs"),
        (lambda: MLflow(None), TypeError, "uri must be text"),
        (lambda: MLflow("sqlite:///a.db", " "), ValueError, "experiment"),
        (lambda: MLflow("sqlite:///a.db", 3), TypeError, "experiment"),
        (lambda: MLflow("sqlite:///a.db", timeout=0), ValueError, "timeout"),
        (lambda: TensorBoard("s3://bucket"), ValueError, "local folder"),
        (lambda: TensorBoard(Path("s3://bucket")), ValueError, "is a URL"),
        (lambda: WandB("a", dir="s3://bucket"), ValueError, "local folder"),
        (lambda: TensorBoard(None), TypeError, "must name a folder"),
        (lambda: WandB("team/digits"), ValueError, "'team/digits'. A team goes in entity="),
        (lambda: WandB(None), TypeError, "project must be a name"),
        (lambda: WandB("a", mode="dry"), ValueError, "mode must be.*'dry'"),
        (lambda: fit(trackers=TensorBoard("b")), TypeError, "must be a list"),
        (lambda: fit(trackers=["mlflow"]), TypeError, "got str"),
        (lambda: fit(trackers=[MLflow]), TypeError, "got the class MLflow"),
        (lambda: fit(trackers=[TensorBoard("b"), TensorBoard("./b")]), ValueError, "twice"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        make()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("http://ada:hunter2@host:5000/x", "http://host:5000/x"),
        ("https://hunter2@host", "https://host"),
        ("https://ada:a/b?c#d@hunter2@host", "https://host"),
        ("https://ada:a&key=x@hunter2@host", "https://host"),
        ("https://ada:a?key=hunter2@host", "https://host"),
        ("https://host?token=hunter2&page=1", "https://host?page=1"),
        ("mysql+pymysql://ada:hunter2@host/db", "mysql+pymysql://ada@host/db"),
        ("postgresql://host/db?user=ada&password=x@hunter2", "postgresql://host/db?user=ada"),
        ("postgresql://host/db?password=hunter2@a@b/c", "postgresql://host/db"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2", "mssql+pyodbc:///"),
    ],
)
def test_credentials_are_never_shown(uri, shown):
    assert uris.public(uri) == shown
    assert "hunter2" not in repr(MLflow(uri)) + uris.scrubbed(f"cannot reach {uri}/api", uri)


@given(st.text(st.sampled_from("a./:_ \n%é") | st.characters(), max_size=12))
@example("x" * 251)
@example("../a")
@example("...")
@example("a//b/")
@example("a" * 242 + "/..x" * 9)
@example("")
def test_mlflow_accepts_any_name_once_it_is_made_legal(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(names.legal(name), 1.0, 0, 0)
    assert names.legal(name) != names.legal(name + "?") != names.legal(name + "!")
