"""The verdict, the checks that `diagnose` has stored, and how a run ended."""

import base64
import io
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from support.jobs import StopAt, fit, loader, only_run
from torch import nn

import thalweg as tw
from thalweg.reporting.ending import notices
from thalweg.reporting.findings.verdict import verdict_on
from thalweg.reporting.run_data import RunData
from thalweg.runs.explanations import Preview
from thalweg.runs.finding import Finding
from thalweg.runs.record import Record
from thalweg.runs.stored_checks import StoredChecks

MARKUP = '</code></pre><img src=x onerror=alert(1)>{{7*7}}"'
CALL = "tw.diagnose(run, loss, data, train=train)"
SOFTMAX = Finding(
    kind="double_softmax",
    severity="problem",
    title="The loss takes a softmax twice.",
    evidence="Its input sums to 1.",
    next_step="Return the logits.",
    location=f"/home/ada/{'project/' * 12}net.py:42",
    code=f"return self.head({'features_' * 12}).softmax(-1)  # {MARKUP}",
    layers=(MARKUP,),
)


def trained(steps=60, **options):
    return fit(recipe=tw.Recipe(steps=steps, lr=0.05), **options)


def store(run, *findings, **changes):
    content = {
        "step": int(run.history["step"][-1]),
        "inputs": "digest",
        "passed": ["No broadcast in the loss"],
        "untested": {"No look at the future": "the inputs are no sequences"},
        "previews": {},
    }
    StoredChecks(findings=[*findings], **content | changes).save(run.path)
    return run


def verdict(run):
    return verdict_on(RunData(run), tw.findings(run))


@pytest.mark.slow
def test_a_newcomer_gets_from_the_first_screen_to_the_line_and_the_samples(visit):
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "PNG")
    previews = [
        Preview(index="999", caption="Loss 9.", image=base64.b64encode(image.getvalue()).decode()),
        Preview(index="998", caption=MARKUP, text=MARKUP),
    ]
    indices = (*range(999, 0, -1), MARKUP)
    words = dict.fromkeys(("title", "evidence", "next_step"), MARKUP)
    suspects = Finding(kind="suspect_samples", samples=indices, **words)
    checks = {"passed": [MARKUP], "untested": {MARKUP: MARKUP}}
    run = store(trained(), suspects, SOFTMAX, previews={"suspect_samples": previews}, **checks)

    report = visit(tw.report(run), width=360)

    assert report.texts(".verdict.problem h2") == ["The checks found 1 problem and 1 warning."]
    assert report.texts(".verdict li") == [f"{SOFTMAX.title} net.py:42", MARKUP]
    link, code = report.page.get_by_role("link", name=SOFTMAX.title), ".source code"
    assert link.bounding_box()["y"] < 500
    link.click()
    box = report.page.locator(code).bounding_box()
    assert 0 < box["y"] < box["y"] + box["height"] < 720
    assert report.texts(f".location, {code}") == [SOFTMAX.location, SOFTMAX.code]
    assert "monospace" in report.page.locator(code).evaluate("e => getComputedStyle(e).fontFamily")
    assert report.texts(".layers p") == report.texts("article .gallery pre") == [MARKUP]
    assert report.page.locator(".samples p:visible").count() == 1
    report.page.get_by_text("988 more").click()
    assert ", ".join(report.texts(".samples p:visible")) == ", ".join(map(str, indices))
    assert report.page.locator("main img").evaluate("image => image.naturalWidth") == 8
    assert MARKUP in report.texts(".passed li:visible")
    assert f"“{MARKUP}”: {MARKUP}." in report.texts(".untested li:visible")
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_only_a_run_whose_curves_and_job_were_checked_is_green(visit):
    names = ["checked", "unchecked", "short", "cut", "wrong"]
    checked, _, short, cut, wrong = runs = [
        trained(3 if name == "short" else 60, name=name) for name in names
    ]
    for run in (checked, short, cut):
        store(run)
    store(wrong, SOFTMAX)
    (cut.path / "metrics.jsonl").unlink()

    report = visit(tw.report(runs), width=360)

    cells = report.page.locator("td .severity")
    assert cells.evaluate_all("all => all.map(one => [one.classList[1], one.textContent])") == [
        ["clear", "5 checks passed"],
        ["neutral", "only curves checked"],
        ["neutral", "too short to judge"],
        ["warning", "metrics damaged"],
        ["problem", "1 problem"],
    ]
    green, neutral, *_ = report.texts(".verdict > p")
    assert "Other mistakes are possible." in green
    assert CALL in neutral
    report.page.get_by_text(SOFTMAX.title).click()
    assert report.texts(".source code:visible") == [SOFTMAX.code]
    assert report.page.locator("main img").count() == 0
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    assert tw.findings(checked) == []


