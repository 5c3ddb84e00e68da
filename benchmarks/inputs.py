"""Generate benchmark inputs of realistic sizes."""

import json
import shutil
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.case import Case
from dit.models.building import build
from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from dit.weights.native import DEFAULT_TOKENIZER, DEFAULT_VAE, LATENT_SCALE, METADATA_KEY, Description
from pipeline.folders.output import Output
from pipeline.shards import latents
from pipeline.shards.format import Example, to_npy
from pipeline.shards.pieces import Pieces
from pipeline.shards.tokens import to_example
from pipeline.sources.opening import open_source


def latent_shards(folder: Path, config: DiTConfig, count: int, vae: str = DEFAULT_VAE) -> Path:
    settings = {
        "size": config.image_size,
        "vae": vae,
        "scale": LATENT_SCALE,
        "source": {"file_names": "random"},
    }
    settings |= {"channels": config.channels, "stride": config.stride, "crops": bool(config.teacher_width)}
    pieces, random = Pieces(Output(folder, "latents", settings), count, shard_size=2048), np.random.default_rng(0)
    moments = random.normal(size=(64, latents.VIEWS, latents.MOMENTS, *config.latent_shape))
    moments[:, :, 1] = 1e-4
    payloads, pixels = list(map(latents.to_payload, moments)), (config.image_size, config.image_size, 3)
    crop = to_npy(random.integers(0, 256, pixels, np.uint8)) if config.teacher_width else None
    with pieces.output.claim() as lease:
        for piece in range(len(pieces)):
            examples = [Example(str(i), i % 1000, payloads[i % 64], crop=crop) for i in pieces.indices(piece)]
            pieces.write(piece, examples, lease)
        pieces.commit(pieces.assemble([str(label) for label in range(1000)]), lease)
    return folder


def jpeg_folder(folder: Path, case: Case) -> Path:
    (folder / "class").mkdir(parents=True)
    if case.source:
        files = [case.source / entry.name for entry in open_source(case.source).entries]
    else:
        files = [folder.parent / "noise.jpg"]
        noise = np.random.default_rng(0).integers(0, 256, (188, 250, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((500, 375)).save(files[0], quality=90)
    for number, file in zip(range(case.count), cycle(files), strict=False):
        shutil.copyfile(file, folder / "class" / f"{number}.jpg")
    return folder


def png_folder(folder: Path, case: Case, seed: int) -> Path:
    folder.mkdir()
    for number, coarse in enumerate(np.random.default_rng(seed).integers(0, 256, (case.count, 32, 32, 3), np.uint8)):
        Image.fromarray(coarse).resize((case.size, case.size)).save(folder / f"{number}.png", compress_level=1)
    return folder


def json_lines(file: Path, texts: list[str]) -> Path:
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def token_shards(folder: Path, case: Case) -> Path:
    """Write shards of random tokens, so that no tokenizer has to be downloaded."""
    made = {"tokenizer": DEFAULT_TOKENIZER, "fingerprint": None, "vocabulary": case.vocabulary, "dtype": "<u4"}
    pieces = Pieces(Output(folder, "tokens", made | {"bos": 0, "eos": 0}), 2, 1, first_validation=1)
    with pieces.output.claim() as lease:
        for piece in range(2):
            tokens = np.random.default_rng(piece).integers(case.vocabulary, size=10**6, dtype="<u4")
            pieces.write(piece, [to_example("random", tokens, np.array([0]))], lease)
        pieces.commit(pieces.assemble(), lease)
    return folder


def weights(folder: Path, config: DiTConfig | LangDiTConfig) -> Path:
    model = build(config)
    for name, weight in model.named_parameters():
        if not name.startswith("schedule"):
            torch.nn.init.normal_(weight, std=0.02)  # matmuls on zeros draw less power and run too fast
    metadata = {METADATA_KEY: Description(model=config, kind="ema").model_dump_json()}
    save_file(model.state_dict(), file := folder / "ema.safetensors", metadata)
    return file


def vae(scratch: Path, case: Case) -> str:
    return random_vae(scratch / "vae", [128, 256, 512, 512]) if case.random_vae else DEFAULT_VAE


def random_vae(folder: Path, channels: list[int]) -> str:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {
        "block_out_channels": channels,
        "layers_per_block": 1 + (channels[0] > 4),
        "norm_num_groups": channels[0] // 4,
    }
    AutoencoderKL(**blocks, **sizes).save_pretrained(folder)
    return str(folder)


def random_dinov2(folder: Path, width: int, depth: int) -> str:
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=width, num_hidden_layers=depth, num_attention_heads=max(2, width // 64))
    Dinov2Model(config).save_pretrained(folder)
    return str(folder)


def random_inception(file: Path) -> Path:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with patch("torch.load"), patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("inception", ["2048"], str(file))
    for weight in filter(lambda weight: weight.ndim == 4, network.parameters()):
        torch.nn.init.kaiming_normal_(weight)  # otherwise the features decay to subnormal floats, which are slow
    torch.save(network.state_dict(), file)
    return file
