"""Notices go through `logging`, and show once whatever the program has set up."""

import pytest

SCRIPT = """
import logging, torch
{setup}
import thalweg as tw

data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.eye(2), torch.eye(2)))
tw.fit(lambda: torch.nn.Linear(2, 2), "l2_loss", data, tw.Recipe(steps=1), progress=False)
"""


def test_a_notice_is_a_record_of_the_logger_and_a_line_on_standard_error(caplog, capsys):
    exec(SCRIPT.format(setup=""), {})
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("thalweg", "INFO")
    assert capsys.readouterr().err == f"thalweg: {record.getMessage()}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "starts"),
    [
        ("logging.basicConfig(format='mine %(name)s: %(message)s')", ["mine thalweg"]),
        ("logging.basicConfig(filename='log.txt')", ["thalweg"]),
        ("logging.getLogger('thalweg').setLevel(logging.WARNING)", []),
    ],
    ids=["own handler", "file", "silenced"],
)
def test_a_programs_own_logging_is_respected(script, setup, starts):
    lines = script(SCRIPT.format(setup=setup)).run().err.splitlines()
    assert [line.partition(": New run")[0] for line in lines] == starts
