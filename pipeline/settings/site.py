"""The site file, written once for each cluster: where things are, and defaults that suit its machines."""

import os
from pathlib import Path

from pydantic import PositiveInt

from pipeline.settings.base import LocalPath, Settings, validate
from pipeline.settings.stages import EncodeSettings, SampleSettings, TrainSettings
from pipeline.settings.yaml_file import read_yaml

EMBEDDED_SOURCE = Path("embedded:fashion-mnist")
EMBEDDED_SIZE = 32
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}


class Site(Settings):
    imagenet: LocalPath | None = None
    """The folder of ImageNet's training classes."""
    data: LocalPath = Path("data")
    """Where latent shards go."""
    runs: LocalPath = Path("runs")
    """Where runs go."""
    inception_weights: LocalPath | None = None
    """The 2015 Inception's file, for machines that cannot download it."""
    ranks_per_node: PositiveInt | None = None
    """Processes on one machine."""
    encode: EncodeSettings = EncodeSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()

    def latents_folder(self, source: Path | None, size: int) -> Path:
        """Where `dit encode` writes and `dit train` reads when no folder is named. No source means ImageNet."""
        if source == EMBEDDED_SOURCE:
            name = "fashion-mnist"
        elif source is None or (self.imagenet and source.resolve() == self.imagenet.resolve()):
            name = "imagenet"
        else:
            folder = source.resolve()
            name = f"{folder.parent.name}-{folder.name}" if folder.name in SPLIT_NAMES else folder.name
        return self.data / f"{name}-{size}"


def site_file() -> Path:
    return Path(os.environ.get("DIT_SITE") or "~/.config/dit-suite/site.yaml").expanduser()


def load_site() -> Site:
    file = site_file()
    if not file.exists() and not os.environ.get("DIT_SITE"):
        return Site()
    return validate(Site, read_yaml(file), str(file))
