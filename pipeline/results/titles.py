"""Display names of scores and sampling settings, for tables, figures and messages."""

from typing import Any

_TITLES = {
    "sfid": "sFID",
    "inception_score": "Inception Score",
    "genppl": "GenPPL",
    "genppl_standard_error": "Standard error",
    "entropy": "Entropy",
    "scorer_entropy": "Entropy, scorer's tokens",
}


def title(key: str, count: int) -> str:
    if key != "fid":
        return _TITLES.get(key, key)
    return f"FID-{count // 1000}K" if count % 1000 == 0 else f"FID-{count}"


def sampler_title(name: str) -> str:
    return name.upper() if name in ("ddpm", "ddim") else name.title()


def describe_sampling(how: dict[str, Any]) -> str:
    """Describe the sampling settings that are stored with samples."""
    sampler = sampler_title(how["sampler"])
    if "temperature" in how:
        return f"{how['steps']} {sampler} steps, temperature {how['temperature']:g}"
    guidance = f", guidance {how['guidance']:g} on {how['guided_channels']} channels"
    if (interval := guidance_interval(how)) != (0, 1):
        guidance += " from {:g} to {:g}".format(*interval)
    return f"{how['steps']} {sampler} steps" + guidance * (how["guidance"] != 1)


def guidance_interval(how: dict[str, Any]) -> tuple[float, ...]:
    """Return the guidance interval. Older samples do not record one, and were guided throughout."""
    return tuple(how.get("guidance_interval", (0.0, 1.0)))
