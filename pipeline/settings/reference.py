"""Prints docs/reference.md from the settings themselves: `make reference`."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pipeline.settings.base import is_section
from pipeline.settings.recipe import Recipe, RecipeFile
from pipeline.settings.site import Site
from pipeline.settings.text import TEXT_DEFAULTS, NllSettings
from pipeline.sweeps.file import SweepFile

_INTRODUCTION = """# Settings reference

`make reference` writes this page from the code. [Settings](settings.md) says how files and flags combine.
A key such as `global_batch` is the flag `--global-batch`. A switch is turned off by `--no-NAME`.
"""


def reference() -> str:
    tables = [_table("A recipe", RecipeFile)]
    tables += [
        _table(f"`{name}`", field.annotation, TEXT_DEFAULTS.get(name))
        for name, field in Recipe.model_fields.items()
        if is_section(field.annotation)
    ]
    tables += [
        _table("`dit nll`", NllSettings),
        _table("A sweep, beside a recipe's keys", SweepFile, without=RecipeFile),
    ]
    tables += [_table("The site file", Site)]
    tables += [
        _table(f"`{name}`, in the site file", Site.model_fields[name].annotation) for name in ("slurm", "prometheus")
    ]
    return "\n".join([_INTRODUCTION, *tables])


def _table(title: str, schema: Any, for_text: dict | None = None, without: type[BaseModel] | None = None) -> str:
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in schema.model_fields.items():
        if is_section(field.annotation) or (without and name in without.model_fields):
            continue
        default = "" if field.default_factory or field.default in (None, {}, [], ()) else _code(field.default)
        if for_text and name in for_text:
            default = f"{default}; for text {_code(for_text[name])}".removeprefix("; ")
        choices = ", ".join(map(_code, _choices(field.annotation)))
        lines.append(f"| `{name}` | {default} | {field.description}{f' One of {choices}.' * bool(choices)} |")
    return "\n".join(lines) + "\n"


def _choices(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _choices(argument)


def _code(value: Any) -> str:
    plain = to_jsonable_python(value)
    return f"`{plain if isinstance(plain, str) else json.dumps(plain)}`"


if __name__ == "__main__":
    print(reference(), end="")
