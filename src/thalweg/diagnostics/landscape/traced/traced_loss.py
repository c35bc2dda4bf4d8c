"""The fast path: trace the loss once, optimise the trace, and verify it against eager mode."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import batches, models
from thalweg.core.fingerprint import UnfingerprintableError, fingerprint
from thalweg.core.norms import widest_float
from thalweg.diagnostics.landscape.eager_loss import EagerLoss
from thalweg.diagnostics.landscape.point_results import Floats, PointResult, weighted_means
from thalweg.diagnostics.landscape.subset import Subset
from thalweg.diagnostics.landscape.traced import encoders, per_sample, reuse, rewrites
from thalweg.diagnostics.landscape.traced.loss_head import LossHead
from thalweg.diagnostics.landscape.traced.program import (
    Node,
    Program,
    TraceError,
    flat,
    in_order,
    mapped,
)
from thalweg.diagnostics.landscape.traced.tracer import Tracer
from thalweg.diagnostics.landscape.weight_plane import WeightPlane

MOST_AT_ONCE = 32
_AT_ONCE_ON_CPU = 8
_CACHE = 2**19  # bytes that stay in the processor's cache
_CHECK_POINT = np.array([0.618, 0.414])  # on no axis, and at no corner
# With less, a subset of the samples would not repay its own recording and splines.
_SUBSET_SAMPLES, _SUBSET_PRODUCTS = 512, 4e8
_AVERAGE_ERROR = 1e-3  # by which the mean of the sample losses may differ from the loss


class TracedLoss:
    """Computes the results of an `EagerLoss` without running the user's Python.

    Args:
        at_once: The points to compute together. None for what fits.
        subset: Compute the weighted mean of these samples only. There is nothing to verify that
            against here, so the caller compares it with the `sample_losses` of a whole pass.

    Attributes:
        applied: The names of the optimisations in use.

    Raises:
        TraceError: From any method, if the result might differ from the eager one.
    """

    def __init__(self, eager: EagerLoss, at_once: int | None, subset: Subset | None = None) -> None:
        if eager.switches_modes:
            raise TraceError("the model merges or caches weights in eval mode")
        if any(map(models.is_compiled, eager.model.modules())):
            raise TraceError("the model is compiled")
        if any(tensor.layout is not torch.strided for tensor in eager.own.values()):
            raise TraceError("the model has a sparse tensor")
        if torch.is_inference_mode_enabled():
            raise TraceError("inference mode hides changes in place")
        if subset is not None:
            eager = eager.on(per_sample.select(eager.batches, subset.indices))
        self._eager, self._wanted_at_once, self._subset = eager, at_once, subset
        self._counts = per_sample.sample_counts(eager.batches)
        recorded, rewriter = self._record(), rewrites.Rewriter(eager.device)
        self._names = [list(batch) for batch in recorded]
        self._scalars = rewriter([value for batch in recorded for value in batch.values()])
        if subset is not None:
            self._weigh(subset)
        self._general = ["recorded calls", *rewriter.applied]
        self._general += ["oneDNN products"] * rewrites.uses_onednn(self._scalars, eager.device)
        self.applied, self.at_once = self._general, 1
        self._off_plane: Program | None = None
        self._widths = [len(self._scalars), 0]  # of the scalars and the outputs, when packed

    def off_plane(self, precision: str) -> PointResult | None:
        """Compute at the model's present weights, where even buffers may differ.

        Returns:
            None if the result is not finite. Another order of operations can overflow where the
            loss itself does not, so only the eager loss can tell.
        """
        own, is_new = self._eager.own, self._off_plane is None
        program = self._off_plane = self._off_plane or _program(self._scalars)
        inputs = [own[name] for name in program.names]
        if is_new:
            self._verify(packed := self._pack(program(*inputs)))
        if not is_new or precision != "fp32":
            with self._eager.autocast(precision):
                packed = self._pack(program(*inputs))
        return self._unpack(packed.cpu().numpy())

    def specialize(self, plane: WeightPlane, reach: Floats, *, to_predict: bool) -> None:
        """Prepare for points of `plane`, out to about the coordinates `reach`.

        Args:
            to_predict: Also give the outputs and the sample losses, where they are worth it.
        """
        self._plane, self._corners = plane, np.vstack([0 * reach, np.diag(reach)])
        scalars, savings = reuse.hoist(self._scalars, plane, self._corners)
        self.applied = self._general + savings
        head = LossHead(scalars, self._names, self._eager) if to_predict else None
        self.head = head if head and head.cheap_points else None
        outputs = self.head.nodes if self.head else []
        self._widths[1] = sum(node.shape.numel() for node in outputs if node.shape is not None)
        results = [*scalars, *outputs, *(self._sample_losses(scalars) if to_predict else ())]
        self._single = _program(results)
        self.at_once = self._wanted_at_once or _fitting_at_once(results, self._eager)
        point = reach * _CHECK_POINT[: len(reach)]
        plane.write(point, self._eager.own)
        if self.at_once > 1:
            self._vmapped = Program(
                rewrites.in_place(rewrites.for_vmap(results), [reuse.mix], sums=False)
            )
            try:
                self._verify(self._batched(np.stack([-point, point]))[1])
                self.applied = [*self.applied, "several points at once"]
                return
            except RuntimeError:  # some call has no batched form
                self.at_once = 1
        self._verify(next(self._packed_at(point[None])))

    def at(self, points: Floats) -> list[PointResult | None]:
        """Compute at these points, waiting for the device once. None is as in `off_plane`."""
        return [*map(self._unpack, torch.stack([*self._packed_at(points)]).cpu().numpy())]

    def _packed_at(self, points: Floats) -> Iterator[Tensor]:
        if self.at_once > 1:
            for start in range(0, len(points), self.at_once):
                group = points[start : start + self.at_once]
                # The CPU's last bits depend on the group's size.
                size = self.at_once if self._eager.device.type == "cpu" else len(group)
                yield from self._batched(np.resize(group, (size, group.shape[1])))[: len(group)]
            return
        names = [name for name in self._single.names if name != reuse.MIXTURE]
        for point, share in zip(points, self._shares(points), strict=True):
            inputs = dict(zip(names, self._plane.write(point, names), strict=True))
            inputs[reuse.MIXTURE] = share
            yield self._pack(self._single(*map(inputs.__getitem__, self._single.names)))

    def _pack(self, results: list[Tensor]) -> Tensor:
        scalars, others = self._eager.pack(results[: self._widths[0]]), results[self._widths[0] :]
        return torch.cat([scalars, *(x.reshape(-1) for x in others)]) if others else scalars

    def _unpack(self, packed: Floats) -> PointResult | None:
        if not np.isfinite(packed).all():
            return None
        scalars, outputs, terms = np.split(packed, np.cumsum(self._widths))
        values, sample_losses = weighted_means(self._names, scalars.tolist()), None
        if terms.size and self._counts:
            weights = scalars[[name == "weight" for name in flat(self._names)]]
            terms = terms * np.repeat(weights / self._counts, self._counts)
            if weights.sum() > 0:
                terms *= len(terms) / weights.sum()
                if abs(terms.mean() - values["loss"]) <= _AVERAGE_ERROR * np.abs(terms).mean():
                    sample_losses = terms.astype(np.float32)
        kept = outputs.astype(np.float32) if outputs.size else None
        return PointResult(values, kept, sample_losses)

    def _sample_losses(self, scalars: list[Any]) -> list[Node]:
        """Return each batch's loss by sample, if a subset of the samples could save time."""
        if self._subset or not self._counts or sum(self._counts) < _SUBSET_SAMPLES:
            return []
        if sum(map(reuse.products, in_order(scalars))) < _SUBSET_PRODUCTS:
            return []
        losses = [x for x, name in zip(scalars, flat(self._names), strict=True) if name == "loss"]
        terms = [*filter(None, map(per_sample.by_sample, losses, self._counts))]
        return terms if len(terms) == len(losses) else []

    def _weigh(self, subset: Subset) -> None:
        """Weigh each sample, and drop the metrics that are no mean over the samples."""
        assert self._counts is not None
        weights = torch.tensor(subset.weights, device=self._eager.device).split(self._counts)
        scalars, self._scalars = iter(self._scalars), []
        for names, own in zip(self._names, weights, strict=True):
            for name, scalar in zip([*names], scalars, strict=False):
                mean = scalar if name == "weight" else per_sample.weighted_mean(scalar, own)
                if mean is None:
                    names.remove(name)
                else:
                    self._scalars.append(mean)

    def _batched(self, points: Floats) -> Tensor:
        shares, coordinates = self._shares(points), self._on_device(points)
        own, names = self._eager.own, self._vmapped.names
        stacks = [
            shares if n == reuse.MIXTURE else self._plane.stack(coordinates, n) for n in names
        ]
        inputs = [own[n] if s is None else s for n, s in zip(names, stacks, strict=True)]
        axes = (0, *(None if stack is None else 0 for stack in stacks))

        def one(_: Tensor, *tensors: Tensor) -> Tensor:
            return self._pack(self._vmapped(*tensors))

        return mapped(one, axes, shares, *inputs)

    def _shares(self, points: Floats) -> Tensor:
        return self._on_device(reuse.mixture(points, self._corners))

    def _on_device(self, array: Floats) -> Tensor:
        device = self._eager.device
        dtype = widest_float(device)
        return torch.from_numpy(array).to(device, dtype, non_blocking=device.type == "cuda")

    def _record(self) -> list[dict[str, Any]]:
        """Return what computes each batch's scalars."""
        eager = self._eager
        eager.scalars(1)  # a first call may fill caches, which is no side effect
        before = self._python_state()
        allowance = sum(t.nbytes for batch in eager.batches for t in batches.tensors(batch))
        tracer = Tracer(eager.own, eager.device, allowance)
        one_by_one = self._wanted_at_once == 1 or (
            not self._wanted_at_once and eager.device.type != "cuda"
        )
        with encoders.as_single_calls(eager.model, layers_too=one_by_one):
            scalars = eager.scalars(mode=tracer)
        sources = tracer.sources_of(scalars)
        if self._python_state() != before:
            raise TraceError("calling it changes a Python object")
        self._recorded = eager.means(scalars)
        return sources

    def _python_state(self) -> str:
        """Digest all that the model and the loss can reach, such as a counter or a log."""
        eager = self._eager
        known = {id(tensor): "weight" for tensor in eager.own.values()}
        try:
            return fingerprint((eager.model, eager.objective.loss), "loss", known=known).digest
        except UnfingerprintableError as error:
            raise TraceError("it uses an object that hides its state") from error

    def _verify(self, found: Tensor) -> None:
        """Compare with the eager loss, which exposes code that the tracer cannot see."""
        if self._subset is not None:
            return
        plain, found = self._eager.scalars(), found[: self._widths[0]]
        if [list(batch) for batch in plain] == self._names and found.isfinite().all():
            means, truth = weighted_means(self._names, found.tolist()), self._eager.means(plain)
            scales = {n: max(abs(truth[n]), abs(self._recorded.get(n, 0))) for n in truth}
            if means.keys() == truth.keys() and all(
                abs(means[n] - truth[n]) <= self._rounding() * scales[n] < np.inf for n in truth
            ):
                return
        raise TraceError("a recording of it gives other numbers")

    def _rounding(self) -> float:
        own = self._eager.own.values()
        eps = max((torch.finfo(t.dtype).eps for t in own if models.is_continuous(t)), default=0)
        if self._eager.device.type == "cuda" and eps > 1e-10:
            return max(5e-3, eps)  # convolutions run in TensorFloat-32 by default
        return min(200 * eps, 1e-2)


def _program(results: Sequence[Any]) -> Program:
    return Program(rewrites.with_onednn(rewrites.in_place(results, [reuse.mix])))


def _fitting_at_once(outputs: Sequence[Any], eager: EagerLoss) -> int:
    """Count the points that fit in half of a GPU's free memory, or in the CPU's caches."""
    nodes = in_order(outputs)
    sizes = [(n.op, n.shape.numel() * n.dtype.itemsize) for n in nodes if n.shape and n.dtype]
    weights = sum(size for op, size in sizes if op is None)
    largest = max((size for op, size in sizes if op), default=0)
    if eager.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(eager.device)
        return max(1, min(MOST_AT_ONCE, free // max(2 * (3 * weights + 8 * largest), 1)))
    if rewrites.uses_onednn(outputs, eager.device):
        return 1  # that kernel has no batched form
    # Tiny layers would not repay vmap's own cost, and its grouped convolutions are slow.
    dense = not any(node.op in rewrites.CONVOLUTIONS for node in nodes)
    fits = _CACHE // 16 <= largest <= _CACHE and weights <= 2 * _CACHE
    return _AT_ONCE_ON_CPU if dense and fits else 1
