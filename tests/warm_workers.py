"""Workers that go from one test to the next, since starting them is most of what a test costs.

Only runs inside pytest's own process get them, and only for the CPU runtimes. The tests of workers
themselves, and all that go through the command line, start their own.
"""

import os
from collections import defaultdict

from onnxreduce._run.worker import Worker


class WarmWorkers:
    def __init__(self, folder):
        self._folder = folder
        self._idle = defaultdict(list)

    def start(self, side, folder, gpu, link):
        """Takes the place of `Worker`."""
        if side.runtime not in ("onnxruntime", "onnx-reference") or side.uses_gpu or link:
            return Worker(side, folder, gpu, link)
        variables = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        idle = self._idle[repr((side.pool, side.runner_settings(), variables))]
        return idle.pop() if idle else _Returnable(side, self._folder, idle)

    def close(self):
        for worker in (each for idle in self._idle.values() for each in idle):
            Worker.close(worker)


class _Returnable(Worker):
    def __init__(self, side, folder, idle):
        super().__init__(side, folder, None)
        self._home, self._is_sound = idle, True

    def call(self, *arguments):
        self._is_sound = False
        run = super().call(*arguments)
        self._is_sound = run.problem in ("", "error")
        return run

    def close(self):
        if self._is_sound and len(self._home) < 2:
            self._home.append(self)
        else:
            super().close()
