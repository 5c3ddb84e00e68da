"""LangDiT denoises token embeddings. With its six switches off it is LangFlow's network (arXiv 2604.11748)."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.residual_norm import modulate
from dit.models.base import Transformer
from dit.models.blocks import AdaLNZeroBlock, Style
from dit.models.embeddings import Float32Linear, TimeEmbedding, rotation
from dit.models.langdit_config import PLAID_LEVEL_FEATURES, LangDiTConfig
from dit.models.layers import Modulation, RMSNorm
from dit.models.logits import Logits, Vocabulary
from dit.models.schedules import GumbelSchedule, MonotoneSchedule, alpha_sigma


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
    def __init__(self, config: LangDiTConfig, style: Style) -> None:
        super().__init__()
        self.norm = style.norm(config.width)
        self.modulation = Modulation(config.width, 2, config.condition_width)
        self.out = nn.Linear(config.width, config.vocabulary)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        """What `out` is still to be applied to."""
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
    config: LangDiTConfig

    def __init__(self, config: LangDiTConfig) -> None:
        super().__init__()
        self.config = config
        plaid = config.formulation == "plaid"
        norm = RMSNorm if config.rms_norm else partial(nn.LayerNorm, eps=1e-5, bias=False)
        style = Style(norm, config.condition_width, attention_bias=False, qk_norm=config.qk_norm)
        self.embedding = nn.Parameter(torch.empty(config.vocabulary, config.code_width))
        self.input = (PlaidInput if plaid else LangFlowInput)(config)
        self.time_embedding = TimeEmbedding(config.condition_width)
        self.blocks = nn.ModuleList(
            AdaLNZeroBlock(config.width, config.heads, config.dropout, style) for _ in range(config.depth)
        )
        self.head = Head(config, style)
        self.calibration = Calibration(config) if config.calibrate_shortcut else None
        self.schedule = MonotoneSchedule() if plaid else GumbelSchedule(*config.gumbel_start)
        if not self.embedding.is_meta:
            self._initialise()

    def forward(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None = None) -> Tensor:
        """States z (batch, L, m) at levels gamma (batch), with an earlier xhat or None, give logits (batch, L, V)."""
        return self.denoise(z, gamma, self_cond, self.vocabulary()).dense()

    def denoise(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, warmup: Tensor | float = 1.0
    ) -> Logits:
        """`warmup` is r, the share of the shortcut that is let through."""
        config, gamma = self.config, gamma.double()
        condition = self.time_embedding(gamma)
        h = self.input(z, gamma, torch.zeros_like(z) if self_cond is None else self_cond).to(condition.dtype)
        angles = rotation(z.shape[1], config.width // config.heads, z.device)
        for block in self.blocks:
            h = block(h, condition, angles)
        features = self.head(h, condition)

        # alpha / sigma^2 z C^T is ln Normal(z; alpha C_v, sigma^2) up to a constant, so the network adds only context.
        coefficient = warmup * ((F.softplus(-gamma) - gamma) / 2).exp()
        if self.calibration:
            coefficient = coefficient * self.calibration(condition)
        shortcut = coefficient.float().view(-1, 1, 1) * z
        if config.formulation == "plaid":
            return Logits(vocabulary, features, shortcut)
        return Logits(vocabulary, torch.cat([features, shortcut.to(features.dtype)], dim=-1))

    def codes(self, tokens: Tensor) -> Tensor:
        """C[x], which always trains the embedding."""
        return self._on_sphere(F.embedding(tokens, self.embedding))

    def vocabulary(self) -> Vocabulary:
        codebook = self._on_sphere(self.embedding.detach() if self.config.detach_shortcut else self.embedding)
        joined, out = self.config.formulation == "langflow", self.head.out
        return Vocabulary.of(out.weight, out.bias, codebook, joined=joined, tuning=self.tuning)

    def float32_names(self) -> list[str]:
        """Near 4.7, bf16 moves in steps of 0.03, which no schedule could learn in. Plaid's codes are few and fine."""
        schedule = [f"schedule.{name}" for name, _ in self.schedule.named_parameters()]
        return schedule + ["embedding"] * (self.config.formulation == "plaid")

    def _on_sphere(self, rows: Tensor) -> Tensor:
        return self.config.radius * F.normalize(rows.float(), dim=-1)

    def _initialise(self) -> None:
        """Other layers keep PyTorch's default. The model starts as the exact posterior under a uniform prior."""
        if self.config.formulation == "plaid":
            self.embedding.data = F.normalize(torch.randn_like(self.embedding), dim=-1)
        else:
            nn.init.uniform_(self.embedding, -(self.config.width**-0.5), self.config.width**-0.5)
        modulations = [layer for layer in self.modules() if isinstance(layer, Modulation)]
        for layer in (*modulations, self.head.out, *([self.calibration.out] if self.calibration else [])):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
