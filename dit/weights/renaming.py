"""Parameter names between formats."""

from collections.abc import Mapping


def rename(name: str, replacements: Mapping[str, str]) -> str:
    """In order, so a longer name must come before one that it contains."""
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name
