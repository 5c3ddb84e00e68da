"""What a good engineer gets from diffusers in an afternoon. The inputs are already on the device."""

from pathlib import Path
from typing import Any

import torch
import webdataset
from diffusers import AutoencoderKL, DDPMScheduler, DiTTransformer2DModel

from benchmarks.case import ON_GPU, Case, allow_tf32, rate
from infra.devices import default_device, has_fast_bf16


def _compiled_dit(case: Case) -> Any:
    config = case.config
    with default_device():
        model = DiTTransformer2DModel(
            num_attention_heads=config.heads,
            attention_head_dim=config.width // config.heads,
            num_layers=config.depth,
            patch_size=config.patch,
            sample_size=config.latent_size,
            out_channels=8,
        ).to(default_device())
    for block in model.transformer_blocks:
        block.compile()
    return model


def training(case: Case) -> float:
    """bf16 autocast, compiled blocks and fused AdamW. It has no EMA, no data loading and only the squared error."""
    allow_tf32()
    device, model = default_device(), _compiled_dit(case)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    x = torch.randn(case.batch, *case.config.latent_shape, device=device)
    t = torch.randint(1000, (case.batch,), device=device)

    def steps() -> None:
        for _ in range(case.steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device)):
                estimate = model(x, timestep=t, class_labels=t).sample
            (estimate[:, :4].float() - x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return rate(steps, case.steps * case.batch)


@torch.no_grad()
def guided_sampling(case: Case) -> float:
    """bf16 weights, compiled blocks and diffusers' DDPM scheduler."""
    allow_tf32()
    device = default_device()
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    model = torch.nn.Module.to(_compiled_dit(case).eval(), dtype)
    scheduler = DDPMScheduler(variance_type="learned_range", clip_sample=False)
    scheduler.set_timesteps(case.steps)
    labels = torch.tensor([0] * case.batch + [1000] * case.batch, device=device)

    def steps() -> None:
        x = torch.randn(case.batch, *case.config.latent_shape, device=device)
        for t in scheduler.timesteps:
            both = model(torch.cat([x, x]).to(dtype), timestep=torch.full_like(labels, int(t)), class_labels=labels)
            out, null = both.sample.float().chunk(2)
            out[:, :3] = torch.lerp(null[:, :3], out[:, :3], 1.5)
            x = scheduler.step(out, t, x).prev_sample

    return rate(steps, case.steps * case.batch)


@torch.no_grad()
def encoding(case: Case, vae: str) -> float:
    """The bare fp32 encoder, in views a second, in batches of as many pixels as ours."""
    encoder = AutoencoderKL.from_pretrained(vae, low_cpu_mem_usage=False).to(default_device())
    x = torch.randn(
        max(1, (64 if ON_GPU else 1) * 256**2 // case.size**2), 3, case.size, case.size, device=default_device()
    )
    return rate(lambda: [encoder.encode(x) for _ in range(4)], 4 * len(x))


def reading(shards: Path, count: int) -> float:
    """Stock webdataset, in order, with no checksums and no decoding."""
    dataset = webdataset.WebDataset([str(file) for file in shards.glob("*.tar")], shardshuffle=False)
    return rate(lambda: sum(1 for _ in dataset), count)
