import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import Script

COMMAND = Path(sys.executable).with_name("thalweg")


@pytest.mark.slow
def test_the_demo_trains_once(command):
    first, second = command.run("demo"), Script(COMMAND).run_in_new_interpreter("demo")
    assert float(re.search(r"Accuracy: ([\d.]+)%", first.out)[1]) >= 97
    report = Path(re.search(r"Report: (.+)", first.out)[1])
    assert report.read_text().count("<figcaption>Contour map") == 2
    assert "epoch 1/" in first.err
    assert "epoch" not in second.err
    assert "finished" in second.out
    assert second.out.endswith(first.out)


def test_a_root_that_cannot_be_written_gets_one_line(here):
    (line,) = here("demo", "--root", f"{__file__}/runs", code=1).err.splitlines()
    assert "Cannot write runs to" in line


def test_an_error_shows_although_logging_is_switched_off(here, monkeypatch):
    monkeypatch.setattr(logging.getLogger("thalweg"), "disabled", True)
    assert "Cannot write runs to" in here("demo", "--root", f"{__file__}/runs", code=1).err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", COMMAND, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "demo" in done.stdout
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)
