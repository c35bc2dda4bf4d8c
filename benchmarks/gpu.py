"""Thalweg's speed on one GPU, beside plain loops, Lightning and Accelerate.

steps        The time of a training step, as a share of a plain loop's.
diagnostics  A landscape and the sharpness, beside plain loops that compute the same.
large        What the defaults of `fit` cost a model of 1.3 billion parameters.

With --device cpu the models are tiny: that checks this script, and the figures mean nothing.
"""

import argparse
import copy
import logging
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from gpu_models import Batch, Job, cross_entropy, jobs_for, repeated
from measuring import peak_memory, row
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import thalweg as tw

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the first matrix product

EAGER_TARGET = 1.05  # of the strictly deterministic loop
COMPILED_TARGETS = {"mlp": 0.5, "resnet18": 0.5}  # of the plain loop
LARGE, LARGE_NEEDS = "gpt-1.3b", 70e9  # bytes on the device
LR, WARMUP = 1e-4, 10


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def timed(device: torch.device, work: Callable[..., Any], *args: Any, **options: Any) -> Any:
    start = now(device)
    return work(*args, **options), now(device) - start


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def autocast(job: Job, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=job.precision == "bf16")


# The trainers. Each uses fused AdamW and clips at 1.


def plain(job: Job, model: nn.Module, train: DataLoader[Any]) -> None:
    device, optimizer = device_of(model), torch.optim.AdamW(model.parameters(), LR, fused=True)
    for batch in train:
        with autocast(job, device):
            loss = cross_entropy(model, [part.to(device, non_blocking=True) for part in batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def strict(job: Job, model: nn.Module, train: DataLoader[Any]) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = False  # a debugging aid, and slow
    torch.set_deterministic_debug_mode("error")
    try:
        plain(job, model, train)
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        torch.set_deterministic_debug_mode("warn")  # the nearest there is; torch names the cause
        plain(job, model, train)
    finally:
        torch.set_deterministic_debug_mode("default")


def thalweg(job: Job, model: nn.Module, train: DataLoader[Any], **settings: Any) -> None:
    recipe = tw.Recipe(epochs=1, lr=LR, clip=1.0, precision=job.precision, **settings)
    # A long run has few of these for each step. The table "large" shows their cost.
    rare = {"checkpoint_every": "60min", "snapshots": 0, "histograms": 0}
    with tempfile.TemporaryDirectory() as root:
        fit(model, train, recipe, root=root, **rare)


def lightning(job: Job, model: nn.Module, train: DataLoader[Any]) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch: Batch) -> Tensor:
            return cross_entropy(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.model.parameters(), LR, fused=True)

        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            # Lightning's own clipping refuses a fused optimizer in mixed precision.
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    module = Module()
    module.model = model
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with warnings.catch_warnings(action="ignore"):
        Trainer(
            accelerator=device_of(model).type,
            devices=1,
            precision={"fp32": "32-true", "bf16": "bf16-mixed"}[job.precision],
            max_epochs=1,
            **dict.fromkeys(off, False),
        ).fit(module, train)


def accelerate(job: Job, model: nn.Module, train: DataLoader[Any]) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration

    device, optimizer = device_of(model), torch.optim.AdamW(model.parameters(), LR, fused=True)
    loading = DataLoaderConfiguration(non_blocking=True)
    accelerator = Accelerator(cpu=device.type == "cpu", dataloader_config=loading)
    model, optimizer, train = accelerator.prepare(model, optimizer, train)
    for batch in train:
        with autocast(job, device):  # Accelerate's own precision is fixed for the whole process
            loss = cross_entropy(model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def fit(model: nn.Module, train: DataLoader[Any], recipe: tw.Recipe, **options: Any) -> tw.Run:
    devices = [device_of(model)]
    return tw.fit(model, cross_entropy, train, recipe, devices=devices, progress=False, **options)


def build(job: Job, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        return job.model()


def step_seconds(trainer: Any, job: Job, batches: list[Batch], device: torch.device) -> float:
    """Time the steps between two fetches, which leaves out start-up and compilation."""
    first, last, times = WARMUP, WARMUP + job.steps, {}

    def note_time(index: int) -> None:
        if index in (first, last):
            times[index] = now(device)

    trainer(job, build(job, device), repeated(batches, last + 2, note_time))
    return (times[last] - times[first]) / job.steps


def steps(name: str, device: torch.device, *, rounds: int, compiled: bool) -> None:
    job, trainers = jobs_for(device)[name], {"plain": plain, "strict": strict, "eager": thalweg}
    if compiled:
        torch.compiler.reset()  # or the jobs would share a limit on recompilations
        trainers["compiled"] = partial(thalweg, compile=True)
    trainers |= {f.__name__: f for f in (lightning, accelerate) if find_spec(f.__name__)}

    batches, times = job.batches(4, device), {trainer: [] for trainer in trainers}
    for turn in range(rounds):
        # In turns, and in both orders, so that a slow spell of the machine falls on all of them.
        for trainer in list(trainers)[:: -1 if turn % 2 else 1]:
            times[trainer].append(step_seconds(trainers[trainer], job, batches, device))

    def share(trainer: str, base: str = "plain", target: float | None = None) -> str:
        if trainer not in times:
            return "not run"
        ratio = np.median(np.divide(times[trainer], times[base]))
        verdict = f" ({'meets' if ratio <= target else 'misses'} {target})" if target else ""
        return f"{ratio:.2f}{verdict}"

    row(
        name,
        f"{1e3 * median(times['plain']):.2f} ms",
        *map(share, ("strict", "lightning", "accelerate", "eager")),
        share("eager", "strict", EAGER_TARGET),
        share("compiled", target=COMPILED_TARGETS.get(name)),
    )


@torch.no_grad()
def plain_landscape(
    model: nn.Module, batches: list[Batch], plane: tw.Landscape
) -> tuple[float, float]:
    """Measure 32 of a plane's points again, one by one.

    Returns:
        The time that the whole grid would take, and the largest relative difference.
    """
    model = copy.deepcopy(model).eval()
    axes = [
        (weight, weight.clone(), *(d[name].to(weight) for d in plane.directions))
        for name, weight in model.named_parameters()
        if name in plane.directions[0]
    ]

    def loss_at(y: int, x: int) -> float:
        for weight, centre, along_x, along_y in axes:
            torch.add(centre, along_x, alpha=plane.x[x], out=weight).add_(along_y, alpha=plane.y[y])
        return float(sum(cross_entropy(model, batch) for batch in batches)) / len(batches)

    ys, xs = np.random.default_rng(0).integers(len(plane.x), size=(2, 32))
    loss_at(0, 0)  # loads the kernels
    losses, seconds = timed(device_of(model), list, map(loss_at, ys, xs))
    return seconds * plane.loss.size / len(losses), np.abs(plane.loss[ys, xs] / losses - 1).max()


def plain_sharpness(model: nn.Module, batch: Batch, iterations: int = 20) -> float:
    """Return the Hessian's largest eigenvalue, by the Lanczos method on the model's device."""
    model = copy.deepcopy(model).eval()
    weights = list(model.parameters())
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=not recurrent):
        grads = torch.autograd.grad(cross_entropy(model, batch), weights, create_graph=True)
    slope = torch.cat([grad.flatten() for grad in grads])

    basis = torch.zeros(iterations, len(slope), device=slope.device)
    projected = torch.zeros(iterations, iterations, device=slope.device)
    vector = torch.randn_like(slope)
    for index in range(iterations):
        basis[index] = vector = vector / vector.norm()
        parts = torch.autograd.grad(slope @ vector, weights, retain_graph=True)
        product = torch.cat([part.flatten() for part in parts])
        projected[index] = basis @ product
        vector = product - projected[index] @ basis
        vector -= basis @ vector @ basis  # again, since rounding spoils the orthogonality
    return float(torch.linalg.eigvalsh(projected)[-1])


def diagnostics(name: str, device: torch.device) -> None:
    job, on_cpu = jobs_for(device)[name], device.type == "cpu"
    model, train = build(job, device), job.batches(16, device)
    batches = [[part.to(device) for part in batch] for batch in train[:2]]
    recipe = tw.Recipe(steps=16 if on_cpu else 200, clip=1.0, precision=job.precision)
    with tempfile.TemporaryDirectory() as root:
        run = fit(model, DataLoader(train, batch_size=None), recipe, root=root)
        for along in run, None:
            options = {"along": along, "size": 7 if on_cpu else 41, "progress": False}
            plane, seconds = timed(device, tw.landscape, model, cross_entropy, batches, **options)
            base, error = plain_landscape(model, batches, plane)
            row(name, f"{plane.kind} landscape", *compared(seconds, base, error))

    batch = [part[:16] for part in batches[0]]
    plain_sharpness(model, batch, iterations=1)  # loads the kernels
    expected, base = timed(device, plain_sharpness, model, batch)
    found, seconds = timed(device, tw.sharpness, model, cross_entropy, [batch])
    row(name, "sharpness", *compared(seconds, base, abs(found.eigenvalues[0] / expected - 1)))


def compared(seconds: float, base: float, error: float) -> list[str]:
    return [f"{base:.2f} s", f"{seconds:.2f} s", f"{seconds / base:.2f}", f"{error:.2%}"]


def large(name: str, device: torch.device) -> None:
    job, on_cuda, times = jobs_for(device)[name], device.type == "cuda", {}
    if on_cuda and torch.cuda.get_device_properties(device).total_memory < LARGE_NEEDS:
        row(name, f"not run: it needs a card of {LARGE_NEEDS / 1e9:.0f} GB")
        return
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    model, recipe = build(job, device), tw.Recipe(epochs=1, lr=LR, clip=1.0, precision="bf16")
    train = repeated(job.batches(4, device), job.steps, lambda i: times.update({i: now(device)}))
    with tempfile.TemporaryDirectory() as root:
        start = now(device)
        fit(model, train, recipe, root=root)
        end = now(device)
        disk = sum(path.stat().st_size for path in Path(root).rglob("*"))

    gaps = np.diff([start, *(times[index] for index in range(job.steps)), end])
    seconds = gaps[0], np.median(gaps[1:-1]), gaps[1:-1].max(), gaps[-1], end - start
    host = peak_memory()
    sizes = host, torch.cuda.max_memory_allocated(device) if on_cuda else 0, disk
    row(name, *(f"{value:.2f} s" for value in seconds), *(f"{n / 1e9:.1f} GB" for n in sizes))


def succeeds(measure: Callable[..., None], name: str, *args: Any, **options: Any) -> bool:
    """Report a failure in the job's row, so that it does not cost the other jobs' figures."""
    try:
        measure(name, *args, **options)
    except Exception as error:
        traceback.print_exc()
        row(name, f"failed with {type(error).__name__}")
        return False
    return True


def main() -> None:
    tables, names = ["steps", "diagnostics", "large"], [*jobs_for(torch.device("cpu"))]
    names.remove(LARGE)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = partial(parser.add_argument, nargs="*", choices=names, metavar="JOB")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--rounds", type=int, default=3)
    option("--jobs", default=names, help=f"time the steps of these: {', '.join(names)}")
    option("--compile", default=[*COMPILED_TARGETS, "gpt-10m"], help="also compile these")
    option("--diagnose", default=["mlp", "resnet18"], help="time the diagnostics of these")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}.")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. For a trial, use --device cpu.")

    device, passed = torch.device("cuda:0" if args.device == "cuda" else "cpu"), []
    card = torch.cuda.get_device_name(device) if args.device == "cuda" else "CPU, tiny models"
    print(f"{card}, torch {torch.__version__}")
    # The other notices stay, since they say when compile=True falls back.
    logging.getLogger("thalweg").addFilter(lambda note: not note.getMessage().startswith("New run"))
    start = time.perf_counter()

    if "steps" in args.tables:
        title = f"A step as a share of the plain loop's: the median of {args.rounds} rounds"
        others = "Strict loop", "Lightning", "Accelerate"
        table(title, "Job", "Plain", *others, "Thalweg", "Thalweg / strict", "compile=True")
        for name in args.jobs:
            compiled = name in args.compile
            passed.append(succeeds(steps, name, device, rounds=args.rounds, compiled=compiled))
    if "diagnostics" in args.tables:
        table("Diagnostics", "Job", "Result", "Plain", "Thalweg", "Share", "Largest difference")
        passed += [succeeds(diagnostics, name, device) for name in args.diagnose]
    if "large" in args.tables:
        times = "Start-up", "Median step", "Longest step", "Last step and saving", "In all"
        table("The defaults of fit", "Job", *times, "Host's peak", "Device's peak", "Disk")
        passed.append(succeeds(large, LARGE, device))
    print(f"\nThis took {time.perf_counter() - start:.0f} s.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
