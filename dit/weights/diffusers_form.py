"""A DiT as diffusers stores it: queries, keys and values apart, and the two embedders repeated in every block."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dit.errors import WeightsError
from dit.models.building import build
from dit.models.config import BLOCK_SWITCHES, LATENT_CHANNELS, DiTConfig
from dit.models.langdit_config import LangDiTConfig
from dit.weights.native import BUNDLED_VAE, DIFFUSERS_WEIGHTS, LATENT_SCALE, METADATA_KEY, Description, Latents
from dit.weights.renaming import rename

MARK = "transformer_blocks.0.norm1.linear.weight"
NULL_LABEL = 1000
"""DiTPipeline always uses this label for the null class."""
_TRAINING_KEY = "dit-suite-training"
_EMBEDDERS = {
    "time_embedding.up": "timestep_embedder.linear_1",
    "time_embedding.out": "timestep_embedder.linear_2",
    "class_embedding": "class_embedder.embedding_table",
}
_THEIR_NAMES = {
    "patch_embedding": "pos_embed.proj",
    "head.modulation": "proj_out_1",
    "head.out": "proj_out_2",
    "blocks.": "transformer_blocks.",
    "modulation": "norm1.linear",
    "attention.out": "attn1.to_out.0",
    "mlp.up": "ff.net.0.proj",
    "mlp.down": "ff.net.2",
}
_NOT_IN_A_FLOW = {"network", "block", "components", "conditioning", "objective", "dropout", "path_drop", "stride"}
_FIXED = {"activation_fn": "gelu-approximate", "norm_type": "ada_norm_zero", "in_channels": LATENT_CHANNELS}


def _copies(name: str, depth: int) -> list[str]:
    """Name diffusers' tensors for one of ours: the thirds of a joint projection, or an embedder's repeats."""
    if name.startswith(tuple(_EMBEDDERS)):
        return [f"transformer_blocks.{block}.norm1.emb.{rename(name, _EMBEDDERS)}" for block in range(depth)]
    theirs = rename(name, _THEIR_NAMES)
    return [theirs.replace("attention.qkv", f"attn1.to_{part}") for part in "qkv"] if ".qkv." in name else [theirs]


def config_of(description: Description) -> dict[str, Any]:
    """Return the config of diffusers' DiTTransformer2DModel, or for a flow model that of our FlowDiT."""
    model, latents = description.model, description.latents
    if not isinstance(model, DiTConfig):
        raise WeightsError("diffusers has no model like LangDiT, so this one cannot be exported.")
    lacking = [f"{model.conditioning} conditioning"] * (model.conditioning != "adaln-zero") + list(model.components)
    if model.objective != "flow":
        lacking += [name for name in (*BLOCK_SWITCHES, "sprint") if getattr(model, name)]
        lacking += [f"over {NULL_LABEL} classes"] * (model.classes > NULL_LABEL)
        lacking += ["latents"] * (model.channels != LATENT_CHANNELS or latents.shift != 0)
    if lacking:
        raise WeightsError(
            f"diffusers' DiT cannot express this model's {', '.join(lacking)}, so it cannot be exported."
        )
    if model.objective == "flow":
        own = model.model_dump(exclude=_NOT_IN_A_FLOW) | {"latent_scale": latents.scale, "latent_shift": latents.shift}
        # diffusers would return a config's value in place of the submodule of that name.
        return {f"has_{name}" if name in ("sprint", "class_token") else name: x for name, x in own.items()}
    return _FIXED | {
        "num_layers": model.depth,
        "num_attention_heads": model.heads,
        "attention_head_dim": model.width // model.heads,
        "patch_size": model.patch,
        "sample_size": model.latent_size,
        "num_embeds_ada_norm": model.classes,
        "out_channels": 2 * LATENT_CHANNELS,
        "attention_bias": True,
        "norm_elementwise_affine": False,
        "norm_eps": 1e-6,
    }


def export(config: DiTConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if config.objective == "flow":
        return weights
    theirs = {}
    for name, tensor in weights.items():
        for number, copy in enumerate(_copies(name, config.depth)):
            theirs[copy] = (tensor.chunk(3)[number] if ".qkv." in name else tensor).clone()
    theirs["pos_embed.proj.weight"] = theirs["pos_embed.proj.weight"].view(config.width, -1, config.patch, config.patch)
    return theirs


def metadata_of(description: Description) -> dict[str, str]:
    """What diffusers has no place for, such as the labels that were never trained. The VAE goes along as a folder."""
    if description.model.objective_name == "flow":  # Its tensors keep our names, so the file is also one of ours.
        latents = description.latents.model_copy(update={"vae": BUNDLED_VAE})
        return {"format": "pt", METADATA_KEY: description.model_copy(update={"latents": latents}).model_dump_json()}
    kept = {"latents": {"encoder", "scale", "unseen_labels", "class_names"}, "trained_in_fp8": True}
    return {"format": "pt", _TRAINING_KEY: description.model_dump_json(include=kept)}  # type: ignore[arg-type]


def describe(file: Path, metadata: dict[str, str]) -> Description:
    training, vae = json.loads(metadata.get(_TRAINING_KEY, "{}")), file.absolute().parent.with_name("vae")
    latents = training.pop("latents", {})
    if (vae / DIFFUSERS_WEIGHTS).is_file():
        scale = json.loads((vae / "config.json").read_bytes()).get("scaling_factor", LATENT_SCALE)
        latents = {"scale": scale} | latents | {"vae": str(vae)}
    return Description(model=_read_config(file), kind="ema", latents=Latents(**latents), **training)


def _read_config(file: Path) -> DiTConfig:
    """Describe the weights in `file`, from the config beside it."""
    try:
        stored = json.loads(file.with_name("config.json").read_bytes())
    except (FileNotFoundError, ValueError):
        raise WeightsError(f"{file} needs its config.json beside it, in a folder on this machine.") from None
    if odd := [
        name for name, value in (_FIXED | {"out_channels": 2 * LATENT_CHANNELS}).items() if stored.get(name) != value
    ]:
        raise WeightsError(f"{file} is not the paper's DiT: its `{odd[0]}` is {stored.get(odd[0])}.")
    heads = stored["num_attention_heads"]
    return DiTConfig(
        depth=stored["num_layers"],
        width=heads * stored["attention_head_dim"],
        heads=heads,
        patch=stored["patch_size"],
        latent_size=stored["sample_size"],
        classes=stored["num_embeds_ada_norm"],
    )


def convert(config: DiTConfig | LangDiTConfig, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return diffusers' tensors under our names."""
    with torch.device("meta"):
        names = list(build(config).state_dict())
    weights = {}
    for name in names:
        first, *others = parts = [theirs[copy] for copy in _copies(name, config.depth)]
        if ".qkv." not in name and not all(torch.equal(first, other) for other in others):
            raise WeightsError(
                "These weights were trained in diffusers, where each block learns embeddings of its own for the "
                "timestep and class. A DiT has one of each, so it cannot take them."
            )
        weights[name] = torch.cat(parts) if ".qkv." in name else first
    weights["patch_embedding.weight"] = weights["patch_embedding.weight"].flatten(1)
    return weights
