"""The points measured so far, kept on disk if asked, so that an interrupted call continues."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from thalweg.diagnostics.landscape.point_results import PointResult

FORMAT = 1


class PointCache:
    """Stores a line of JSON for each point. A point whose line a kill cut is measured again."""

    def __init__(self, path: Path | None) -> None:
        self.results: dict[str, PointResult] = {}
        self._path = path
        if path is not None and path.is_file():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, LookupError, TypeError):
                    row = json.loads(line)
                    if row["format"] == FORMAT:
                        self.results[row["at"]] = _decoded(row["values"], row["outputs"])

    def add(self, results: Mapping[str, PointResult]) -> None:
        self.results |= results
        if self._path is not None:
            rows = (_encoded(at, one) for at, one in results.items())
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that it also ends a line that was cut.
                file.write("".join(f"\n{json.dumps(row)}" for row in rows))


def _encoded(at: str, result: PointResult) -> dict[str, Any]:
    outputs = b"" if result.outputs is None else result.outputs.astype("<f4").tobytes()
    text = base64.b64encode(outputs).decode()
    return {"format": FORMAT, "at": at, "values": result.values, "outputs": text}


def _decoded(values: Any, outputs: str) -> PointResult:
    numbers = np.frombuffer(base64.b64decode(outputs), "<f4") if outputs else None
    return PointResult({name: float(values[name]) for name in ["loss", *values]}, numbers)
