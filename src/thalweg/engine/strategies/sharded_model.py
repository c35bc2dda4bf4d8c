"""A model divided among the ranks by FSDP2, for one that outgrows a device."""

import copy
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg.core import models, torch_compat
from thalweg.core.batches import map_leaves
from thalweg.core.fingerprint import generators_in
from thalweg.core.lazy_tensors import LazyTensor, is_placeholder, make_placeholder
from thalweg.core.metrics import metrics_in
from thalweg.core.scores import Score
from thalweg.core.torch_compat import may_be_view
from thalweg.engine.deferred.building import initial_value
from thalweg.engine.strategies.distributed import LossModule, score_through
from thalweg.parallel.context import DistContext


class ShardedModel:
    """Three views of one model, so that nothing but the strategy has to know of FSDP.

    Attributes:
        whole: The user's own, which stays where it is, and is current only after `collect`.
            If a factory has built it, its large parameters are placeholders, until `filled`.
        computing: A copy under FSDP, which gathers a block's weights while it runs.
        local: A copy whose parameters are plain tensors: this rank's rows of `computing`'s.
    """

    def __init__(self, whole: nn.Module, ranks: DistContext, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # these take a second to import
        from torch.distributed.fsdp import fully_shard

        _check(whole)
        self.whole, self._ranks = whole, ranks
        ranks.copy_from_rank_zero(whole.buffers())
        self.computing = _copy(whole, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta"))
        self._root = LossModule(self.computing)
        mesh = init_device_mesh(device.type, (ranks.size,))
        self._units: list[Any] = [*_blocks(self.computing), self._root]
        self._places: dict[Tensor, int] = {}  # of each gathered parameter, among the model's
        order = {parameter: place for place, parameter in enumerate(self.computing.parameters())}
        places = [[order[parameter] for parameter in unit.parameters()] for unit in self._units]
        for number, unit in enumerate(self._units):
            unit.register_forward_hook(_without_views)
            fully_shard(unit, mesh=mesh)
            unit.register_forward_pre_hook(partial(self._check_order, number), prepend=True)
            unit.register_forward_pre_hook(partial(self._note_gathered, places[number]))
        if not hasattr(self._root, "set_reduce_scatter_unused_params"):
            raise ValueError(
                f"shard=True needs a newer torch than {torch.__version__}, whose FSDP mixes up "
                "gradients when ranks use different parameters. Thalweg is tested with 2.13."
            )
        self._units[-1].set_reduce_scatter_unused_params(True)
        _allocate(self._root, device)

        sharded: dict[Tensor, Any] = dict(
            zip(whole.parameters(), self.computing.parameters(), strict=True)
        )
        self.local = _copy(whole, lambda p: sharded[p].detach().to_local(), buffers=self.computing)
        self._pairs: list[tuple[Any, Any]] = list(
            zip(self.local.parameters(), sharded.values(), strict=True)
        )
        self._fill()

    def score(self, compute: Callable[[], Score]) -> Score:
        """Run a forward pass of `computing`."""
        score = score_through(self._root, compute)
        self._check_order(None)
        return score

    def places_of(self, gathered: Iterable[Tensor]) -> set[int]:
        """Tell which of the model's parameters a pass has used, by their place in its order."""
        return {self._places[parameter] for parameter in gathered if parameter in self._places}

    def external_among(self, used: set[Tensor]) -> set[Tensor]:
        """Return the parameters that are not the model's, and refuse those of `whole`."""
        if used & set(self.whole.parameters()):
            raise ValueError(
                "With shard=True a copy of the model is trained, but the loss reaches the "
                "original, through a global or a closure. Use only the model that the loss is "
                "given, and methods rather than lambdas within it."
            )
        return used - self._places.keys()

    def release(self) -> None:
        """Free the weights that a pass has gathered, which the next update would make stale."""
        for unit in self._units:
            unit.reshard()
        for local, sharded in self._pairs:  # FSDP may move its rows at its first pass
            local.data = sharded.detach().to_local()

    def abandon(self) -> None:
        """Forget a pass that an error has cut short."""
        self._units[-1].reset_iter_state()
        self.computing.zero_grad()
        self.release()

    def take_gradients(self, used: set[int]) -> None:
        """Add the rows that a backward pass has averaged to the local parameters' gradients.

        Args:
            used: The places of the parameters that any rank has used. The others have zeros.
        """
        for place, (local, sharded) in enumerate(self._pairs):
            if sharded.grad is not None and place in used:
                rows = sharded.grad.to_local()
                local.grad = rows if local.grad is None else local.grad.add_(rows)
            sharded.grad = None

    def collect(self, *, gradients: bool = False) -> None:
        """Bring `whole` up to date, but for its placeholders. Every rank must call this."""
        for whole, local in self._held():
            whole.data.copy_(self._joined(local, whole.shape))
            has_grad = gradients and local.grad is not None
            whole.grad = self._joined(local.grad, whole.shape).to(whole) if has_grad else None
        models.load_buffers(self.whole, models.buffers_of(self.local))

    def distribute(self) -> None:
        """Take over the weights that have been loaded into `whole`."""
        for whole, local in self._held():
            local.data.copy_(self.own_rows(whole.detach()))
        models.load_buffers(self.local, models.buffers_of(self.whole))

    def join_on_rank_zero(self, name: str, rows: Tensor) -> Tensor:
        """Give rank 0 a whole tensor on the CPU, from each rank's rows of the named parameter."""
        if not self._ranks.is_rank_zero:
            if rows.numel():
                dist.send(rows.detach().contiguous(), 0)
            return rows
        whole, parts = self._around(rows, self.whole.get_parameter(name).shape)
        for rank, part in enumerate(parts[1:], 1):
            dist.recv(part, rank)
        return whole.cpu()

    def lazy(self, read: Callable[[str], Tensor]) -> nn.Module:
        """Return a copy of the model whose parameters are `read` by name at each use."""
        names: dict[Tensor, str] = {p: name for name, p in self.whole.named_parameters()}
        return _copy(
            self.whole, lambda p: LazyTensor.like(p, partial(read, names[p])), self.computing
        )

    @contextmanager
    def filled(self, read: Callable[[str], Tensor]) -> Iterator[None]:
        """Give the placeholders of `whole` what is `read` by their names, for a block."""
        named = [(n, p) for n, p in self.whole.named_parameters() if is_placeholder(p)]
        try:
            for name, parameter in named:
                parameter.data = read(name)
            yield
        finally:
            for _, parameter in named:
                parameter.grad = None
                make_placeholder(parameter)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Let a block read and change `whole`: its weights, modes and plain attributes."""

        def joined(name: str) -> Tensor:
            shape = self.whole.get_parameter(name).shape
            return self._joined(self.local.get_parameter(name), shape).cpu()

        self.collect()
        with self.filled(joined):
            _copy_settings(self.computing, self.whole)
            trainable = [parameter.requires_grad for parameter in self.whole.parameters()]
            yield
            if trainable != [parameter.requires_grad for parameter in self.whole.parameters()]:
                raise ValueError(
                    "With shard=True a callback cannot freeze or unfreeze parameters. To start "
                    "some late, leave them trainable and put them in a Group(..., start=steps)."
                )
            self.distribute()
            _copy_settings(self.whole, self.computing)

    def own_rows(self, rows: Any) -> Any:
        """Return this rank's rows of a whole tensor."""
        each = -(-len(rows) // self._ranks.size)  # as `torch.chunk` divides them
        return rows[self._ranks.rank * each : (self._ranks.rank + 1) * each]

    def _fill(self) -> None:
        """Give every rank its rows of rank 0's initial weights, a tensor at a time."""
        from torch.distributed.tensor import distribute_tensor

        for whole, (local, sharded) in zip(self.whole.parameters(), self._pairs, strict=True):
            is_source = self._ranks.is_rank_zero
            values = initial_value(whole) if is_source else local.new_empty(whole.shape)
            parts = distribute_tensor(values.contiguous(), sharded.device_mesh, sharded.placements)
            local.data.copy_(parts.to_local())
        self.collect()

    def _held(self) -> list[tuple[Any, Any]]:
        """Return each parameter of `whole` that is no placeholder, with that of `local`."""
        pairs = zip(self.whole.parameters(), self.local.parameters(), strict=True)
        return [(whole, local) for whole, local in pairs if not is_placeholder(whole)]

    def _joined(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """Give every rank a whole tensor, from each one's rows."""
        whole, parts = self._around(rows, shape)
        for rank, part in enumerate(parts):
            dist.broadcast(part, rank)
        return whole

    def _around(self, rows: Tensor, shape: torch.Size) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return a whole tensor that has only this rank's rows yet, and each rank's part of it."""
        whole = rows.new_empty(shape)
        self.own_rows(whole).copy_(rows.detach())
        return whole, whole.chunk(self._ranks.size) if whole.numel() else ()

    def _check_order(self, unit: int | None, *call: Any) -> None:
        """Raise if the ranks call different blocks, whose rows FSDP would silently mix."""
        own = array("q", [-1 if unit is None else unit])
        if any(theirs != own for theirs in self._ranks.gather_numbers(own)):
            raise RuntimeError(
                "With shard=True all ranks must call the same entries of each ModuleList and "
                "Sequential in the same order, but these took different paths. Keep parts that "
                "are chosen by the data in a ModuleDict, and have the loss always call the model."
            )

    def _note_gathered(self, places: list[int], unit: nn.Module, inputs: Any) -> None:
        self._places.update(zip(unit.parameters(), places, strict=True))


def _check(model: nn.Module) -> None:
    problem = None
    if models.is_data_parallel(model) or any(map(models.is_compiled, model.modules())):
        problem = "it is wrapped, compiled or scripted. Pass the plain model"
    elif any(name.endswith(torch_compat.EXTRA_STATE) for name in model.state_dict()):
        problem = "it has extra state. Keep that in buffers"
    elif unstored := sorted(models.every_name_of(model).keys() - models.weights_of(model).keys()):
        problem = (
            f"its state_dict renames or leaves out {unstored[0]!r}. In place of torch's "
            "checkpoint_wrapper, which does that, use Recipe(activation_checkpointing=...)"
        )
    elif any(getattr(module, "sparse", False) is True for module in model.modules()):
        problem = "it has sparse gradients. Pass sparse=False to its embeddings"
    elif scalars := [name for name, p in model.named_parameters() if p.ndim == 0]:
        problem = f"{scalars[0]!r} has no rows to divide. Give it the shape (1,)"
    elif hooked := [name for name, p in model.named_parameters() if models.gradient_hooks(p)]:
        problem = f"{hooked[0]!r} has a hook on its gradient, which FSDP would not call. Remove it"
    if problem:
        raise ValueError(f"shard=True cannot divide this model: {problem}.")


def _copy(
    model: nn.Module, data: Callable[[Tensor], Tensor], buffers: nn.Module | None = None
) -> nn.Module:
    """Copy the layers, but not their weights, generators or metrics."""
    memo: dict[int, Any] = {id(held): held for held in (*generators_in(model), *metrics_in(model))}
    memo |= {id(p): nn.Parameter(data(p), p.requires_grad) for p in model.parameters()}
    if buffers is None:
        return copy.deepcopy(model, memo)
    copied = copy.deepcopy(model, memo | {id(buffer): buffer for buffer in model.buffers()})
    for source, target in zip(buffers.modules(), copied.modules(), strict=True):
        torch_compat.share_buffers(source, target)
    return copied


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Give memory to the parameters on the meta device. `to_empty` alone would lose the buffers."""
    buffers = [(layer, torch_compat.own_buffers(layer)) for layer in model.modules()]
    model.to_empty(device=device)
    for layer, own in buffers:
        torch_compat.set_buffers(layer, own)


def _copy_settings(source: nn.Module, target: nn.Module) -> None:
    for old, new in zip(source.modules(), target.modules(), strict=True):
        plain = {k: v for k, v in vars(old).items() if isinstance(v, int | float | str)}
        vars(new).update({key: value for key, value in plain.items() if not key.startswith("_")})


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield what FSDP gathers one at a time: the outermost entries of lists of layers.

    One that shares a parameter with another part stays with the rest, which is gathered as one.
    """
    uses = _uses(model)

    def within(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            own = _uses(child)
            is_called = type(child).forward is not nn.Module.forward
            if is_list and is_called and own and all(uses[p] == n for p, n in own.items()):
                yield child
            else:
                yield from within(child)

    return within(model)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(p for _, p in module.named_parameters(remove_duplicate=False))


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy views, since FSDP's hook on one is lost if the next layer works in place."""
    return map_leaves(lambda x: x.clone() if torch.is_tensor(x) and may_be_view(x) else x, output)
