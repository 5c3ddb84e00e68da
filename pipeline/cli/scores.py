"""A score on standard output: a table for people, or JSON for programs."""

import json
from typing import Any

from infra.telemetry.terminal import say, table
from pipeline.results.scores import title


def show_scores(record: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(record) if as_json else _table(record), flush=True)
    for warning in record["warnings"]:
        say(f"Warning: {warning}")


def _table(record: dict[str, Any]) -> str:
    samples, reference = record["samples"], record["reference"]
    rows = [(title(key, samples["count"]), f"{value:.4f}") for key, value in record.items() if isinstance(value, float)]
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
    return table(rows, "<<")
