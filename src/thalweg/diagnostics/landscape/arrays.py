"""Models of other frameworks: a dict of arrays, and a plain function from it to a loss."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.core.batches import map_leaves


class Holder(nn.Module):
    """Wraps the arrays as a module's parameters. Its name enters cache keys, so it must stay."""

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)  # an array may be called "training"

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        super().__init__()
        for name, tensor in as_tensors(arrays).items():
            # Registered directly, since the names may have dots or be those of attributes.
            self._parameters[name] = nn.Parameter(tensor.clone(), tensor.is_floating_point())
        self._like = arrays

    def arrays(self) -> Any:
        """Return copies of the present weights, in the nesting and the types that were given."""
        tensors = iter(self._parameters.values())

        def rebuilt(like: Any) -> Any:
            if isinstance(like, Mapping):
                return {key: rebuilt(value) for key, value in like.items()}
            if isinstance(like, list | tuple):
                return [rebuilt(value) for value in like]
            tensor = next(tensors)
            assert tensor is not None
            if isinstance(like, Tensor):
                return tensor.detach().clone()
            library = like.__array_namespace__() if hasattr(like, "__array_namespace__") else np
            return library.asarray(tensor.numpy(force=True).astype(getattr(like, "dtype", float)))

        return rebuilt(self._like)


def adapt(
    arrays: Mapping[Any, Any], loss: Any, data: Any
) -> tuple[Holder, Callable[..., Any], Any]:
    """Return a model, a loss and data in torch's terms."""
    if not callable(loss):
        raise TypeError(
            "With a dict of arrays, loss must be a function loss(arrays), or loss(arrays, batch) "
            f"if there is data, got {loss!r}."
        )
    has_data = data is not None

    def adapted(holder: Holder, batch: Any) -> Any:
        result = loss(holder.arrays(), batch) if has_data else loss(holder.arrays())
        return map_leaves(_plain, result)

    if isinstance(data, list):
        data = map_leaves(_plain, data)
    return Holder(arrays), adapted, data if has_data else [torch.zeros(1)]


def as_tensors(arrays: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return nested arrays as tensors, under their keys joined by dots."""
    tensors = {}
    for name, array in _named(arrays, ""):
        if name in tensors:
            raise ValueError(f"Two arrays would both be called {name!r}. Rename one of them.")
        if not isinstance(array, Tensor):
            numbers = np.asarray(array)
            numbers = numbers.astype(np.float32) if numbers.dtype.name == "bfloat16" else numbers
            if numbers.dtype.kind not in "fiub":
                raise TypeError(f"{name!r} must be an array of real numbers, got {array!r}.")
            array = torch.from_numpy(numbers if numbers.flags.writeable else numbers.copy())
        tensors[name] = array.detach()
    return tensors


def _named(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _plain(leaf: Any) -> Any:
    foreign = hasattr(leaf, "__array__") and not isinstance(leaf, Tensor | np.ndarray)
    return np.asarray(leaf) if foreign else leaf
