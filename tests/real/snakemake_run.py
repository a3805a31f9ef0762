"""A real Snakemake run through its TES plugin, from the environment that install-snakemake.sh makes.

The run submits six tasks, named `LABEL.snakejob.RULE.JOBID`: three `align` with 2 cores, two `flaky` with 1 core, of
which the first fails and the second is Snakemake's retry under the same name, and one `gather` with 1 core.
"""

import os
import subprocess
from pathlib import Path

INSTALLED = Path(__file__).resolve().parents[2] / ".tools" / "snakemake"
SECRET = "snakemake-secret-7f3a"

SNAKEFILE = """
rule gather:
    input: expand("aligned-{sample}.txt", sample=["a", "b", "c"]), "flaky.txt"
    output: "gathered.txt"
    shell: "cat {input} > {output}"

rule align:
    output: "aligned-{sample}.txt"
    threads: 2
    resources: mem_mb=1500
    message: "Aligning sample {wildcards.sample}"
    shell: 'test -n "$API_KEY" && sleep 2 && echo {wildcards.sample} > {output}'

rule flaky:
    output: "flaky.txt"
    resources: attempt=lambda wildcards, attempt: attempt
    shell: "test {resources.attempt} -gt 1 && echo flaky > {output}"
"""
# The plugin waits 40 s before its first status check, and no option changes that.
LAUNCHER = """
import snakemake.cli, snakemake_executor_plugin_tes as plugin
plugin.common_settings.init_seconds_before_status_checks = 0
snakemake.cli.main()
"""


def start_snakemake(server, folder, label, secret=SECRET):
    """Start the workflow and return its Popen. `folder` gets `snakemake.log` and, at last, `storage/gathered.txt`."""
    assert (INSTALLED / "ready").exists(), "run tests/real/install-snakemake.sh"
    folder = Path(folder).resolve()
    for part in ("bin", "storage"):
        (folder / part).mkdir(parents=True)
    (folder / "Snakefile").write_text(SNAKEFILE)
    # When a task fails, the plugin prints $GITHUB_WORKSPACE/funnel.log, and ends the run if it cannot.
    (folder / "funnel.log").touch()
    # Every job starts with `pip install` of the storage plugin, which the environment already has.
    (folder / "bin" / "pip").write_text("#!/bin/sh\n")
    (folder / "bin" / "pip").chmod(0o755)

    path = os.pathsep.join([str(folder / "bin"), str(INSTALLED / "bin"), os.environ["PATH"]])
    server.runner.environment["PATH"] = path
    server.runner.mounts.append(folder)
    options = {
        "--executor": "tes",
        "--tes-url": server.url.removesuffix("/v1"),  # the plugin adds it
        "--jobname": f"{label}.snakejob.{{name}}.{{jobid}}",
        "--envvars": "API_KEY",
        "--retries": 1,
        "--jobs": 4,
        "--cores": 8,
        "--default-storage-provider": "fs",
        "--default-storage-prefix": folder / "storage",
        "--seconds-between-status-checks": 1,
        "--scheduler": "greedy",
    }
    environment = {"PATH": path, "HOME": str(folder), "GITHUB_WORKSPACE": str(folder), "API_KEY": secret}
    if server.token:
        environment["SNAKEMAKE_TES_TOKEN"] = server.token
    elif server.basic:
        environment["SNAKEMAKE_TES_USER"], environment["SNAKEMAKE_TES_PASSWORD"] = server.basic
    command = [INSTALLED / "bin" / "python", "-c", LAUNCHER, *(f"{name}={value}" for name, value in options.items())]
    with (folder / "snakemake.log").open("wb") as log:
        return subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
