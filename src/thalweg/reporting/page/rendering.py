"""The page's HTML, from the templates beside this file."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from thalweg.core.notices import printable
from thalweg.reporting import comparison, ending, overview
from thalweg.reporting.charts.chart import colour_and_variant
from thalweg.reporting.family import parent_of
from thalweg.reporting.page.cards import review_of
from thalweg.reporting.page.explanations import explanation_blocks
from thalweg.reporting.page.galleries import galleries
from thalweg.reporting.page.panels import Section
from thalweg.reporting.page.relatives import describe_parent, forks_section
from thalweg.reporting.page.sections import sections
from thalweg.reporting.run_data import RunData
from thalweg.runs import wording


def run_page(run: RunData) -> str:
    """Write the report of one run."""
    record, settings = run.record, overview.settings(run)
    del settings["model"], settings["parameters"]
    byline = [f"{record.model}, {wording.counted(record.parameters, 'parameter')}"]
    if record.starts:
        started = datetime.fromisoformat(record.starts[0]["time"])
        byline += [wording.machine(record.starts[-1]), f"started {_timestamp(started)}"]
    if record.name:
        byline.append(run.id)
    parent = parent_of(run)
    blocks, explanations_note = explanation_blocks(run)
    return _render(
        "run.html",
        [run],
        sections([run], {}, parent.run if parent else None),
        settings,
        run=run,
        byline=byline,
        origin=describe_parent(run, parent) if parent else "",
        tiles=overview.tiles(run),
        notices=ending.notices(run),
        review=review_of(run, explained={block.step for block in blocks}),
        explanations=blocks,
        explanations_note=explanations_note,
        forks=forks_section(run),
    )


def comparison_page(runs: Sequence[RunData]) -> str:
    """Write the report of several runs."""
    reviews = [review_of(run, runs=len(runs)) for run in runs]
    columns = comparison.table(runs, [review.checks for review in reviews])
    groups = comparison.grouped_by_seed(runs)
    return _render(
        "comparison.html",
        runs,
        sections(runs, groups),
        comparison.common_settings(runs),
        reviews=reviews,
        columns=columns,
        csv=comparison.as_csv(columns),
        group_columns=comparison.group_table(groups) if groups else [],
        group_csv=comparison.as_csv(comparison.group_table(groups, for_csv=True)),
        differing_code=comparison.differing_code(runs),
    )


def _render(
    template: str,
    runs: Sequence[RunData],
    charts: Sequence[Section],
    settings: Mapping[str, Any],
    **values: Any,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        finalize=_escaped,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"spelled": overview.spelled, "counted": wording.counted}
    environment.filters["joined"] = ", ".join  # plain text, unlike `join`, so it is escaped as such
    environment.globals["colour_and_variant"] = colour_and_variant
    chosen, defaults = overview.chosen_and_defaults(settings)
    return environment.get_template(template).render(
        runs=runs,
        sections=charts,
        galleries=galleries(runs),
        chosen=chosen,
        defaults=defaults,
        version=importlib.metadata.version("thalweg"),
        now=_timestamp(datetime.now(UTC)),
        style=_source("report.css"),
        script=_source("report.js"),
        plotly=get_plotlyjs(),
        **values,
    )


def _source(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _escaped(value: Any) -> Any:
    """Spell out control characters, which could reorder the page, and those that UTF-8 lacks."""
    return " ".join(map(printable, value.split("\n"))) if type(value) is str else value


def _timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
