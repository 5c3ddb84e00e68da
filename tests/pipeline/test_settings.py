import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import create_model

from infra.errors import UserError
from pipeline.cli.flags import parse
from pipeline.cli.main import COMMANDS
from pipeline.cli.stages import Train
from pipeline.planning.costs import Cost
from pipeline.settings.recipe import PACKAGED, resolve
from pipeline.settings.site import Site, load_site
from pipeline.settings.training import TrainSettings


def recipe_of(content, flags=None):
    Path("recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(load_site(), "recipe.yaml", flags or {})


def test_the_order_is_defaults_site_base_recipe_flags(monkeypatch):
    Path("site.yaml").write_text("train: {micro_batch: 4, global_batch: 12, seed: 1, zero: 3}")
    monkeypatch.setenv("DIT_SITE", "site.yaml")
    flags = parse(Train, "dit train", ["recipe.yaml", "--zero", "2"]).given(type(Site().train))
    train = recipe_of("base: quickstart\ntrain: {seed: 2, zero: 1}", {"train": flags}).train
    assert (train.label_dropout, train.micro_batch, train.global_batch, train.seed, train.zero) == (0.1, 4, 256, 2, 2)


def test_the_xl2_recipes_are_the_papers():
    small, large = (resolve(Site(), f"dit-xl2-{size}", {}) for size in (256, 512))
    assert (small.train.steps, large.train.steps) == (7_000_000, 3_000_000)
    for recipe, gflops in ((small, 118.64), (large, 524.60)):
        train = recipe.train
        assert Cost.of(recipe.model.config(recipe.encode.size, 1000)).gflops == pytest.approx(gflops, rel=2e-4)
        assert {train.learning_rate_at(step) for step in (0, 10**6)} == {1e-4}
        assert (train.global_batch, train.betas, train.weight_decay) == (256, (0.9, 0.999), 0)
        assert (train.clip_norm, train.ema_decay, train.label_dropout) == (None, 0.9999, 0.1)
        assert (recipe.sample.count, recipe.sample.guidance) == (50_000, 1.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_mean_what_they_look_like(encoding):
    text = "# é\r\nmodel:\r\ntrain:\r\n  learning_rate: 1e-4\r\n  steps: 400_000\r\n  seed: 010\r\n  log_every: 1e3\r\n"
    train = recipe_of(text.encode(encoding)).train
    assert (train.learning_rate, train.steps, train.seed, train.log_every) == (1e-4, 400_000, 10, 1000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {stepz: 5}", "no setting `train.stepz`. Did you mean `train.steps`"),
        ("global_batch: 5", "Did you mean `train.global_batch`"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: `seed` is set twice"),
        ("train:\n\tseed: 1", "line 2"),
        ("train: {steps: 400,000}", "write 400_000"),
        ("train: {batch_size: 4}", "Did you mean `train.global_batch`"),
        ("train: {zzz: 4}", "--help lists them"),
        ("source: $NOT_SET_ANYWHERE/birds", "line 1.*not set"),
        ("train:\n  seed:\xa01\n  steps: 2", "no-break spaces"),
        ("train: {steps: 1:30}", "`train.steps` is '1:30'"),
        ("train: {steps: yes}", "`train.steps` is True"),
        ("train: 5", "should be a section"),
        ("- a", "should be a section"),
        ("base: recipe.yaml", "its own base"),
        ("base: quikstart", "one of " + ", ".join(PACKAGED)),
        ("# é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(content, message):
    with pytest.raises(UserError, match=message):
        recipe_of(content)


def test_an_unknown_flag_or_command_exits_with_2(dit):
    assert "no command `trian`" in dit.refuses("trian")
    with pytest.raises(SystemExit, match="2"):
        dit.ok("train", "quickstart", stepz=5)


@pytest.mark.parametrize("verb", [None, *COMMANDS])
def test_help_does_not_import_torch(verb):
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", *filter(None, [verb]), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: dit" in result.stdout
    assert " torch\n" not in result.stderr


def test_a_model_name_overrides_inherited_sizes_but_not_its_own_layers():
    config = recipe_of("base: quickstart\nmodel: {name: DiT-B/4, depth: 3}").model.config(32, 10)
    assert (config.depth, config.width, config.heads, config.patch) == (3, 768, 12, 4)


def test_environment_variables_in_files_are_expanded(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert recipe_of("source: $SCRATCH/cost$$").source == Path("/scratch/me/cost$")


def test_a_setting_that_an_upgrade_adds_does_not_rename_queued_jobs():
    later = create_model("TrainSettings", __base__=TrainSettings, added=(int, 0))
    assert repr(later(steps=5)) == repr(TrainSettings(steps=5)) != repr(later(steps=5, added=1))
