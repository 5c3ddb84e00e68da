"""The 2015 Inception network, which published FID scores use."""

import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from dit.errors import NotFetched, WeightsError
from dit.weights.loading import read_tensors, sha256_of

URL = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"


def fetch_weights(hash_file: Callable[[Path], str] = sha256_of) -> Path:
    """Download the weights once into the torch.hub cache, as torch-fidelity does. `hash_file` may cache its result."""
    from huggingface_hub import is_offline_mode

    file = Path(torch.hub.get_dir()) / "checkpoints" / URL.rpartition("/")[2]
    if not file.exists() or hash_file(file) != SHA256:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_offline_mode():
                raise OSError("HF_HUB_OFFLINE is set")
            torch.hub.download_url_to_file(URL, str(file), hash_prefix=SHA256)
        except (OSError, RuntimeError) as error:
            raise NotFetched(
                f"Could not fetch the Inception weights from {URL} ({error}). "
                "Download it elsewhere and name it as `inception_weights` in the site file, or use DINOv2's features."
            ) from error
    return file


class Inception(nn.Module):
    """Maps uint8 images (batch, H, W, 3) to the pooled features, spatial features and logits of ADM's evaluator."""

    def __init__(self, weights: Path) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

        super().__init__()
        # torch-fidelity would unpickle the file without restriction, so it gets a copy that holds only tensors.
        tensors = io.BytesIO()
        torch.save(read_tensors(weights)[0], tensors)
        tensors.seek(0)
        try:
            self.network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], tensors)
        except RuntimeError as error:
            raise WeightsError(f"{weights} does not fit the 2015 Inception network. Use the file at {URL}.") from error
        self.network.to(memory_format=torch.channels_last)
        # TensorFlow's `mixed_6/conv` is this layer of Mixed_6d, not a layer of Mixed_6e.
        self.network.Mixed_6d.branch1x1.register_forward_hook(self._keep_spatial)

    def _keep_spatial(self, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        self._spatial = output[:, :7].permute(0, 2, 3, 1).flatten(1)  # channels last, to match ADM's mu_s

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        pooled, logits = self.network(pixels.permute(0, 3, 1, 2))
        return {"pooled": pooled, "spatial": self._spatial, "logits": logits}
