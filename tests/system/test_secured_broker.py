"""Every client, Faust's included, through TLS and SCRAM, with the password in a file."""

import subprocess

from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from coretally._broker.server import LocalBroker, free_port
from coretally._config import load
from tests.support.deployment import Deployment
from tests.support.samples import CAPTURES
from tests.support.waiting import wait_for

PASSWORD = "correct-horse-battery"


def test_the_pipeline_logs_in_and_never_shows_the_password(tmp_path, cli):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "ca.pem"], check=True, capture_output=True)
    (tmp_path / "store.pem").write_text((tmp_path / "key.pem").read_text() + (tmp_path / "ca.pem").read_text())
    (tmp_path / "password").write_text(PASSWORD + "\n")
    address = f"127.0.0.1:{free_port()}"
    properties = {
        "listeners": f"{{}},SASL_SSL://{address}",
        "listener.security.protocol.map": "{},SASL_SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(tmp_path / "store.pem"),
    }
    login = {"tls": True, "ca_file": "ca.pem", "username": "centre", "password_file": "password"}
    with (
        LocalBroker(tmp_path / "broker", load(None).broker, properties) as broker,
        Deployment(address, tmp_path, **login) as deployment,
    ):
        refused = cli("check")
        assert (refused.status, "uthentication" in refused.out) == (1, True)

        admin, scram = (
            AdminClient({"bootstrap.servers": broker.address}),
            ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096),
        )
        admin.alter_user_scram_credentials([UserScramCredentialUpsertion("centre", scram, PASSWORD.encode())])[
            "centre"
        ].result()
        wait_for(lambda: cli("check").status == 0, "the login to work")
        deployment.configure(log_level="debug")
        running = deployment.start("up")
        assert cli("import", "sacct", CAPTURES / "recommended.txt").status == 0
        wait_for(lambda: '"stage": "sink store"' in deployment.log() and len(deployment.stored()) == 56, "the records")
        running.terminate()
        assert running.wait() == 0
        assert PASSWORD not in refused.out + refused.err + deployment.log()
