"""Which results a table of runs shows. Nothing here needs torch."""


def is_main_result(name: str) -> bool:
    """Tell whether a metric is one of validation, or a training loss."""
    return name.startswith("val/") or (name.startswith("train/") and name.endswith("/loss"))
