"""Random streams that are addressed by key, so that no history is needed to reproduce one."""

import hashlib
import os
import random
import secrets
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from thalweg.core.checks import check_bool, check_int

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

MAX_SEED = 2**32 - 1
_SEED, _WORKERS = "THALWEG_SEED", "THALWEG_SEED_WORKERS"


def seed_everything(seed: int | str | None = None, *, workers: bool = False) -> int:
    """Seed Python, NumPy and torch on every device, for the code around `fit`, and return the seed.

    Training itself follows `Recipe(seed=...)`. The seed is exported as `THALWEG_SEED`, from which
    the ranks that Thalweg starts are seeded alike.

    Args:
        seed: From 0 to 2**32 - 1. None means `THALWEG_SEED`, or else a random one.
        workers: Exported as `THALWEG_SEED_WORKERS`, for a `worker_init_fn` of your own to read.
            The loaders that Thalweg reads always have their workers seeded.

    Example:
        >>> from unittest import mock
        >>> with mock.patch.dict(os.environ):
        ...     seed_everything(7), seed_everything()
        (7, 7)
    """
    name, given = ("seed", seed) if seed is not None else (_SEED, os.environ.get(_SEED))
    try:
        number = secrets.randbits(32) if given is None else int(given)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be a whole number, got {given!r}.") from None
    check_int(name, number, least=0, most=MAX_SEED)
    os.environ.update({_WORKERS: str(int(check_bool("workers", workers))), _SEED: str(number)})
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
    return number


def reset_seed() -> None:
    """Repeat `seed_everything` in a child process. If it was never called, do nothing."""
    if _SEED in os.environ:
        seed_everything(workers=os.environ.get(_WORKERS) == "1")


def has_drawn_unseeded() -> bool:
    """Tell whether torch's global generator has been used, though nobody has seeded it."""
    seed = torch.initial_seed()  # torch's own has 64 random bits
    unused = torch.Generator().manual_seed(seed).get_state()
    return seed > MAX_SEED and not torch.equal(torch.get_rng_state(), unused)


class RNGState:
    """The global generators of Python, NumPy and torch, with any that the user's code holds.

    Args:
        device: An accelerator whose generator belongs to the set.
        held: Further generators. Their present state salts every seed that they are given, so
            the seed that the user chose for them still matters.
        salts: Use these instead, as when `held` are copies of another `RNGState`'s generators.
    """

    def __init__(
        self,
        device: torch.device | None = None,
        held: Iterable[Generator] = (),
        salts: list[int] | None = None,
    ) -> None:
        self._device = device if device is not None and device.type != "cpu" else None
        self._held = list(held)
        self.salts = salts or [_seeds(_plain(_get_state(generator)))[0] for generator in self._held]

    def seed(self, *key: int | str) -> None:
        """Start every stream at the place that `key` names."""
        # Distinct seeds, since NumPy and torch would draw the same bits from the same one.
        for_python, for_numpy, for_torch, for_device = _seeds(key)
        random.seed(for_python)
        np.random.seed(for_numpy & MAX_SEED)
        torch.default_generator.manual_seed(for_torch)
        if self._device is not None:
            state = torch.Generator(self._device).manual_seed(for_device).get_state()
            torch.get_device_module(self._device).set_rng_state(state, self._device)
        for generator, salt in zip(self._held, self.salts, strict=True):
            _reseed(generator, _seeds((salt, *key))[0])

    def seed_globals(self, *key: int | str) -> None:
        """Like `seed`, but let the held generators run on."""
        RNGState(self._device).seed(*key)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of every stream, as tensors and plain values."""
        return {
            "python": random.getstate(),
            "numpy": _plain(np.random.get_state(legacy=False)),
            "torch": torch_state(self._device),
            "held": self.held_states(),
        }

    def held_states(self) -> list[Any]:
        """Return the positions of the held generators alone."""
        return [_get_state(generator) for generator in self._held]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put every stream at a recorded position."""
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        set_torch_state(state["torch"], self._device)
        self.load_held(state["held"])

    def load_held(self, states: list[Any]) -> None:
        """Put back what `held_states` returned."""
        for generator, position in zip(self._held, states, strict=True):
            _set_state(generator, position)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Put the streams back where they were when the block ends."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)

    @contextmanager
    def seeded(self, *key: int | str) -> Iterator[None]:
        """Run a block on the streams of `key`, unnoticed by the code around it."""
        with self.preserved():
            self.seed(*key)
            yield


def generator_for(device: torch.device, *key: int | str) -> torch.Generator:
    """Return a new generator at the place that `key` names."""
    return torch.Generator(device).manual_seed(_seeds(key)[0])


def torch_state(device: torch.device | None) -> dict[str, torch.Tensor]:
    """Return the position of torch's generators, by device type. Takes about a microsecond."""
    state = {"cpu": torch.get_rng_state()}
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_torch_state(state: dict[str, torch.Tensor], device: torch.device | None) -> None:
    """Put back what `torch_state` returned, as far as this device can use it."""
    torch.set_rng_state(state["cpu"].cpu())
    if device is not None and device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


def is_global(generator: object) -> bool:
    """Tell whether this is the generator behind `random.*`, `np.random.*` or `torch.rand*`."""
    shared = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return any(generator is other for other in shared)


def _seeds(key: object) -> tuple[int, ...]:
    return struct.unpack("<4Q", hashlib.blake2b(repr(key).encode(), digest_size=32).digest())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | torch.Tensor) else state


def _get_state(generator: Generator) -> Any:
    match generator:
        case torch.Generator():
            return generator.get_state()
        case np.random.Generator():
            return generator.bit_generator.state
        case np.random.RandomState():
            return generator.get_state(legacy=False)
        case random.Random():
            return generator.getstate()


def _set_state(generator: Generator, state: Any) -> None:
    match generator:
        case torch.Generator() | np.random.RandomState():
            generator.set_state(state)
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)


def _reseed(generator: Generator, seed: int) -> None:
    match generator:
        case torch.Generator():
            generator.manual_seed(seed)
        case np.random.Generator():
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        case np.random.RandomState() | random.Random():
            generator.seed(seed & MAX_SEED)
