"""torchvision's Inception v3 in the shape of the 2015 network, for machines that cannot get that. It gives no FID.

python -m benchmarks.stand_in FILE
"""

from pathlib import Path

import torch
import tyro
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from dit.weights.hub import limit_timeout


def write_stand_in(file: Path, /) -> None:
    limit_timeout()
    weights = load_file(hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors"))
    weights = {name: value for name, value in weights.items() if not name.startswith("AuxLogits")}
    for name in ("fc.weight", "fc.bias"):
        weights[name] = torch.cat([weights[name], torch.zeros_like(weights[name][:8])])
    torch.save(weights, file)


if __name__ == "__main__":
    tyro.cli(write_stand_in, prog="python -m benchmarks.stand_in")
