"""The flags of `thalweg landscape`, `diagnose` and `report`. Nothing here needs torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from thalweg.cli.selection import ROOT, chosen_runs

PartName = Literal["pca", "random", "hessian", "line", "spectrum", "embedding"]


@Parameter(name="*", group="Your code")
@dataclass(frozen=True, kw_only=True)
class CodeFlags:
    """Where the model, the loss and the data come from.

    Args:
        job: A job file that names all three. The flags below replace its own.
        model: file.py:function or module:function, which returns the module.
        data: Likewise. It returns a DataLoader, a list of batches, or (train, val).
        loss: A function loss(model, batch), or a loss's name. Without it, the model is asked.
        arguments: An argument of one of them, such as model.width=128. Repeat it for several.
    """

    job: Path | None = None
    model: str | None = None
    data: str | None = None
    loss: str | None = None
    arguments: Annotated[tuple[str, ...], Parameter(name="--set", show_default=False)] = ()


@Parameter(name="*", group="Measuring")
@dataclass(frozen=True, kw_only=True)
class MeasureFlags:
    """How closely to look.

    Args:
        size: Points on each side of a plane, from 3 to 256.
        samples: At most this many samples are used.
        tolerance: The relative error allowed on 95% of a plane. 0 measures every point.
        seed: Of the samples and the random directions.
        batch_norm: What running statistics each point has.
        precision: Of the planes' arithmetic.
        devices: A count, or a list such as cuda:0,cuda:1.
    """

    size: int = 41
    samples: int = 2048
    tolerance: float = 0.01
    seed: int = 0
    batch_norm: Literal["frozen", "recompute", "blend"] | None = None
    precision: Literal["fp32", "bf16"] = "fp32"
    devices: str | None = None


def landscape(
    *checkpoints: str,
    plane: Literal["pca", "random", "hessian", "through"] | None = None,
    span: float | None = None,
    normalization: Literal["filter", "layer", "none"] | None = None,
    out: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (Path("landscape.png"),),
    root: Path = ROOT,
    code: CodeFlags | None = None,
    measuring: MeasureFlags | None = None,
) -> int:
    """Draw the loss landscape around checkpoints, whatever has trained them.

    Args:
        checkpoints: A folder, a quoted pattern, several files, or a run.
        plane: By default pca for three checkpoints or more, and else random, through the last.
        span: The plane reaches from -span to span on both axes.
        normalization: Of a random plane's directions.
        out: A .png, .svg, .pdf, .npz, .csv, .vtk or .safetensors file. By default landscape.png.
        root: The folder that holds the runs.
    """
    from thalweg.cli.diagnostics_commands import draw_landscape

    options = {"span": span, "normalization": normalization}
    return draw_landscape(
        checkpoints, root, code or CodeFlags(), measuring or MeasureFlags(), plane, out, options
    )


def diagnose(
    run: str,
    /,
    *,
    parts: Annotated[tuple[PartName, ...], Parameter(name="--part", show_default=False)] = (),
    layer: str | None = None,
    out: Path | None = None,
    root: Path = ROOT,
    code: CodeFlags | None = None,
    measuring: MeasureFlags | None = None,
) -> int:
    """Measure landscapes, curvature and an embedding, of a run or of any trainer's checkpoints.

    Args:
        run: Its path, its id, or a part of its id. Or a folder or a quoted pattern of checkpoints.
        parts: What to measure. Repeat it for several. By default pca, random, spectrum, embedding.
        layer: The layer whose output is embedded. By default the last one's input.
        out: For checkpoints, where to make the folder of results. By default here.
        root: The folder that holds the runs.
    """
    from thalweg.cli.diagnostics_commands import diagnose_source

    return diagnose_source(
        run, root, code or CodeFlags(), measuring or MeasureFlags(), parts, layer, out
    )


def report(*runs: str, root: Path = ROOT, out: Path | None = None) -> None:
    """Write one HTML file that explains a run, or compares several. Print its findings and path.

    Args:
        runs: Paths, ids or folders of runs. Without any, all under the root.
        root: The folder that holds the runs.
        out: The file to write. By default it goes beside the runs' own files.
    """
    folders = list(chosen_runs(runs, root))

    from thalweg.cli.report_command import write_report

    write_report(folders, out)
