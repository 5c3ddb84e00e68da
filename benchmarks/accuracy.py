"""What the encoder's speed costs: every stored latent of a source against diffusers in float32."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL

from benchmarks.case import Case
from benchmarks.measure import run_dit
from dit.kernels.float32 import exact_float32
from dit.weights.native import DEFAULT_VAE, LATENT_SCALE
from infra.devices import default_device
from infra.telemetry.terminal import progress
from pipeline.shards.format import ShardManifest
from pipeline.shards.latents import read_moments
from pipeline.shards.reader import ShardReader
from pipeline.sources.opening import open_source


@torch.no_grad()
def latent_accuracy(case: Case, photographs: Path, scratch: Path) -> str:
    run_dit("encode", photographs, scratch, "--size", case.size, *case.fast_path)
    source, reader = open_source(photographs), ShardReader(scratch, ShardManifest.read(scratch, "latents"))
    stored = torch.from_numpy(read_moments(reader, np.arange(len(reader)), case.config.latent_shape))[:, :, 0]
    encoder = AutoencoderKL.from_pretrained(DEFAULT_VAE, low_cpu_mem_usage=False).to(default_device())
    means = []
    with exact_float32(), progress("In float32", len(reader)) as advance:
        for index in range(len(reader)):
            x = torch.tensor(source.pixels(index, case.size), device=default_device()).permute(2, 0, 1) / 127.5 - 1
            means.append(LATENT_SCALE * encoder.encode(torch.stack([x, x.flip(2)])).latent_dist.mean.cpu())
            advance(1)
    expected = torch.cat(means).flatten(1)
    difference = stored.flatten(0, 1).flatten(1) - expected
    errors = difference.norm(dim=1) / expected.norm(dim=1)
    return (
        f"Relative L2 error of {len(errors)} views: {difference.norm() / expected.norm():.2%} in all, "
        f"median {errors.median():.2%}, worst {errors.max():.2%}, {(errors > 0.01).sum()} above 1%."
    )
