"""The sampling settings behind the papers' tables."""

from typing import Any

from pipeline.settings.sampling import ProtocolName, SampleSettings

_SHARED = {
    "sampler": "ddpm",
    "guidance": 1.0,
    "guidance_interval": (0.0, 1.0),
    "labels": "random",
    "classes": None,
    "guide": "null-class",
    "ema": True,
    "ema_width": None,
}
_SDE = _SHARED | {"sampler": "sde", "count": 50_000, "steps": 250}
_TEXT = {"count": 1024, "temperature": 1.0, "ema": True, "ema_width": None}

PROTOCOLS: dict[ProtocolName, dict[str, Any]] = {
    "dit-scaling": _SHARED | {"count": 50_000, "steps": 250, "decoder": "mse"},
    "dit-sampling-compute": _SHARED | {"count": 10_000, "decoder": "mse"},
    "dit-unguided": _SHARED | {"count": 50_000, "steps": 250, "decoder": "ema"},
    "dit-guided": _SHARED | {"count": 50_000, "steps": 250, "decoder": "ema", "guidance": 1.5, "guided_channels": 3},
    "repa-unguided": _SDE,
    "repa-guided": _SDE | {"guidance": 1.8, "guidance_interval": (0.3, 1.0), "guided_channels": 4},
    "reg-guided": _SDE | {"guidance": 2.3, "guidance_interval": (0.15, 1.0), "guided_channels": 4},
    "sr-dit": _SDE | {"labels": "balanced"},
    "langdit-128": _TEXT | {"steps": 128},
    "langdit-1024": _TEXT | {"steps": 1024},
}


def expand(layer: dict[str, Any]) -> dict[str, Any]:
    """A layer of sample settings, over those of the protocol that it names."""
    return PROTOCOLS[layer["protocol"]] | layer if layer.get("protocol") else layer


def departures(settings: SampleSettings) -> list[str]:
    """The settings that differ from the named protocol. With any, the samples may not carry its name."""
    protocol = PROTOCOLS[settings.protocol] if settings.protocol else {}
    return [name for name, value in protocol.items() if getattr(settings, name) != value]
