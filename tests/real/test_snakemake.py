"""Real Snakemake, through its TES plugin and a server that runs the tasks, to one workflow."""

import json
import subprocess

import pytest

from tests.real.snakemake_run import SECRET, start_snakemake
from tests.support.deployment import CORETALLY
from tests.support.tes import TesServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.real


def test_a_run_is_one_workflow_with_its_tasks_states_and_cost(deployment, tmp_path, cli):
    with TesServer("funnel", token="a-bearer-token") as server:
        (tmp_path / "token").write_text(server.token)
        deployment.configure(tes={"funnel": {"url": server.url, "token_file": "token", "interval": 1}})
        deployment.start("up")
        wait_for(deployment.metered, "the first poll")
        command = [*CORETALLY, "workflows", "run-7", "--wait", "--settle", "20s", "--format", "jsonl"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as waiter,
            start_snakemake(server, tmp_path / "run", "run-7") as snakemake,
        ):
            try:
                assert snakemake.wait(240) == 0, (tmp_path / "run/snakemake.log").read_text()
                workflow = json.loads(waiter.communicate(timeout=120)[0])
            finally:
                snakemake.kill()
                waiter.kill()
        assert SECRET in json.dumps(server.posted)

    cost = {run.id: run.cores * (run.end - run.start) for run in server.ran}
    [failed] = [run for run in server.ran if run.state != "COMPLETE"]
    assert sorted(run.cores for run in server.ran) == [1, 1, 1, 2, 2, 2]
    assert (waiter.returncode, list(deployment.workflows())) == (0, ["uni:funnel:run-7"])
    assert [workflow[name] for name in ("status", "tasks", "retried", "progress")] == ["done", 5, 1, 1]
    assert workflow["core_seconds"] == pytest.approx(sum(cost.values()), abs=1e-4)
    assert workflow["core_seconds"] > 3 * 2 * 2  # what the jobs slept
    assert workflow["lost_core_seconds"] == pytest.approx(cost[failed.id], abs=1e-4)
    assert "running" in [change["status"] for change in workflow["history"]]

    tasks = cli("workflows", "run-7", "--tasks", "--format", "jsonl").rows
    assert sorted((task["name"].split(".")[2], task["native_state"]) for task in tasks) == [
        *[("align", "COMPLETE")] * 3, ("flaky", "COMPLETE"), ("flaky", "EXECUTOR_ERROR"), ("gather", "COMPLETE"),
    ]  # fmt: skip
    records = deployment.usage()
    assert {record["job_id"]: record["core_seconds"] for record in records} == pytest.approx(cost, abs=1e-4)
    assert (len(records), SECRET in deployment.log()) == (6, False)
