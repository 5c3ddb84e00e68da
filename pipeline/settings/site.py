"""The site file, written once for each cluster: where things are, and defaults that suit its machines."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool, field_validator

from infra.launch.placement import LauncherName
from infra.launch.slurm.queue import seconds
from infra.storage.files import Location
from pipeline.settings.base import AnyPath, LocalPath, Settings, read_settings
from pipeline.settings.images import EncodeSettings, FidSettings
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.splits import SPLITS
from pipeline.settings.text import EMBEDDED_PROSE, GenPPLSettings, TokenizeSettings
from pipeline.settings.training import TrainSettings

EMBEDDED_SOURCE = Path("embedded:fashion-mnist")
EMBEDDED_SIZE = 32


class SlurmSettings(Settings, coerce_numbers_to_str=True):
    partition: str | None = None
    """Default: the cluster's."""
    account: str | None = None
    """As sbatch's --account."""
    qos: str | None = None
    """As sbatch's --qos."""
    time_limit: str | None = None
    """As sbatch's --time. A job that needs longer is requeued. Default: a day, or the partition's limit if lower."""
    options: dict[Annotated[str, Field(pattern=r"^(--)?[a-z][a-z_-]*$")], StrictBool | str] = {}  # noqa: RUF012
    """Other options of sbatch, by name, such as {constraint: h100, exclusive: true}."""
    logs: LocalPath | None = None
    """For logs and frozen code, on every node. Default: slurm/ in the runs folder, or here if that is on S3."""

    @field_validator("time_limit")
    @classmethod
    def _is_duration(cls, limit: str | None) -> str | None:
        if limit is not None and not seconds(limit):
            raise ValueError("it should be minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS")
        if limit and re.fullmatch(r"\d+:\d+", limit):
            raise ValueError(f"Slurm would read that as minutes and seconds. For hours, write {limit}:00")
        return limit

    def for_sbatch(self) -> dict[str, str | bool]:
        named = {"partition": self.partition, "account": self.account, "qos": self.qos, "time": self.time_limit}
        return {name.lstrip("-").replace("_", "-"): value for name, value in (named | self.options).items() if value}


class PrometheusSettings(Settings):
    enabled: bool = True
    """Every rank serves its metrics."""
    targets: LocalPath = Field(default_factory=lambda: cache_folder() / "targets")
    """The folder in which jobs announce themselves. Default: ~/.cache/dit-suite/targets."""
    address: str = "127.0.0.1"
    """What ranks listen on. A Prometheus on another machine needs 0.0.0.0."""


class Site(Settings):
    imagenet: AnyPath | None = None
    """ImageNet, in any form that `dit encode` reads."""
    openwebtext: AnyPath | None = None
    """The folder of OpenWebText's Parquet files or archives."""
    references: dict[PositiveInt, AnyPath] = {}  # noqa: RUF012
    """By image size, what samples of ImageNet are scored against: ADM's .npz files."""
    data: AnyPath = Path("data")
    """Where latent and token shards go."""
    runs: AnyPath = Path("runs")
    """Where runs go."""
    scratch: LocalPath | None = None
    """A folder on each node's own disk, to stage shards in. Default: the temporary folder, for shards on S3 only."""
    inception_weights: LocalPath | None = None
    """The 2015 Inception's file, for machines that cannot download it."""
    launcher: LauncherName = "local"
    """Where the work runs."""
    nodes: PositiveInt | None = None
    """Machines for a job, under Slurm or Ray. Default: one."""
    ranks_per_node: PositiveInt | None = None
    """Processes on each. Default: one for each GPU, or one."""
    cpus_per_rank: PositiveInt | None = None
    """Under Slurm and Ray. Default: a GPU's share of its node, up to 8."""
    stall_minutes: PositiveFloat = 30
    """Under Slurm and Ray, a rank that makes no progress for this long counts as hung."""
    fruitless_restarts: NonNegativeInt = 3
    """How many restarts in a row, after faults, may save nothing new before a job gives up."""
    slurm: SlurmSettings = SlurmSettings()
    prometheus: PrometheusSettings = Field(default_factory=PrometheusSettings)
    encode: EncodeSettings = EncodeSettings()
    tokenize: TokenizeSettings = TokenizeSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    fid: FidSettings = FidSettings()
    genppl: GenPPLSettings = GenPPLSettings()

    def latents_folder(self, source: Location | None, encode: EncodeSettings) -> Location:
        """Where `dit encode` writes and `dit train` reads when no folder is named. No source means ImageNet."""
        split = [] if encode.split in (None, "train") else [encode.split]
        crops = [Path(encode.vae).name, "crops"] if encode.crops else []
        return self.data / "-".join([_name_of(source, self.imagenet, "imagenet"), *split, str(encode.size), *crops])

    def tokens_folder(self, source: Location | None, tokenizer: str) -> Location:
        """The same for `dit tokenize`. No source means OpenWebText."""
        return self.data / f"{_name_of(source, self.openwebtext, 'openwebtext')}-{re.split('[/:]', tokenizer)[-1]}"


def _name_of(source: Location | None, usual: Location | None, usual_name: str) -> str:
    if source in (EMBEDDED_SOURCE, EMBEDDED_PROSE):
        return str(source).removeprefix("embedded:")
    if source is None or (usual and source.resolve() == usual.resolve()):
        return usual_name
    folder = source.resolve()
    return f"{folder.parent.name}-{folder.name}" if folder.name in SPLITS else folder.name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dit-suite"


def compiled_folder() -> Path:
    return cache_folder() / "compiled"


def site_file() -> Path:
    return Path(os.environ.get("DIT_SITE") or "~/.config/dit-suite/site.yaml").expanduser()


def load_site() -> Site:
    file = site_file()
    if not file.exists() and not os.environ.get("DIT_SITE"):
        return Site()
    return read_settings(Site, file)
