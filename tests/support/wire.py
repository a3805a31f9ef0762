"""One connection that sends requests as they are. A usual client gives up before the broker can refuse."""

import asyncio

from aiokafka.conn import create_conn
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from coretally import _config

ALLOWED, TOPIC_DENIED, GROUP_DENIED = 0, 29, 30  # Kafka's error codes


class Wire:
    """It signs in with a member's settings file, and never connects again."""

    def __init__(self, path):
        kafka, self._loop = _config.load(path).kafka, asyncio.Runner()
        login = {"security_protocol": "SSL"}
        if kafka.username:
            login = {"security_protocol": "SASL_SSL", "sasl_mechanism": "SCRAM-SHA-512"}
            login |= {"sasl_plain_username": kafka.username, "sasl_plain_password": kafka.secret().get_secret_value()}
        host, port = kafka.bootstrap_servers.split(":")
        self._connection = self._loop.run(create_conn(host, int(port), ssl_context=kafka.tls_context(), **login))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()
        self._loop.close()

    def read(self, topic):
        return self._code_of(FetchRequest(0, 0, 1000, 0, [(topic, [(0, 0, 1000)])]))

    def write(self, topic, value=b"x"):
        batch = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 20)
        batch.append(0, None, b"key", value, [])
        return self._code_of(ProduceRequest(None, -1, 30_000, [(topic, [(0, bytes(batch.build()))])]))

    def commit(self, group, topic):
        return self._code_of(OffsetCommitRequest(group, -1, "", -1, [(topic, [(0, 1, "")])]))

    def _code_of(self, request):
        async def send():
            return await self._connection.send(request)

        [(_, [partition])] = self._loop.run(send()).topics
        return partition[1]
