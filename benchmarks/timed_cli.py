"""The command line, which also notes how long it waited on workers, and what the target built."""

import atexit
import json
import threading
import time
from pathlib import Path

from onnxreduce._cli.app import main
from onnxreduce._run.sides import Sides
from onnxreduce._run.worker import Worker
from onnxreduce._shrink import reduce

_call, _lock = Worker.call, threading.Lock()
_run, _publish = Sides.run, reduce.publish
_spans, _nodes, _nodes_to_repro = [], [], []


def _counted_run(sides, case, side, **more):
    _nodes.append(case.size.nodes * (side.role == "target" and not more.get("store")))
    return _run(sides, case, side, **more)


def _counted_publish(*arguments):
    _nodes_to_repro.append(sum(_nodes))
    return _publish(*arguments)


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
    found = {"runtime_seconds": total, "nodes_to_repro": min(_nodes_to_repro, default=0)}
    Path("timed.json").write_text(json.dumps(found))


Worker.call, Sides.run, reduce.publish = _timed_call, _counted_run, _counted_publish
main()
