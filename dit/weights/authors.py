"""Checkpoints of the DiT authors: a bare state dict, or their trainer's dict with `model` and `ema`."""

import argparse
import math
import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from dit.errors import WeightsError
from dit.models.config import SIZES, DiTConfig
from dit.weights.renaming import rename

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
    """Read a `.pt` file without letting it run code. Their trainer stores its arguments as a Namespace."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise WeightsError(f"{file} is cut short, or is not a PyTorch file that holds only weights.") from error
    if not isinstance(content, dict):
        raise WeightsError(f"{file} holds a {type(content).__name__}, not named weights.")
    return content


def convert(state: dict[str, Tensor], heads: int | None) -> tuple[DiTConfig, dict[str, Tensor]]:
    """The model's shape, read off the tensors, and the weights under our names."""
    width, _, patch, _ = state["x_embedder.proj.weight"].shape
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
        classes=len(state["y_embedder.embedding_table.weight"]) - 1,
    )
    weights = {rename(name, _OUR_NAMES): tensor for name, tensor in state.items() if name != "pos_embed"}
    weights["patch_embedding.weight"] = weights["patch_embedding.weight"].flatten(1)
    return config, weights
