"""Find pretrained networks on the Hugging Face Hub, in its local cache, or in a folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dit.errors import NotFetched, WeightsError
from dit.weights.native import OTHERS_FILES

_HUB_NAME = r"(\w[\w.-]*/)?\w+([.-]\w+)*"
_REMEDY = "Check the name, run `dit fetch RECIPE` where there is internet, or give a folder."


def pretrained_folder(name: str, weights_file: str, *elsewhere: str) -> Path:
    """Return a folder with `config.json` and `weights_file`: `name` itself, or the download of that Hub model."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, [weights_file, *elsewhere]).parent
    for file in ("config.json", weights_file):
        if not (folder / file).exists():
            raise WeightsError(f"{folder} has no {file}. Give the folder of the model, saved as safetensors.")
    return folder


def cached_folder(name: str, *files: str) -> Path | None:
    """Return the folder `name`, or the cached download of that Hub model, if it has all of `files`."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not (re.fullmatch(_HUB_NAME, name) and isinstance(found := try_to_load_from_cache(name, files[0]), str)):
            return None
        folder = Path(found.removesuffix(files[0]))
    return folder if all((folder / file).is_file() for file in files) else None


def local_weights(path: Path) -> Path:
    """Return `path`, or download it from the Hub if it looks like OWNER/NAME and no local folder OWNER exists."""
    if (
        path.parent.exists()
        or path.suffix in (".pt", ".safetensors")
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path))
    ):
        return path
    return _download(str(path), list(OTHERS_FILES))


def _download(name: str, candidates: list[str]) -> Path:
    """Fetch the first candidate that the model has, and its config. Try the cache first, as nodes may be offline."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    limit_timeout()

    def get(file: str, **options: Any) -> Path:
        weights = Path(hf_hub_download(name, file, **options))
        hf_hub_download(name, str(Path(file).with_name("config.json")), **options)
        return weights

    try:
        for file in candidates:
            with suppress(LocalEntryNotFoundError):
                return get(file, local_files_only=True)
        for file in candidates:
            try:
                return get(file)
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the Hub did not answer
                    raise
        raise FileNotFoundError(f"it has no {candidates[0]}")
    except Exception as error:  # the Hub client raises a different exception for each kind of network failure
        raise NotFetched(
            f"{name} does not exist here, and could not be fetched from the Hugging Face Hub "
            f"({_first_line(error)}). {_REMEDY}"
        ) from error


def limit_timeout() -> None:
    """Mirrors advise an HF_HUB_ETAG_TIMEOUT of decades, which overflows when the Hub's client opens a connection."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


@contextmanager
def offline() -> Iterator[None]:
    """Act as if HF_HUB_OFFLINE=1 were set, within the block."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def from_pretrained(loader: Any, name: str, main_file: str, **options: Any) -> Any:
    """Load with a transformers Auto class, offline if `main_file` is cached. Remote code is never run."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    limit_timeout()
    try:
        is_cached = bool(cached_folder(name, main_file))
        return loader.from_pretrained(name, trust_remote_code=False, local_files_only=is_cached, **options)
    except Exception as error:  # as in `_download`, the exception type varies
        raise NotFetched(
            f"{name} could not be loaded from a folder or the Hugging Face Hub ({_first_line(error)}). " + _REMEDY
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
