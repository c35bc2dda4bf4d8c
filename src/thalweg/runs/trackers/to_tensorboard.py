"""Writing one run to TensorBoard's event files."""

import io
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from thalweg.runs.trackers import names
from thalweg.runs.trackers.protocol import Point, RunInfo
from thalweg.runs.trackers.settings import TensorBoard

_PREFIX = "events.out.tfevents."
_HEADER = struct.Struct("<Q4x")  # a record's length and that length's checksum
_FOOTER_SIZE = 4
_PNG_SIZE = struct.Struct(">16xII")


def prepare(tracker: TensorBoard) -> None:
    """Create the folder."""
    Path(tracker.path).mkdir(parents=True, exist_ok=True)


class Writer:
    """Reads the run's event files, and puts what they lack into a new one."""

    def __init__(self, tracker: TensorBoard, info: RunInfo) -> None:
        # Found by its ending, since the run may have been renamed.
        ending = f"-{info.identity[:8]}"
        found = sorted(Path(tracker.path).glob(f"*{ending}"))
        folder = found[0] if found else Path(tracker.path, info.name + ending)
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(f"{_PREFIX}*"))
        # A new file, since a kill may have left the last one with half a record.
        self._path = folder / f"{_PREFIX}{int(time.time())}.{len(earlier):06}"
        self.where = f"folder {folder.name}"
        self.held: dict[str, int] = {}
        self._texts: dict[str, list[str]] = defaultdict(list)
        for path in earlier:
            for event in _events(path):
                for value in event.summary.value:
                    if value.HasField("tensor") and not value.tag.startswith(names.MEDIA):
                        self._texts[value.tag].append(value.tensor.string_val[0].decode())
                    else:
                        self.held[value.tag] = event.step
        self._describe("params", names.flat_params(info.params))
        if info.status == "running":
            self._describe("status", info.notes)

    def log(self, points: Sequence[Point]) -> None:
        """Write metrics, text and images."""
        events = []
        for (step, moment), group in groupby(points, lambda point: (point.step, point.time)):
            events.append(event := Event(step=step, wall_time=moment))
            for point in group:
                _add(event, point.name, point.value)
        self._write(events)

    def finish(self, info: RunInfo) -> None:
        """Write the status."""
        self._describe("status", info.notes)

    def _describe(self, tag: str, entries: dict[str, str]) -> None:
        text = "\n".join(f"{key}: {value}" for key, value in entries.items() if value)
        if self._texts[tag][-1:] != [_verbatim(text)]:
            _add(event := Event(step=len(self._texts[tag]), wall_time=time.time()), tag, text)
            self._write([event])
            self._texts[tag].append(_verbatim(text))

    def _write(self, events: list[Event]) -> None:
        if not self._path.exists():
            events = [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
        records = RecordWriter(buffer := io.BytesIO())
        for event in events:
            records.write(event.SerializeToString())
        with self._path.open("ab") as file:
            file.write(buffer.getvalue())


def _add(event: Event, tag: str, content: float | str | Path) -> None:
    value = event.summary.value.add(tag=tag)
    if isinstance(content, str):
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        value.tensor.string_val.append(_verbatim(content).encode())
    elif isinstance(content, Path):
        value.image.encoded_image_string = png = content.read_bytes()
        value.image.width, value.image.height = _PNG_SIZE.unpack_from(png)
    else:
        value.simple_value = content


def _verbatim(text: str) -> str:
    """Indent text, so that Markdown shows it as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _events(path: Path) -> Iterator[Event]:
    """Read a file's whole records. TensorBoard's reader does checksums in Python, slowly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            (length,) = _HEADER.unpack(header)
            if file.tell() + length + _FOOTER_SIZE > size:
                return
            yield Event.FromString(file.read(length + _FOOTER_SIZE)[:length])
