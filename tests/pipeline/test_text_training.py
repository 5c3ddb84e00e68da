import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dit as package
from benchmarks.text_quality import shuffled_documents, unigram_nll
from dit.models.counting import parameters
from dit.randomness import RowRandom
from pipeline.folders.output import Output
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.shards.pieces import Pieces
from pipeline.shards.tokens import to_example
from tests.dit.toy import ENTROPY, chains, generate_text, true_nll
from tests.support import (
    assert_same_state,
    checkpoint,
    flip_byte,
    losses,
    metrics,
    relative_error,
)

FORMULATIONS = ["langflow", "plaid"]


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_20_steps_equal_7_and_13_more_bit_for_bit(dit, text_recipe, prose, trained_text, formulation):
    for steps in (7, 20):
        dit.ok("train", text_recipe, data=prose, out="run", steps=steps, **{"langdit.formulation": formulation})
    assert_same_state("run", trained_text[formulation], 20)
    assert losses("run") == losses(trained_text[formulation])
    assert [row["step"] for row in metrics(trained_text[formulation]) if "validation_loss" in row] == [5, 10, 15, 20]


@pytest.mark.parametrize(("formulation", "packing"), [("langflow", "wrapped"), ("plaid", "crops")])
@pytest.mark.slow
def test_a_run_survives_a_change_of_ranks_stage_and_micro_batch(dit, text_recipe, prose, formulation, packing):
    flags = {"data": prose, "precision": "fp32", "validate_every": 3}
    flags |= {"langdit.formulation": formulation, "langdit.packing": packing, "langdit.dropout": 0}
    dit.ok("train", text_recipe, out="undisturbed", steps=14, **flags)
    for steps, ranks, zero, micro_batch in ((4, 1, 1, 3), (11, 2, 3, 3), (14, 1, 2, 2)):
        dit.ok(
            "train",
            text_recipe,
            out="run",
            steps=steps,
            ranks_per_node=ranks,
            zero=zero,
            micro_batch=micro_batch,
            **flags,
        )
    assert losses("run") == pytest.approx(losses("undisturbed"), rel=1e-4)
    ours, expected = ([row["validation_loss"] for row in metrics(run)[2::3]] for run in ("run", "undisturbed"))
    assert ours == pytest.approx(expected, rel=1e-4)
    for part, state in checkpoint("undisturbed", 14).items():
        assert relative_error(checkpoint("run", 14)[part], state) < 1e-3, part


def test_under_bf16_the_schedule_moves_finely_and_every_block_learns_after_a_bootstrap(dit, text_recipe, prose):
    slow = {"learning_rate": 1e-4, "warmup_steps": 0}
    flags = ["--langdit.gumbel-start", "4.7", "0.06", "7", "--langdit.least-gumbel-scale", "0.0599"]
    dit.ok("train", text_recipe, *flags, data=prose, out="run", precision="bf16", steps=5, **slow)
    model = package.load("run", ema=False)
    assert 0 < abs(model.schedule.location.item() - 4.7) < 1e-3
    assert model.schedule.scale.item() >= np.float32(0.0599)
    moments = load_file("run/checkpoints/step-00000005/exp_avg.safetensors")
    assert [name for name, moment in moments.items() if not moment.any()] == []


def test_the_recipes_are_the_papers():
    langdit, langflow, plaid = (resolve(Site(), f"{name}-owt", {}) for name in ("langdit", "langflow", "plaid-langdit"))
    configs = [recipe.langdit.config(50_257) for recipe in (langdit, langflow, plaid)]
    assert [parameters(config) for config in configs] == [334_452_420, 170_805_332, 139_267_427]
    assert [config.radius for config in configs] == pytest.approx([0.1 * 768**0.5, 768**0.5, 1])
    for recipe in (langdit, langflow, plaid):
        train, sample = recipe.train, recipe.sample
        assert (train.steps, train.global_batch, train.clip_norm, train.ema_ramp) == (10**6, 512, 1, True)
        assert [train.learning_rate_at(step) for step in (1249, 10**5)] == pytest.approx([1.5e-4, 3e-4])
        assert (sample.count, sample.steps, recipe.genppl.scorer) == (1024, 128, "openai-community/gpt2-large")


