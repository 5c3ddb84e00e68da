"""A text model and validation shards to a bound on the likelihood."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from dit.components import Extension
from dit.execution import Execution
from dit.models.langdit_config import LangDiTConfig
from dit.objectives.base import objective_of
from dit.objectives.text import TextObjective
from dit.randomness import RowRandom
from infra.errors import UserError
from infra.launch.jobs import Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location
from infra.telemetry import gauges
from pipeline.folders.weights import Weights, identify, prepare_for_sampling
from pipeline.identity.content import fingerprint
from pipeline.settings.text import NllSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.tokens import Sequences
from pipeline.stages.scoring import Question, Scoring

_TOKENS_AT_ONCE = {"cuda": 4096, "cpu": 1024}
_FEWEST_TRUSTED_STEPS = 32
_COARSE = f"With fewer than {_FEWEST_TRUSTED_STEPS} steps the solver's error can be large, and of either sign."
_FROZEN = (
    "`frozen` leaves out part of the divergence, so this is no true bound. It is for comparing with published PPL."
)


@dataclass(frozen=True, kw_only=True)
class Likelihood(Scoring):
    stage = "nll"

    data: Location
    settings: NllSettings
    extensions: tuple[Extension, ...] = ()

    @property
    def request(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude={"batch"}) | {"data": str(self.data.resolve())}

    def plan(self, machines: Machines) -> Plan:
        return Plan(self._resolve()[-1], self.answer)

    def _resolve(self) -> tuple[Weights, ShardManifest, Sequences, dict[str, Any]]:
        settings, weights = (
            self.settings,
            identify(self.out, self.settings.step, self.settings.ema, None, self.extensions),
        )
        config, trained = weights.description.model, weights.description.tokens
        if not isinstance(config, LangDiTConfig) or not issubclass(objective := objective_of(config), TextObjective):
            raise UserError(f"{self.out} is an image model, and `dit nll` is for text.")
        if not objective.likelihood_has_modes and settings.mode != "total":
            raise UserError("--mode is for LangFlow's ODE. Plaid has one bound, so leave it out.")
        shards = ShardManifest.read(self.data, "tokens")
        made = shards.settings
        same = not trained or trained.are_of(made["tokenizer"], made["fingerprint"])
        if not same or made["vocabulary"] > config.vocabulary:
            wanted = trained.tokenizer if trained else f"one of at most {config.vocabulary:,} tokens"
            raise UserError(f"{self.data} was made with {made['tokenizer']}, but the model's tokenizer is {wanted}.")
        length = settings.length or config.length
        packing = settings.packing or (trained.packing if trained else "wrapped")
        sequences = Sequences(self.data, shards, length, packing, validation=True)
        if len(sequences) < 2:
            raise UserError(
                f"{self.data} has {sequences.tokens:,} validation tokens, fewer than two sequences of {length:,}. "
                "Give a lower --length, or tokenize with more --validation-documents; one text file is one document, "
                "unless --documents line."
            )
        protocol = {
            "formulation": config.formulation,
            "mode": settings.mode if objective.likelihood_has_modes else None,
            "steps": settings.steps or objective.likelihood_steps,
            "count": min(settings.count, len(sequences)),
            "length": length,
            "packing": packing,
            "seed": settings.seed,
        }
        return weights, shards, sequences, protocol

    def question(self) -> Question:
        weights, shards, sequences, protocol = self._resolve()

        def compute(launcher: Launcher) -> dict[str, Any]:
            tokens = sequences.at(sequences.spread(protocol["count"]))
            shares = launcher.run_independent(
                partial(_measure, weights, tokens, protocol, self.settings.batch), len(tokens)
            )
            nats = np.concatenate(shares) / protocol["length"]
            if not np.isfinite(nats).all():
                raise UserError(f"The bound of {weights.file} is not finite. Check the weights.")
            return {
                "nll": float(nats.mean()),
                "nll_standard_error": float(nats.std(ddof=1) / math.sqrt(len(nats))),
                "ppl": math.exp(min(nats.mean(), 700)),
                "protocol": protocol,
                "weights": weights.named,
                "data": {"location": str(self.data.resolve()), "fingerprint": shards.identity},
                "warnings": [_FROZEN] * (protocol["mode"] == "frozen")
                + [_COARSE] * bool(protocol["mode"] and protocol["steps"] < _FEWEST_TRUSTED_STEPS),
            }

        name = f"nll-{fingerprint(weights.sha256, shards.identity, protocol)}"
        return Question(name, {"weights": weights.sha256, "data": shards.identity}, compute)


def _measure(weights: Weights, tokens: np.ndarray, protocol: dict, batch: int | None, rank: Rank) -> list[float]:
    """It computes in float32 throughout."""
    device, steps, nats = rank.device, protocol["steps"], []
    loaded = weights.load()
    model, objective = prepare_for_sampling(loaded.model, device, Execution()), loaded.objective.to(device)
    model.time_embedding.register_forward_hook(lambda *_: gauges.note_activity())  # a batch can take many minutes
    mine = torch.tensor(rank.share(range(len(tokens))))
    with rank.progress("Sequences", len(mine)) as advance:
        for rows in mine.split(batch or max(1, _TOKENS_AT_ONCE[device.type] // protocol["length"])):
            given, random = torch.from_numpy(tokens)[rows], RowRandom.of(rows.to(device), "nll", protocol["seed"])
            nats += objective.negative_log_likelihood(model, given.to(device), random, steps, protocol["mode"]).tolist()
            advance(len(rows))
    return nats
