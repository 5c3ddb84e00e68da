"""Translate parameter names between checkpoint formats."""

from collections.abc import Mapping


def rename(name: str, replacements: Mapping[str, str]) -> str:
    """Apply the replacements in order. A name must therefore come before any shorter name that it contains."""
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name
