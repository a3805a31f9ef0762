"""The ports that the local broker chooses for itself."""

import socket

import pytest

from coretally import _config
from coretally._broker import server

pytestmark = pytest.mark.faults


def test_a_port_that_another_listener_or_another_program_takes_is_passed_over(tmp_path, monkeypatch):
    with socket.create_server((server.HOST, 0)) as other:
        free_port, scram_port = server.free_port, server.free_port()
        offered = [scram_port, other.getsockname()[1]]  # each seems free when it is chosen

        def unlucky(preferred=0, host=server.HOST):
            return offered.pop(0) if offered and not preferred else free_port(preferred, host)

        monkeypatch.setattr(server, "free_port", unlucky)
        settings = _config.validated({"broker": {"host": server.HOST, "scram_port": scram_port}}, "a test").broker
        with server.LocalBroker(tmp_path, settings) as broker:
            assert offered == [] and broker.port not in (scram_port, other.getsockname()[1])
