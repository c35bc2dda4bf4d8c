"""A small job on AnnData files that stay on the disk."""

from importlib.metadata import version
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from anndata._core.sparse_dataset import BackedSparseMatrix
from anndata.experimental import AnnCollection, AnnLoader
from scipy import sparse
from torch.utils import data

COUNT = 24

# anndata 0.12.6 reads backed sparse rows through a method that SciPy 1.17 has made a function.
if version("anndata") == "0.12.6" and not hasattr(BackedSparseMatrix, "_validate_indices"):
    from scipy.sparse._index import _validate_indices

    BackedSparseMatrix._validate_indices = lambda m, key: _validate_indices(key, m.shape, m.format)


def write(path, kind="dense", count=COUNT, genes=4):
    rng = np.random.default_rng(0)
    x = rng.poisson(1, (count, genes)).astype(np.float32)
    with pd.option_context("future.infer_string", False):  # anndata cannot write Arrow's texts
        types = pd.Categorical.from_codes(rng.integers(2, size=count), ["B", "T"])
        obs = pd.DataFrame({"type": types}, index=[f"{kind} {index}" for index in range(count)])
        anndata.AnnData(x if kind == "dense" else sparse.csr_matrix(x), obs).write_h5ad(path)


def backed(kind="dense"):
    if not Path(path := f"{kind}.h5ad").exists():
        write(path, kind)
    return anndata.read_h5ad(path, backed="r")


def tensor(x):
    return torch.from_numpy(x.toarray() if sparse.issparse(x) else x)


class Rows(data.Dataset):
    def __init__(self, adata):
        self.adata = adata

    def __len__(self):
        return self.adata.n_obs

    def __getitem__(self, index):
        return tensor(self.adata.X[index]).flatten(), self.labels(index)

    def labels(self, indices):
        return torch.tensor(self.adata.obs["type"].cat.codes.to_numpy()[indices]).long()


class ManyRows(Rows):
    def __getitems__(self, indices):
        return [*zip(tensor(self.adata.X[indices]), self.labels(indices), strict=True)]


class Batches(Rows):
    def __getitem__(self, indices):
        return tensor(self.adata.X[indices]), self.labels(indices)


def encode(types):
    return (np.asarray(types) == "T").astype(np.int64)


def ann_loader(adatas, size=8, **options):
    collection = AnnCollection(adatas, convert={"obs": {"type": encode}})
    return AnnLoader(collection, batch_size=size, **options)


LOADERS = {
    "rows": lambda size=8: data.DataLoader(Rows(backed()), size),
    "view": lambda: data.DataLoader(Rows(backed("sparse")[4:20]), 8),
    "__getitems__": lambda: data.DataLoader(ManyRows(backed("sparse")), 8),
    "batch sampler": lambda: data.DataLoader(
        Batches(backed()), None, sampler=data.BatchSampler(range(COUNT), 8, False)
    ),
    "AnnLoader": lambda size=8: ann_loader([backed("sparse")], size),
    "two files": lambda: ann_loader([backed(), backed("sparse")], 2 * COUNT - 1),
    "shuffled": lambda **options: data.DataLoader(ManyRows(backed("sparse")), 8, True, **options),
    "shuffled AnnLoader": lambda **options: ann_loader([backed()], shuffle=True, **options),
}


def net():
    return torch.nn.Linear(4, 2)


def loss(model, batch):
    x, y = batch if isinstance(batch, list | tuple) else (batch.X, batch.obs["type"])
    return F.cross_entropy(model(x), y)
