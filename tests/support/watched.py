"""Finished runs with text, images, throughput, or columns of every kind."""

import json

import torch

import thalweg as tw
from support.jobs import fit, loader
from thalweg.runs.media import MediaFiles
from thalweg.runs.metrics import read_summary
from thalweg.runs.record import plain

TEXT = "</pre><script>alert(1)</script>\n  *é* 猫"
ODD_NAME = "../<b>" + "猫" * 200


def watched_run(**options):
    run = fit(val=loader(seed=1), **options)
    media = MediaFiles(run.path)
    for step in (2, 10):
        media.save_text(step, "sample", f"{step}{TEXT}")
        media.save_image(step, "fakes", torch.full((3, 4, 6), step, dtype=torch.uint8))
    media.save_text(5, ODD_NAME, "odd")
    write_throughput(run.path, [(4, 1.0, 100.0, 0.5, 2e9), (10, 3.0, 200.0, 0.1, 3e9)])
    return run


def write_throughput(folder, rows):
    names = ("step", "seconds", "items_per_second", "data_wait", "peak_memory")
    lines = (json.dumps(dict(zip(names, row, strict=True), time=1.7e9)) + "\n" for row in rows)
    (folder / "throughput.jsonl").write_text("".join(lines))


def rewritten(run, change):
    """Give a run the history that `change(row)` makes of its rows."""
    metrics, record = run.path / "metrics.jsonl", run.path / "run.json"
    rows = [change(json.loads(line)) for line in metrics.read_text().splitlines()]
    metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    content = json.loads(record.read_text())
    record.write_text(json.dumps(content | {"summary": plain(read_summary(metrics))}))
    return run


def with_every_kind_of_column(**options):
    """Train with two validation sets, an EMA and two parameter groups."""
    groups = [tw.Group("0.weight", "0.[ab]???", lr=1e-3, start=3), tw.Group("2.*", lr=0.5)]
    val = {"news": loader(seed=1), "code": loader(seed=2)}
    return fit(recipe=tw.Recipe(epochs=2, groups=groups, ema=0.9), val=val, **options)
