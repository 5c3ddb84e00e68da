"""The mathematics of diffusion transformers, in plain PyTorch."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dit.errors import WeightsError

if TYPE_CHECKING:
    from dit.models.base import Transformer


def load(
    path: str | Path,
    *,
    step: int | None = None,
    ema: bool = True,
    ema_width: float | None = None,
    heads: int | None = None,
    extensions: str | Path | Iterable[str | Path] = (),
) -> "Transformer":
    """Return a float32 model in eval mode from a run or checkpoint, or DiT's or LangFlow's files, folder or Hub name.

    `step` picks a run's checkpoint (default: the newest). `ema=False` gives the raw weights.
    `ema_width` mixes an EMA of that width, for a run with `posthoc_ema`.
    `heads` is for files in the authors' format whose width is none of S, B, L and XL.
    `extensions` are the Python files that the model was trained with. No other code is ever run.
    """
    from dit.components import Extension
    from dit.weights.hub import local_weights
    from dit.weights.loading import adopt, load_weights  # torch takes a second to import, and `dit --help` needs none
    from dit.weights.posthoc import average_for

    if "://" in str(path):
        raise WeightsError(f"{path} is not on this machine. Copy a checkpoint's ema.safetensors here, and load that.")
    files = [Extension.read(file) for file in ([extensions] if isinstance(extensions, str | Path) else extensions)]
    loaded = load_weights(local_weights(Path(path).expanduser()), step=step, ema=ema, heads=heads, extensions=files)
    if ema_width is not None:
        adopt(loaded, average_for(loaded.file, loaded.description, ema_width))
    return loaded.model
