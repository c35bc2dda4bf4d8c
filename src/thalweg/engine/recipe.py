"""The settings that decide a run's numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from thalweg.core.checks import (
    check_bool,
    check_fraction,
    check_int,
    check_ints,
    check_nonnegative,
    takes,
)
from thalweg.core.registry import Registry
from thalweg.core.seeding import MAX_SEED
from thalweg.core.settings import (
    NO_ARGUMENTS,
    NOT_IN_IDENTITY,
    Arguments,
    Settings,
    fields_of,
    outside_identity,
)
from thalweg.engine.amp.precision import Precision, checked_precision
from thalweg.engine.amp.registry import SCALERS, check_scaler, scaler_name
from thalweg.engine.boost.settings import Boost
from thalweg.engine.boost.wrappers import Lars
from thalweg.engine.clipping import Clip, as_clip
from thalweg.engine.combinations import check_beside_others, check_combinations
from thalweg.engine.early_stopping import Best, EarlyStopping
from thalweg.engine.groups import Group, checked_groups
from thalweg.engine.spikes import SpikeGuard
from thalweg.optim.catalogue import (
    OPTIMIZERS,
    Factory,
    checked_optimizer,
    factory_of,
    has_decay,
    instantiate,
)
from thalweg.optim.muon import MuonWithAdamW
from thalweg.optim.patterns import checked_patterns
from thalweg.optim.plateau import Plateau
from thalweg.optim.schedules import SCHEDULES, length_argument

_LATER_FIELDS = ("groups", "schedule_args", "ema", "activation_checkpointing", "skip_steps")


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """Everything about training that changes the numbers, checked when it is made.

    Args:
        epochs: Passes over the data. Give this or `steps`.
        steps: Attempts at an update, each of `accumulate` batches. Skipped ones count.
        optimizer: A name, as for `optim.create`; a `torch.optim` class; or `factory(params, lr)`.
        lr: The learning rate, or a named schedule's peak.
        weight_decay: None means the optimizer's default: 1e-4 for "adamw", else 0.
        optimizer_args: The optimizer's further arguments, such as `{"momentum": 0.9}`.
        groups: `Group`s, which give some parameters other rates, decay or optimizers, or freeze
            them at first.
        schedule: "constant", "warmup_cosine", "linear", "wsd" or "plateau"; or any function from
            the updates so far to the rate itself.
        schedule_args: A named schedule's further arguments, such as `{"warmup": 100}`.
        ema: The decay of a moving average of the weights, such as 0.999.
        precision: "fp32", "bf16" or "fp16" for autocast; a level from "O0" to "O3"; or an
            `amp.Precision`.
        scaler: "none", "static", "dynamic" or "group". None means "dynamic" in float16.
        scaler_args: The scaler's arguments, such as `{"scale": 1024}`.
        clip: The largest global norm of the gradient, or a `Clip`.
        accumulate: Batches for each update, averaged by their weights.
        seed: Of the model factory, the order of the data, augmentation, dropout and all noise.
        decay_groups: Exempt embeddings, normalisation layers and biases from weight decay.
        no_decay: Shell patterns for the names of further parameters to exempt.
        max_skipped: This many non-finite steps in a row raise an error.
        skip_steps: These steps, counted from 1, pass over their batches and make no update.
        spike_guard: Roll back when the loss jumps. True means `SpikeGuard()`.
        early_stopping: End the run when a validation metric stops improving.
        keep_best: End with the weights of the best validation, by a metric's name or a `Best`.
        boost: A level from "O0" to "O2", or a `boost.Boost`.
        lars: Wrap the optimizer in LARS. True means `boost.Lars()`.
        sync_batch_norm: On several ranks, BatchNorm sees the whole batch, as it does on one.
        activation_checkpointing: Shell patterns for the layers whose activations are computed
            again in the backward pass, such as "blocks.*". It is no part of a job's identity.
        compile: Compile the model and the loss with `torch.compile`, and on a GPU replay the step
            as a CUDA graph. What cannot be gets a notice. It is no part of a job's identity.

    Example:
        >>> Recipe(epochs=5, optimizer="SGD", optimizer_args={"momentum": 0.9}).optimizer
        'sgd'
    """

    epochs: int | None = None
    steps: int | None = None
    optimizer: str | type[Optimizer] | Factory = "adamw"
    lr: float = 1e-3
    weight_decay: float | None = None
    optimizer_args: Mapping[str, Any] = field(default_factory=dict)
    groups: Sequence[Group] = ()
    schedule: str | Callable[[int], float] = "constant"
    schedule_args: Mapping[str, Any] = NO_ARGUMENTS
    ema: float | None = None
    precision: str | Precision = "fp32"
    scaler: str | None = None
    scaler_args: Mapping[str, Any] = field(default_factory=dict)
    clip: float | Clip | None = None
    accumulate: int = 1
    seed: int = 0
    decay_groups: bool = True
    no_decay: Sequence[str] = ()
    max_skipped: int = 100
    skip_steps: Sequence[int] = ()
    spike_guard: bool | SpikeGuard | None = None
    early_stopping: bool | EarlyStopping | None = None
    keep_best: bool | str | Best | None = None
    boost: str | Boost | None = None
    lars: bool | Lars | None = None
    sync_batch_norm: bool = False
    activation_checkpointing: Sequence[str] = field(default=(), metadata=NOT_IN_IDENTITY)
    compile: bool = field(default=False, metadata=NOT_IN_IDENTITY)

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError(
                f"A Recipe needs exactly one of epochs and steps, got epochs={self.epochs} and "
                f"steps={self.steps}. For example: Recipe(epochs=5) or Recipe(steps=1000)."
            )
        # One spelling for each value, so that `lr=1` and `lr=1.0` are the same job.
        self._normalize_numbers()
        self._normalize_choices()
        self._normalize_options()
        self._adopt_from_boost()
        settings, scaler = fields_of(self, defaults=False), scaler_name(self.scaler, self.precision)
        check_combinations(settings, factory_of(self.optimizer), boost_of(self), scaler)
        self._check_arguments()

    def _normalize_numbers(self) -> None:
        counts = ("epochs" if self.steps is None else "steps", "accumulate", "max_skipped")
        clip = as_clip(self.clip)
        self._set(
            **{name: check_int(name, getattr(self, name), least=1) for name in counts},
            seed=check_int("seed", self.seed, least=0, most=MAX_SEED),
            lr=check_nonnegative("lr", self.lr),
            clip=clip.limit if clip and clip.by == "global_norm" else clip,
        )
        self._set(skip_steps=check_ints("skip_steps", self.skip_steps, least=1))
        if self.steps and self.skip_steps and self.skip_steps[-1] > self.steps:
            raise ValueError(
                f"skip_steps has step {self.skip_steps[-1]}, but the run ends at {self.steps}."
            )
        if self.weight_decay is not None:
            self._set(weight_decay=check_nonnegative("weight_decay", self.weight_decay))
        if self.ema is not None:
            self._set(ema=check_fraction("ema", self.ema))

    def _normalize_choices(self) -> None:
        optimizer, optimizer_args = checked_optimizer(self.optimizer, self.optimizer_args)
        if not callable(self.schedule):
            self._set(schedule=SCHEDULES.spelled(self.schedule))
        if self.scaler is not None:
            self._set(scaler=SCALERS.spelled(self.scaler))
        self._set(
            precision=checked_precision(self.precision),
            optimizer=optimizer,
            optimizer_args=Arguments("optimizer_args", optimizer_args),
            groups=checked_groups(self.groups),
            schedule_args=Arguments("schedule_args", self.schedule_args),
            scaler_args=Arguments("scaler_args", self.scaler_args),
            decay_groups=check_bool("decay_groups", self.decay_groups),
            sync_batch_norm=check_bool("sync_batch_norm", self.sync_batch_norm),
            compile=check_bool("compile", self.compile),
            **{
                name: checked_patterns(name, getattr(self, name))
                for name in ("no_decay", "activation_checkpointing")
            },
        )

    def _normalize_options(self) -> None:
        """Turn each option that has a settings class into None or an instance of that class."""
        kinds = {"spike_guard": SpikeGuard, "early_stopping": EarlyStopping, "lars": Lars}
        for name, kind in {**kinds, "keep_best": Best, "boost": Boost}.items():
            value = getattr(self, name)
            if isinstance(value, str) and name not in kinds:
                value = kind(value)
            elif isinstance(value, bool) and not (value and kind is Boost):
                value = kind() if value else None
            if value is not None and type(value) is not kind:
                raise TypeError(f"{name} must be None or a {kind.__name__}, got {value!r}.")
            self._set(**{name: None if value == Boost() else value})

    def _adopt_from_boost(self) -> None:
        boost = boost_of(self)
        if boost.grad_accumulation is not None:
            if self.accumulate not in (1, boost.grad_accumulation):
                raise ValueError(
                    f"accumulate={self.accumulate} contradicts grad_accumulation="
                    f"{boost.grad_accumulation}. Give one of them."
                )
            self._set(accumulate=boost.grad_accumulation)
        if (groups := boost.loss_scale_group) is not None:
            if (
                self.scaler not in (None, "group")
                or self.scaler_args.get("groups", groups) != groups
            ):
                raise ValueError(
                    "loss_scale_group contradicts scaler or its groups. Give one of them."
                )
            arguments = Arguments("scaler_args", {**self.scaler_args, "groups": groups})
            self._set(scaler="group", scaler_args=arguments)

    def _check_arguments(self) -> None:
        """Build what needs no model, since each part knows the ranges of its own arguments best."""
        plain_optimizer([torch.zeros(1, 1)], self)
        if callable(self.schedule):
            try:
                check_nonnegative("The schedule's rate", self.schedule(0))
            except TypeError as error:
                error.add_note(
                    "A schedule is a name, or a function from the update count to the rate."
                )
                raise
        elif length_argument(self.schedule, self.schedule_args) is None and self.schedule_args:
            SCHEDULES[self.schedule](self.lr, **self.schedule_args)
        check_scaler(self.scaler, self.scaler_args, self.precision)
        for group in self.groups:
            try:
                check_beside_others(factory_of(recipe_of(group, self).optimizer), "groups")
            except (TypeError, ValueError) as error:
                raise type(error)(f"Group({group.name!r}): {error}") from None


def boost_of(recipe: Recipe) -> Boost:
    """Return the recipe's boost settings, all off if it has none."""
    return recipe.boost if isinstance(recipe.boost, Boost) else Boost()


