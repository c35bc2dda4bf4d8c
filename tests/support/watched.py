"""A finished run that also holds text, images and throughput."""

import json

import torch

from support.jobs import fit, loader
from thalweg.runs.media import MediaFiles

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
