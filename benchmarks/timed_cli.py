"""The command line, which also notes for how long it waited on at least one worker."""

import atexit
import threading
import time
from pathlib import Path

from onnxreduce._cli.app import main
from onnxreduce._oracle.workers import Worker

_call, _lock = Worker.call, threading.Lock()
_spans = []


def _timed_call(*arguments):
    started = time.perf_counter()
    try:
        return _call(*arguments)
    finally:
        with _lock:
            _spans.append((started, time.perf_counter()))


@atexit.register
def _note():
    total = reached = 0
    for start, end in sorted(_spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    Path("runtime-seconds").write_text(str(total))


Worker.call = _timed_call
main()
