"""Sampling text, and its scores."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import dit as package
from dit.metrics import genppl
from dit.randomness import RowRandom
from pipeline.settings.site import Site
from pipeline.sources.source import DATA
from pipeline.sweeps.sweep import Sweep
from tests.dit.toy import generate_text
from tests.pipeline.test_results import Page, rows_of
from tests.support import FIXTURES, read_json, read_shards

SCORER, END = "distilbert/distilgpt2", 50256
TEXTS = [
    "The committee met on Tuesday to discuss the budget for the coming year.",
    "<|endoftext|>She opened the door.<|endoftext|><|endoftext|>Rain fell, and then it stopped.",
    "One story ends.<|endoftext|>Another begins in a café.<|endoftext|>",
    "",
    "Hi",
    "Short one here.",
]
QUICK = {"count": 5, "steps": 4, "shard_size": 2, "precision": "fp32"}


def write_samples(texts, file="samples.jsonl"):
    Path(file).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def entropy(tokens):
    return -sum(count / len(tokens) * math.log(count / len(tokens)) for count in Counter(tokens).values())


@pytest.fixture(scope="module")
def scorer():
    tokenizer = AutoTokenizer.from_pretrained(SCORER, pad_token="<|endoftext|>")
    return tokenizer, AutoModelForCausalLM.from_pretrained(SCORER).requires_grad_(False)


@pytest.mark.slow
def test_genppl_equals_a_direct_calculation_at_any_batch_size(dit, scorer):
    tokenizer, model = scorer
    texts = [*TEXTS, " ".join(map(str, range(900))) * 2]
    rows = [ids[:1024] for ids in tokenizer(texts).input_ids]
    sums = [
        model(x, labels=x).loss.item() * (len(row) - 1) for row in rows if len(row) > 1 for x in [torch.tensor([row])]
    ]
    counted = sum(max(0, len(row) - 1) for row in rows)
    for batch in (1, 3):
        score = dit.json("genppl", write_samples(texts, f"{batch}.jsonl"), scorer="distilgpt2", batch=batch)
        assert score["genppl"] == pytest.approx(math.exp(sum(sums) / counted), rel=1e-4)
    assert (score["scored_tokens"], score["samples"]["count"], len(rows[-1])) == (counted, 7, 1024)
    assert score["entropy"] == pytest.approx(np.mean([entropy(row) for row in rows]))
    assert any("1 samples are empty" in warning for warning in score["warnings"])
    assert read_json(*Path("3.jsonl.scores").iterdir()) == score


def test_mdlms_rule_equals_its_masks_on_a_padded_batch(dit, scorer):
    tokenizer, model = scorer
    ids = tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids
    losses = torch.nn.functional.cross_entropy(
        model(ids).logits[:, :-1].double().transpose(1, 2), ids[:, 1:], reduction="none"
    )
    counted = ((ids != END) | ((ids == END).cumsum(1) == 1))[:, 1:]
    score = dit.json("genppl", write_samples(TEXTS), scorer=SCORER, counting="mdlm", batch=4)
    assert score["genppl"] == pytest.approx(losses[counted].mean().exp().item(), rel=1e-4)
    chunks = genppl.windows([[1, 0, 2, 0, 3, 0, 4, 5, 6]], "mdlm", eos=0, length=8, context=4)
    assert [(w.tokens.tolist(), w.counted.tolist()) for w in chunks] == [
        ([1, 0, 2, 0], [1, 1, 0]),
        ([3, 0, 4, 5], [1, 1, 1]),
    ]


def test_the_standard_error_is_the_spread_of_a_bootstrap():
    random = np.random.default_rng(0)
    counts = random.integers(5, 60, 400)
    sums = counts * random.normal(3, 0.5, 400)
    scored = [genppl.Window(n, np.zeros(count + 1), np.ones(count, bool)) for n, count in enumerate(counts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(genppl, "surprisal", lambda _, batch: [sums[window.sample] for window in batch])
        _, error, _ = genppl.score(None, scored, 400, 7, lambda _: None)
    draws = random.integers(400, size=(2000, 400))
    assert error == pytest.approx(np.exp(sums[draws].sum(1) / counts[draws].sum(1)).std(), rel=0.06)


def test_a_repeated_sentence_wins_genppl_and_is_flagged(dit):
    dull = dit.ok("genppl", write_samples([TEXTS[0], "The cat sat on the mat. " * 30]), scorer=SCORER)
    assert "1 of 2 samples are repetitive, the first being number 1" in dull.err
    assert all(word in dull.out for word in ("GenPPL", "±", "entropy", "distilgpt2", "every end-of-text"))
    dull, plain = (
        dit.json("genppl", file, scorer=SCORER) for file in ("samples.jsonl", write_samples(TEXTS[:2], "b.jsonl"))
    )
    assert (dull["genppl"] < plain["genppl"], dull["entropy"] < plain["entropy"], plain["warnings"]) == (True, True, [])


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_the_command_samples_as_the_library_does_whatever_the_batch(dit, trained_text, formulation):
    run = trained_text[formulation]
    dit.ok("sample", run, "a", temperature=0.9, **QUICK)
    dit.ok("sample", run, "b", temperature=0.9, batch=1, **QUICK | {"count": 7, "shard_size": 3})
    expected = generate_text(package.load(run), RowRandom.of(torch.arange(5), "sample", 0), 12, 4, 0.9)
    tokenizer = AutoTokenizer.from_pretrained(DATA / "prose-bpe")
    for folder in "ab":
        samples = read_shards(folder)[:5]
        assert [sample["tokens.npy"].tolist() for sample in samples] == expected.tolist()
        assert [sample["txt"] for sample in samples] == tokenizer.batch_decode(expected)
    score = dit.json("genppl", "a", scorer=SCORER)
    assert score["entropy"] == pytest.approx(np.mean([entropy(row) for row in expected.tolist()]))
    assert score["scorer_entropy"] != score["entropy"]
    assert score["samples"]["settings"]["sampler"] == {"langflow": "euler", "plaid": "ancestral"}[formulation]


def test_text_and_image_settings_are_not_mixed_up(dit, trained_text, trained):
    run = trained_text["langflow"]
    plan = yaml.safe_load(dit.ok("sample", run, "out", dry_run=True).out)["sample"]
    assert (plan["count"], plan["steps"], plan["temperature"], plan["length"]) == (1024, 128, 1, 12)
    paper = {"protocol": "langdit-128", "dry_run": True}
    assert "protocol: langdit-128" in dit.ok("sample", trained_text["plaid"], "out", length=1024, **paper).out
    assert "from it in length, sampler" in dit.ok("sample", trained_text["plaid"], "out", sampler="ddim", **paper).err
    assert "`guidance` is for models of images" in dit.refuses("sample", run, "out", guidance=2)
    assert "is for models of images" in dit.refuses("sample", run, "out", protocol="dit-guided")
    assert "`temperature` is for models of text" in dit.refuses("sample", trained, "out", temperature=0.9)
    assert "not the tokenizer that" in dit.refuses("sample", run, "out", decoder="gpt2", **QUICK)
    dit.ok("sample", run, "out", **QUICK)
    assert "is a texts folder" in dit.refuses("fid", "out", "embedded:fashion-mnist", dry_run=True)
    Path("out/shard-00001.tar").unlink()
    assert "shard-00001.tar is missing" in dit.refuses("genppl", "out", scorer=SCORER)
    assert "is an image model" in dit.refuses("nll", trained, "out")


def test_langflows_file_samples_and_is_scored_on_wrapped_blocks(dit):
    weights = load_file(FIXTURES / "langflow_tiny.safetensors")
    for name in ("vocab_embed.embedding", "output_layer.linear.weight", "output_layer.linear.bias"):
        weights[f"backbone.{name}"] = 0.1 * torch.randn(50_257, *weights[f"backbone.{name}"].shape[1:])
    Path("released").mkdir()
    save_file(weights, "released/model.safetensors")
    dit.ok("sample", "released", "out", length=8, **QUICK)
    assert read_json("out/manifest.json")["settings"]["decoder"] == "openai-community/gpt2"
    dit.ok("tokenize", "embedded:prose", "tokens")
    flags = {"length": 8, "count": 3, "steps": 2, "mode": "frozen"}
    score = dit.json("nll", "released/model.safetensors", "tokens", **flags)
    assert (score["protocol"]["packing"], score["ppl"]) == ("wrapped", pytest.approx(math.exp(score["nll"])))
    assert "of either sign" in score["warnings"][1]
    shutil.rmtree("released/model.safetensors.scores")
    again = dit.json("nll", "released/model.safetensors", "tokens", batch=1, ranks_per_node=2, **flags)
    assert again["nll"] == pytest.approx(score["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_text_sweep_plots_genppl_and_entropy_and_shows_samples_as_text(dit, text_recipe):
    trials = [{"name": "long", "langdit.formulation": "plaid"}, {"name": "short", "train.steps": 5}]
    evaluations = [{"sample.steps": 2}, {"sample.steps": 3, "sample.step": 15}]
    sweep = {"base": str(text_recipe), "source": "embedded:prose", "trials": trials, "evaluations": evaluations}
    Path("text.yaml").write_text(yaml.safe_dump(sweep))
    dit.ok("sweep", "text.yaml")
    rows = rows_of("runs/text/report.csv")
    assert [(row["run"], row["step"], row["steps"]) for row in rows] == [
        ("long", "15", "3"),
        ("long", "20", "2"),
        ("short", "5", "2"),
    ]
    Path("runs/text/short/samples/step-00000005-steps=2/preview.txt").write_text("</pre><script>x</script>")
    dit.ok("report", "runs/text")
    page, html = Page("runs/text/report.html"), Path("runs/text/report.html").read_text()
    assert ("script" in page.tags, "</pre><script>x</script>" in page.text) == (False, True)
    counts = [html.count(f'alt="{y} against Training step') for y in ("GenPPL", "Entropy", "Validation loss (plaid)")]
    assert counts == [2, 2, 1]
    assert "tokens/s" in dit.ok("status", "runs/text").out


def test_the_shipped_sweeps_are_the_papers_experiments():
    def experiments(name):
        sweep = Sweep.read(Path(__file__).parents[2] / f"sweeps/langdit_{name}.yaml", Site(), {}, None, None)
        return {m.trial.name: {(e.step, e.settings.steps) for e in m.trial.evaluations} for m in sweep.members}

    short, long = ({(step, 128) for step in range(10_000, last + 1, 10_000)} for last in (50_000, 180_000))
    assert experiments("ablation") == {f"R{k}": long | {(170_000, 1024)} if k in (1, 7) else short for k in range(1, 8)}
    both = {(step, calls) for step in range(50_000, 250_001, 50_000) for calls in (128, 1024)}
    assert experiments("formulations") == dict.fromkeys(("langflow R1", "langflow R7", "plaid R1", "plaid R7"), both)
