"""The dashboard and the alert rules, on a real Prometheus."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx
import pytest
import yaml

from harness.engine import TREES, dflash
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.serving import complete, free_port, serve, together

MONITORING = Path(__file__).parents[2] / "monitoring"
RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
pytestmark = pytest.mark.newer_only


def program(name):
    path = os.pathsep.join([f"{sys.prefix}/prometheus/usr/bin", os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def test_each_alert_fires_and_only_where_it_should():
    checks = [
        x
        for test in yaml.safe_load(RULE_TESTS.read_text())["tests"]
        for x in test["alert_rule_test"]
    ]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in GROUP["rules"]}
    subprocess.run([program("promtool"), "test", "rules", RULE_TESTS], check=True)


@contextlib.contextmanager
def prometheus(server, folder):
    """Gives a function from a query to its values."""
    job = {"job_name": "vllm", "static_configs": [{"targets": [server.url.rpartition("/")[2]]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        "--config.file=config.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]

    def query(text):
        with contextlib.suppress(httpx.ConnectError):
            url = f"http://{address}/api/v1/query"
            reply = httpx.get(url, params={"query": text}, trust_env=False)
            if reply.status_code != 503:
                return [
                    float(x["value"][1]) for x in reply.raise_for_status().json()["data"]["result"]
                ]
        return []

    with subprocess.Popen([program("prometheus"), *flags], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()


def test_every_query_has_data_from_a_server_with_two_api_servers(tmp_path):
    program("prometheus")
    board = json.loads((MONITORING / "grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    queries = [text.replace("$model", ".*").replace("$__rate_interval", "1m") for text in queries]
    queries += {name for rule in GROUP["rules"] for name in re.findall(r"dflash:\w+", rule["expr"])}
    queries.append("dflash:estimated_speed_up")
    pair = tiny_pair("dense")
    config = dflash(pair.draft, TREES | {"budget": "auto"})
    with serve(pair.target, config, "--api-server-count", "2") as server:
        assert server.metrics("dflash:estimated_speed_up") == [0]  # It is absent.
        with prometheus(server, tmp_path) as query:
            deadline, missing = time.monotonic() + 200, queries
            while missing and time.monotonic() < deadline:
                together(*(partial(complete, server, each, 100) for each in prompts(9, 20)))
                missing = [text for text in missing if all(map(math.isnan, query(text)))]
            assert not missing
            assert query(queries[0])[0] > 1.2  # The speed-up, at the tests' prices.
        time.sleep(1)
        ours = server.metrics(*(f"dflash:accepted_{x}_tokens_total" for x in ("draft", "lookup")))
        assert [sum(ours)] == server.metrics("spec_decode_num_accepted_tokens_total")
