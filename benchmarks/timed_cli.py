"""The command line, which also notes how long it waited on workers."""

import atexit
import json
import time
from pathlib import Path

from onnxreduce._cli.app import main
from onnxreduce._run.worker import Worker

_call, _spans = Worker.call, []


def _timed_call(*arguments):
    started = time.perf_counter()
    try:
        return _call(*arguments)
    finally:
        _spans.append((started, time.perf_counter()))


@atexit.register
def _note():
    total = reached = 0
    for start, end in sorted(_spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    Path("timed.json").write_text(json.dumps({"runtime_seconds": total}))


Worker.call = _timed_call
main()