def follows_validation(recipe: Recipe) -> bool:
    """Tell whether validation can change the run's weights."""
    schedule = recipe.schedule if callable(recipe.schedule) else SCHEDULES[recipe.schedule]
    is_plateau = schedule is Plateau or isinstance(schedule, Plateau)
    return is_plateau or bool(recipe.early_stopping or recipe.keep_best)


def recipe_of(group: Group, recipe: Recipe) -> Recipe:
    """Return the recipe from which a group's optimizer is built."""
    optimizer = recipe.optimizer if group.optimizer is None else group.optimizer
    inherited = recipe.optimizer_args if optimizer == recipe.optimizer else {}
    decays = has_decay(optimizer)
    decay = recipe.weight_decay if decays and group.weight_decay is None else group.weight_decay
    return replace(
        recipe,
        optimizer=optimizer,
        optimizer_args={**inherited, **group.optimizer_args},
        lr=recipe.lr if group.lr is None else group.lr,
        weight_decay=decay,
        no_decay=recipe.no_decay if decays else (),
        groups=(),
        schedule="constant",
        schedule_args={},
    )


def plain_optimizer(params: list[Any], recipe: Recipe) -> Optimizer:
    """Build the optimizer that the recipe names, without wrappers."""
    args = dict(recipe.optimizer_args)
    if recipe.weight_decay is not None:
        args["weight_decay"] = recipe.weight_decay
    if takes(factory_of(recipe.optimizer), "seed"):
        args.setdefault("seed", recipe.seed)
    if recipe.optimizer is torch.optim.Muon:  # which takes nothing but matrices
        return instantiate(MuonWithAdamW, params, recipe.lr, {"adjust_lr_fn": None} | args)
    return instantiate(recipe.optimizer, params, recipe.lr, args)


def require_recipe(recipe: object) -> Recipe:
    """Return `recipe`, which must be a `Recipe`."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, such as tw.Recipe(epochs=5), got {recipe!r}.")
    return recipe


def identity_of(recipe: Recipe) -> dict[str, Any]:
    """Return the fields that are not at their default, with the code behind registered names."""
    registries: dict[str, Registry[Any]]
    registries = {"optimizer": OPTIMIZERS, "schedule": SCHEDULES, "scaler": SCALERS}
    fields = fields_of(recipe, defaults=False)
    for name, value in fields.items():
        if registry := registries.get(name.rpartition(".")[2]):
            fields[name] = registry.with_code(value)
    return {name: value for name, value in fields.items() if name not in outside_identity(recipe)}


def recorded_fields(recipe: Recipe) -> dict[str, Any]:
    """Return what `run.json` holds. Later fields count only if set, so old runs compare equal."""
    given, fields = fields_of(recipe, defaults=False), fields_of(recipe, defaults=True)
    return {n: v for n, v in fields.items() if n in given or not n.startswith(_LATER_FIELDS)}
