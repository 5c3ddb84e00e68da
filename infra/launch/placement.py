"""Where and how jobs are to run, as opposed to what they compute."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

LauncherName = Literal["local", "slurm", "ray"]
_MOST_CPUS_BY_DEFAULT = 8


@dataclass(frozen=True, kw_only=True)
class Placement:
    launcher: LauncherName = "local"
    nodes: int | None = None
    ranks_per_node: int | None = None
    cpus_per_rank: int | None = None
    detach: bool = False
    sbatch_options: dict[str, str | bool] = field(default_factory=dict)
    jobs_folder: Path = Path()
    """The folder for Slurm's logs and the frozen code. Every node must see it."""
    packages: tuple[Path, ...] = ()
    """The folders of the code that jobs run."""
    fruitless_restarts: int = 3
    stall_seconds: float = 1800
    prometheus_targets: Path | None = None
    prometheus_address: str = "127.0.0.1"

    def cpus_for_a_rank(self, available: int) -> int:
        return self.cpus_per_rank or max(1, min(_MOST_CPUS_BY_DEFAULT, available))

    def copy_code(self, folder: Path) -> None:
        """Copy the bytecode too, which saves the job compiling it. `*.pyc.*` is bytecode that is being written."""
        for package in self.packages:
            shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("*.pyc.*"))

    def with_code_in(self, folder: Path) -> Self:
        return replace(self, packages=tuple(folder / package.name for package in self.packages))
