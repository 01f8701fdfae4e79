"""How processes of ours talk: frames over standard input and output, and a log for the rest."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable
from typing import IO

BEAT_SECONDS = 1
# A frame's kind, worker, size and checksum. Banners and wrappers print to the same pipe.
_HEADER = re.compile(rb"onnxreduce-frame (\w+) (\d+) (\d+) (\d+)\n\Z")
_PIECE = 1 << 20
_LOG_LIMIT = 8 << 20


def take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Native code and users' scripts print and read, so the messages move to other descriptors."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return streams


def write_frame(
    stream: IO[bytes], kind: str, worker: int = 0, payload: bytes | bytearray = b""
) -> None:
    stream.write(
        f"onnxreduce-frame {kind} {worker} {len(payload)} {zlib.crc32(payload)}\n".encode()
    )
    stream.write(payload)
    stream.flush()


def read_frame(
    stream: IO[bytes], heard: Callable[[], None] = lambda: None
) -> tuple[str, int, bytearray]:
    """Its kind, its worker's number and its payload. `heard` is called as the pieces come.

    Other output before it is skipped. Raises `EOFError` at the end, or if some came inside it.
    """
    header = next(filter(None, map(_HEADER.search, stream)), None)
    if header is None:
        raise EOFError
    worker, size, checksum = map(int, header.groups()[1:])
    payload = bytearray()
    heard()
    while len(payload) < size:
        piece = stream.read1(min(size - len(payload), _PIECE))  # type: ignore[attr-defined]
        if not piece:
            raise EOFError
        payload += piece
        heard()
    if zlib.crc32(payload) != checksum:
        raise EOFError("another program printed into the middle of a message")
    return header[1].decode(), worker, payload


def take_log(path: str | os.PathLike[str]) -> str:
    """Read it and empty it. Of a long one, only both ends are returned."""
    with open(path, "rb") as file:
        head = file.read(_LOG_LIMIT // 2)
        file.seek(max(len(head), os.fstat(file.fileno()).st_size - _LOG_LIMIT // 2))
        tail = file.read(_LOG_LIMIT // 2)
    os.truncate(path, 0)
    # On Windows, ONNX Runtime logs in UTF-16.
    return (head + tail).replace(b"\0", b"").decode(errors="replace")
