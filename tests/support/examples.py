"""Running the examples, and reading what they print and write."""

import re
from pathlib import Path

from matplotlib.image import imread

import thalweg as tw
from support.processes import Script

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return Script(EXAMPLES / f"{name}.py")


def numbers_after(label, out):
    """The numbers on the rest of the line that `label` starts."""
    (line,) = re.findall(f"^{re.escape(label)}(.*)", out, re.MULTILINE)
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", line)]


def only_run(pattern="*"):
    (folder,) = Path("runs").glob(f"{pattern}-*")
    return tw.Run.open(folder)


def is_drawn(name):
    return imread(f"{name}.png").std() > 0


WORDS = ["the", "river", "follows", "its", "lowest", "line"]
PARAGRAPHS = [(WORDS * 4)[index % 6 :][: 2 + index % 7] for index in range(30)]
