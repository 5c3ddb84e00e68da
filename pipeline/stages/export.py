"""Weights to a folder that diffusers loads."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dit.weights import diffusers_form
from dit.weights.latent_spaces import read_config, vae_folder
from dit.weights.native import DIFFUSERS_WEIGHTS, Description
from infra.errors import UserError
from infra.storage.files import Location, atomic
from infra.telemetry.terminal import say
from pipeline.folders.manifests import MANIFEST, FileRecord, Manifest
from pipeline.folders.output import Output
from pipeline.folders.weights import Weights
from pipeline.identity.content import file_sha256, fingerprint
from pipeline.identity.differences import inputs
from pipeline.identity.networks import vae_identity
from pipeline.sources import imagenet
from pipeline.tasks.images.decoders import fetch_decoder, own_vae

_CODE = Path(diffusers_form.__file__).with_name("exported")
_SCHEDULE = {"num_train_timesteps": 1000, "beta_start": 1e-4, "beta_end": 0.02, "beta_schedule": "linear"}


def export(weights: Weights, out: Location, dry_run: bool) -> None:
    described = weights.description
    config = diffusers_form.config_of(described)
    vae_name = own_vae(described.latents)
    (output := _output(weights, vae_name, out)).check()
    written = Manifest.from_file(out / MANIFEST, "export").files if (out / MANIFEST).is_file() else []
    present = [file for file in written if (out / file.name).is_file()]
    if edited := [file.name for file in present if file_sha256(out / file.name) != file.sha256]:
        raise UserError(f"{out / edited[0]} has changed since the export. Delete it to have it written again.")
    if written and present == written:
        return say(f"{out} is already complete.{output.code_changes()}")
    if dry_run:
        return say(f"Would export {weights.file} to {out}.")
    fetch_decoder(vae_name)
    weights.say_how_averaged()
    vae, model, output = vae_folder(vae_name), weights.load().model, _output(weights, vae_name, out)
    tensors = diffusers_form.export(model.config, model.state_dict())
    vae_config = read_config(vae)
    vae_class, vae_config = vae_config["_class_name"], {name: x for name, x in vae_config.items() if name[0] != "_"}
    is_flow = described.model.objective_name == "flow"
    code, network = _CODE / ("flow_dit.py" if is_flow else "exact_dit.py"), "FlowDiT" if is_flow else "ExactDiT"
    components = {"transformer": [code.stem, network], "vae": ["diffusers", vae_class]}
    writers: dict[str, Callable[[Path], object]] = {
        f"transformer/{DIFFUSERS_WEIGHTS}": partial(save_file, tensors, metadata=diffusers_form.metadata_of(described)),
        "transformer/config.json": _config(network, config),
        f"transformer/{code.name}": partial(shutil.copyfile, code),
        f"vae/{DIFFUSERS_WEIGHTS}": partial(shutil.copyfile, vae / DIFFUSERS_WEIGHTS),
    }
    if is_flow:
        writers["vae/config.json"] = _config(vae_class, vae_config)
        writers["flow_pipeline.py"] = partial(shutil.copyfile, _CODE / "flow_pipeline.py")
        writers["model_index.json"] = _config(["flow_pipeline", "FlowDiTPipeline"], components)
    else:
        components["scheduler"] = ["diffusers", "DDIMScheduler"]
        writers["vae/config.json"] = _config(vae_class, vae_config | {"scaling_factor": described.latents.scale})
        writers["scheduler/scheduler_config.json"] = _config("DDIMScheduler", _SCHEDULE | {"clip_sample": False})
        writers["model_index.json"] = _config("DiTPipeline", components | _class_names(described))
    with output.claim() as lease:
        files = []
        for name, write in writers.items():
            with atomic(out / name) as file:
                write(file)
                files.append(FileRecord.of(name, file))
        lease.check()
        Manifest(**dict(output.stored()), files=files).write(out)
    say(f"Load it with DiffusionPipeline.from_pretrained({str(out)!r}, trust_remote_code=True)")


def _output(weights: Weights, vae: str, out: Location) -> Output:
    settings: dict[str, Any] = {
        "format": "diffusers",
        "weights": weights.named,
        "ema_width": weights.average and weights.average.width,
    }
    settings |= inputs(vae=vae_identity(vae), average=weights.average_identity)
    return Output(out, "export", settings, ("weights.location",))


def _class_names(described: Description) -> dict[str, Any]:
    names = list(imagenet.classes().values())
    are_named_so = described.latents.class_names in (None, fingerprint(names))
    is_imagenet = are_named_so and getattr(described.model, "classes", 0) == len(names)
    return {"id2label": dict(enumerate(names))} if is_imagenet else {}


def _config(kind: str | list[str], settings: dict[str, Any]) -> Callable[[Path], object]:
    content = {"_class_name": kind, "_diffusers_version": version("diffusers")} | settings
    return lambda file: file.write_text(json.dumps(content, indent=1))
