"""The jobs of compatibility.py, and the process that trains them under one source tree.

Only the public API is used, since this file runs under the old code and the new.
"""

import gc
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import thalweg as tw
from thalweg.boost import Boost, DimReduce, Freeze

STEPS, CHECKPOINT_STEP, KILL_STEP = 30, 10, 14
TIMEOUT = 180  # seconds for one start of one job

Result = dict[str, Any]
History = Mapping[str, Any]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.branch(x)).relu()


def resnet(blocks: int = 2) -> nn.Module:
    body = (Residual() for _ in range(blocks))
    return nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), *body, nn.Dropout(0.2), nn.Linear(8, 3)
    )


def deep_resnet() -> nn.Module:
    """Has enough blocks for the ten freezing plans of a boost level."""
    return resnet(blocks=5)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.2), nn.Linear(12, 3))


def language_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11))


def classify(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    x, y, factor = batch
    logits = model(x)
    return {
        "loss": (F.cross_entropy(logits, y, reduction="none") * factor).mean(),
        "accuracy": (logits.argmax(1) == y).float().mean(),
    }


def token_loss(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    ids, labels = batch
    loss = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
    return {"loss": loss, "weight": (labels >= 0).sum()}


class CentredLoss(nn.Module):
    """A loss with a buffer that each step changes."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        logits = model(batch[0])
        if model.training:
            self.centre.lerp_(logits.detach().mean(0), 0.3)
        return F.cross_entropy(logits - self.centre, batch[1])


def points(count: int = 52, seed: int = 0) -> TensorDataset:
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1), torch.ones(count))


def shuffled() -> DataLoader[Any]:
    """Seven batches, of which the last is shorter."""
    return DataLoader(points(), 8, shuffle=True)


def with_faults(
    *, nan_inputs: tuple[int, ...] = (), factors: Mapping[int, float] | None = None
) -> DataLoader[Any]:
    """One batch for each step, with NaN inputs or a multiplied loss at the given steps."""
    data = points(8 * STEPS)
    x, _, factor = data.tensors
    for step in nan_inputs:
        x[8 * step - 1, 0] = torch.nan  # the last sample, which of two ranks the second gets
    for step, value in (factors or {}).items():
        factor[8 * (step - 1) : 8 * step] = value
    return DataLoader(data, 8)


def padded_tokens() -> DataLoader[Any]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(11, (26, 5), generator=generator)
    labels = ids.roll(1, 1).masked_fill(torch.rand(26, 5, generator=generator) < 0.4, -100)
    labels[4:8] = -100  # a batch of weight 0
    return DataLoader(TensorDataset(ids, labels), 4)


def overflows_after_the_checkpoint(history: History) -> bool:
    skipped = np.asarray(history["skipped"], bool)
    return bool(skipped[:CHECKPOINT_STEP].any() and skipped[KILL_STEP:].any() and not skipped.all())


def skips(*steps: int) -> Callable[[History], bool]:
    def skips_exactly_the_faulty_steps(history: History) -> bool:
        return tuple(np.flatnonzero(history["skipped"]) + 1) == steps

    return skips_exactly_the_faulty_steps


def rolls_back_to_before_the_checkpoint(history: History) -> bool:
    return any(step is not None and step < CHECKPOINT_STEP for step in history["rolled_back_to"])


def stops_early(history: History) -> bool:
    return KILL_STEP < len(history["step"]) < STEPS


NO_SKIPS = skips()


@dataclass(frozen=True)
class Job:
    """The arguments of a `fit`, and what its history must show for the job to test its subject."""

    recipe: dict[str, Any]
    model: Callable[[], nn.Module] = resnet
    loss: Any = classify
    train: DataLoader[Any] = field(default_factory=shuffled)
    options: dict[str, Any] = field(default_factory=dict)
    world_size: int = 1  # of a process group that exists before `fit`, as under torchrun
    own_loop: bool = False
    expect: Callable[[History], bool] = NO_SKIPS

    def make_recipe(self) -> tw.Recipe:
        return tw.Recipe(**({} if "epochs" in self.recipe else {"steps": STEPS}) | self.recipe)


VAL = {"val": DataLoader(points(20, seed=1), 8)}
SGD = {"optimizer": "sgd", "lr": 0.05, "optimizer_args": {"momentum": 0.9}}
ADAMW = {"lr": 0.02, "weight_decay": 0.1, "schedule": "warmup_cosine", "clip": 1.0}
FP16 = {"precision": "fp16", "scaler_args": {"scale": 2.0**18, "window": 3}}
GROUPS = ["0", "1", "2", "3", "5"]
GUARD = {"spike_guard": tw.SpikeGuard(every=8)}
DPSGD = {"l2_norm_clip": 1.0, "noise_multiplier": 0.5, "momentum": 0.9}
PARAMETERS = sum(parameter.numel() for parameter in mlp().parameters())
BASIS = torch.eye(PARAMETERS)[::12].clone()
SPIKE = {"train": with_faults(factors={15: 99.0}), "expect": rolls_back_to_before_the_checkpoint}
NAN_INPUTS = {"train": with_faults(nan_inputs=(4, 17, 18)), "expect": skips(4, 17, 18)}
OVERFLOWS = {"expect": overflows_after_the_checkpoint}

JOBS = {
    "fp32": Job(ADAMW | {"epochs": 4}, options=VAL),
    "adam": Job({"optimizer": "adam", "weight_decay": 0.1}, loss=CentredLoss(), options=VAL),
    "clip-global-norm": Job(SGD | {"clip": 0.7}),
    "clip-tensor-norm": Job(SGD | {"clip": tw.Clip(0.2, by="tensor_norm")}),
    "clip-value": Job(SGD | {"clip": tw.Clip(0.05, by="value")}),
    "bf16": Job(ADAMW | {"precision": "bf16"}, options=VAL),
    "fp16": Job(ADAMW | FP16, options=VAL, **OVERFLOWS),
    "fp16-sgd": Job(SGD | FP16, **OVERFLOWS),
    # Dividing by a scale that is not a power of two rounds, so the order of operations shows.
    "static-scaler": Job(
        ADAMW | {"precision": "fp16", "scaler": "static", "scaler_args": {"scale": 100.0}}
    ),
    "group-scaler": Job(
        ADAMW | FP16 | {"scaler": "group", "scaler_args": {"groups": GROUPS, "scale": 2.0**18}},
        train=with_faults(factors={20: 1e3}),
        **OVERFLOWS,
    ),
    "level-O1": Job(FP16 | {"precision": "O1"}, **OVERFLOWS),
    "level-O2": Job(ADAMW | {"precision": tw.amp.Precision("O2", dtype="bfloat16")}, options=VAL),
    "accumulate": Job(ADAMW | {"accumulate": 3}),
    "accumulate-tokens": Job(
        ADAMW | {"accumulate": 3}, language_model, token_loss, padded_tokens()
    ),
    "zero-weight": Job(
        ADAMW, language_model, token_loss, padded_tokens(), expect=skips(2, 9, 16, 23, 30)
    ),
    "nan-input": Job(ADAMW, **NAN_INPUTS),
    "nan-first-step": Job(ADAMW, train=with_faults(nan_inputs=(1,)), expect=skips(1)),
    "nan-first-step-sgd": Job(SGD, train=with_faults(nan_inputs=(1,)), expect=skips(1)),
    "infinite-loss": Job(
        {"optimizer": "lamb"}, train=with_faults(factors={10: np.inf}), expect=skips(10)
    ),
    "huge-gradient": Job({}, train=with_faults(factors={17: 1e25}), expect=skips(17)),
    "rollback": Job(ADAMW | GUARD, **SPIKE),
    "boost-O1": Job(SGD | {"boost": "O1"}, deep_resnet),
    "boost-O2": Job(SGD | {"boost": "O2"}, deep_resnet, world_size=2),
    "grad-freeze": Job({"boost": Boost(grad_freeze=Freeze(plans=3, p=0.5))}),
    "less-bn": Job(ADAMW | {"boost": Boost(less_bn=True)}),
    "boost-groups": Job(
        {"precision": "fp16", "boost": Boost(grad_accumulation=2, loss_scale_group=GROUPS)},
        train=with_faults(factors={3: 1e3}),
        **OVERFLOWS,
    ),
    "lars": Job(SGD | {"lars": True, "weight_decay": 0.1}),
    "dim-reduce": Job({"boost": Boost(dim_reduce=DimReduce(BASIS))}, mlp),
    "dpsgd": Job({"optimizer": "dpsgd", "optimizer_args": DPSGD, "accumulate": 2}, mlp),
    "adafactor": Job(ADAMW | {"optimizer": "adafactor"}),
    "torch-nadam": Job(ADAMW | {"optimizer": torch.optim.NAdam}, **NAN_INPUTS),
    "lbfgs": Job(
        {
            "optimizer": torch.optim.LBFGS,
            "lr": 0.1,
            "optimizer_args": {"max_iter": 2, "line_search_fn": "strong_wolfe"},
        }
    ),
    # The highest loss comes early, so the result depends on the weights in the checkpoint.
    "keep-best": Job(ADAMW | {"keep_best": tw.Best("val/loss", mode="max")}, options=VAL),
    "early-stopping": Job(
        ADAMW | {"early_stopping": tw.EarlyStopping(patience=2, min_delta=9.0)},
        options=VAL,
        expect=stops_early,
    ),
    "ddp": Job(ADAMW | {"accumulate": 2}, options=VAL, world_size=2),
    "ddp-nan": Job(ADAMW | {"sync_batch_norm": True}, world_size=2, **NAN_INPUTS),
    "ddp-fp16": Job(ADAMW | FP16, world_size=2, **OVERFLOWS),
    "ddp-launched": Job(ADAMW, options={"devices": ["cpu", "cpu"]}),
    "adasum": Job(ADAMW | {"boost": Boost(adasum=2)}, world_size=2),
    "fsdp2": Job(ADAMW | {"accumulate": 2}, options=VAL | {"shard": True}, world_size=2),
    "fsdp2-rollback": Job(ADAMW | GUARD, options={"shard": True}, world_size=2, **SPIKE),
    "own-loop": Job(ADAMW | FP16, own_loop=True, **OVERFLOWS),
    "own-loop-rollback": Job(SGD | GUARD, own_loop=True, **SPIKE),
}

OPTIONAL_COLUMNS = ("loss_scale", "bad_batch", "bad_rank", "rolled_back_to")
# Named here, so that a field which a later release adds is not taken for a difference.
STEP_FIELDS = (
    *("step", "loss", "metrics", "lr", "grad_norm", "loss_scale", "skipped"),
    *("culprit", "phase", "bad_batch", "bad_rank", "rolled_back_to"),
)


def digests(prefix: str, tensors: Mapping[str, Tensor]) -> Result:
    def digest(tensor: Tensor) -> str:
        content = tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return f"{tensor.dtype}{list(tensor.shape)} {hashlib.sha256(content).hexdigest()[:16]}"

    return {f"{prefix}/{name}": digest(tensor) for name, tensor in tensors.items()}


def columns(prefix: str, history: History) -> Result:
    """`repr` keeps every bit of a float, and makes NaN equal to itself."""
    return {
        f"{prefix}/{name}": [repr(value) for value in np.asarray(column, object).tolist()]
        for name, column in history.items()
        # Earlier releases leave out a column that has no value.
        if name != "seconds"
        and not (name in OPTIONAL_COLUMNS and np.isnan(np.asarray(column, float)).all())
    }


def as_row(result: tw.StepResult) -> dict[str, Any]:
    row = {name: getattr(result, name) for name in STEP_FIELDS}
    return row | {"metrics": dict(sorted(result.metrics.items()))}


def as_history(rows: list[dict[str, Any]]) -> History:
    return {name: [row[name] for row in rows] for name in STEP_FIELDS}


def train_with_fit(job: Job, root: Path, mode: str) -> Result:
    rows = []

    def kill_after_a_checkpoint(result: tw.StepResult) -> None:
        if result.step == KILL_STEP:
            while not any(root.glob("*/checkpoints/step-????????/manifest.json")):
                time.sleep(0.01)  # a thread writes it
            os.kill(os.getpid(), signal.SIGKILL)

    hooks = {
        "hook": [lambda result: rows.append(as_row(result))],
        "kill": [kill_after_a_checkpoint],
    }
    run = tw.fit(
        job.model,
        job.loss,
        job.train,
        job.make_recipe(),
        root=root,
        checkpoint_every=CHECKPOINT_STEP,
        snapshots=4,
        histograms=4,
        hooks=hooks.get(mode, []),
        progress=False,
        **job.options,
    )
    result = {"steps_trained": run.steps_trained, "covered": job.expect(run.history)}
    result |= {"id": run.id, "status": run.status}
    result |= columns("history", run.history) | columns("hook", as_history(rows) if rows else {})
    result |= digests("weights", run.model.state_dict())
    result |= digests("stored weights", load_file(run.path / "model.safetensors"))
    result |= {f"summary/{k}": repr(v) for k, v in run.summary.items() if k != "seconds"}
    for step, path in run.snapshots.items():
        result |= digests(f"snapshot {step}", load_file(path))
    return result | digests("layers", load_file(run.path / "layers.safetensors"))


def train_in_own_loop(job: Job, root: Path, mode: str) -> Result:
    torch.manual_seed(0)
    engine = tw.Engine(job.model, job.loss, job.make_recipe())
    loader, rows = tw.data.ResumableLoader(job.train), []
    checkpoints = root / "own-loop" / "checkpoints"  # as `fit` lays them out
    checkpoints.mkdir(parents=True, exist_ok=True)
    if saved := sorted(checkpoints.iterdir()):
        state = tw.load(saved[-1])
        engine.load_state_dict(state["engine"])
        loader.load_state_dict(state["loader"])
        rows = state["rows"]
    first_step = engine.steps
    while engine.steps < STEPS:
        for batch in loader:
            rows.append(as_row(engine.step(batch)))
            if engine.steps in (CHECKPOINT_STEP, STEPS):
                state = {"engine": engine.state_dict(), "loader": loader.state_dict()}
                tw.save(state | {"rows": rows}, checkpoints / f"step-{engine.steps:08}")
            if mode == "kill" and engine.steps == KILL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            if engine.steps == STEPS:
                break
    history = as_history(rows)
    result = {"steps_trained": engine.steps - first_step, "covered": job.expect(history)}
    result |= {"updates": engine.updates, "scale": repr(engine.scaler.get_scale())}
    return result | columns("history", history) | digests("weights", engine.model.state_dict())


def train_on_rank(job: Job, folder: Path, mode: str, rank: int) -> None:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if job.world_size > 1:
        if hasattr(os, "SCHED_BATCH"):  # or gloo's threads take the core from those they wait for
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = dist.FileStore(str(folder / "store"), job.world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=job.world_size)
    train = train_in_own_loop if job.own_loop else train_with_fit
    result = train(job, folder / "runs", mode)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    if job.world_size > 1:
        dist.barrier()


def start(name: str, folder: str, mode: str) -> int | None:
    """Train a job in processes of its own, and return the exit code that ended it."""
    job, fork = JOBS[name], multiprocessing.get_context("fork")
    running = ranks = [
        fork.Process(target=train_on_rank, args=(job, Path(folder), mode, rank))
        for rank in range(job.world_size)
    ]
    for process in ranks:
        process.start()
    while running and wait([process.sentinel for process in running], TIMEOUT):
        running = [process for process in running if process.is_alive()]
        if any(process.exitcode for process in ranks):
            break
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
        process.join()
    return -signal.SIGKILL if -signal.SIGKILL in codes else next((c for c in codes if c != 0), 0)


def serve(source: str) -> None:
    """Answer each request on standard input with a fork, which need not import torch again."""
    if not Path(tw.__file__).resolve().is_relative_to(Path(source).resolve()):
        raise ImportError(f"thalweg was imported from {tw.__file__}, not from {source}.")
    import torch.distributed.fsdp

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports the compiler, for seconds
    assert callable(tw.fit)  # imported on first use
    gc.freeze()  # a collection in a fork would copy every page that it shares
    print(json.dumps(list(JOBS)), flush=True)
    for line in sys.stdin:
        print(json.dumps(start(**json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
