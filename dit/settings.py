"""The base of all typed settings. Each field is a key in a recipe and a flag, and its docstring is the flag's help."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_truth_as_number(cls, value: Any, convert: Callable[[Any], Any]) -> Any:
        converted = convert(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise ValueError("it should be a number")
        return converted

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Leave out defaults: a Slurm job is named by this, and must be found after an upgrade adds a setting."""
        return ((name, value) for name, value in self if value != type(self).model_fields[name].default)

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Any:
        """Take its own settings from those of a larger section."""
        return cls(**{name: value for name, value in values.items() if name in cls.model_fields})

    def given(self, section: type[BaseModel] | None = None) -> dict[str, Any]:
        """Return the values that someone set, as a layer for `merge`. With `section`, only those that it has too."""
        return self.model_dump(exclude_unset=True, include=set(section.model_fields) if section else None)
