"""Components are the parts that a recipe chooses by name: networks, blocks, objectives, samplers and auxiliary losses.

A subclass registers itself by its name, as in `class Flow(Objective, name="flow")`. Ours and a user's do so alike.
"""

import hashlib
import linecache
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field

from dit import settings as typed
from dit.errors import ComponentError

_BUILT_IN = (
    "dit.models.dit",
    "dit.objectives.ddpm.samplers",
    "dit.objectives.flow.samplers",
    "dit.objectives.langflow.sampler",
    "dit.objectives.plaid.sampler",
)
_by_module: dict[str, list[type["Component"]]] = defaultdict(list)
_by_hash: dict[str, "Extension"] = {}
_importing = threading.RLock()


class Component:
    kind: ClassVar[str]
    name: ClassVar[str]
    Settings: ClassVar[type[typed.Settings]] = typed.Settings
    settings: Any

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__bases__:
            if issubclass(base, Component) and not issubclass(cls.Settings, base.Settings):
                raise TypeError(f"{cls.__name__}.Settings must be a subclass of {base.__name__}.Settings")
        if name:
            cls.name = name
            _by_module[cls.__module__].append(cls)


class Extension:
    """A user's Python file. It holds the text, so a job runs what was submitted, on any node and after any edit."""

    def __init__(self, path: Path, source: str) -> None:
        self.path, self.source, self.sha256 = path, source, hashlib.sha256(source.encode()).hexdigest()
        _by_hash.setdefault(self.sha256, self)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        path = Path(path).expanduser().absolute()
        try:
            return cls(path, path.read_text("utf-8-sig"))
        except OSError as error:
            raise ComponentError(f"Could not read the extension {path}: {error.strerror}.") from None
        except UnicodeError:
            raise ComponentError(f"{path} is not Python text in UTF-8. Save it as that.") from None

    def components(self) -> list[type[Component]]:
        """Run the file, once in each process, and return what it has registered."""
        name = f"dit_extension_{self.sha256[:16]}"
        with _importing:
            if name not in sys.modules:
                self._run(name)
        if not _by_module[name]:
            raise ComponentError(f'{self.path} adds no component. Name a class, as in `class A(Block, name="a")`.')
        return _by_module[name]

    def _run(self, name: str) -> None:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file = str(self.path)
        # Tracebacks, pydantic and Triton read the source, and the file may have changed or be on another machine.
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        try:
            exec(compile(self.source, file, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            _by_module.pop(name, None)
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            raise ComponentError(f"{file}, line {line}: {type(error).__name__}: {error}") from error

    def __reduce__(self) -> tuple:
        return Extension, (self.path, self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extension) and other.sha256 == self.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"Extension({self.sha256})"


class Choice(BaseModel, frozen=True):
    """What weights and results record of an extension's component. It names the code, and holds none."""

    file: str = Field(pattern=r"^[^/]+$")
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    settings: dict[str, Any] = {}

    @property
    def identity(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude={"file"}).encode()).hexdigest()[:16]

    @property
    def extension(self) -> Extension | None:
        """The file, if this process has been given it."""
        return _by_hash.get(self.sha256)


def built_in[Kind: Component](kind: type[Kind]) -> list[type[Kind]]:
    with _importing:
        for module in _BUILT_IN:
            import_module(module)
    ours = (each for module, found in list(_by_module.items()) if module.startswith("dit.") for each in found)
    return [each for each in ours if issubclass(each, kind)]


def find[Kind: Component](kind: type[Kind], name: str, choices: Mapping[str, Choice]) -> type[Kind]:
    candidates: Iterable[type[Component]] = built_in(kind)
    if choice := choices.get(name):
        if not choice.extension:
            raise ComponentError(f"The {kind.kind} `{name}` needs the extension {choice.file}.")
        candidates = choice.extension.components()
    for each in candidates:
        if each.name == name and issubclass(each, kind):
            return each
    ours = ", ".join(each.name for each in built_in(kind))
    raise ComponentError(
        f"There is no {kind.kind} `{name}`. {f'Choose one of {ours}, or name' if ours else 'Name'} "
        "the file that adds it in `extensions`."
    )


def create[Kind: Component](
    component: type[Kind], choices: Mapping[str, Choice], *arguments: Any, shared: Mapping[str, Any] | None = None
) -> Kind:
    """A constructor takes its settings last. Ours have theirs among the `shared` ones of a recipe's section."""
    values = {name: value for name, value in (shared or {}).items() if name in inherited_settings(component)}
    own = choices[component.name].settings if component.name in choices else {}
    return component(*arguments, component.Settings(**values | own))  # type: ignore[call-arg]


def inherited_settings(component: type[Component]) -> set[str]:
    """Name the settings that it has from our classes, which keep their usual keys. A new default makes one its own."""
    ours: Any = next(each for each in component.__mro__ if each.__module__.startswith("dit."))
    fields = component.Settings.model_fields
    return {name for name, field in ours.Settings.model_fields.items() if field.default == fields[name].default}
