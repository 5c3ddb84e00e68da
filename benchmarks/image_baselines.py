"""What a good engineer gets from diffusers in an afternoon. The inputs are already on the device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import webdataset

from benchmarks.case import ON_GPU, Case
from benchmarks.measure import autocast, rate
from infra.devices import default_device, has_fast_bf16


def _compiled_dit(case: Case) -> Any:
    from diffusers import DiTTransformer2DModel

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


def _trainer(case: Case) -> tuple[Callable[[], None], dict[str, Any]]:
    """bf16 autocast, compiled blocks and fused AdamW. It has no EMA, no data loading and only the squared error."""
    device, model = default_device(), _compiled_dit(case)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    x = torch.randn(case.batch, *case.config.latent_shape, device=device)
    t = torch.randint(1000, (case.batch,), device=device)

    def step() -> None:
        with autocast():
            estimate = model(x, timestep=t, class_labels=t).sample
        (estimate[:, :4].float() - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, {"model": model, "optimizer": optimizer}


def training(case: Case) -> float:
    step, _ = _trainer(case)
    return rate(lambda: [step() for _ in range(case.steps)], case.steps * case.batch)


def two_steps(case: Case, checkpoint: Path) -> None:
    step, stateful = _trainer(case)
    for name, state in torch.load(checkpoint).items() if checkpoint.exists() else ():
        stateful[name].load_state_dict(state)
    step()
    step()
    torch.save({name: each.state_dict() for name, each in stateful.items()}, checkpoint)


@torch.no_grad()
def guided_sampling(case: Case) -> float:
    """bf16 weights, compiled blocks and diffusers' DDPM scheduler."""
    from diffusers import DDPMScheduler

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
def coding(case: Case, vae: str, direction: Literal["encode", "decode"]) -> float:
    """The bare network, compiled, channels last and all in 16 bits, in batches of as many pixels as ours."""
    from diffusers import AutoencoderKL

    device = default_device()
    dtype = torch.float16 if ON_GPU else torch.bfloat16 if has_fast_bf16(device) else torch.float32
    half = getattr(AutoencoderKL.from_pretrained(vae, low_cpu_mem_usage=False), f"{direction}r")
    run = torch.compile(half.to(device, dtype, memory_format=torch.channels_last))
    shape = (3, case.size, case.size) if direction == "encode" else case.config.latent_shape
    x = torch.randn(max(1, min(256, (64 if ON_GPU else 1) * 256**2 // case.size**2)), *shape)
    x = x.to(device, dtype).contiguous(memory_format=torch.channels_last)
    return rate(lambda: [run(x) for _ in range(2)], 2 * len(x))


def reading(shards: Path, count: int) -> float:
    """Stock webdataset, in order, with no checksums and no decoding."""
    dataset = webdataset.WebDataset([str(file) for file in shards.glob("*.tar")], shardshuffle=False)
    return rate(lambda: sum(1 for _ in dataset), count)
