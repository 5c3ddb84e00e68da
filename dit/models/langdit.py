"""LangDiT denoises token embeddings. With its six switches off it is LangFlow's network (arXiv 2604.11748)."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.fusion import fused
from dit.kernels.residual_norm import modulate
from dit.models.base import Transformer
from dit.models.blocks import Block, BlockSpec
from dit.models.embeddings import Float32Linear, TimeEmbedding, rotation
from dit.models.langdit_config import LangDiTConfig
from dit.models.layers import Modulation, RMSNorm
from dit.models.logits import LOGITS_AT_ONCE, Logits, Vocabulary
from dit.models.schedules import GumbelSchedule, MonotoneSchedule, alpha_sigma

PLAID_LEVEL_FEATURES = 64
_BYTES_PER_LOGIT = 16


class LangFlowInput(nn.Module):
    """h = z + W [z ; u]."""

    def __init__(self, config: LangDiTConfig) -> None:
        super().__init__()
        self.mix = nn.Linear(2 * config.width, config.width, bias=False)
        nn.init.zeros_(self.mix.weight)

    def forward(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        return z + self.mix(torch.cat([z, self_cond], dim=-1).to(self.mix.weight.dtype))


class PlaidInput(nn.Module):
    """z and u are each brought to unit variance and projected, and the level enters here as well."""

    def __init__(self, config: LangDiTConfig) -> None:
        super().__init__()
        self.state = Float32Linear(config.code_width, config.width, bias=False)
        self.self_cond = Float32Linear(config.code_width, config.width, bias=False)
        self.level = Float32Linear(PLAID_LEVEL_FEATURES, config.width, bias=False)
        for layer in (self.self_cond, self.level):
            nn.init.zeros_(layer.weight)

    def forward(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        (alpha, sigma), m = alpha_sigma(gamma), z.shape[-1]
        rates = torch.linspace(-5, 5, PLAID_LEVEL_FEATURES // 2, dtype=torch.float64, device=z.device).exp()
        angles = gamma.view(-1, 1, 1) * rates
        level = self.level(torch.cat([angles.sin(), angles.cos()], dim=-1))
        return self.state(z / (alpha**2 / m + sigma**2).sqrt().float()) + self.self_cond(m**0.5 * self_cond) + level


class Head(nn.Module):
    def __init__(self, config: LangDiTConfig, spec: BlockSpec) -> None:
        super().__init__()
        self.norm = spec.norm(config.width)
        self.modulation = Modulation(config.width, 2, config.condition_width)
        self.out = nn.Linear(config.width, config.vocabulary)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        """Return the features to which `out` is still to be applied."""
        return modulate(self.norm(h), *self.modulation(condition))


class Calibration(nn.Module):
    """kappa, a learned factor on the shortcut, which starts at 1 and stays between 1/2 and 2."""

    def __init__(self, config: LangDiTConfig) -> None:
        super().__init__()
        self.up = Float32Linear(config.condition_width, config.calibration_width)
        self.out = Float32Linear(config.calibration_width, 1)

    def forward(self, condition: Tensor) -> Tensor:
        return self.out(F.silu(self.up(F.silu(condition))))[:, 0].clamp(-math.log(2), math.log(2)).exp()


class LangDiT(Transformer):
    """A subclass for each formulation supplies the input layer, the noise schedule and the form of the logits."""

    config: LangDiTConfig
    Input: type[nn.Module]
    joins_shortcut: bool
    """Whether the shortcut shares the head's matmul, and so its precision."""

    def __init__(self, config: LangDiTConfig, settings: Any = None) -> None:
        super().__init__(config, settings)
        norm = RMSNorm if config.rms_norm else partial(nn.LayerNorm, eps=1e-5, bias=False)
        spec = BlockSpec(
            config.width, config.heads, config.dropout, norm, config.condition_width, False, config.qk_norm
        )
        self.embedding = nn.Parameter(torch.empty(config.vocabulary, config.code_width))
        self.input = self.Input(config)
        self.time_embedding = TimeEmbedding(config.condition_width)
        self.blocks = self.make_blocks("adaln-zero", spec)
        self.head = Head(config, spec)
        self.calibration = Calibration(config) if config.calibrate_shortcut else None
        self.schedule: Any = self._make_schedule()
        if not self.embedding.is_meta:
            self._initialise()

    def forward(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None = None) -> Tensor:
        """States z (batch, L, m) at levels gamma (batch), with an earlier xhat or None, give logits (batch, L, V)."""
        return self.denoise(z, gamma, self_cond, self.vocabulary()).dense()

    def denoise(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, warmup: Tensor | float = 1.0
    ) -> Logits:
        """`warmup` is r, the share of the shortcut that is let through."""
        h, condition = self._embed(z, gamma, self_cond)
        angles = rotation(z.shape[1], self.config.width // self.config.heads, z.device)
        for block in self.blocks:
            h = block(h, condition, angles)
        return Logits(vocabulary, *self._features_and_shortcut(h, condition, z, gamma, warmup))

    @fused
    def _embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None) -> tuple[Tensor, Tensor]:
        condition = self.time_embedding(gamma := gamma.double())
        h = self.input(z, gamma, torch.zeros_like(z) if self_cond is None else self_cond)
        return h.to(condition.dtype), condition

    @fused
    def _features_and_shortcut(
        self, h: Tensor, condition: Tensor, z: Tensor, gamma: Tensor, warmup: Tensor | float
    ) -> tuple[Tensor, Tensor | None]:
        features, gamma = self.head(h, condition), gamma.double()
        # alpha / sigma^2 z C^T is ln Normal(z; alpha C_v, sigma^2) up to a constant, so the network adds only context.
        coefficient = warmup * ((F.softplus(-gamma) - gamma) / 2).exp()
        if self.calibration:
            coefficient = coefficient * self.calibration(condition)
        shortcut = coefficient.float().view(-1, 1, 1) * z
        if self.joins_shortcut:
            return torch.cat([features, shortcut.to(features.dtype)], dim=-1), None
        return features, shortcut

    def codes(self, tokens: Tensor) -> Tensor:
        """Return C[x]. Its gradient always reaches the embedding."""
        return self._on_sphere(F.embedding(tokens, self.embedding))

    def vocabulary(self) -> Vocabulary:
        codebook = self._on_sphere(self.embedding.detach() if self.config.detach_shortcut else self.embedding)
        out = self.head.out
        return Vocabulary.of(out.weight, out.bias, codebook, joined=self.joins_shortcut, execution=self.execution)

    def example_pass(self, **options: Any) -> None:
        z = self.embedding.new_zeros(1, self.config.length, self.config.code_width)
        self(z, z.new_zeros(1))

    def blank_data(self, rows: int) -> dict[str, Tensor]:
        return {"tokens": torch.zeros(rows, self.config.length, dtype=torch.int64)}

    def workspace_bytes(self) -> int:
        """It holds a chunk of logits, and float32 copies of the codebook and of the head's gradient."""
        config = self.config
        return _BYTES_PER_LOGIT * (LOGITS_AT_ONCE["cuda"] + config.vocabulary * (config.width + config.code_width))

    def float32_names(self) -> list[str]:
        """Near 4.7, bf16 moves in steps of 0.03, in which no schedule could learn."""
        return [f"schedule.{name}" for name, _ in self.schedule.named_parameters()]

    @fused
    def _on_sphere(self, rows: Tensor) -> Tensor:
        return self.config.radius * F.normalize(rows.float(), dim=-1)

    def _make_schedule(self) -> nn.Module:
        raise NotImplementedError

    def _initialise(self) -> None:
        """Other layers keep PyTorch's default. The model starts as the exact posterior under a uniform prior."""
        for layer in (self.head.modulation, self.head.out, *([self.calibration.out] if self.calibration else [])):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        for block in self.modules():
            if isinstance(block, Block):
                block.init_weights()


class LangFlowDiT(LangDiT, name="langflow-dit"):
    Input, joins_shortcut = LangFlowInput, True

    def _make_schedule(self) -> nn.Module:
        return GumbelSchedule(*self.config.gumbel_start)

    def _initialise(self) -> None:
        nn.init.uniform_(self.embedding, -(self.config.width**-0.5), self.config.width**-0.5)
        super()._initialise()


class PlaidDiT(LangDiT, name="plaid-dit"):
    Input, joins_shortcut = PlaidInput, False

    def float32_names(self) -> list[str]:
        """Plaid's codes have few features, and need finer steps than bf16 has."""
        return [*super().float32_names(), "embedding"]

    def _make_schedule(self) -> nn.Module:
        return MonotoneSchedule()

    def _initialise(self) -> None:
        self.embedding.data = F.normalize(torch.randn_like(self.embedding), dim=-1)
        super()._initialise()
