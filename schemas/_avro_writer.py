"""Avro's binary form of a usage record, put together from the schema's columns.

fastavro's writer took twice as long as reading, parsing and metering the job together, mostly in unions and
attributes. fastavro still does all reading, and a property test requires its bytes and these to be equal.
"""

import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from operator import call
from typing import Any

from msgspec.structs import astuple

from coretally.schemas._columns import USAGE_COLUMNS, Column

Writer = Callable[[Any], bytes]

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_SHORT = [bytes([number << 1]) for number in range(64)]
_remembered = lru_cache(maxsize=512)  # most columns repeat a few values
_NEVER_REPEATED = ("record_id", "job_id", "name", "line")


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def _long(number: int) -> bytes:
    if not -(1 << 63) <= number < 1 << 63:
        raise OverflowError(f"{number} does not fit in 64 bits")
    rest, out = (number << 1) ^ (number >> 63), bytearray()
    while rest > 127:
        out.append(rest & 127 | 128)
        rest >>= 7
    out.append(rest)
    return bytes(out)


def _string(text: str) -> bytes:
    data = text.encode()
    return (_SHORT[len(data)] if len(data) < 64 else _long(len(data))) + data


_PRIMITIVES: dict[str, Writer] = {
    "string": _string,
    "long": _long,
    "double": struct.Struct("<d").pack,
    "boolean": {False: b"\0", True: b"\1"}.__getitem__,
    "timestamp": lambda moment: _long(microseconds(moment)),
}


def _record(columns: tuple[Column, ...]) -> Writer:
    writers = [_writer(column) for column in columns]
    return lambda record: b"".join(map(call, writers, astuple(record)))


def _writer(column: Column) -> Writer:
    if column.name == "attributes":  # a dict in Python
        pair = _remembered(lambda item: _string(item[0]) + _string(item[1]))
        return lambda items: _long(len(items)) + b"".join(map(pair, items.items())) + b"\0" if items else b"\0"
    plain = _record(column.children) if column.children else _PRIMITIVES[column.type]
    if column.repeated:
        return lambda items: _long(len(items)) + b"".join(map(plain, items)) + b"\0" if items else b"\0"
    writer: Writer = (lambda value: b"\0" if value is None else b"\2" + plain(value)) if column.nullable else plain
    return _remembered(writer) if column.type in ("string", "long") and column.name not in _NEVER_REPEATED else writer


write_body = _record(USAGE_COLUMNS)
