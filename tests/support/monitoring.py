"""A stage's metrics and health check, found as Prometheus finds them."""

import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_for

_CLIENT = httpx.Client(trust_env=False, verify=False)


def probe(settings, stage, path):
    file = settings.state_dir / "metrics" / f"{stage}.0.json"
    wait_for(file.exists, f"{stage} to announce itself")
    [group] = json.loads(file.read_text())
    return _CLIENT.get(f"http://{group['targets'][0]}{path}")


def metric(settings, stage, name, /, **labels):
    families = text_string_to_metric_families(probe(settings, stage, "/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return next((sample.value for sample in samples if labels.items() <= sample.labels.items()), None)
