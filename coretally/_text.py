"""Open a file or pipe as text, whatever it was compressed or encoded with."""

import codecs
import gzip
import io
from typing import Any, BinaryIO, TextIO

from coretally._errors import InputError

_HEAD_BYTES = 256 << 10
_OTHER_FORMATS = {
    b"BZh": "compressed with bzip2; pipe it in: bzcat FILE | coretally ... -",
    b"\xfd7zXZ": "compressed with xz; pipe it in: xzcat FILE | coretally ... -",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in: zstdcat FILE | coretally ... -",
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
}


class _Rewound(io.RawIOBase):
    """`head`, then the rest of `stream`: a pipe cannot seek back."""

    def __init__(self, head: bytes, stream: BinaryIO) -> None:
        self._head, self._stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def open_text(stream: BinaryIO) -> tuple[TextIO, str]:
    """The text, and a copy of its start. Only LF ends a line, unless the file has nothing but CR."""
    head = stream.read(_HEAD_BYTES)
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.open(_Rewound(head, stream))  # type: ignore[assignment]  # noqa: SIM115
        head = stream.read(_HEAD_BYTES)
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"the file is {advice}")
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    start = head.decode(encoding, "replace")
    if "\0" in start[:1000]:
        raise InputError("the file is not text")
    newline = None if "\r" in start and "\n" not in start else "\n"
    text = io.TextIOWrapper(io.BufferedReader(_Rewound(head, stream), _HEAD_BYTES), encoding, "replace", newline)
    return text, start
