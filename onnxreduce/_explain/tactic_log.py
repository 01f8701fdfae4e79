"""The tactics that a build with an editable timing cache tried, from its verbose log."""

import re
from typing import Any

_OPERATION = re.compile(r"Autotuning op (.*)\(key: (0x[0-9a-f]+)\):")
# Its number, three figures, its kernel and its hash.
_ROW = re.compile(r"^(?:.*\] )? *\d+,(?:[^,\n]*,){3} *([^,\n]*), *(0x[0-9a-f]+),", re.M)


def tactics_in(log: str) -> dict[str, Any]:
    """By key of the cache: the `operation`, and the `kernels` by their hashes, fastest first."""
    _, *parts = _OPERATION.split(log)
    tables = zip(parts[::3], parts[1::3], map(_ROW.findall, parts[2::3]), strict=True)
    return {
        key: {"operation": operation, "kernels": {hex(int(e, 16)): kernel for kernel, e in rows}}
        for operation, key, rows in tables
    }
