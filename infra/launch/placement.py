"""Where and how jobs are to run, as opposed to what they compute."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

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
    """For Slurm's logs and the frozen code. Every node must see it."""
    packages: tuple[Path, ...] = ()
    """The code that jobs run."""
    fruitless_restarts: int = 3
    stall_seconds: float = 1800
    prometheus_targets: Path | None = None
    prometheus_address: str = "127.0.0.1"

    def cpus_for_a_rank(self, share_of_its_node: int) -> int:
        return self.cpus_per_rank or max(1, min(_MOST_CPUS_BY_DEFAULT, share_of_its_node))

    def copy_code(self, folder: Path) -> None:
        for package in self.packages:
            shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
