"""The user's Python files, and the settings of the components that they add."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, ValidationInfo, create_model

from dit.components import Choice, Component, Extension, built_in, inherited_settings
from infra.errors import UserError
from pipeline.settings.base import Settings, validate


def _read(value: Any, info: ValidationInfo) -> Extension:
    if isinstance(value, Extension):
        return value
    if not isinstance(value, str | Path) or "://" in str(value):
        raise ValueError("it should be the path of a Python file on this machine")
    return Extension.read((info.context.parent if info.context else Path()) / Path(value).expanduser())


ExtensionFile = Annotated[Extension, PlainValidator(_read), PlainSerializer(lambda file: file, return_type=Any)]


class Extensible(Settings):
    extensions: Annotated[tuple[ExtensionFile, ...], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = ()
    """Python files that add components. Their own settings are `--components.NAME.SETTING`."""
    components: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """By name, the settings of those components."""

    def added(self) -> dict[str, tuple[type[Component], Extension]]:
        """By name, return each component with its file. Of two files that use one name, the later wins."""
        found: dict[str, tuple[type[Component], Extension]] = {}
        # A sampler may replace one of ours, as its samples record which file it is from.
        ours = [_role(each) for each in built_in(Component) if each.kind != "sampler"] if self.extensions else []
        for file in self.extensions:
            names = [each.name for each in file.components()]
            for each in file.components():
                if names.count(each.name) > 1 or _role(each) in ours:
                    raise UserError(f"{file.path}: the name `{each.name}` is taken. Give {each.__name__} another.")
                found[each.name] = (each, file)
        return found

    def choices(self, *names: str | None) -> dict[str, Choice]:
        """Return those of the named components that are from extensions, with their checked settings."""
        added = self.added()
        if unknown := self.components.keys() - added.keys():
            known = f"They add {', '.join(added)}." if added else "Name its file in `extensions`."
            raise UserError(f"`components.{min(unknown)}` is no component of the extensions. {known}")
        return {name: self.choice(*added[name]) for name in names if name and name in added}

    def choice(self, component: type[Component], file: Extension) -> Choice:
        name = component.name
        given, ours = self.components.get(name, {}), inherited_settings(component)
        if misplaced := given.keys() & ours:
            raise UserError(f"`{min(misplaced)}` keeps its usual section, and is not set in `components.{name}`.")
        # Nested as in a recipe, the settings are named in full by any error.
        schema: Any = component.Settings
        for key in (name, "components"):
            schema = create_model("Section", __base__=Settings, **{key: (schema, ...)})  # type: ignore[call-overload]
        checked: Any = validate(schema, {"components": {name: given}}, str(file.path))
        settings = getattr(checked.components, name).model_dump(mode="json", exclude=ours)
        return Choice(file=file.path.name, sha256=file.sha256, settings=settings)


def _role(component: type[Component]) -> tuple:
    return component.kind, component.name
