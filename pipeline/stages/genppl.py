"""The `dit genppl` stage computes the generative perplexity and entropy of text samples."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch

from dit.metrics import genppl
from dit.weights.hub import cached_folder, from_pretrained
from infra.errors import UserError
from infra.launch.jobs import Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from pipeline.identity.content import file_sha256, fingerprint, once_per_command
from pipeline.identity.networks import config_identity
from pipeline.scoring.text_sets import TextSet, open_text_set
from pipeline.settings.text import GenPPLSettings
from pipeline.stages.scoring import Question, Scoring
from pipeline.text.tokenizer import load_tokenizer

REPETITIVE_SHARE = 0.5
_TOKENS_AT_ONCE = {"cuda": 8192, "cpu": 1024}


@dataclass(frozen=True, kw_only=True)
class GenPPL(Scoring):
    stage = "genppl"

    settings: GenPPLSettings

    @property
    def request(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude={"batch"})

    def downloads(self) -> list:
        return [(fetch_scorer, self.settings.scorer)]

    def plan(self, machines: Machines) -> Plan:
        samples = open_text_set(self.out, self.settings.column)
        return Plan(self.request | {"samples": len(samples.texts)}, self.answer)

    def question(self) -> Question:
        settings, samples = self.settings, open_text_set(self.out, self.settings.column)
        identity, whole = _scorer_hashes(settings.scorer)
        length = settings.length or (samples.settings or {}).get("length") or genppl.CONTEXT

        def compute(launcher: Launcher) -> dict[str, Any]:
            location = str(self.out.resolve())
            described = {"location": location, "count": len(samples.texts), "fingerprint": samples.identity}
            return launcher.run_independent(partial(_measure, samples, settings, length), 1)[0] | {
                "scorer": {
                    "name": settings.scorer,
                    "sha256": identity,
                    "counting": settings.counting,
                    "precision": "fp32",
                },
                "samples": described | {"settings": samples.settings},
            }

        name = f"genppl-{fingerprint(samples.identity, identity, settings.counting, length)}"
        return Question(name, {"samples": samples.identity, "scorer": whole}, compute)


def _load_scorer(name: str) -> Any:
    from transformers import AutoModelForCausalLM

    return from_pretrained(
        AutoModelForCausalLM, name, "model.safetensors", dtype=torch.float32, use_safetensors=True
    ).eval()


@once_per_command
def fetch_scorer(name: str) -> None:
    """Download the scorer, and load it so that a broken one is reported before any long work."""
    load_tokenizer(name, reads_markers=True)
    _load_scorer(name)


def _scorer_hashes(name: str) -> tuple[str, str]:
    """Return a hash of the weights, and one that also covers the config and tokenizer. A cached model is not loaded."""
    if not cached_folder(name, "config.json", "model.safetensors"):
        fetch_scorer(name)
    tokenizer, folder = load_tokenizer(name, reads_markers=True), cached_folder(name, "config.json")
    assert folder
    hashes = [file_sha256(file) for file in sorted(folder.glob("*.safetensors"))]
    weights = hashes[0] if len(hashes) == 1 else fingerprint(hashes)
    return weights, fingerprint(weights, config_identity(folder), tokenizer.identity)


def _measure(samples: TextSet, settings: GenPPLSettings, length: int, rank: Rank) -> dict[str, Any]:
    tokenizer = load_tokenizer(settings.scorer, reads_markers=True)
    scorer = _load_scorer(settings.scorer).to(rank.device)
    context = min(genppl.CONTEXT, getattr(scorer.config, "max_position_embeddings", genppl.CONTEXT))
    rows = tokenizer.encode(samples.texts)
    windows = genppl.windows(rows, settings.counting, tokenizer.eos, length, context)
    if not windows:
        raise UserError("No sample has two tokens, so there is nothing to score.")
    longest = max(len(window.tokens) for window in windows)
    batch = settings.batch or max(1, _TOKENS_AT_ONCE[rank.device.type] // longest)
    with rank.progress("Samples", len(windows)) as advance:
        value, error, counted = genppl.score(scorer, windows, len(rows), batch, advance)

    seen = [row[: context if settings.counting == "langflow" else length] for row in rows]
    entropies = {"entropy": fmean(map(genppl.entropy, samples.tokens or seen))}
    if samples.settings and samples.settings["decoder"] != tokenizer.name:
        entropies["scorer_entropy"] = fmean(map(genppl.entropy, seen))
    repetitive = [number for number, row in enumerate(seen) if genppl.repeated_share(row) > REPETITIVE_SHARE]
    warnings = [
        f"{len(repetitive):,} of {len(rows):,} samples are repetitive, the first being number {number}: over half of "
        "their runs of four tokens are repeats. Repetition lowers GenPPL without making text better."
        for number in repetitive[:1]
    ]
    if empty := sum(not row for row in rows):
        warnings.append(f"{empty:,} samples are empty. They add nothing to GenPPL, and 0 to the mean entropy.")
    details = {"scored_tokens": counted, "repetitive": repetitive, "warnings": warnings}
    return {"genppl": value, "genppl_standard_error": error} | entropies | details
