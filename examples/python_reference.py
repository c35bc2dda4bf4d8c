"""A text that every machine has: the language reference behind Python's own `help()`."""

import random
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """Each paragraph of prose as one line, in a fixed random order."""
    lines = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    # Some topics contain others, and a repeated paragraph could be both trained on and held out.
    prose = sorted({line for line in lines if len(line) > 80 and line.endswith(".")})
    random.Random(0).shuffle(prose)
    return prose
