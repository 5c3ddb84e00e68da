"""LangDiT as a good engineer would write it in an afternoon: bf16 autocast, torch.compile, fused AdamW, full logits."""

import math
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dit
from benchmarks.case import Case
from benchmarks.measure import autocast, rate
from dit.models.building import build
from dit.models.embeddings import rotation
from dit.models.logits import Logits
from dit.models.schedules import alpha_sigma
from dit.objectives.langflow.likelihood import negative_log_likelihood
from dit.randomness import RowRandom
from infra.devices import default_device


class _Plain(nn.Module):
    """Our blocks, with the head as the paper writes it: two products, and all logits at once."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model = build(case.text_config)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)  # products of zeros draw less power, and run faster
        for block in self.model.blocks:
            block.compile(dynamic=False)

    def codebook(self) -> Tensor:
        return self.model.config.radius * F.normalize(self.model.embedding, dim=1)

    def features(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> tuple[Tensor, Tensor]:
        model, config = self.model, self.model.config
        condition, h = model.time_embedding(gamma), model.input(z, gamma, self_cond)
        angles = rotation(config.length, config.width // config.heads, z.device)
        for block in model.blocks:
            h = block(h, condition, angles)
        alpha, sigma = alpha_sigma(gamma)
        return model.head(h, condition), alpha / sigma**2 * z

    def logits(self, features: Tensor, shortcut: Tensor) -> Tensor:
        return (self.model.head.out(features) + shortcut @ self.codebook().detach().T).float()

    @torch.compile(dynamic=False)
    def loss(self, features: Tensor, shortcut: Tensor, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(features, shortcut).flatten(0, 1), tokens.flatten())

    @torch.compile(dynamic=False)
    def estimate(self, features: Tensor, shortcut: Tensor) -> Tensor:
        return (self.logits(features, shortcut).softmax(2) @ self.codebook()).float()


def training(case: Case) -> float:
    """Sequences a second. It self-conditions as we do, but has no EMA, schedule or data loading."""
    device, config = default_device(), case.text_config
    plain, quarter = _Plain(case).to(device), -(-case.text_batch // 4)
    optimizer = torch.optim.AdamW(plain.parameters(), 3e-4, weight_decay=0, fused=True)
    tokens = torch.randint(config.vocabulary, (case.text_batch, config.length), device=device)
    gamma = torch.linspace(0, 4, case.text_batch, device=device)

    def steps() -> None:
        for _ in range(case.steps):
            alpha, sigma = alpha_sigma(gamma)
            codes = plain.codebook()[tokens]
            z, self_cond = alpha * codes + sigma * torch.randn_like(codes), torch.zeros_like(codes)
            with torch.no_grad(), autocast():
                self_cond[:quarter] = plain.estimate(*plain.features(z[:quarter], gamma[:quarter], self_cond[:quarter]))
            with autocast():
                loss = plain.loss(*plain.features(z, gamma, self_cond), tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    return rate(steps, case.steps * case.text_batch)


@torch.no_grad()
def sampling(case: Case) -> float:
    """Sequence-calls a second."""
    device, config = default_device(), case.text_config
    plain = _Plain(case).to(device).eval()

    def steps() -> None:
        z = torch.randn(case.text_batch, config.length, config.width, device=device)
        estimate = torch.zeros_like(z)
        with autocast():
            for gamma in torch.linspace(4, 0, case.steps, device=device):
                estimate = plain.estimate(*plain.features(z, gamma.expand(len(z)), estimate))
                z = 0.9 * z + 0.1 * estimate

    return rate(steps, case.steps * case.text_batch)


def likelihood(case: Case, weights: Path, steps: int) -> None:
    """The same solver in float32, with all of a batch's logits made at once and kept for the backward pass."""

    class WholeLogits(Logits):
        def estimate(self, temperature: float = 1.0) -> Tensor:
            return (
                F.linear(self.features, self.vocabulary.matrix, self.vocabulary.bias).softmax(2)
                @ self.vocabulary.codebook
            )

    device = default_device()
    model: Any = dit.load(weights).to(device).requires_grad_(False)
    tokens = torch.randint(case.vocabulary, (case.text_batch, model.config.length), device=device)
    with patch("dit.models.langdit.Logits", WholeLogits):
        for rows in tokens.split(4):
            negative_log_likelihood(model, rows, RowRandom(rows[:, 0]), steps, "total").tolist()


@torch.no_grad()
def perplexity(scorer: str, texts: list[str]) -> tuple[float, int]:
    """transformers' own loss in float32, eight texts at a time; and the number of tokens scored."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(scorer), AutoModelForCausalLM.from_pretrained(scorer)
    tokenizer.pad_token, model, total, count = tokenizer.eos_token, model.to(default_device()), 0.0, 0
    for start in range(0, len(texts), 8):
        batch = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt").to(model.device)
        scored = int(batch.attention_mask[:, 1:].sum())
        total += (
            scored * model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.item()
        )
        count += scored
    return math.exp(total / count), count
