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
    return name.upper() if name in ("ddpm", "ddim", "sde") else name.title()


def describe_sampling(how: dict[str, Any]) -> str:
    """Describe the sampling settings that are stored with samples."""
    steps = f"{how['steps']} {sampler_title(how['sampler'])} steps"
    average = f", EMA width {how['ema_width']:g}" if how.get("ema_width") else ""
    if "temperature" in how:
        return f"{steps}, temperature {how['temperature']:g}{average}"
    guidance = f", guidance {how['guidance']:g} on {how['guided_channels']} channels"
    if how.get("guide") == "path-drop":
        guidance += " by path drop"
    if how.get("guide") == "checkpoint":
        guidance += " by " + " ".join(
            filter(None, [how["guide_model"], how["guide_step"] and f"step {how['guide_step']:,}"])
        )
    if (interval := guidance_interval(how)) != (0, 1):
        guidance += " from {:g} to {:g}".format(*interval)
    return steps + guidance * (how["guidance"] != 1) + average


def guidance_interval(how: dict[str, Any]) -> tuple[float, ...]:
    """Return the guidance interval. Older samples do not record one, and were guided throughout."""
    return tuple(how.get("guidance_interval", (0.0, 1.0)))
