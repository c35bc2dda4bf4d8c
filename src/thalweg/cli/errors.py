"""Telling a mistake in the settings from a failure in the user's code."""

import traceback
from pathlib import Path

from thalweg.core.fingerprint.origin import is_library_file
from thalweg.core.notices import logger


def print_error(error: BaseException, job: Path | None) -> None:
    """Print one line for an error of Thalweg's own checks, and a traceback for any other."""
    sources = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    refused = (
        isinstance(error, ValueError | TypeError | OSError)
        and Path(sources[-1]).is_relative_to(Path(__file__).parents[1])
        and all(map(is_library_file, sources))
    )
    if refused:
        logger.info(
            " ".join([f"{job}: {error}" if job else str(error), *getattr(error, "__notes__", ())])
        )
    else:
        traceback.print_exception(error)