def test_mistakes_are_named(dit, text_recipe, recipe, prose, latents, trained_text):
    def refusal(**flags):
        return dit.refuses("train", text_recipe, **{"data": prose, "out": "run"} | flags)

    assert "was made with embedded:prose-bpe" in refusal(tokenizer="gpt2")
    assert "is a latents folder" in refusal(data=latents)
    assert "is a tokens folder" in dit.refuses("train", recipe, data=prose, out="run")
    assert "both `model` settings" in refusal(**{"model.depth": 2})
    assert "do not transfer" in refusal(**{"langdit.formulation": "plaid", "langdit.detach_shortcut": True})
    assert "the tokenizer has 2,048" in refusal(**{"langdit.vocabulary": 100})
    assert "shortcut_warmup is 10 there" in refusal(
        out=trained_text["langflow"], steps=30, **{"langdit.shortcut_warmup": 1}
    )
    Path("short.txt").write_text("Too short.")
    dit.ok("tokenize", "short.txt", "short", tokenizer="embedded:prose-bpe")
    dit.ok("tokenize", "short.txt", "gpt2-tokens")
    assert "fewer than one sequence of 12" in refusal(data="short")
    assert "the model's tokenizer is embedded:prose-bpe" in dit.refuses("nll", trained_text["plaid"], "gpt2-tokens")
    assert "fewer than two sequences" in dit.refuses("nll", trained_text["plaid"], "short")
    shutil.copytree(prose, "damaged")
    flip_byte("damaged/shard-00000.tar", 5000)
    assert "shard-00000.tar" in refusal(data="damaged")


def write_toy_shards(folder):
    """One endless chain, so that any crop is a draw from the source. Gives the validation windows."""
    made = {"tokenizer": "embedded:prose-bpe", "fingerprint": None, "vocabulary": 8, "dtype": "|u1", "bos": 0, "eos": 0}
    pieces = Pieces(Output(Path(folder), "tokens", made), 2, 1, first_validation=1)
    with pieces.output.claim() as lease:
        for piece, count in enumerate((20_000, 256)):
            moves = chains(count, seed=piece).diff().flatten()
            tokens = (moves.cumsum(0) % 8).numpy().astype(np.uint8)
            pieces.write(piece, [to_example("run", tokens, np.array([0]))], lease)
        pieces.commit(pieces.assemble(), lease)
    return torch.from_numpy(tokens.astype(np.int64)).view(-1, 16)


@pytest.mark.parametrize(
    ("model", "calls"),
    [({"preset": "R1", "radius_scale": 1}, 128), ({"preset": "R7"}, 128), ({"formulation": "plaid"}, 64)],
    ids=["R1", "R7", "plaid"],
)
@pytest.mark.slow
def test_the_toy_source_is_learned_through_the_engine(dit, model, calls):
    held_out = write_toy_shards("toy")
    size = {"depth": 2, "width": 32, "heads": 4, "length": 16, "narrow_condition_width": 16, "dropout": 0}
    if "formulation" in model:
        size["schedule_rate_factor"] = 1e-2 / 3e-3
    recipe = {"tokenize": {"tokenizer": "embedded:prose-bpe"}, "langdit": size | model | {"shortcut_warmup": 100}}
    Path("toy.yaml").write_text(json.dumps(recipe))
    dit.ok("train", "toy.yaml", data="toy", out="run", steps=1200, global_batch=64, learning_rate=3e-3, warmup_steps=50)
    samples = generate_text(package.load("run"), RowRandom.of(torch.arange(256), "test"), 16, calls, 1)
    assert (samples.diff() % 8 == 1).double().mean().item() == pytest.approx(0.78, abs=0.04)

    truth, bound = true_nll(held_out).mean().item() / 16, dit.json("nll", "run", "toy", steps=32)
    assert truth == pytest.approx(ENTROPY, abs=0.05)
    assert 0 < bound["nll"] - truth < 0.2, (bound["nll"], truth)
    if model == {"preset": "R7"}:
        frozen = dit.json("nll", "run", "toy", steps=32, mode="frozen")
        assert frozen["nll"] < bound["nll"] - 0.03
        assert "no true bound" in frozen["warnings"][0]


@pytest.mark.parametrize("preset", ["R1", "R7"])
@pytest.mark.slow
def test_on_real_books_the_bound_beats_the_unigram_model(dit, books, preset):
    small = {"langdit.preset": preset, "langdit.depth": 2, "langdit.width": 64, "langdit.length": 16}
    small |= {"train.steps": 1800, "train.decay_steps": 1800, "train.global_batch": 48, "train.learning_rate": 3e-3}
    small |= {"sample.count": 8, "sample.steps": 16, "genppl.scorer": "distilgpt2"}
    source = shuffled_documents(books, Path("books.jsonl"))
    assert math.isfinite(dit.json("run", "quickstart-text", source=source, out="out", **small)["genppl"])
    bound = dit.json("nll", "out/run", "out/tokens", steps=64, count=128)
    unigram = unigram_nll(Path("out/tokens"), length=16, count=128)
    assert bound["nll"] + 2 * bound["nll_standard_error"] < unigram, (bound["nll"], unigram)
