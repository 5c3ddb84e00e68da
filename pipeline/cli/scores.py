"""A score on standard output: a table for people, or JSON for programs."""

import json
from typing import Any

from infra.telemetry.terminal import say

_TITLES = {"fid": "FID", "sfid": "sFID", "inception_score": "Inception Score"}


def show_scores(record: dict[str, Any] | None, as_json: bool) -> None:
    if record is None:
        return
    print(json.dumps(record) if as_json else _table(record), flush=True)
    for warning in record["warnings"]:
        say(f"Warning: {warning}")


def _table(record: dict[str, Any]) -> str:
    samples, reference = record["samples"], record["reference"]
    rows = [
        (_title(key, samples["count"]), f"{value:.4f}") for key, value in record.items() if isinstance(value, float)
    ]
    stored = "its stored statistics, and " if reference["statistics"] == "stored" else ""
    rows += [
        ("features", record["features"]["name"]),
        ("samples", f"{samples['count']:,} at {samples['size']} px, {samples['location']}"),
        ("reference", f"{reference['location']}: {stored}{reference['count']:,} images"),
    ]
    if settings := samples["settings"]:
        weights = settings["weights"]
        step = f" at step {weights['step']:,}" if weights["step"] else ""
        rows += [
            ("weights", f"{weights['kind']}{step}, sha256 {weights['sha256'][:12]}"),
            (
                "sampling",
                f"{settings['steps']} {settings['sampler'].upper()} steps, guidance {settings['guidance']:g} on "
                f"{settings['guided_channels']} channels, {settings['labels']} labels, seed {settings['seed']}, "
                f"{settings['precision']}",
            ),
            ("decoder", settings["decoder"]),
            ("protocol", settings["protocol"] or "none of the paper's"),
        ]
    width = max(len(title) for title, _ in rows)
    return "\n".join(f"{title:<{width}}  {value}" for title, value in rows)


def _title(key: str, count: int) -> str:
    if key != "fid":
        return _TITLES.get(key, key)
    return f"FID-{count // 1000}K" if count % 1000 == 0 else f"FID-{count}"
