"""A user's own files, through the command line."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import dit as package
from dit.components import Extension
from dit.objectives.base import Request
from dit.randomness import RowRandom
from tests import imitation
from tests.support import TINY_RECIPE, assert_same_state, image_batch, losses, metrics, read_json, read_shards

EXAMPLES = Path(__file__).parents[2] / "examples"
ALL_THREE = {
    "extensions": ["conv_block.py", "edm.py", "class_probe.py"],
    "model": TINY_RECIPE["model"] | {"block": "conv", "objective": "edm"},
    "train": TINY_RECIPE["train"] | {"auxiliary_losses": ["probe"], "steps": 6, "label_dropout": 0.5},
}
LINEAR_ON_LATENTS = """
class C(EDM, name="c"):
    def forward(self, model, batch):
        return {"loss": F.linear(batch["latents"], model.head.out.weight[:, :4]).mean()}
"""
OTHERS = """
import torch
from torch import nn

from dit.models.autoencoder import Autoencoder
from dit.models.dit import DiT
from dit.objectives.base import Sampler
from dit.objectives.flow.loss import Flow
from dit.objectives.plaid.loss import Plaid
from dit.models.blocks import AdaLNZeroBlock


class Pixels(Autoencoder, name="pixels"):
    channels, stride, scale = 48, 4, 2.0

    def networks(self):
        return nn.PixelUnshuffle(4), nn.PixelShuffle(4)


class Counting(Flow, name="counting"):
    def __init__(self, config, settings):
        super().__init__(config, settings)
        self.level = nn.Parameter(torch.zeros(()))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, model, batch):
        terms = super().forward(model, batch)
        return terms | {"loss": terms["loss"] - self.level}

    def update_state(self, means):
        self.steps += means["applied"]

    def parameter_groups(self, model):
        return {self.level: {"lr_factor": 10}}


class Flat(Sampler, name="flat"):
    for_objective = "counting"

    def __call__(self, model, noise, request):
        return torch.full_like(noise, self.objective.steps.item() / 10)


class Shifted(DiT, name="shifted"):
    def __init__(self, config, settings):
        super().__init__(config, settings)
        self.register_buffer("shift", torch.randn(()))
        self.gain = nn.Parameter(torch.rand(()), requires_grad=False)

    def forward(self, x, t, y, route=None):
        return super().forward(self.gain * x + self.shift, t, y, route)


class Doubled(Plaid, name="doubled"):
    def forward(self, model, batch):
        terms = super().forward(model, batch)
        return terms | {"loss": 2 * terms["loss"]}


class Weighted(Flow, name="weighted"):
    class Settings(Flow.Settings):
        direction_loss: bool = True
        weights: dict[str, float] = {}

    def __init__(self, config, settings):
        super().__init__(config, settings)
        self.factor = torch.ones(2).sum().item()


class Same(AdaLNZeroBlock, name="same"):
    pass
