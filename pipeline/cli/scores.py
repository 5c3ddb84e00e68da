"""Print a score to standard output, as a table or as JSON."""

import json
from typing import Any

from infra.telemetry.terminal import say, table
from pipeline.results.titles import describe_sampling, title


def show_scores(record: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(record) if as_json else table(_rows(record), "<<"), flush=True)
    for warning in record["warnings"]:
        say(f"Warning: {warning}")


def _rows(record: dict[str, Any]) -> list[tuple[str, str]]:
    return (_genppl if "genppl" in record else _nll if "nll" in record else _fid)(record)


def _weights(weights: dict[str, Any]) -> tuple[str, str]:
    step = f" at step {weights['step']:,}" if weights["step"] else ""
    fp8 = ", trained in fp8" if weights.get("trained_in_fp8") else ""
    return "weights", f"{weights['kind']}{step}{fp8}, sha256 {weights['sha256'][:12]}"


def _genppl(record: dict[str, Any]) -> list[tuple[str, str]]:
    samples, scorer = record["samples"], record["scorer"]
    settings, ends = samples["settings"], "every" if scorer["counting"] == "langflow" else "only the first"
    whose = "generated" if settings else "scorer's"
    rows = [
        ("GenPPL", f"{record['genppl']:.2f} ± {record['genppl_standard_error']:.2f} (standard error)"),
        ("entropy", f"{record['entropy']:.3f} nats, on the {whose} tokens"),
    ]
    if "scorer_entropy" in record:
        rows.append(("", f"{record['scorer_entropy']:.3f} nats, on the scorer's tokens"))
    rows += [
        ("scorer", f"{scorer['name']}, {scorer['precision']}"),
        ("counting", f"{scorer['counting']}: {record['scored_tokens']:,} tokens, and {ends} end-of-text counts"),
        ("samples", f"{samples['count']:,}, {samples['location']}"),
    ]
    if settings:
        how = describe_sampling(settings) + ", {length:,} tokens, seed {seed}, {precision}"
        rows += [_weights(settings["weights"]), ("sampling", how.format(**settings))]
        rows.append(("protocol", settings["protocol"] or "none of the paper's"))
    return rows


def _nll(record: dict[str, Any]) -> list[tuple[str, str]]:
    protocol = record["protocol"]
    method = (
        "ODE, mode {mode}, {steps} Heun steps" if protocol["mode"] else "variational bound, {steps} times a sequence"
    )
    return [
        ("NLL", f"{record['nll']:.4f} ± {record['nll_standard_error']:.4f} nats a token (standard error)"),
        ("PPL", f"{record['ppl']:.2f}"),
        ("method", method.format(**protocol)),
        ("sequences", "{count:,} of {length:,} tokens, {packing}, seed {seed}".format(**protocol)),
        ("data", record["data"]["location"]),
        _weights(record["weights"]),
    ]


def _fid(record: dict[str, Any]) -> list[tuple[str, str]]:
    samples, reference = record["samples"], record["reference"]
    rows = [(title(key, samples["count"]), f"{value:.4f}") for key, value in record.items() if isinstance(value, float)]
    stored = "its stored statistics, and " if reference["statistics"] == "stored" else ""
    rows += [
        ("features", record["features"]["name"]),
        ("samples", f"{samples['count']:,} at {samples['size']} px, {samples['location']}"),
        ("reference", f"{reference['location']}: {stored}{reference['count']:,} images"),
    ]
    if settings := samples["settings"]:
        rows += [
            _weights(settings["weights"]),
            (
                "sampling",
                describe_sampling(settings) + ", {labels} labels, seed {seed}, {precision}".format(**settings),
            ),
            ("decoder", settings["decoder"]),
            ("protocol", settings["protocol"] or "none of the paper's"),
        ]
    return rows
