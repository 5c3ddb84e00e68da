"""Inputs of the real sizes, made on the spot."""

import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.case import Case
from dit.weights.native import DEFAULT_VAE, LATENT_SCALE
from pipeline.folders import Output
from pipeline.shards import latents
from pipeline.shards.format import Example
from pipeline.shards.pieces import Pieces
from pipeline.sources.folders import open_source


def latent_shards(folder: Path, case: Case, count: int) -> Path:
    settings = {"size": case.size, "vae": DEFAULT_VAE, "scale": LATENT_SCALE, "source": {"file_names": "random"}}
    pieces = Pieces(Output(folder, "latents", settings), count, shard_size=2048)
    moments = np.random.default_rng(0).normal(size=(64, latents.VIEWS, latents.MOMENTS, *case.config.latent_shape))
    moments[:, :, 1] = 1e-4
    payloads = [latents.to_payload(example) for example in moments]
    with pieces.output.claim() as lease:
        for piece in range(len(pieces)):
            pieces.write(piece, [Example(str(i), i % 1000, payloads[i % 64]) for i in pieces.indices(piece)], lease)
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
    for number, file in zip(range(case.images), cycle(files), strict=False):
        shutil.copyfile(file, folder / "class" / f"{number}.jpg")
    return folder


def vae(folder: Path, case: Case) -> str:
    if not case.random_vae:
        return DEFAULT_VAE
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2).save_pretrained(folder)
    return str(folder)
