"""The few calls that need CUDA to record a function's kernels and replay them."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaRecorder:
    """Warms a function up and captures it, both on a side stream, as torch requires."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm_up(self, function: Callable[[], T]) -> T:
        """Run `function`, so that it makes the allocations that a capture must not."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            current.wait_stream(self._stream)

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record `function`'s kernels without running them. Return the replay and its outputs."""
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # thread_local, since a DataLoader's pinning thread keeps calling CUDA.
        recording = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # If CUDA rejects the capture, `recording` raises before it leaves its stream.
        current = torch.cuda.stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), current, recording:
            # A wait must fail in torch. One that reached CUDA would spoil the random generator.
            _set_sync_debug_mode("error")
            try:
                outputs = function()
            finally:
                _set_sync_debug_mode(mode)
        return graph.replay, outputs


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)
