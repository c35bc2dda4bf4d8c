"""Which settings and results a table of runs shows. Nothing here needs torch."""

from collections.abc import Mapping
from typing import Any


def recipe_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored recipe with its parameter groups numbered, so that each setting has a name.

    Example:
        >>> recipe_settings({"groups": [{"patterns": ["head.*"], "lr": 0.1, "optimizer": None}]})
        {'groups': {'0': {'patterns': ['head.*'], 'lr': 0.1}}}
    """
    groups = recipe.get("groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return dict(recipe)
    given = ({name: v for name, v in group.items() if v is not None} for group in groups)
    return {**recipe, "groups": {str(number): group for number, group in enumerate(given)}}


def is_main_result(name: str) -> bool:
    """Tell whether a metric is one of validation, or a training loss."""
    return name.startswith("val/") or (name.startswith("train/") and name.endswith("/loss"))
