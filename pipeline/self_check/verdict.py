"""Which path a stage computes by, and why. A verdict is kept beside the compiled code, for the next start."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel

from dit.execution import Execution
from infra.compiled import store
from pipeline.identity.code import current_code
from pipeline.identity.content import fingerprint
from pipeline.settings.site import compiled_folder


class Verdict(BaseModel, frozen=True):
    execution: Execution
    stepped_down: tuple[str, ...] = ()
    """What failed, a sentence for each step down."""
    tracebacks: tuple[str, ...] = ()

    @classmethod
    def read(cls, file: Path) -> Self | None:
        with suppress(OSError, ValueError):
            return cls.model_validate_json(file.read_bytes())
        return None

    def write(self, file: Path) -> None:
        store(file, self.model_dump_json(indent=2).encode())

    @property
    def is_lasting(self) -> bool:
        """A full disk, or a GPU that another process had filled, says nothing about the next start."""
        return not any(cause in reason for reason in self.stepped_down for cause in ("[Errno", "out of memory"))

    @property
    def recorded(self) -> dict[str, Any]:
        """The entries for the settings of a folder that is computed in this way."""
        return {
            "compile": self.execution.compile,
            "kernels": self.execution.kernels,
            "stepped_down": list(self.stepped_down),
        }


def verdict_file(work: object) -> Path:
    """A verdict holds for one piece of work while the libraries and our code are unchanged."""
    libraries = [str(torch.__version__)]
    for library in ("triton", "deepspeed"):
        with suppress(PackageNotFoundError):
            libraries.append(version(library))
    return compiled_folder() / f"{fingerprint(repr(work), libraries, current_code().sources)}.json"
