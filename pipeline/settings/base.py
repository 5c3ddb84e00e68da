"""What all settings share: strictness, layering, and errors that name the setting."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeGuard

from pydantic import (
    BaseModel,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)

from dit.settings import Settings as Settings
from infra.errors import UserError
from infra.storage.files import Location, locate
from pipeline.settings.yaml_file import line_of, read_yaml

_OTHER_TOOLS_NAMES = {
    "time": "time_limit",
    "batch_size": "global_batch",
    "lr": "learning_rate",
    "epochs": "steps",
    "image_size": "size",
}


def _local_path(value: Any) -> Any:
    if isinstance(value, str) and "://" in value:
        raise ValueError("it must be a path on this machine, not a URL")
    return locate(str(value)) if isinstance(value, str | Path) else value


def _location(value: Any) -> Location:
    if isinstance(value, Location):
        return value
    if not isinstance(value, str):
        raise ValueError("it should be a path. Put it in quotes")
    return locate(value)


LocalPath = Annotated[Path, BeforeValidator(_local_path)]
AnyPath = Annotated[Location, PlainValidator(_location), PlainSerializer(str)]
"""A path on this machine, or under s3://."""


def is_section(annotation: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, setting by setting."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both_sections = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
            merged[name] = merge(merged[name], value) if both_sections else value
    return merged


def read_settings[Model: BaseModel](schema: type[Model], file: Path) -> Model:
    if isinstance(content := read_yaml(file), dict):  # a section whose lines are all commented out is empty, not null
        content = {
            name: value for name, value in content.items() if value is not None or name not in schema.model_fields
        }
    return validate(schema, content, str(file), file)


def validate[Model: BaseModel](schema: type[Model], values: Any, origin: str, file: Path | None = None) -> Model:
    """With the `file` that the values are from, an error gives its line, and extensions are found beside it."""
    try:
        return schema.model_validate(values, context=file)
    except ValidationError as failure:
        sentences = []
        for error in failure.errors():
            line = file and error["loc"] and line_of(file, ".".join(map(str, error["loc"])))
            sentences.append(f"{origin}{f', line {line}' if line else ''}: {_explain(schema, error)}")
        raise UserError("\n".join(sentences)) from None


def _explain(schema: type[BaseModel], error: Mapping[str, Any]) -> str:
    name = ".".join(map(str, error["loc"]))
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "invalid_key" or (error["type"] == "extra_forbidden" and error["loc"][-1].isdecimal()):
        return f"`{name}` is not a setting's name. Inside braces a comma ends a value, so write 400_000, not 400,000."
    if error["type"] == "extra_forbidden":
        nearest = _nearest(name, _names(schema))
        if "\xa0" in name:
            return (
                f"`{name.strip()}` is indented with no-break spaces, as pasted text often is. Replace them with spaces."
            )
        if nearest == name:
            return f"`{name}` must be written in its section, as `{name.replace('.', ': {', 1)}: ...}}`."
        return f"there is no setting `{name}`. " + (
            f"Did you mean `{nearest}`?" if nearest else "docs/reference.md or --help lists them."
        )
    if error["type"] == "model_type":
        reason = "it should be a section of `name: value` lines"
    if error["type"] == "dict_type":
        reason = "it should be `{key: value}`"
    if error["type"] == "missing":
        return f"`{name}` is missing."
    return f"`{name}` is {error['input']!r}, but {reason}." if name else f"{reason}."


def _names(schema: type[BaseModel], prefix: str = "") -> list[str]:
    names = []
    for name, field in schema.model_fields.items():
        names.append(prefix + name)
        if is_section(field.annotation):
            names += _names(field.annotation, f"{prefix}{name}.")
    return names


def _nearest(name: str, known: list[str]) -> str | None:
    """Judged by the last word, in its own section first, so that a setting in the wrong section is found too."""
    section, _, word = name.rpartition(".")
    for candidates in ([other for other in known if other.rpartition(".")[0] == section], known):
        by_word = {other.rpartition(".")[2]: other for other in candidates}
        if matches := difflib.get_close_matches(_OTHER_TOOLS_NAMES.get(word, word), by_word, n=1, cutoff=0.7):
            return by_word[matches[0]]
    return None
