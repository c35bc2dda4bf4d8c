"""Search for a rate and a decay with Optuna, and prune bad trials. Kill it, and start it again.

The study needs no database. Its sampler is seeded, so a new start asks for the same trials, and
each finds its run, which gives the callback its validation losses back.
"""

import argparse

import optuna
from fashion_mnist import DEBIAN, dataset, loss
from fashion_mnist_models import mlp
from torch.utils.data import DataLoader

import thalweg as tw


class Pruning:
    """Report each validation loss to a trial, and stop the run if its pruner says so."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.losses, self.is_pruned = trial, {}, False

    def after_validation(self, state) -> None:
        self.losses[state.step] = state.metrics["val/loss"]
        self.trial.report(state.metrics["val/loss"], state.step)
        if self.trial.should_prune():
            self.is_pruned = True
            state.stop()

    def state_dict(self) -> dict:
        return {"losses": self.losses, "is_pruned": self.is_pruned}

    def load_state_dict(self, state: dict) -> None:
        self.losses, self.is_pruned = state["losses"], state["is_pruned"]
        for step, value in self.losses.items():
            self.trial.report(value, step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN, help="the folder of IDX files")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--val-every", type=int, default=100, help="in steps")
    args = parser.parse_args()

    train = DataLoader(dataset(args.data, "train"), batch_size=128, shuffle=True)
    val = DataLoader(dataset(args.data, "test"), batch_size=512)

    def objective(trial: optuna.Trial) -> float:
        lr = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        weight_decay = trial.suggest_float("weight_decay", 1e-4, 1.0, log=True)
        recipe = tw.Recipe(steps=args.steps, lr=lr, weight_decay=weight_decay)
        pruning = Pruning(trial)
        run = tw.fit(
            mlp, loss, train, recipe, val=val, val_every=args.val_every, callbacks=[pruning]
        )
        print(f"Trial {trial.number}: {run.steps_trained} steps trained now")
        if pruning.is_pruned:
            raise optuna.TrialPruned
        return run.summary["val/loss"]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=args.trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"Pruned trials: {[trial.number for trial in pruned]}")
    print(f"Best loss: {study.best_value:.4f}, with {study.best_params}")
