"""What work will take, in arithmetic and in bytes. It needs no torch, so a dry run answers at once."""

from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT, DiTConfig
from dit.models.langdit_config import LangDiTConfig
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.training import TrainSettings

Config = DiTConfig | LangDiTConfig
_FLOAT32_BYTES = 4
_BYTES_PER_SAMPLED_TOKEN = 12
_TAR_BYTES_PER_EXAMPLE = 2048
_VAE_GFLOPS_AT_256_PX = {"encoder": 136, "decoder": 311}


def step_gflops(model: Config, settings: TrainSettings, step: int) -> float:
    """As the paper counts: the backward pass is twice the forward pass."""
    if isinstance(model, DiTConfig) and (routing := settings.routing_at(step, model)):
        return 3 * settings.global_batch * model.routed_gflops(routing)
    return 3 * settings.global_batch * model.gflops


def training_gflops(model: Config, settings: TrainSettings, steps: int) -> float:
    early = min(steps, settings.routing_until or steps)
    return early * step_gflops(model, settings, 0) + (steps - early) * step_gflops(model, settings, early)


def sampling_gflops(model: Config, settings: SampleSettings) -> float:
    """For one sample, without decoding it. Guidance doubles a call, and Heun makes two in a step."""
    guided_share = (settings.guidance != 1) * (settings.guidance_interval[1] - settings.guidance_interval[0])
    return model.gflops * settings.steps * (1 + guided_share) * (2 if settings.sampler == "heun" else 1)


def evaluation_gflops(model: Config, settings: SampleSettings) -> float:
    decoding = _VAE_GFLOPS_AT_256_PX["decoder"] * (model.image_size / 256) ** 2 if isinstance(model, DiTConfig) else 0
    return settings.count * (sampling_gflops(model, settings) + decoding)


def encoding_gflops(size: int, images: int) -> float:
    return 2 * images * _VAE_GFLOPS_AT_256_PX["encoder"] * (size / 256) ** 2


def latent_bytes(size: int) -> int:
    """Of one image: two views of two float16 moments."""
    return 2 * 2 * 2 * LATENT_CHANNELS * (size // PIXELS_PER_LATENT) ** 2 + _TAR_BYTES_PER_EXAMPLE


def sample_bytes(model: Config, in_shards: int, in_npz: int) -> int:
    if isinstance(model, LangDiTConfig):
        return in_shards * (model.length * _BYTES_PER_SAMPLED_TOKEN + 2 * _TAR_BYTES_PER_EXAMPLE)
    return model.image_size**2 * (2 * in_shards + 3 * in_npz)


def checkpoint_bytes(model: Config) -> int:
    """Weights, their EMA and Adam's two moments."""
    return 4 * _FLOAT32_BYTES * model.parameters


def snapshot_bytes(model: Config, settings: TrainSettings, step: int) -> int:
    """Of the snapshots after `step`."""
    periods = filter(None, (settings.snapshot_every or settings.checkpoint_every, settings.score_every, settings.steps))
    steps = {kept for period in periods for kept in range((step // period + 1) * period, settings.steps + 1, period)}
    return len(steps) * _FLOAT32_BYTES * model.parameters
