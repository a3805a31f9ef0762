"""Print every usage record as a line of JSON, with only confluent-kafka and fastavro.

    python plain_consumer.py accounts.toml

The file is the one from `coretally subscriber add`.
"""

import io
import json
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import fastavro
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition


def read(kafka: dict, topic: str) -> Iterator[Message]:
    """From the start of each partition to its end."""
    options = {
        "bootstrap.servers": kafka["bootstrap_servers"],
        "group.id": f"{kafka['prefix']}.reader",  # required, though no group is joined
        "isolation.level": "read_committed",  # or records appear that were never committed
        "enable.auto.commit": False,
        "enable.partition.eof": True,
    }
    if "password" in kafka:
        options |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
        options |= {"sasl.username": kafka["username"], "sasl.password": kafka["password"]}
    if "ca" in kafka:
        options["ssl.ca.pem"] = kafka["ca"]
    consumer, name = Consumer(options), f"{kafka['prefix']}.{topic}"
    try:
        found = consumer.list_topics(name, 30).topics[name]
        if found.error:
            raise KafkaException(found.error)
        unfinished = set(found.partitions)
        consumer.assign([TopicPartition(name, number, OFFSET_BEGINNING) for number in unfinished])
        while unfinished:
            if (message := consumer.poll(1)) is None:
                continue
            if not message.error():
                yield message
            elif message.error().code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
            else:
                raise KafkaException(message.error())
    finally:
        consumer.close()


def main() -> None:
    kafka, schemas = tomllib.loads(Path(sys.argv[1]).read_text("utf-8-sig"))["kafka"], {}
    for message in read(kafka, "usage"):
        value = message.value()  # C3 01, the schema's fingerprint in eight bytes, and the body
        if (fingerprint := value[2:10].hex()) not in schemas:
            schemas = {m.key().decode(): fastavro.parse_schema(json.loads(m.value())) for m in read(kafka, "schemas")}
        record = fastavro.schemaless_reader(io.BytesIO(value[10:]), schemas[fingerprint])
        print(json.dumps(record, default=lambda moment: moment.isoformat()))


if __name__ == "__main__":
    main()
