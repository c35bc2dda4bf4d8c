"""What a CUDA graph does, on the CPU: a replay repeats the same kernels on the same memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError("called a synchronizing operation")
        for tensor in _tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = function(*args, **kwargs or {})
        if function.namespace == "aten":
            self.calls.append((function, args, kwargs or {}, result))
        return result


class Recorder:
    """Stands in for `CudaRecorder`, and counts the captures and replays of all its instances."""

    captures = replays = 0

    def __init__(self, device):
        pass

    def warm_up(self, function):
        return function()

    def capture(self, function):
        recording = _Recording()
        try:
            with torch.random.fork_rng(), recording:
                outputs = function()
        finally:  # a capture runs nothing
            for storage, content in recording.before.values():
                storage.copy_(content)
        Recorder.captures += 1

        @torch.no_grad()
        def replay():
            Recorder.replays += 1
            for function, args, kwargs, result in recording.calls:
                fresh = function(*args, **kwargs)
                for old, new in zip(_tensors(result), _tensors(fresh), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

        return replay, outputs


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
