import io
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import webdataset
import yaml
from PIL import Image
from safetensors.torch import load_file

from dit.batch import Batch
from dit.models import counting
from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.objectives.base import Request
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom
from dit.training import TrainSpec, blank_batch, training_loss
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank
from pipeline.cli.main import main
from tests import forking

FIXTURES = Path(__file__).parent / "fixtures"
TINY_RECIPE = {
    "encode": {"size": 32},
    "model": {"depth": 2, "width": 36, "heads": 3, "patch": 2, "classes": 3, "dropout": 0.1},
    "train": {
        "steps": 20,
        "global_batch": 8,
        "learning_rate": 3e-3,
        "warmup_steps": 3,
        "decay_steps": 30,
        "ema_decay": 0.9,
        "log_every": 1,
        "checkpoint_every": 5,
    },
}
FAST = {"objective": "flow", "swiglu": True, "rms_norm": True, "qk_norm": True, "rotary": True}
SPEEDRUN = FAST | {"value_residual": True, "sprint": True, "dense_blocks": 1, "class_token": True, "depth": 4}

TINY_TEXT_RECIPE = {
    "tokenize": {"tokenizer": "embedded:prose-bpe"},
    "langdit": {"depth": 2, "width": 24, "heads": 3, "length": 12, "narrow_condition_width": 8, "shortcut_warmup": 10},
    "train": TINY_RECIPE["train"] | {"global_batch": 12},
    "sample": {"count": 4, "steps": 3, "shard_size": 2},
    "genppl": {"scorer": "distilgpt2"},
}


def command_line(*arguments, **flags):
    words = [str(argument) for argument in arguments]
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


class Dit:
    """Runs the command line in this process."""

    def __init__(self, capfd=None):
        self.capfd = capfd

    def exits(self, status, *arguments, **flags):
        if self.capfd:
            self.capfd.readouterr()
        actual = main(command_line(*arguments, **flags))
        output = self.capfd.readouterr() if self.capfd else None
        assert actual == status, output
        assert output is None or "Traceback" not in output.err
        return output

    def ok(self, *arguments, **flags):
        return self.exits(0, *arguments, **flags)

    def refuses(self, *arguments, **flags):
        return self.exits(2, *arguments, **flags).err

    def json(self, *arguments, **flags):
        return json.loads(self.ok(*arguments, **flags, json=True).out)


def _command(words):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.exit(main(words))


@contextmanager
def started(*arguments, **flags):
    """The command line in a process of its own, which is killed on leaving."""
    process = forking.CONTEXT.Process(target=_command, args=(command_line(*arguments, **flags),))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def launch(work, count):
    """`work(rank)` on each of `count` ranks. A lone one runs in this process."""
    return [work(Rank())] if count == 1 else run_ranks(work, [Rank(i, count, i, count) for i in range(count)])


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().double().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def joined(tensors):
    return torch.cat([tensors[name].detach().flatten().cpu() for name in sorted(tensors)])


def random_model(**changes):
    """Of odd sizes, and with no weight left at zero, so that every gradient counts."""
    torch.manual_seed(1)
    shape = {"depth": 3, "width": 36, "heads": 3, "patch": 2, "latent_size": 4, "classes": 5}
    model = DiT(DiTConfig(**shape | changes))
    for parameter in model.parameters():
        parameter.data += 0.2 * model.config.width**-0.5 * torch.randn_like(parameter)
    return model


def taught_model(**changes):
    """It has every idea of the speedrun, and their losses."""
    config = random_model(**SPEEDRUN | {"patch": 1, "teacher_width": 16} | changes).config
    model = TrainSpec(config, {"alignment_depths": (1, 2), "projector_width": 24}).build()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def taught_batch(model, rows):
    random, config = RowRandom.of(rows, "taught"), model.config
    data = {"latents": random.normal("data", config.latent_shape), "conditions": rows % config.classes}
    data["features"] = random.normal("features", (1 + config.patches, config.teacher_width))
    return Batch(data | {"keys": random.keys}, len(rows))


def picture(seed, size=(48, 40)):
    """Smooth, colourful and not symmetric."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_class_folders(root, classes, per_class, size=(48, 40), seed=0):
    for label in range(classes):
        (root / f"class{label}").mkdir(parents=True)
        for number in range(per_class):
            picture((seed, label, number), size).save(root / f"class{label}" / f"c{label}_{number:02d}.png")
    return root


def read_shards(folder):
    """Through stock webdataset, with its own decoders."""
    urls = [str(file) for file in sorted(Path(folder).glob("*.tar"))]
    return list(webdataset.WebDataset(urls, shardshuffle=False).decode("rgb8"))


def read_json(file):
    return json.loads(Path(file).read_text())


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [row["loss"] for row in metrics(run)]


def checkpoint(run, step):
    """Each part as one vector."""
    folder = Path(run) / "checkpoints" / f"step-{step:08d}"
    parts = ("raw", "ema", "exp_avg", "exp_avg_sq", *sorted(file.stem for file in folder.glob("ema-*")))
    return {part: joined(load_file(folder / f"{part}.safetensors")) for part in parts}


def assert_same_state(run, other, step):
    for (part, ours), theirs in zip(checkpoint(run, step).items(), checkpoint(other, step).values(), strict=True):
        assert torch.equal(ours, theirs), part


def flip_byte(file, position):
    content = bytearray(Path(file).read_bytes())
    content[position] ^= 1
    Path(file).write_bytes(content)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_sweep(recipe, latents, **content):
    evaluation = {"sample": {"count": 4, "steps": 2, "shard_size": 2}, "fid": {"features": "dinov2-small"}}
    file = Path("sweep.yaml")
    file.write_text(yaml.safe_dump({"base": str(recipe), "data": str(latents)} | evaluation | content, sort_keys=False))
    return file


def sample_with(sampler, model, steps, x, y, guidance=Guidance(), noise=None):
    """`noise(position)` stands in for the draws of an ancestral sampler."""
    random = SimpleNamespace(normal=lambda purpose, shape: noise(int(purpose.split()[1])))
    return sampler()(model, x, Request(steps, random, y, guidance))


def image_batch(latents, labels):
    return Batch.of({"latents": latents, "labels": labels, "conditions": labels}, 0, 0, len(labels), "test")


def activations_of(config, **options):
    model = counting.on_meta(TrainSpec(config).build)
    return counting.activations(model, lambda: training_loss(model, blank_batch(model, 1, 2).to("meta")), **options)
