"""What `explain` has stored, in findings and on the page."""

import base64
import json
import math

import pytest
import torch
import torch.nn.functional as F
from support.jobs import fit
from torch import nn
from torch.utils.data import DataLoader

import thalweg as tw

MARKUP = '</pre><img src=x onerror=alert(1)>{{7*7}}"'


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 1))


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def captioned(bad_targets):
    images = torch.rand(240, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    targets = images.mean((1, 2)).sum(1, keepdim=True)
    for index, value in bad_targets.items():
        targets[index] = value
    texts = [f"{MARKUP}\nnumber {index}" for index in range(240)]
    return DataLoader([*zip(images, targets, texts, strict=True)], 4)


def trained(bad_targets):
    job = net, loss, captioned(bad_targets)
    return fit(*job, tw.Recipe(epochs=1, lr=0.01, clip=10.0)), job


def advice(run):
    return {one.kind: one.next_step for one in tw.findings(run) if one.kind != "clipping"}


def edit(run, **changes):
    (path,) = (run.path / "explanations").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def explained():
    run, job = trained({123: 1e3})
    return run, tw.explain(run, *job, progress=False)


def test_only_the_findings_of_an_explained_step_lose_their_general_advice():
    run, job = trained({83: 1e3, 143: 1e3, 203: math.nan})
    before = advice(run)
    assert all("tw.explain finds the cause" in before[kind] for kind in ("spike", "overflow"))

    found = tw.explain(run, *job, step=21, progress=False)
    after = advice(run)
    assert after["spike"].startswith("Step 21 has been explained. The cause is in the data.")
    assert found.next_step in after["spike"]
    assert "lower lr" not in after["spike"]
    assert "tw.explain finds the cause at step 36" in after["spike"]
    assert after["overflow"] == before["overflow"]

    found = tw.explain(run, *job, step=51, progress=False)
    assert advice(run)["overflow"].endswith(found.next_step)


def test_the_page_shows_the_evidence_and_the_sample_on_a_phone(visit, explained):
    run, found = explained

    report = visit(tw.report(run), width=360)

    assert report.texts(".explanation h3") == ["Step 31: The cause is in the data."]
    assert report.texts(".explanation .evidence") == [found.evidence]
    assert report.texts(".explanation .next") == [f"Next step {found.next_step}"]
    assert report.texts(".explanation dd") == ["123", "“1”"]
    assert report.texts(".explanation pre") == [f"{MARKUP}\nnumber 123"]
    assert report.page.locator("main img").evaluate("image => image.naturalWidth") == 8
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    report.page.get_by_role("link", name="See the explanation of step 31").click()
    assert 0 < report.page.locator("#step-31").bounding_box()["y"] < 100


def test_stored_text_stays_text_and_only_a_png_is_an_image(visit, explained):
    run, _ = explained
    svg = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg"/>').decode()
    images = ['x" onerror="alert(1)', svg, "é"] * 4
    previews = [{"index": MARKUP, "caption": MARKUP, "image": image} for image in images]
    texts = {"evidence": [MARKUP], "next_step": MARKUP, "layers": [MARKUP]}
    edit(run, previews=previews, samples=[*range(1000)], **texts)

    report = visit(tw.report(run))

    assert report.page.locator("main img").count() == 0
    assert report.texts(".explanation .note") == [f"{MARKUP} Its image cannot be read."] * 8
    samples, layers = report.texts(".explanation dd")
    assert (samples.endswith("10, 11 and 988 more"), layers) == (True, f"“{MARKUP}”")


@pytest.mark.parametrize("change", [{"samples": 3}, {"evidence": [1]}, {"next_step": None}])
def test_a_damaged_explanation_costs_only_itself(explained, change):
    run, _ = explained
    edit(run, **change)
    with pytest.warns(Warning, match="Explain that step again"):
        page = tw.report(run).read_text()
    assert 'id="explanations"' not in page
    assert "tw.explain finds the cause" in page


def test_an_explanation_of_a_newer_format_is_named(explained):
    run, _ = explained
    edit(run, format=99)
    section = tw.report(run).read_text().partition('id="explanations"')[2].partition("</section")[0]
    assert "format 99" in section
