"""The settings of the stages that only images have."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from dit.models.config import PIXELS_PER_LATENT
from dit.weights.native import DEFAULT_VAE
from infra.storage.files import Location
from pipeline.settings.base import AnyPath, LocalPath, Settings
from pipeline.settings.execution import ExecutionSettings
from pipeline.settings.splits import Split

ImageSize = Annotated[int, Field(gt=0, le=2048, multiple_of=PIXELS_PER_LATENT)]


class Labelling(NamedTuple):
    labels: Location | None = None
    label_column: str | None = None
    class_folders: bool = False
    unlabelled: bool = False


class EncodeSettings(ExecutionSettings):
    size: ImageSize = 256
    """Side of the square crop, in pixels."""
    split: Split | None = None
    """Which to take, of a source that holds several. Default: the training split."""
    labels: AnyPath | None = None
    """For ImageNet's flat validation set: the devkit, or Kaggle's CSV. Default: one that lies beside or above it."""
    label_column: str | None = None
    """The column or field that holds the labels. Default: `label` or the like, or the only ClassLabel."""
    class_folders: bool = False
    """The folders are the classes, whatever else the source records."""
    unlabelled: bool = False
    """All images are of one class, whatever folders or labels they have."""
    vae: str = DEFAULT_VAE
    """The autoencoder: the Hugging Face name or folder of one of diffusers', or an extension's."""
    crops: bool = False
    """Also store each image's pixels, which a teacher needs. They take 197 kB at 256 px."""
    precision: Literal["mixed", "fp32"] = "mixed"
    """Mixed is fp16 on a GPU, and bf16 convolutions on a CPU that has them."""
    shard_size: PositiveInt = 2048
    """Images in a shard."""
    skip_unreadable: bool = False
    """Leave out images that cannot be decoded, and list them in the manifest."""
    batch: PositiveInt | None = None
    """Views in one call of the VAE. Default: by device and size."""

    @model_validator(mode="after")
    def _one_source_of_labels(self) -> Self:
        if len(given := [name for name, value in self.labelling()._asdict().items() if value]) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` both say where the labels come from. Give one")
        return self

    def labelling(self) -> Labelling:
        return Labelling(self.labels, self.label_column, self.class_folders, self.unlabelled)


class FidSettings(Settings):
    features: Literal["inception", "dinov2", "dinov2-small"] = "inception"
    """The network whose features are compared. Only the 2015 Inception gives FID."""
    weights: LocalPath | None = None
    """That network's weights, in place of a download: Inception's file, or DINOv2's folder."""
    size: Annotated[int, Field(gt=0, le=2048)] | None = None
    """Crop a folder of samples to this size. Default: they must be squares of one size."""
    reference_split: Split | None = None
    """Which to take, of a reference that holds several. Default: the training split."""
    reference_count: Annotated[int, Field(ge=2)] | None = None
    """Use only this many of the reference's images. Default: all."""
    batch: PositiveInt | None = None
    """Images in one call of the network. Default: by device."""
