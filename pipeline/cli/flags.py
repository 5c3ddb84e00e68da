"""Flags and help, made from a command's settings."""

import dataclasses
import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import tyro
from pydantic import BaseModel

from pipeline.settings.base import is_section, validate

POSITIONAL = object()
"""Marks a field, through `Annotated`, as an argument without a flag."""


def parse[Model: BaseModel](command: type[Model], name: str, arguments: Sequence[str]) -> Model:
    """The result's `given()` holds only what was typed, so that an absent flag never overrides a recipe."""
    ours, components = _split(arguments) if "components" in command.model_fields else (arguments, {})
    parsed: Any = tyro.cli(_flags(command), prog=name, args=ours, description=inspect.getdoc(command))
    return validate(
        command, _typed(dataclasses.asdict(parsed)) | ({"components": components} if components else {}), name
    )


def _split(arguments: Sequence[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Take out each `--components.NAME.SETTING VALUES`. Its type is known only once the extensions have been read."""
    ours, components, rest = [], defaultdict[str, dict[str, Any]](dict), list(arguments)
    while rest:
        if not (flag := re.fullmatch(r"--components\.([^.=]+)\.(no-)?([^=]+)(?:=(.*))?", word := rest.pop(0))):
            ours.append(word)
            continue
        values = [flag[4]] if flag[4] else list(takewhile(lambda value: not value.startswith("--"), rest))
        del rest[: 0 if flag[4] else len(values)]
        components[flag[1]][flag[3].replace("-", "_")] = (values[0] if len(values) == 1 else values) or not flag[2]
    return ours, dict(components)


def _flags(settings: type[BaseModel]) -> type:
    """Make a twin of `settings` in which every default is None."""
    fields: list[Any] = []
    own_first = sorted(settings.model_fields.items(), key=lambda item: item[0] not in inspect.get_annotations(settings))
    for name, field in own_first:
        name, kind = field.alias or name, _bare(field.annotation)
        if name == "components":
            continue
        if is_section(kind):
            section = _flags(kind)
            fields.append((name, section, dataclasses.field(default_factory=section)))
            continue
        hint = "" if field.default in (None, ()) or field.is_required() else f"(default: {field.default})"
        metavar = name.upper() if POSITIONAL in field.metadata else "PATH" if kind is Path else None
        markers: list[Any] = [tyro.conf.arg(help=field.description, help_behavior_hint=hint, metavar=metavar)]
        markers += [tyro.conf.Positional] if POSITIONAL in field.metadata else []
        kind = str if kind is Path else kind  # Path would fold "s3://" and "" into other paths before they are checked
        kind = tuple[str, ...] if name == "extensions" else kind
        if field.is_required():
            fields.append((name, Annotated[kind, *markers]))
        else:
            fields.append((name, Annotated[kind | None, tyro.conf.DisallowNone, *markers], None))
    return dataclasses.make_dataclass(settings.__name__, fields, kw_only=True, namespace={"__doc__": " "})


def _bare(annotation: Any) -> Any:
    """The type without its constraints and without None."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return _bare(next(option for option in get_args(annotation) if option is not NoneType))
    return annotation


def _typed(values: dict[str, Any]) -> dict[str, Any]:
    """An empty argument counts as absent: it is what `make` passes for a variable that is not set."""
    sections = {name: _typed(value) if isinstance(value, dict) else value for name, value in values.items()}
    return {name: value for name, value in sections.items() if value not in (None, "", {})}
