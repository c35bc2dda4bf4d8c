from pathlib import Path

from support.jobs import fit, loader

import thalweg as tw
from thalweg.runs import maintenance


def test_cleaning_a_linked_folder_drops_only_the_runs_own_files():
    run = fit()
    (run.path / "checkpoints").rename("scratch")
    (run.path / "checkpoints").symlink_to(Path("scratch").absolute())
    Path("scratch/notes.txt").write_text("someone else's")
    assert maintenance.clean(run.path, ["checkpoints"]) > 0
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["notes.txt"]


def test_a_report_is_set_aside_once_its_run_changes():
    report = fit().path / "report.html"
    for change in ({"val": loader()}, {"recipe": tw.Recipe(epochs=3), "resume": report.parent}):
        report.write_text(str(change))
        fit(**change)
        assert not report.exists()
        assert report.with_name("report-outdated.html").read_text() == str(change)
    report.write_text("present")
    assert fit(**change).steps_trained == 0
    assert report.exists()


def test_a_finished_run_that_has_lost_the_end_of_its_evidence_is_named():
    run = fit()
    assert maintenance.damage(run.path) == []
    for path in (paths := [run.path / "inputs.jsonl", run.path / "digests.bin"]):
        path.write_bytes(path.read_bytes()[:-1])
    assert [problem.split()[0] for problem in maintenance.damage(run.path)] == [*map(str, paths)]
