"""Checkpoints of the DiT authors' trainer and of those derived from it, such as SiT's."""

import argparse
import math
import pickle
import re
import zipfile
from pathlib import Path, PosixPath
from typing import Any, Literal

import torch
from torch import Tensor

from dit.errors import WeightsError
from dit.models.config import LATENT_CHANNELS, SIZES, DiTConfig
from dit.weights.native import Description, Latents
from dit.weights.renaming import rename

_MARK = "x_embedder.proj.weight"
_IMAGENET_CLASSES = 1000
_OUR_NAMES = {
    "x_embedder.proj": "patch_embedding",
    "t_embedder.mlp.0": "time_embedding.up",
    "t_embedder.mlp.2": "time_embedding.out",
    "y_embedder.embedding_table": "class_embedding",
    "attn.qkv": "attention.qkv",
    "attn.proj": "attention.out",
    "mlp.fc1": "mlp.up",
    "mlp.fc2": "mlp.down",
    "adaLN_modulation.1": "modulation",
    "final_layer.linear": "head.out",
    "final_layer": "head",
}


def read_pickle(file: Path) -> dict:
    """Read a `.pt` file without letting it run code. Trainers store their arguments as a Namespace."""
    paths = [(PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *paths]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise WeightsError(
                f"{file} holds not only weights but a {found[1]}, and reading that could run code. "
                "If you trust it, load it with PyTorch and save its state dict alone."
            ) from error
        raise WeightsError(f"{file} is cut short, or is not a PyTorch file that holds only weights.") from error
    if not isinstance(content, dict):
        raise WeightsError(f"{file} holds a {type(content).__name__}, not named weights.")
    return content


def read(file: Path, content: dict, ema: bool, heads: int | None) -> tuple[Description, dict[str, Tensor]]:
    """What the file holds, and the weights under our names."""
    kind, state = _choose_copy(file, _flat(content), ema)
    arguments: Any = next((content[key] for key in ("args", "config", "cfg", "hyper_parameters") if key in content), {})
    arguments = arguments if isinstance(arguments, dict) else getattr(arguments, "__dict__", {})
    if foreign := [name for name in state if name.startswith("projectors.")]:
        raise WeightsError(f"{file} is REPA's ({foreign[0]}), whose time runs the other way. It cannot be read.")
    config, weights = _convert(state, heads)
    if _is_of_sit(file, arguments, weights, config):
        # SiT keeps DiT's eight output channels, and never trains the last four.
        config = config.model_copy(update={"objective": "flow"})
        for name in ("head.out.weight", "head.out.bias"):
            weights[name] = weights[name].unflatten(0, (config.patch**2, -1))[:, :LATENT_CHANNELS].flatten(0, 1)
    elif len(weights["head.out.bias"]) == LATENT_CHANNELS * config.patch**2:
        raise WeightsError(f"{file} predicts no variance, so it is not the paper's DiT. It cannot be read.")
    table = weights["class_embedding.weight"]
    unseen: tuple[int, ...] = ()
    if (
        len(table) == arguments.get("num_classes", _IMAGENET_CLASSES) or len(table) == 1
    ):  # trained without label dropout
        weights["class_embedding.weight"], unseen = torch.cat([table, torch.zeros_like(table[:1])]), (len(table),)
    config = config.model_copy(update={"classes": len(weights["class_embedding.weight"]) - 1})
    return Description(model=config, kind=kind, latents=Latents(unseen_labels=unseen)), weights


def _flat(content: dict, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor by its whole path. DDP and torch.compile each put a wrapper's name into that."""
    flat: dict[str, Tensor] = {}
    for key, value in content.items():
        name = re.sub(r"\b(module|_orig_mod)\.", "", f"{prefix}{key}.")
        if isinstance(value, dict):
            flat |= _flat(value, name)
        elif isinstance(value, Tensor):
            flat[name.removesuffix(".")] = value
    return flat


def _choose_copy(file: Path, flat: dict[str, Tensor], ema: bool) -> tuple[Literal["ema", "raw"], dict[str, Tensor]]:
    """A trainer saves the weights, their average, or both. The authors' bare state dicts are averages."""
    prefixes = [name.removesuffix(_MARK) for name in flat if name.endswith(_MARK)]
    if not prefixes:
        raise WeightsError(f"{file} is not a DiT or LangDiT in our format or its authors': it has no {_MARK}.")
    averages = [prefix for prefix in prefixes if not prefix or ("ema" in prefix.lower() and "online" not in prefix)]
    others = [prefix for prefix in prefixes if prefix not in averages]
    prefix = (averages + others if ema else others + averages)[0]
    state = {name.removeprefix(prefix): x for name, x in flat.items() if name.startswith(prefix)}
    state.pop("n_averaged", None)  # of PyTorch's AveragedModel
    return "ema" if prefix in averages else "raw", state


def _is_of_sit(file: Path, arguments: dict, weights: dict[str, Tensor], config: DiTConfig) -> bool:
    """SiT's tensors are DiT's. Under the straight path and a velocity it is our flow; anything else is refused."""
    if "path_type" in arguments or str(arguments.get("model")).startswith("SiT"):
        stated = arguments.get("path_type", "Linear"), arguments.get("prediction", "velocity")
        if stated != ("Linear", "velocity"):
            raise WeightsError(
                f"{file} is a SiT with the path {stated[0]} and the prediction {stated[1]}. "
                "Only SiT's Linear path with a velocity can be read."
            )
        return True
    outputs = weights["head.out.weight"].unflatten(0, (config.patch**2, -1))
    mean, variance = outputs[:, :LATENT_CHANNELS], outputs[:, LATENT_CHANNELS:]
    if not variance.numel():
        return False
    never_trained_variance = bool(mean.any() and not variance.any())
    is_named_so = not arguments and bool(re.match(r"sit\b", file.name, re.IGNORECASE))
    if never_trained_variance != is_named_so:
        sign = (
            "is named as a SiT, but has a trained variance" if is_named_so else "never trained its variance, as a SiT"
        )
        raise WeightsError(
            f"{file} {sign}, and does not say how it was trained. "
            "Begin its name with `SiT-` only if it is a SiT on the Linear path with a velocity."
        )
    return is_named_so


def _convert(state: dict[str, Tensor], heads: int | None) -> tuple[DiTConfig, dict[str, Tensor]]:
    """The model's shape, read off the tensors, and the weights under our names."""
    width, _, patch, _ = state[_MARK].shape
    heads = heads or next((size.heads for size in SIZES.values() if size.width == width), None)
    if heads is None:
        raise WeightsError(
            f"The authors' format does not store the number of heads, and width {width} is none of the paper's. "
            "Give it as --heads, or to `dit.load` as `heads`."
        )
    config = DiTConfig(
        depth=sum(name.endswith("attn.qkv.weight") for name in state),
        width=width,
        heads=heads,
        patch=patch,
        latent_size=math.isqrt(state["pos_embed"].shape[1]) * patch,
    )
    weights = {rename(name, _OUR_NAMES): tensor for name, tensor in state.items() if name != "pos_embed"}
    weights["patch_embedding.weight"] = weights["patch_embedding.weight"].flatten(1)
    return config, weights
