"""Decode many usage messages at once, ten times as fast as one by one, into something DuckDB can scan."""

import json
import os
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import fastavro
import polars

from coretally.schemas._avro import HEADER_BYTES
from coretally.schemas._columns import SCHEMA_TEXT

# polars cannot read a schema that has defaults for arrays, and needs none.
_SCHEMA = json.dumps(
    json.loads(SCHEMA_TEXT, object_hook=lambda item: {k: v for k, v in item.items() if k != "default"})
).encode()
_CONTAINER_HEAD = fastavro.parse_schema(
    {
        "type": "record",
        "name": "head",
        "fields": [
            {"name": "magic", "type": {"type": "fixed", "name": "magic", "size": 4}},
            {"name": "metadata", "type": {"type": "map", "values": "bytes"}},
            {"name": "sync", "type": {"type": "fixed", "name": "sync", "size": 16}},
            {"name": "count", "type": "long"},
            {"name": "block", "type": "bytes"},
        ],
    }
)


class Frame:
    """Shows DuckDB only the Arrow stream of a polars frame; given the frame itself, it would need pyarrow."""

    def __init__(self, frame: polars.DataFrame) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return self._frame.__arrow_c_stream__(requested_schema)


def frame_of(messages: Sequence[bytes], topic_id: str, partitions: Sequence[int], offsets: Sequence[int]) -> Frame:
    """Messages written with this release's schema, read as one block of an Avro container file.

    Raises ValueError if one of them is damaged.
    """
    sync, container = os.urandom(16), BytesIO()
    head = {
        "magic": b"Obj\x01",
        "metadata": {"avro.schema": _SCHEMA},
        "sync": sync,
        "count": len(messages),
        "block": b"".join([message[HEADER_BYTES:] for message in messages]),
    }
    fastavro.schemaless_writer(container, _CONTAINER_HEAD, head)
    container.write(sync)
    container.seek(0)
    try:
        frame = polars.read_avro(container)
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException, OSError) as error:
        raise ValueError(str(error)) from error
    return Frame(
        frame.with_columns(
            topic_id=polars.lit(topic_id),
            kafka_partition=polars.Series(partitions, dtype=polars.Int64),
            kafka_offset=polars.Series(offsets, dtype=polars.Int64),
        )
    )
