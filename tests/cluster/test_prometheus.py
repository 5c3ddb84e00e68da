import json
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from tests.cluster.services import ROOT, output_of, prometheus
from tests.cluster.support import SMALL_EVALUATION, eventually, training

FILES = ROOT / "infra/prometheus"
PORT = 19090


def query(expression):
    url = f"http://127.0.0.1:{PORT}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    return json.load(urllib.request.urlopen(url))["data"]["result"]


def test_promtool_accepts_the_configuration_and_the_alerts_fire_as_they_should():
    output_of("promtool", "check", "config", FILES / "prometheus.yml")
    output_of("promtool", "test", "rules", FILES / "rules_test.yml")
    tested = set(re.findall(r"alertname: (\w+)", (FILES / "rules_test.yml").read_text()))
    assert tested == set(re.findall(r"alert: (\w+)", (FILES / "rules.yml").read_text()))


def test_every_query_of_the_dashboard_and_the_rules_has_data_from_a_live_run(
    site, command, recipe, source, tiny_vae, checkout, tmp_path
):
    site(scratch="node", encode={"vae": str(tiny_vae)})
    (tmp_path / "cache/dit-suite/targets").mkdir(parents=True)
    Path("targets").symlink_to("cache/dit-suite/targets")
    flags = {"train.steps": 10**6, "train.checkpoint_every": 20, "sample.step": 20, "ranks_per_node": 2}
    with prometheus(tmp_path, FILES / "prometheus.yml", PORT):
        live = command("run", recipe, source=source, out="out", **flags, **SMALL_EVALUATION)
        ranks = training("out/run", 2)
        eventually(lambda: query("dit_score"))
        assert live.poll() is None  # so training did not wait for the score, nor the score for training

        panels = json.loads((ROOT / "infra/grafana/dashboard.json").read_text())["panels"]
        expressions = [target["expr"].replace("$folder", ".*") for panel in panels for target in panel["targets"]]
        for rule in yaml.safe_load((FILES / "rules.yml").read_text())["groups"][0]["rules"]:
            expressions.append(re.fullmatch(r"(.*) [<>] [\d.]+", rule["expr"], re.DOTALL)[1])  # without its threshold
        for expression in expressions:
            print(expression)
            eventually(lambda expression=expression: query(expression), seconds=30)
        stored = json.loads(next(Path("out").glob("samples/*/scores/*.json")).read_text())["fd_dinov2_small"]
        assert float(query('dit_score{metric="fd_dinov2_small"}')[0]["value"][1]) == stored
        assert {each["metric"]["rank"] for each in query("dit_forward_seconds")} == {"0", "1"}

        listening = {c.laddr.ip for rank in ranks.values() for c in rank.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        (address,) = json.loads(next(Path("targets").glob("train-*-0.json")).read_text())[0]["targets"]
        page = urllib.request.urlopen(f"http://{address}/metrics").read()
        subprocess.run(["promtool", "check", "metrics"], input=page, check=True)
        live.terminate()
        assert live.wait() == 143
    assert not list(Path("targets").iterdir())
