import contextlib
import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from coretally._cli import main
from coretally._kafka import cluster
from tests.support.bigquery import running_emulator
from tests.support.deployment import Deployment, running_kafka

# Or gRPC restarts its threads in each child, which can then abort before it runs its program (grpc/grpc#43055).
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the developer's settings or data."""
    for name in [name for name in os.environ if name.startswith("CORETALLY_")]:
        if not name.startswith("CORETALLY_BROKER__"):  # a mirror may be the only way to the jars
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with running_kafka(tmp_path_factory.mktemp("kafka")) as address:
        yield address


@pytest.fixture(scope="module")  # it slows down as datasets and query results pile up
def emulator(tmp_path_factory):
    with running_emulator(tmp_path_factory.mktemp("bigquery")) as endpoints:
        yield endpoints


@pytest.fixture
def deployment(kafka, tmp_path, monkeypatch):
    """This broker never restarts, so clients can be closed. Left behind, they and the topics slow all later tests."""
    with contextlib.ExitStack() as clients:
        monkeypatch.setattr(cluster, "_immortal", clients.enter_context)
        with Deployment(kafka, tmp_path) as made:
            yield made
        made.discard_topics()


@dataclass
class Outcome:
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capfdbinary, monkeypatch):
    """Run `coretally ARGUMENTS` in this process."""

    def run(*arguments):
        capfdbinary.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exited:
            patch.setattr(sys, "argv", ["coretally", *map(str, arguments)])
            main()
        os.environ.pop("CORETALLY_CONFIG", None)
        out, err = capfdbinary.readouterr()
        return Outcome(exited.value.code or 0, out, err.decode())

    return run


@pytest.fixture
def meter(cli, tmp_path):
    """`coretally meter sacct` as JSON lines. Bytes, and text with a line break, are saved as files first."""

    def run(*arguments):
        given = []
        for number, argument in enumerate(arguments):
            if isinstance(argument, bytes) or "\n" in str(argument):
                path = tmp_path / f"input{number}"
                path.write_bytes(argument if isinstance(argument, bytes) else argument.encode())
                argument = path.name
            given.append(argument)
        return cli("meter", "sacct", *given, "--format", "jsonl")

    return run
