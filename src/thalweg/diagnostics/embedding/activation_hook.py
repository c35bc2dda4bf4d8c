"""Capturing one layer's activations with a forward hook."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from thalweg.core import models, torch_compat
from thalweg.core.checks import unknown


class NoEmbeddingError(ValueError):
    """This model or these samples give no picture. The message says why."""


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by name. One that is registered twice goes by both."""
    named = model.named_modules(remove_duplicate=False)
    return {models.plain_name(name): module for name, module in named}


class ActivationHook:
    """Captures a layer's output, or with `layer=None` the input of the last with parameters."""

    def __init__(self, model: nn.Module, layer: str | nn.Module | None) -> None:
        self._is_output = layer is not None
        self._layers = layers_of(model)
        self._name = None if layer is None else self._name_of(layer)

    @property
    def source(self) -> str:
        """What is captured, such as "input of layer head"."""
        place = f"layer {self._name}" if self._name else "the model"
        return f"{'output' if self._is_output else 'input'} of {place}"

    def capture(self, run: Callable[[], object], keep: Callable[[Any], Any]) -> Any:
        """Call `run`, and return `keep` of the activation in the layer's last call."""
        if self._name is None:
            self._name = self._last_called(run)
        layer = self._layers[self._name]
        kept: list[Any] = []
        _require_hooks(layer)

        def hook(_: nn.Module, args: tuple[Any, ...], keywords: Any, *output: Any) -> None:
            # `keep` runs now, since the next operation may change the activation in place.
            kept[:] = [keep(output[0] if output else [*args, *keywords.values()])]

        register = (
            layer.register_forward_hook if self._is_output else layer.register_forward_pre_hook
        )
        with register(hook, with_kwargs=True), torch_compat.eagerly():
            run()
        if not kept:
            raise NoEmbeddingError(
                f"The layer {self._name!r} was not called for a batch. Name one that the forward "
                "pass calls, or pass the loss= that calls it."
            )
        return kept[0]

    def _last_called(self, run: Callable[[], object]) -> str:
        called: list[nn.Module] = []
        with ExitStack() as hooks, torch_compat.eagerly():
            for name, layer in self._layers.items():
                own = torch_compat.own_parameters(layer)
                has_weights = own or parametrize.is_parametrized(layer)
                if has_weights and "parametrizations" not in name.split("."):
                    _require_hooks(layer)
                    hook = layer.register_forward_pre_hook(lambda module, _: called.append(module))
                    hooks.enter_context(hook)
            run()
        if not called:
            raise NoEmbeddingError(
                "No layer with parameters was called, so there is no last one. Name a layer, or "
                'pass layer="" for the output of the model.'
            )
        return self._name_of(called[-1])

    def _name_of(self, layer: object) -> str:
        if isinstance(layer, str):
            if layer not in self._layers:
                raise unknown("layer", layer, self._layers)
            return layer
        inner = models.unwrap(layer) if isinstance(layer, nn.Module) else None
        for name, module in self._layers.items():
            if module is inner:
                return name
        raise TypeError(f"layer must be a module of the model or its name, got {layer!r}.")


def _require_hooks(layer: nn.Module) -> None:
    if isinstance(layer, torch.jit.ScriptModule):
        raise NoEmbeddingError(
            "A scripted layer takes no hooks. Pass the plain model, or compute the "
            "features yourself and give them to tw.embedding.tsne."
        )
