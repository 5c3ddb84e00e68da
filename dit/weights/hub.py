"""Pretrained networks from the Hugging Face Hub, its local cache, or a folder."""

from pathlib import Path
from typing import Any

from dit.errors import WeightsError


def pretrained_folder(name: str, weights_file: str) -> Path:
    """A folder with `config.json` and `weights_file`: `name` itself, or the download of that Hub model."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "config.json")
            folder = Path(hf_hub_download(name, weights_file)).parent
        except Exception as error:  # the Hub's client raises a different type for each way of being offline
            raise WeightsError(
                f"{name} is not a folder, and could not be fetched from the Hugging Face Hub "
                f"({str(error).strip().splitlines()[0]}). Check the name, or download it elsewhere and give its folder."
            ) from error
    for file in ("config.json", weights_file):
        if not (folder / file).exists():
            raise WeightsError(f"{folder} has no {file}. Give the folder of the model, saved as safetensors.")
    return folder


def from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """With one of transformers' Auto classes. Code that comes with a model is never run."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # as above
        raise WeightsError(
            f"{name} could not be loaded from a folder or the Hugging Face Hub ({str(error).strip().splitlines()[0]}). "
            "Check the name, or download it elsewhere and give its folder."
        ) from error
