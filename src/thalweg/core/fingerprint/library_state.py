"""Libraries' objects without the state that changes on its own and does not reach the numbers."""

import copy
import inspect
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from thalweg.core.fingerprint import anatomy
from thalweg.core.fingerprint.anatomy import Parts, class_of
from thalweg.core.fingerprint.bulk import bytes_of
from thalweg.core.fingerprint.stand_ins import Rows

# These only take output. Like the tables below, they go by a class's name or a base's.
SINKS = {
    "aim.Run",
    "comet_ml.CometExperiment",
    "dvclive.Live",
    "lightning.Logger",
    "lightning_fabric.Logger",
    "logging.Handler",
    "loguru.Logger",
    "mlflow.MlflowClient",
    "mlflow.ActiveRun",
    "rich.Live",
    "rich.Progress",
    "tensorboard.EventFileWriter",
    "tensorboardX.SummaryWriter",
    "torch.FileWriter",
    "torch.SummaryWriter",
    "tqdm.tqdm",
}

_POSITION = {"_state_dict", "_original_state_dict", "_prepared_ex_iterable", "_interleaved"}
_ACCESS = {"_IterableDataset__hffs_cache", "_token_per_repo_id", "token_per_repo_id"}
_STREAM = _POSITION | _ACCESS | {"_owned_loops_and_tasks"}
# Attributes that are filled on first use, or that follow from others.
CACHES = {
    "datasets.IterableDataset": _STREAM,
    "datasets._BaseExamplesIterable": _STREAM,
    "numpy.vectorize": {"_ufunc"},
    "scipy._coo_base": {"has_canonical_format"},
    "torch_geometric.Inspector": {"_source_dict"},
}


def without(value: Any, names: set[str]) -> tuple[str, Parts]:
    """Dissect `value`, less the attributes with these names."""
    label, parts = anatomy.dissect(value)
    return label, [(name, part) for name, part in parts if name not in names]


def tracked_run(run: Any) -> tuple[str, Parts]:
    """Describe a run of Weights & Biases by its settings, which scripts read back."""
    return "tracked run", [("config", dict(run.config))]


def graph_database(database: Any) -> tuple[str, Parts] | None:
    """Describe PyTorch Geometric's database, once it has been queried, as it is after writing.

    Each of its methods starts a new query, so the result in its cursor reaches no batch.
    """
    if database._cursor is None or database._cursor.description is None:
        return None
    twin = copy.copy(database)
    twin._cursor = database.connection.cursor()
    for name, _ in inspect.getmembers(type(twin), lambda m: isinstance(m, cached_property)):
        getattr(twin, name)
    return anatomy.dissect(twin)


def compressed_matrix(matrix: Any, *, read: bool) -> tuple[str, Parts]:
    """Describe a CSR, CSC or BSR matrix in its sorted form, into which many reads bring it."""
    digest = xxhash.xxh3_128()
    if read:
        # A twin on the same arrays takes the flag that the question sets.
        twin = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        if not twin.has_canonical_format:
            twin = twin.copy()
            twin.sum_duplicates()
        for array in (twin.indptr, twin.indices, twin.data):
            digest.update(f"{array.dtype} {array.shape}".encode())
            digest.update(bytes_of(array))
    return f"sparse {matrix.shape}", [class_of(matrix), ("rows", Rows(digest.digest()))]


def masked_array(array: Any) -> tuple[str, Parts]:
    """Describe a masked array with its mask, which its bytes do not hold."""
    return "masked", [("data", array.data), ("mask", np.ma.getmaskarray(array))]
