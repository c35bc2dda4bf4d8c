"""Mirrors of a run's folder, for `fit(trackers=)`."""

from thalweg.runs.trackers.mirror import sync
from thalweg.runs.trackers.protocol import Point, RunInfo, Tracker
from thalweg.runs.trackers.settings import MLflow, TensorBoard, WandB

__all__ = ["MLflow", "Point", "RunInfo", "TensorBoard", "Tracker", "WandB", "sync"]