def test_no_kind_of_damage_to_the_metrics_passes_for_health():
    run = store(trained(val=loader()))
    path = run.path / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    assert verdict(run).tone == "clear"
    for damaged, reason in (
        ([], "lacks all"),
        (lines[:-6], "lacks some"),
        (lines[:20] + lines[21:], "lacks some"),
        (lines[:-1], "does not match its checksum"),  # the last validation
        (['{"step": 1, "train/loss": "x"}\n'], "cannot be read"),
    ):
        path.write_text("".join(damaged))
        assert verdict(run).short == "metrics damaged"
        assert reason in tw.findings(run).untested["No loss spikes"]
    assert "The metrics are missing or damaged." in tw.report(run).read_text()


def test_checks_that_are_old_incomplete_or_damaged_say_so():
    run = store(trained(), SOFTMAX, step=20)
    assert "checked at step 20, and the run is now at step 60" in tw.findings(run)[0].evidence
    for changes, short in (
        ({"step": 20}, "checked earlier"),
        ({"inputs": ""}, "partly checked"),
        ({"passed": []}, "only curves checked"),
    ):
        found = verdict(store(run, **changes))
        assert (found.tone, found.short) == ("neutral", short)
    for content, reason in (("{", "is damaged"), ('{"format": 99}', "format 99")):
        (run.path / "diagnostics" / "checks.json").write_text(content)
        found = tw.findings(run)
        assert reason in found.untested["The code and the data"]
        assert "No loss spikes" in found.passed
        assert verdict(run).tone == "neutral"


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


def test_a_cause_comes_before_its_effects_and_its_layers_are_named_once():
    def net():
        return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), Detach(), nn.Linear(6, 3))

    run = fit(net)
    (symptom,) = tw.findings(run)
    assert (symptom.severity, symptom.layers) == ("problem", ("0", "1"))
    assert tw.findings(store(run, SOFTMAX)) == [SOFTMAX, symptom]
    cause = replace(SOFTMAX, kind="no_gradient", layers=("0.weight",))
    assert [one.layers for one in tw.findings(store(run, cause))] == [("0.weight",), ("1",)]
    found = tw.findings(store(run, cause := replace(cause, layers=("0", "1"))))
    assert found == [cause]
    assert "Every layer learns" not in found.passed


def signalled(number, error):
    with pytest.raises(error):
        fit(
            hooks=[lambda result: result.step == 3 and signal.raise_signal(number)],
            root=str(number),
        )
    return only_run(str(number))


def rerecorded(run, **changes):
    folder = shutil.copytree(run.path, Path("copy").absolute(), dirs_exist_ok=True)
    replace(Record.read(run.path), **changes).write(folder)
    return tw.Run.open(folder)


def test_a_run_that_stopped_early_or_is_not_exact_says_why(visit):
    recipe = tw.Recipe(epochs=9, lr=0.0, early_stopping=tw.EarlyStopping(patience=2))
    patient, terminated = fit(recipe=recipe, val=loader()), signalled(signal.SIGTERM, SystemExit)
    reasons = {
        patient: "at step 15 of 45, since val/loss had not improved for 2 validations",
        fit(callbacks=[StopAt(4)]): "at step 4 of 10, since a callback has called stop().",
        terminated: "at step 3 of 10, since it received SIGTERM. Start the job again",
        signalled(signal.SIGINT, KeyboardInterrupt): "since it received Ctrl-C",
    }
    for run, reason in reasons.items():
        assert reason in notices(RunData(run))[0]
    killed = rerecorded(terminated, status="running", stop_reason=None)
    assert "its process was killed" in notices(RunData(killed))[0]
    on_time = fit(callbacks=[StopAt(10)])
    assert notices(RunData(on_time)) == []
    # Without a reason, as an earlier release has left it.
    old = rerecorded(patient, stop_reason=None, nondeterministic=["put_"])

    stopped, inexact = visit(tw.report(old)).texts(".notice")

    assert reasons[patient] in stopped
    assert inexact.startswith("This run is not exact")
    assert inexact.endswith("because of put_.")
    rows = visit(tw.report([old, on_time])).download("Download as CSV")
    assert {(row["stopped early since"][:8], row["exact"]) for row in rows} == {
        ("val/loss", "False"),
        ("", "True"),
    }
