"""The fast path: trace the loss once, optimise the trace, and verify it against eager mode."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.core import batches, models
from thalweg.core.fingerprint import UnfingerprintableError, fingerprint
from thalweg.diagnostics.landscape.eager_loss import EagerLoss
from thalweg.diagnostics.landscape.point_results import Floats, weighted_means
from thalweg.diagnostics.landscape.traced import reuse, rewrites
from thalweg.diagnostics.landscape.traced.loss_head import LossHead
from thalweg.diagnostics.landscape.traced.program import Program, TraceError, in_order, mapped
from thalweg.diagnostics.landscape.traced.tracer import Tracer
from thalweg.diagnostics.landscape.weight_plane import WeightPlane

MOST_AT_ONCE = 32
_ON_CPU, _CACHE = 8, 2**19
_CHECK_POINT = np.array([0.618, 0.414])  # on no axis, and at no corner


class TracedLoss:
    """Computes the packed scalars of an `EagerLoss` without running the user's Python.

    Attributes:
        names: The names of each batch's scalars.
        width: Their number, over all batches.
        applied: The names of the optimisations in use.

    Raises:
        TraceError: From any method, if the result might differ from the eager one.
    """

    def __init__(self, eager: EagerLoss) -> None:
        self._eager = eager
        if eager.switches_modes:
            raise TraceError("the model merges or caches weights in eval mode")
        if any(map(models.is_compiled, eager.model.modules())):
            raise TraceError("the model is compiled")
        if any(tensor.layout is not torch.strided for tensor in eager.own.values()):
            raise TraceError("the model has a sparse tensor")
        if torch.is_inference_mode_enabled():
            raise TraceError("inference mode hides changes in place")
        outputs, self.names = self._record()
        self.width = len(outputs)
        rewriter = rewrites.Rewriter(eager.device)
        self._outputs = rewriter(outputs)
        self._general = ["recorded calls", *rewriter.applied]
        self.applied = self._general
        self._off_plane = Program(rewrites.in_place(self._outputs))
        self._verified_off_plane = False
        self.at_once = 1

    def current(self) -> Tensor:
        """Compute at the model's present weights."""
        own = self._eager.own
        return self._eager.pack(self._off_plane(*(own[name] for name in self._off_plane.names)))

    def verify_off_plane(self) -> bool:
        """Check `current` once, at weights off the plane, where even buffers may differ."""
        if not self._verified_off_plane:
            self._verify(self.current())
            self._verified_off_plane = True
        return True

    def specialize(
        self, plane: WeightPlane, reach: Floats, at_once: int | None, *, with_outputs: bool
    ) -> None:
        """Prepare for points of `plane`, out to about the coordinates `reach`."""
        self._plane, self._corners = plane, np.vstack([0 * reach, np.diag(reach)])
        outputs, savings = reuse.hoist(self._outputs, plane, self._corners)
        self.applied = self._general + savings
        self.head = LossHead(outputs, self.names, self._eager.pack) if with_outputs else None
        if self.head and self.head.cheap_points:
            outputs += self.head.nodes
        self._single = Program(rewrites.in_place(outputs, [reuse.mix]))
        self.at_once = at_once or _fitting_at_once(outputs, self._eager)
        point = reach * _CHECK_POINT[: len(reach)]
        plane.write(point, self._eager.own)
        if self.at_once > 1:
            self._vmapped = Program(
                rewrites.in_place(rewrites.for_vmap(outputs), [reuse.mix], sums=False)
            )
            try:
                self._verify(self._batched(np.stack([-point, point]))[1])
                self.applied = [*self.applied, "several points at once"]
                return
            except RuntimeError:  # some call has no batched form
                self.at_once = 1
        self._verify(next(self.at(point[None])))

    def at(self, points: Floats) -> Iterator[Tensor]:
        """Compute at each of these points of the plane, without waiting for the device.

        The scalars are followed by the model's outputs, if those are worth interpolating.
        """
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
        scalars, outputs = self._eager.pack(results[: self.width]), results[self.width :]
        return torch.cat([scalars, *(o.reshape(-1) for o in outputs)]) if outputs else scalars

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
        dtype = torch.float32 if device.type == "mps" else torch.float64
        return torch.from_numpy(array).to(device, dtype, non_blocking=device.type == "cuda")

    def _record(self) -> tuple[list[Any], list[list[str]]]:
        eager = self._eager
        eager.scalars(1)  # a first call may fill caches, which is no side effect
        before = self._python_state()
        allowance = sum(t.nbytes for batch in eager.batches for t in batches.tensors(batch))
        tracer = Tracer(eager.own, eager.device, allowance)
        scalars = eager.scalars(mode=tracer)
        outputs = tracer.sources_of(value for batch in scalars for value in batch.values())
        if self._python_state() != before:
            raise TraceError("calling it changes a Python object")
        self._recorded = eager.means(scalars)
        return outputs, [list(batch) for batch in scalars]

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
        plain, found = self._eager.scalars(), found[: self.width]
        if [list(batch) for batch in plain] == self.names and found.isfinite().all():
            means, truth = weighted_means(self.names, found.tolist()), self._eager.means(plain)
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


def _fitting_at_once(outputs: Sequence[Any], eager: EagerLoss) -> int:
    """Count the points that fit in half of a GPU's free memory, or in the CPU's caches."""
    nodes = in_order(outputs)
    sizes = [(n.op, n.shape.numel() * n.dtype.itemsize) for n in nodes if n.shape and n.dtype]
    weights = sum(size for op, size in sizes if op is None)
    largest = max((size for op, size in sizes if op), default=0)
    if eager.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(eager.device)
        return max(1, min(MOST_AT_ONCE, free // max(2 * (3 * weights + 8 * largest), 1)))
    # Tiny layers would not repay vmap's own cost, and its grouped convolutions are slow.
    dense = not any(node.op in rewrites.CONVOLUTIONS for node in nodes)
    return _ON_CPU if dense and _CACHE // 16 <= largest <= _CACHE and weights <= 2 * _CACHE else 1
