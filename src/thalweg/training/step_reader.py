"""Reading each step's batches from a run's position."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from thalweg.core.notices import logger, warn
from thalweg.data.batch_source import BatchSource, Watch
from thalweg.data.observation import UNKNOWN, joined
from thalweg.training.position import Position


class BatchGroup(NamedTuple):
    """A step's batches, each one's indices, their digest, and the source's state after them."""

    batches: list[Any]
    indices: list[Any]
    digest: int
    state: Any


class Anchor(NamedTuple):
    """A place in the epoch, the source's state there, and the digest of the step that follows."""

    batch: int
    state: Any
    digest: int


def groups_of(
    source: BatchSource, epoch: int, start: int, size: int, watch: Watch = iter
) -> Generator[BatchGroup]:
    """Yield the batches of an epoch from `start` on, `size` at a time."""
    with closing(source.read(epoch, start, watch=watch)) as batches:
        noted = ((batch, source.indices, source.observed.digest) for batch in batches)
        while rows := list(islice(noted, size)):
            own, indices, digests = map(list, zip(*rows, strict=True))
            yield BatchGroup(own, indices, joined(digests), source.state_dict())


class Anchors:
    """Earlier places to read on from, for a dataset whose state may not say all.

    A shuffled stream's state, say, may leave out the samples in its buffer.
    """

    def __init__(self) -> None:
        self.places: dict[str, Anchor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: list(anchor) for name, anchor in self.places.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.places = {name: Anchor(*anchor) for name, anchor in state.items()}


class StepReader:
    """Groups batches into steps. Its state is the source's, as of the last finished step.

    The source itself is further on when steps are queued, or when a signal interrupts a group.

    Attributes:
        next_digest: The recorded digest of the next step's batches, if the run has made that step.
    """

    def __init__(self, source: BatchSource, position: Position, accumulate: int) -> None:
        self._source, self._position, self._accumulate = source, position, accumulate
        self._unfinished: deque[tuple[list[Any], int, Any]] = deque()
        self._state = source.state_dict()
        self.anchors, self.next_digest = Anchors(), UNKNOWN

    def rest_of_epoch(self, watch: Watch) -> Generator[list[Any]]:
        """Yield the batches of each step from the position on."""
        with closing(self._groups(watch)) as groups:
            for batches, indices, digest, state in groups:
                self._unfinished.append((indices, digest, state))
                yield batches

    def finish_step(self) -> tuple[list[Any], int]:
        """Move the position past the oldest unfinished step. Return its indices and digest."""
        at, before = self._position, self._state
        indices, digest, self._state = self._unfinished.popleft()
        if self._state is not None:
            self.anchors.places["previous"] = Anchor(at.batch, before, digest)
            if at.batch == 0:
                self.anchors.places["epoch"] = Anchor(0, before, digest)
        at.batch += len(indices)
        return indices, digest

    def state_dict(self) -> dict[str, Any] | None:
        return self._state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._source.close()
        self._source.load_state_dict(state)
        self._state = self._source.state_dict()
        self._unfinished.clear()

    def _groups(self, watch: Watch) -> Generator[BatchGroup]:
        """Read from the latest anchor whose next step comes out as it was recorded."""
        at, state = self._position, self._state
        known = self._checkable_anchors() if at.batch and state else []
        for anchor in known:
            with closing(self._read_from(anchor, watch)) as groups:
                first = None
                with suppress(ValueError):  # an epoch without batches, on all ranks alike
                    first = next(groups, None)
                if first and first.digest == anchor.digest:
                    yield from self._past_position(anchor, chain([first], groups))
                    return
        if known:
            warn(
                "The dataset does not give the batches that it gave before, neither from its "
                "state_dict nor from the start of the epoch. The run goes on from that state, and "
                "may end with other bits."
            )
            self._source.close()
            self._source.load_state_dict(state)
        yield from groups_of(self._source, at.epoch, at.batch, self._accumulate, watch)

    def _checkable_anchors(self) -> list[Anchor]:
        places, workers = self.anchors.places, self._source.loader.num_workers
        anchors = [Anchor(self._position.batch, self._state, self.next_digest)]
        anchors += (places[name] for name in ("previous", "epoch") if name in places)
        if "epoch" in places and places["epoch"].state is not None:
            anchors.append(places["epoch"]._replace(state=None))
        # Until every worker has given a batch, the next comes from one that has no state to lose.
        return [a for a in anchors if a.digest != UNKNOWN and not 0 < a.batch < workers]

    def _read_from(self, anchor: Anchor, watch: Watch) -> Generator[BatchGroup]:
        def trying(batches: Iterable[Any]) -> Iterable[Any]:
            return watch(_empty_if_it_fails_at_once(iter(batches)))

        self._source.close()
        self._source.load_state_dict(anchor.state)
        return groups_of(self._source, self._position.epoch, anchor.batch, self._accumulate, trying)

    def _past_position(self, anchor: Anchor, groups: Iterator[BatchGroup]) -> Iterator[BatchGroup]:
        behind = self._position.batch - anchor.batch
        if behind > self._accumulate:
            logger.info(
                "The dataset's state_dict does not restore its order, as with a shuffle buffer, so "
                f"{behind} batches are read and passed over."
            )
        while behind > 0 and (group := next(groups, None)):
            behind -= len(group.batches)
        return groups


def _empty_if_it_fails_at_once(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield nothing if the first batch raises, so that the next anchor is tried.

    If none works, the last reading is not guarded, and raises the error again.
    """
    try:
        first = next(batches)
    except Exception:
        return
    yield first
    yield from batches
