"""Requests and answers as JSON followed by raw bytes.

A pickle would let the other machine run code on this one, and NumPy 1 cannot read NumPy 2's.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def encode(message: Any) -> bytes:
    blobs: list[Any] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            return {"strings": value.astype(str).reshape(-1).tolist(), "shape": value.shape}
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": [plain(value.data), plain(np.ma.getmaskarray(value))]}
        if isinstance(value, np.ndarray):
            blobs.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return {"bytes": value.nbytes, "type": value.dtype.name, "shape": value.shape}
        if isinstance(value, bytes):
            blobs.append(value)
            return {"bytes": len(value)}
        if isinstance(value, dict):
            return {"items": [[plain(key), plain(each)] for key, each in value.items()]}
        if isinstance(value, (list, tuple)):
            return [plain(each) for each in value]
        return value.item() if isinstance(value, np.generic) else value

    return b"".join([json.dumps(plain(message)).encode(), b"\n", *blobs])


def decode(data: bytes | bytearray) -> Any:
    """Tuples come back as lists."""
    head = data.index(b"\n")
    rest = memoryview(data)[head + 1 :]

    def restored(entry: dict[str, Any]) -> Any:
        nonlocal rest
        if "items" in entry:
            return dict(entry["items"])
        if "masked" in entry:
            return np.ma.masked_array(*entry["masked"])
        if "strings" in entry:
            return np.array(entry["strings"], object).reshape(entry["shape"])
        blob, rest = rest[: entry["bytes"]], rest[entry["bytes"] :]
        if "type" not in entry:
            return bytes(blob)
        # The copy is aligned. NumPy refuses to make objects of bytes.
        return np.frombuffer(blob, entry["type"]).reshape(entry["shape"]).copy()

    return json.loads(data[:head], object_hook=restored)