"""


@pytest.fixture
def write():
    """Writes a recipe beside copies of the examples."""
    shutil.copytree(EXAMPLES, "idea")
    Path("idea/others.py").write_text(OTHERS)

    def write(base=TINY_RECIPE, **content):
        Path("idea/recipe.yaml").write_text(yaml.safe_dump(base | content))
        return "idea/recipe.yaml"

    return write


def weights(run, step, part="raw"):
    return load_file(f"{run}/checkpoints/step-{step:08d}/{part}.safetensors")


def test_the_examples_are_short():
    assert [len(file.read_text().splitlines()) < 60 for file in EXAMPLES.glob("*.py")] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv_block", "edm", "class_probe"])
def test_each_examples_own_recipe_runs_on_two_ranks(dit, name, tiny_vae, tiny_dinov2):
    small = {"encode.vae": tiny_vae, "fid.weights": tiny_dinov2, "fid.reference_count": 8, "sample.count": 8}
    small |= {"train.steps": 60, "train.global_batch": 32, "train.log_every": 10}
    assert dit.json("run", EXAMPLES / f"{name}.yaml", out="out", ranks_per_node=2, **small)["fd_dinov2_small"] > 0
    assert losses("out/run")[-1] < 0.9 * losses("out/run")[0]


def test_a_block_an_objective_and_an_auxiliary_loss_train_resume_and_sample(dit, write, latents):
    train = ("train", write(**ALL_THREE), "--components.conv.kernel-size", 1, "--components.edm.log-sigma", -1, 2)
    dit.ok(*train, data=latents, out="whole")
    for steps in (2, 6):
        dit.ok(*train, data=latents, out="run", steps=steps)
    assert_same_state("run", "whole", 6)
    raw, recorded = weights("run", 6), read_json("run/settings.json")["settings"]
    assert (raw["blocks.0.mlp.conv.weight"].shape, "blocks.1.mlp.conv.weight" in raw) == ((144, 1, 1, 1), False)
    assert weights("run", 6, "exp_avg")["auxiliary_losses.probe.linear.weight"].any()
    assert recorded["model"]["components"]["edm"]["settings"] == {"sigma_data": 1, "log_sigma": [-1, 2]}
    assert recorded["cost"]["parameters"] == sum(x.numel() for name, x in raw.items() if "probe" not in name)
    assert all(row["probe"] >= 0 for row in metrics("run"))

    shutil.rmtree("idea")
    dit.ok("sample", "run", "a", count=2, steps=3, guidance=2)
    dit.ok("sample", "run", "b", "--components.karras.rho=2", count=2, steps=3, guidance=2)
    assert not np.array_equal(read_shards("a")[0]["png"], read_shards("b")[0]["png"])
    assert "rho is 2.0 there and 7.0 here" in dit.refuses("sample", "run", "b", count=2, steps=3, guidance=2)
    assert "not the sampler" in dit.refuses("sample", "run", "c", "--components.conv.every=1")
    assert "cannot express" in dit.refuses("export", "run", "exported")


def test_ranks_zero_stages_and_checkpointing_change_nothing(dit, write, latents):
    train = ("train", write(**ALL_THREE), "--data", latents, "--precision=fp32")
    dit.ok(*train, out="plain")
    dit.ok(*train, out="checkpointed", activation_checkpointing=True)
    assert losses("checkpointed") == pytest.approx(losses("plain"), rel=1e-5)  # with the same dropout masks
    dit.ok(*train, "--model.dropout=0", out="one")
    dit.ok(*train, "--model.dropout=0", out="two", ranks_per_node=2, zero=3, micro_batch=2)
    assert losses("two") == pytest.approx(losses("one"), rel=1e-4)


def test_the_self_check_takes_extensions(dit, plant, write, latents):
    plant(imitation.gpu)
    log = dit.ok("train", write(**ALL_THREE), data=latents, out="run", steps=1, no_compile=True).err
    assert ("Passed" in log, "step down" in log) == (True, False)


def test_weights_and_runs_of_others_never_run_code(dit, write, latents):
    recipe = write(extensions="conv_block.py", model=TINY_RECIPE["model"] | {"block": "conv"})
    with Path("idea/conv_block.py").open("a") as file:
        file.write("open('it ran', 'w').close()\n")
    dit.ok("train", recipe, data=latents, out="run", steps=1)
    (copy,) = Path("run/extensions").iterdir()
    with pytest.raises(package.WeightsError, match=f"name {copy} in `extensions`"):
        package.load("run")
    assert package.load("run", extensions=copy)(torch.zeros(1, 4, 4, 4), *torch.zeros(2, 1).long()).shape[1] == 8

    shutil.rmtree("cache")
    Path("it ran").unlink()
    program = "from pipeline.cli.main import main; print(main(['report', 'run']), main(['sample', 'run', 'samples']))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.split()[-2:], str(copy) in done.stderr, Path("it ran").exists()) == (["0", "2"], True, False)
    dit.ok("sample", "run", "samples", count=1, steps=2, extensions=copy)


def test_an_edit_is_refused_on_resuming_but_line_endings_a_mark_and_a_new_name_are_not(dit, write, latents):
    model, file = TINY_RECIPE["model"] | {"block": "conv"}, Path("idea/conv_block.py")
    dit.ok("train", write(extensions=[file.name], model=model), data=latents, out="run", steps=1)
    Path("idea/saved on Windows.py").write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    dit.ok("train", write(extensions=["saved on Windows.py"], model=model), data=latents, out="run", steps=2)
    file.write_text(file.read_text().replace("F.gelu", "F.relu"))
    train = ("train", write(extensions=[file.name], model=model), "--data", latents, "--out=run", "--steps=3")
    assert "has changed" in dit.refuses(*train)
    dit.ok(*train, extensions=min(Path("run/extensions").iterdir()))
    assert 'model.block is "conv" there' in dit.refuses("train", write(), data=latents, out="run")


def test_an_extension_travels_by_value(write):
    sent = pickle.dumps(Extension.read("idea/edm.py"))
    shutil.rmtree("idea")
    program = "import pickle, sys; print([x.name for x in pickle.loads(sys.stdin.buffer.read()).components()])"
    assert subprocess.check_output([sys.executable, "-c", program], input=sent).strip() == b"['edm', 'karras']"


def test_their_settings_are_sweep_axes(dit, write, latents, tiny_dinov2):
    sweep = write(
        extensions=["edm.py"],
        data=str(latents),
        train=TINY_RECIPE["train"] | {"steps": 2},
        model=TINY_RECIPE["model"] | {"objective": "edm"},
        sample={"count": 2, "steps": 3},
        fid={"features": "dinov2-small", "weights": str(tiny_dinov2), "reference_count": 4},
        trials={"components.edm.sigma_data": [0.5, 2]},
        evaluations={"components.karras.rho": [1, 7]},
    )
    dit.ok("sweep", sweep, out="out")
    assert losses("out/sigma_data=0.5/run") != losses("out/sigma_data=2/run")
    scores = [read_json(file)["fd_dinov2_small"] for file in Path("out").glob("*/samples/*/scores/*.json")]
    assert len(set(scores)) == 4
    assert "components.edm.sigma_data" in Path("out/report.csv").read_text()

    existing = {"runs": [str(Path("out/sigma_data=2").absolute())], "extensions": ["edm.py"], "sample": {"steps": 2}}
    assert "is no sampler" in dit.refuses("sweep", write(existing, evaluations={"components.edm.sigma_data": [1]}))
    file = Path("idea/edm.py")
    file.write_text(file.read_text().replace("x = sigmas[0] * noise", "raise PermissionError(13, 'the edit ran')"))
    fid = {"features": "dinov2-small", "weights": str(tiny_dinov2)}
    assert "the edit ran" in dit.refuses("sweep", write(existing, fid=fid), out="again")


def test_a_derived_objective_has_its_own_defaults_and_fine_tunes_its_bases_weights(dit, write, recipe, latents):
    dit.ok("train", recipe, "--model.objective=flow", data=latents, out="flow", steps=1)
    own = {"extensions": ["others.py"], "model": TINY_RECIPE["model"] | {"objective": "weighted"}}
    flags = {"data": latents, "out": "run", "init_from": "flow"}
    dit.ok("train", write(**own), steps=1, **flags)
    assert metrics("run")[0]["direction"] > 0
    changed = write(**own, components={"weighted": {"weights": {"mse": 2}}})
    assert "weights is {} there" in dit.refuses("train", changed, steps=2, **flags)


def test_an_autoencoder_a_network_and_an_objective_with_state(dit, write, source):
    model = TINY_RECIPE["model"] | {"objective": "counting", "network": "shifted"}
    recipe = write(extensions=["others.py"], encode={"size": 32, "vae": "pixels"}, model=model)
    dit.ok("encode", source, "pixels", size=32, vae="pixels", extensions="idea/others.py", precision="fp32")
    mean, std = read_shards("pixels")[0]["moments.npy"][0].astype(float)
    image = np.array(Image.open(min(source.glob("*/*.png"))))
    assert (mean.shape, std.any()) == ((48, 8, 8), False)
    assert mean.mean() == pytest.approx(2 * (image[:, 4:-4].mean() / 127.5 - 1), abs=0.02)

    dit.ok("train", recipe, data="pixels", out="whole", steps=4)
    for steps in (2, 4):
        dit.ok("train", recipe, data="pixels", out="run", steps=steps)
    assert_same_state("run", "whole", 4)
    raw = weights("run", 4)
    assert raw["objective.steps"] == 4
    assert raw["objective.level"].item() == pytest.approx(10 * 3e-3 * (1 / 3 + 2 / 3 + 1 + 1), rel=0.1)
    loaded = package.load("run", extensions="idea/others.py")
    assert (loaded.shift, loaded.gain) == (raw["shift"], weights("run", 2)["gain"])
    dit.ok("sample", "run", "flat", count=1, guidance=2, precision="fp32")
    assert np.unique(read_shards("flat")[0]["png"]).tolist() == [int(127.5 * 0.4 / 2 + 128)]
    dit.ok("sample", "run", "inherited", count=1, steps=2, sampler="heun")
    assert "another autoencoder" in dit.refuses("train", write(), data="pixels", out="other")


def test_text_takes_a_block_and_an_objective(dit, write, text_recipe, prose, trained_text):
    langdit = {"formulation": "doubled", "block": "same"}
    recipe = write({"base": str(text_recipe)}, extensions=["others.py"], langdit=langdit)
    dit.ok("train", recipe, data=prose, out="run", steps=1)
    assert losses("run")[0] == pytest.approx(2 * losses(trained_text["plaid"])[0], rel=1e-6)
    dit.ok("sample", "run", "samples", count=2, steps=2)
    assert dit.json("nll", "run", prose, steps=2, count=2)["nll"] > 0


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        ({"model": {"block": "cnov"}}, "", "There is no block `cnov`"),
        ({"model": {"block": "edm"}}, "", "There is no block `edm`"),
        ({"train": {"auxiliary_losses": ["prob"]}}, "", "There is no auxiliary loss `prob`"),
        ({"components": {"edm": {"sigma_dat": 1}}}, "", "Did you mean `components.edm.sigma_data`?"),
        ({"components": {"edm": {"sigma_data": -1}}}, "", "`components.edm.sigma_data` is -1"),
        ({"components": {"emd": {"sigma_data": 1}}}, "", "They add edm, karras"),
        ({"components": {"edm": {"sigma_data": 2}}}, "", "not chosen, so it would do nothing"),
        ({"extensions": ["missing.py"]}, "", "missing.py: No such file"),
        ({"components": {"b": {"rho": 2}}}, "class B(Karras, name='b'): for_objective = 'ddpm'", "not chosen"),
        ({"model": {"objective": "c"}, "train": {"precision": "bf16"}}, LINEAR_ON_LATENTS, "is given torch.float32"),
        ({}, "def (", "edm.py, line 54: SyntaxError"),
        ({}, "import nothing_like_it", "edm.py, line 54: ModuleNotFoundError"),
        ({}, "class Mine(EDM, name='flow'): pass", "the name `flow` is taken"),
        ({"model": {"objective": "a"}}, "class A(EDM, name='a'):\n  forward = lambda *_: 1", "must return a dict"),
    ],
)
def test_a_mistake_is_named_before_any_work(dit, write, latents, content, code, message):
    with Path("idea/edm.py").open("a") as file:
        file.write(code)
    own = {"extensions": ["edm.py"]} | content | {"model": TINY_RECIPE["model"] | content.get("model", {})}
    assert message in dit.refuses("train", write(**own), data=latents, out="run")
    assert not Path("run").exists()


def test_the_edm_example_has_its_papers_unit_loss_and_samples_a_gaussian():
    """For data of the stated deviation, a network that gives zero is the exact denoiser."""
    objective, sampler = Extension.read(EXAMPLES / "edm.py").components()
    edm, labels = objective(None, objective.Settings(sigma_data=0.5)), torch.zeros(4000).long()

    def zero(x, t, y):
        return torch.zeros_like(x)

    assert edm(zero, image_batch(0.5 * torch.randn(4000, 4, 2, 2), labels))["loss"].item() == pytest.approx(1, abs=0.02)
    samples = sampler(edm)(zero, torch.randn(4000, 4, 2, 2), Request(400, RowRandom(labels), labels))
    assert samples.std().item() == pytest.approx(0.5, rel=0.02)
