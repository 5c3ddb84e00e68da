"""The papers' scores (DiT is arXiv 2212.09748), and whether one of ours was measured in the same way."""

from typing import Any, NamedTuple

from dit.models.config import BLOCK_SWITCHES, PAPER_MODELS, DiTConfig
from dit.models.langdit_config import LangDiTConfig
from pipeline.results.scores import StoredScore
from pipeline.results.titles import guidance_interval
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site

IMAGENET_IMAGES = 1_281_167
_TRAINING = {
    "global_batch": 256,
    "learning_rate": 1e-4,
    "warmup_steps": 0,
    "decay_steps": None,
    "betas": [0.9, 0.999],
    "weight_decay": 0,
    "clip_norm": None,
    "ema_decay": 0.9999,
    "label_dropout": 0.1,
}
_SCALING = {
    "S/8": 153.60, "S/4": 100.41, "S/2": 68.40,
    "B/8": 122.74, "B/4": 68.38, "B/2": 43.47,
    "L/8": 118.87, "L/4": 45.64, "L/2": 23.33,
    "XL/8": 106.41, "XL/4": 43.01, "XL/2": 19.47,
    "XL/2 in-context": 35.24, "XL/2 cross-attention": 26.14, "XL/2 adaln": 25.21,
}  # fmt: skip
_HEADLINE = {"fid": 2.27, "sfid": 4.60, "inception_score": 278.24, "precision": 0.83, "recall": 0.57}

# (model, image size, training step, samples, sampling steps, guidance, guided channels, decoder)
_SCORES: dict[tuple, dict[str, float]] = {
    **{(model, 256, 400_000, 50_000, 250, 1, None, "mse"): {"fid": fid} for model, fid in _SCALING.items()},
    ("XL/2", 256, 400_000, 10_000, 128, 1, None, "mse"): {"fid": 23.7},
    ("L/2", 256, 400_000, 10_000, 1000, 1, None, "mse"): {"fid": 25.9},
    ("XL/2", 256, 7_000_000, 50_000, 250, 1, None, "ema"): {"fid": 9.62},
    ("XL/2", 256, 7_000_000, 50_000, 250, 1.25, 3, "ema"): {"fid": 3.22},
    ("XL/2", 256, 7_000_000, 50_000, 250, 1.5, 3, "ema"): _HEADLINE,
    ("XL/2", 256, 7_000_000, 50_000, 250, 1.375, 4, "ema"): {"fid": 2.20},
    ("XL/2", 256, 7_000_000, 50_000, 250, 1.5, 3, "mse"): {"fid": 2.30},
    ("XL/2", 512, 3_000_000, 50_000, 250, 1.5, 3, "ema"): {"fid": 3.04},
}


class Published(NamedTuple):
    name: str
    gpu_hours: float
    fid: float


# These are at 256 px after 80 epochs. REPA's and REG's hours are estimates.
_UNGUIDED = (
    Published("REG B/1", 59, 10.56),
    Published("LightningDiT XL/1", 80, 5.14),
    Published("SR-DiT B/1", 120, 3.49),
    Published("REPA XL/2", 165, 7.9),
    Published("REG XL/1", 297, 3.00),
)
_GUIDED = (Published("LightningDiT XL/1", 80, 2.11),)

OPENWEBTEXT_DOCUMENTS = 8_013_769
# (preset, training step, calls of the network), for the recipe langdit-owt
_LANGDIT_SCORES = {
    **{(f"R{k}", 50_000, 128): {"genppl": x} for k, x in enumerate((87.48, 84.41, 84.37, 80.74, 79.35), start=1)},
    ("R1", 170_000, 1024): {"genppl": 41.97, "entropy": 5.24},
}


def published_like(run_settings: dict[str, Any], score: StoredScore) -> tuple[Published, ...]:
    """Return other people's results that are on the same scale: FID-50K on ImageNet at 256 px, guided or not."""
    sampling = score.sampling
    if (
        _is_imagenet_fid(run_settings, score)
        and sampling["count"] == 50_000
        and DiTConfig(**run_settings["model"]).image_size == 256
    ):
        return _UNGUIDED if sampling["guidance"] == 1 else _GUIDED
    return ()


def _is_imagenet_fid(run_settings: dict[str, Any], score: StoredScore) -> bool:
    reference = score.record["reference"]
    return (
        run_settings["data"]["images"] == IMAGENET_IMAGES
        and score.record["features"]["name"] == "inception"
        and reference["statistics"] == "stored"
        and f"VIRTUAL_imagenet{DiTConfig(**run_settings['model']).image_size}"
        in reference["location"].rpartition("/")[2]
    )


def paper_values(run_settings: dict[str, Any], score: StoredScore) -> dict[str, float]:
    """Empty unless the data, model, training, sampling, network and reference are all the paper's."""
    if score.is_text:
        return _langdit_values(run_settings, score)
    sampling, model = score.sampling, DiTConfig(**run_settings["model"])
    same = (
        _is_imagenet_fid(run_settings, score)
        and (model.classes, model.dropout) == (1000, 0)
        and _TRAINING.items() <= run_settings["train"].items()
        and not any(getattr(model, switch) for switch in (*BLOCK_SWITCHES, "sprint", "teacher_width"))
        and not any(run_settings["train"].get(name) for name in ("ema_ramp", "routing_share", "init_from"))
        and not (model.components or run_settings.get("components") or sampling.get("components"))
        and guidance_interval(sampling) == (0, 1)
        and (sampling["sampler"], sampling["labels"], sampling["classes"]) == ("ddpm", "random", None)
        and sampling["weights"]["kind"] == "ema"
        and not (sampling.get("ema_width") or sampling.get("guide", "null-class") != "null-class")
    )
    channels = None if sampling["guidance"] == 1 else sampling["guided_channels"]
    decoder = sampling["decoder"].removeprefix("stabilityai/sd-vae-ft-")
    protocol = (sampling["count"], sampling["steps"], sampling["guidance"], channels, decoder)
    return _SCORES.get((_name(model), model.image_size, score.step, *protocol), {}) if same else {}


def _name(model: DiTConfig) -> str | None:
    for name, shape in PAPER_MODELS.items():
        if shape.items() <= model.model_dump().items():
            return name if model.conditioning == "adaln-zero" else f"{name} {model.conditioning}"
    return None


def _langdit_values(run_settings: dict[str, Any], score: StoredScore) -> dict[str, float]:
    sampling, scorer, data = score.sampling, score.record["scorer"], run_settings["data"]
    for (preset, step, calls), values in _LANGDIT_SCORES.items():
        if (score.step, sampling["protocol"]) != (step, f"langdit-{calls}"):
            continue
        paper = resolve(Site(), "langdit-owt", {"langdit": {"preset": preset}})
        training = paper.train.model_dump(mode="json", include={*_TRAINING, "ema_ramp"})
        if (
            LangDiTConfig(**run_settings["model"]) == paper.langdit.config(1)
            and not run_settings.get("components")
            and run_settings["objective"] == paper.langdit.objective()
            and not run_settings.get("initial_weights")
            and training.items() <= run_settings["train"].items()
            and (data["tokenizer"], data["documents"]) == (paper.tokenize.tokenizer, OPENWEBTEXT_DOCUMENTS)
            and (scorer["name"], scorer["counting"]) == (paper.genppl.scorer, "langflow")
        ):
            return values
    return {}
