"""AnnData files that stay on the disk, in a dataset of the user's and in an `AnnLoader`."""

import pickle
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import anndata
import h5py
import pytest
import torch
import zarr
from support import cells, loaders
from support.cells import LOADERS, Rows, loss, net
from support.loaders import built, fit
from support.ranks import on_ranks
from torch.testing import assert_close
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.core.fingerprint import fingerprint
from thalweg.parallel.pickling import dumps

IN_ORDER = [name for name in LOADERS if "shuffled" not in name]
FORMS = {"rows": lambda adata: DataLoader(Rows(adata), 8), "lazy": lambda a: cells.ann_loader([a])}


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_job_trains_like_a_plain_loop_and_only_once(name):
    loaders.assert_trains_like_a_plain_loop_and_only_once(net, loss, LOADERS[name])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("shuffled", 2), ("shuffled AnnLoader", 0)])
def test_a_killed_run_resumes(name, workers):
    loaders.assert_resumes_with_the_same_bits(cells, name, workers, killed_at=5)


@pytest.mark.parametrize("name", ["rows", "AnnLoader"])
def test_accumulation_equals_one_large_batch(name):
    _, accumulated = fit(net, loss, LOADERS[name](7), {"accumulate": 2})
    assert_close(accumulated, loaders.plain_loop(net, loss, LOADERS[name](14)))


@pytest.mark.parametrize("name", ["rows", "AnnLoader"])
def test_validation_in_unequal_batches_equals_one_batch(name):
    (whole,) = LOADERS[name](cells.COUNT)
    run, _ = fit(net, loss, LOADERS[name](), {"lr": 1e-12}, val=LOADERS[name](7))
    assert run.summary["val/loss"] == pytest.approx(loss(built(net), whole).item())


def test_an_edited_label_in_memory_gives_a_new_run():
    train = LOADERS["rows"]()
    first, _ = fit(net, loss, train)
    obs = train.dataset.adata.obs
    obs.iloc[-1, 0] = "B" if obs.iloc[-1, 0] == "T" else "T"
    assert fit(net, loss, train)[0].id != first.id


def test_an_edited_chunk_of_a_zarr_array_gives_a_new_run():
    def run_id():
        adata = SimpleNamespace(X=zarr.open("x.zarr", mode="r"), obs=cells.backed().obs, n_obs=24)
        return fit(net, loss, DataLoader(Rows(adata), 8))[0].id

    array = zarr.create_array("x.zarr", data=cells.backed().X[:], chunks=(8, 4))
    first = run_id()
    assert run_id() == first
    array[-1, 0] += 1
    assert run_id() != first


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("kind", "values"), [("dense", "X"), ("sparse", "X/data")])
def test_a_moved_file_finds_its_run_and_an_edited_one_does_not(form, kind, values):
    def run_on(path):
        adata = anndata.read_h5ad(path, backed="r")
        run, _ = fit(net, loss, form(adata))
        adata.file.close()
        return run.id

    cells.write("cells.h5ad", kind)
    first = run_on("cells.h5ad")
    shutil.move("cells.h5ad", "moved.h5ad")
    assert run_on("moved.h5ad") == first

    with h5py.File("moved.h5ad", "r+") as file:
        file[values][-1] += 1  # in the last batch
    assert run_on("moved.h5ad") != first


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_matrix_is_neither_held_in_memory_nor_copied(form):
    fit(net, loss, LOADERS["rows"]())  # imports take memory too
    cells.write("wide.h5ad", count=2000, genes=4000)  # hashing any file takes 8 MB
    size, train = Path("wide.h5ad").stat().st_size, form(anndata.read_h5ad("wide.h5ad", backed="r"))
    tracemalloc.start()
    try:
        fit(lambda: torch.nn.Linear(4000, 2), loss, train, {"epochs": None, "steps": 1, "lr": 1e-6})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 2
    assert sum(path.stat().st_size for path in Path("runs").rglob("*")) < size / 10


@pytest.mark.slow
def test_two_ranks_match_one():
    def work(**options):
        trained = [fit(net, loss, LOADERS[name](), **options)[1] for name in IN_ORDER]
        # Its last batch has one row, so the second rank has none.
        data, forward = LOADERS["two files"](), lambda model, batch: model(batch.X)
        return trained, tw.predict(built(net), data, forward=forward, devices=options["devices"])

    expected = work(devices=["cpu"])
    assert_close(on_ranks(2, lambda: work(name="two", devices=None)), [expected] * 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The ranks differ")
def test_a_rank_that_fit_starts_opens_the_file_itself():
    _, weights = fit(net, loss, LOADERS["view"](), devices=["cpu", "cpu"])
    assert_close(weights, loaders.plain_loop(net, loss, LOADERS["view"]()))


@pytest.mark.parametrize("name", IN_ORDER)
def test_the_copy_that_another_rank_gets_has_the_same_fingerprint(name):
    dataset = LOADERS[name]().dataset
    copied = pickle.loads(dumps(dataset))
    own, others = (fingerprint(d, "dataset", map_files=True).digest for d in (dataset, copied))
    assert own == others
