"""Flags and help, made from a command's settings."""

import dataclasses
import inspect
from collections.abc import Sequence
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
    parsed: Any = tyro.cli(_flags(command), prog=name, args=arguments, description=inspect.getdoc(command))
    return validate(command, _typed(dataclasses.asdict(parsed)), name)


def _flags(settings: type[BaseModel]) -> type:
    """A twin of `settings` in which every default is None."""
    fields: list[Any] = []
    own_first = sorted(settings.model_fields.items(), key=lambda item: item[0] not in inspect.get_annotations(settings))
    for name, field in own_first:
        name, kind = field.alias or name, _bare(field.annotation)
        if is_section(kind):
            section = _flags(kind)
            fields.append((name, section, dataclasses.field(default_factory=section)))
            continue
        hint = "" if field.default is None or field.is_required() else f"(default: {field.default})"
        metavar = name.upper() if POSITIONAL in field.metadata else "PATH" if kind is Path else None
        markers: list[Any] = [tyro.conf.arg(help=field.description, help_behavior_hint=hint, metavar=metavar)]
        markers += [tyro.conf.Positional] if POSITIONAL in field.metadata else []
        kind = str if kind is Path else kind  # Path would fold "s3://" and "" into other paths before they are checked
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
