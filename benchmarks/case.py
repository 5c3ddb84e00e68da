"""What to time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from infra.devices import default_device
from pipeline.settings.text import LangDiTSettings
from pipeline.settings.training import ModelSettings

ON_GPU = default_device().type == "cuda"


@dataclass(frozen=True)
class Case:
    model: str = "XL/2" if ON_GPU else "S/2"
    """One of the paper's twelve."""
    batch: int = 32 if ON_GPU else 16
    """The batch size of training and sampling."""
    size: int = 256
    """Image size, in pixels."""
    steps: int = 30 if ON_GPU else 3
    """Training or denoising steps in each timed loop."""
    count: int = 2048 if ON_GPU else 16
    """Images to encode, decode or score, or texts to score."""
    text_shape: tuple[int, int, int] = (12, 768, 1024) if ON_GPU else (4, 256, 256)
    """LangDiT's depth, width and length."""
    text_batch: int = 32 if ON_GPU else 8
    vocabulary: int = 50_257

    fp8: bool = False
    """Train and sample in fp8. The baselines stay in bf16."""
    kernels: bool | None = None
    """Use the Triton kernels. Default: as the commands decide."""
    routed: bool = False
    """Train with half of the tokens routed. The baseline and the ceiling stay dense."""
    source: Path | None = None
    """Class folders of photographs, or for `text-quality` documents. Default: generated JPEGs."""
    random_vae: bool = False
    """Build the VAE with random weights, on a machine that cannot download it."""
    s3: str | None = None
    """An s3:// folder that the `s3` benchmark may write in."""

    @property
    def config(self) -> DiTConfig:
        return ModelSettings(name=self.model).config(self.size, classes=1000)

    @property
    def text_config(self) -> LangDiTConfig:
        depth, width, length = self.text_shape
        return LangDiTSettings(depth=depth, width=width, heads=width // 64, length=length).config(self.vocabulary)

    @property
    def title(self) -> str:
        return f"{self.model}, {self.size} px, batch {self.batch}"

    @property
    def text_title(self) -> str:
        return (
            "LangDiT {} x {}, length {}".format(*self.text_shape) + f", V {self.vocabulary:,}, batch {self.text_batch}"
        )

    @property
    def fast_path(self) -> list[str]:
        """A benchmark is too short to be compiled by default on a CPU, as real work is."""
        return ["--compile", *{True: ["--kernels"], False: ["--no-kernels"], None: []}[self.kernels]]

    @property
    def precision(self) -> list[str]:
        return ["--precision=fp8"] * self.fp8


Shapes = list[dict[str, Any]]
_L4, _AT_512 = {"model": "L/4", "batch": 7}, {"size": 512, "batch": 3}
_TEXT: Shapes = [{}, {"vocabulary": 151_936, "text_batch": 7}]
_TENFOLD: Shapes = [{}, {"count": 10 * Case.count}]
SHAPES: dict[str, Shapes] = {
    # Training L/4 takes more memory than a small machine has.
    "train": [
        {},
        _AT_512,
        *([{"batch": 8}, {"batch": 128}, {"model": "B/2"}, _L4] if ON_GPU else [_L4 | {"model": "B/4"}]),
    ],
    "sample": [{}, _AT_512, _L4],
    "encode": [{"size": 64, "count": 16 * Case.count}, {}, {"size": 512, "count": Case.count // 4}],
    "decode": [{"size": 64, "count": 8 * Case.count}, {"count": Case.count // 2}],
    "train-text": _TEXT,
    "sample-text": _TEXT,
    "fid": _TENFOLD,
    "genppl": [{"count": Case.count // 2}, {"count": 5 * Case.count}],
    "nll": [{"text_batch": 2}, {"text_batch": 20}],
    "save-and-load": [{"model": "S/2"}, {"model": "XL/2" if ON_GPU else "B/2"}],
}
"""What each benchmark runs unless a flag sets a size: small and large, and shapes that nothing was tuned for."""
