"""Hugging Face's datasets and tokenizers, less the state that differs between two starts."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from thalweg.core.fingerprint import anatomy
from thalweg.core.fingerprint.anatomy import Parts, class_of
from thalweg.core.fingerprint.stand_ins import DataFile, Rows

_BATCH = 1024  # rows. Stored digests depend on it.
_MOST_CACHED = 2**30  # bytes
_DESCRIBED = {"_data", "_indices", "_info", "_split", "_fingerprint"}
_SET_BY_EACH_CALL = re.compile(r'"truncation":.*?(?="added_tokens":)')


def dataset(value: Any, *, read: bool, map_files: bool) -> tuple[str, Parts]:
    """Describe a `datasets.Dataset` by its rows, their order and their format."""
    state = vars(value)
    parts: list[tuple[str, Any]] = [class_of(value), ("features", value.features.to_dict())]
    if map_files and _has_lasting_files(value.data):
        parts += _blocks(value.data, read=read)
    else:
        parts.append(_rows(value.data, read=read))
    if state["_indices"] is not None:
        parts.append(_rows(state["_indices"], read=read))
    parts += sorted(item for item in state.items() if item[0] not in _DESCRIBED)
    return f"table {value.column_names} {len(value)}", parts


def tokenizer(value: Any) -> tuple[str, Parts]:
    """Describe a tokenizer of transformers as it is before its first call."""
    label, parts = anatomy.dissect(value)
    return label, [
        (name, _SET_BY_EACH_CALL.sub("", part.to_str(), count=1))
        if name == "_tokenizer" and hasattr(part, "to_str")
        else (name, part)
        for name, part in parts
        if name != "deprecation_warnings"
    ]


def _leaves(table: Any) -> list[Any]:
    return [block for row in getattr(table, "blocks", [[table]]) for block in row]


def _has_lasting_files(table: Any) -> bool:
    """Tell whether to watch a table's files rather than to read its rows.

    A file that `map` has written holds an id that may be random, and then differs at each start
    though its rows do not. So it is read, unless that takes too long.
    """
    paths = [Path(block.path) for block in _leaves(table) if hasattr(block, "path")]
    is_cached = any(path.name.startswith("cache-") for path in paths)
    exist = bool(paths) and all(map(Path.is_file, paths))
    return exist and not (is_cached and table.nbytes <= _MOST_CACHED)


def _blocks(table: Any, *, read: bool) -> Iterator[tuple[str, Any]]:
    yield "layout", [len(row) for row in getattr(table, "blocks", ())]
    for block in _leaves(table):
        if not hasattr(block, "path"):
            yield _rows(block, read=read)
            continue
        yield "file", DataFile(str(Path(block.path).resolve()))
        # The slices and other edits made to the file's table. Metadata holds the random id.
        for name, arguments, options in block.replays:
            if name != "replace_schema_metadata":
                yield name, ([_without_metadata(argument) for argument in arguments], options)


def _without_metadata(argument: Any) -> Any:
    is_schema = type(argument).__name__ == "Schema"
    return str(argument.remove_metadata()) if is_schema else argument


def _rows(table: Any, *, read: bool) -> tuple[str, Rows]:
    """Digest an Arrow table in batches of our own, since its chunks depend on how it was made."""
    pa, digest = sys.modules["pyarrow"], xxhash.xxh3_128()
    for start in range(0, len(table) if read else 0, _BATCH):
        rows = table.fast_slice(start, _BATCH)
        columns = [pa.concat_arrays(column.chunks) for column in rows.columns]
        batch, stream = pa.record_batch(columns, rows.column_names), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        digest.update(stream.getvalue())
    return "rows", Rows(digest.digest())
