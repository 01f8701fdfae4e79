"""Inside a worker of our own Python: it answers requests for as long as its parent lives."""

from typing import Any

import numpy as np

from onnxreduce._core.child import Parent
from onnxreduce._core.request import Run, Stored, Tensors
from onnxreduce._hosted.server import Server


def main(parent: Parent, runtime: str, log_path: str) -> None:
    server = Server(runtime, log_path, parent.send)
    while True:
        # Kept until the answer is sent: in ONNX Runtime 1.23 an output can be a view of a feed.
        request = parent.receive()
        run = Run(**server.answer(request.action, request.settings, request.model, request.feeds))
        if request.store and not run.problem:
            try:
                run.outputs = store(run.outputs, request.store)
            except OSError as error:
                run = Run(problem="setup", message=str(error))
        parent.send(run)
        del request, run


def store(outputs: Tensors, path: str) -> Tensors:
    stored: dict[str, Any] = {}
    with open(path, "wb") as file:
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and value.dtype != object and value.nbytes > 1024:
                stored[name] = Stored(file.tell(), value.dtype, value.shape)
                file.write(value.reshape(-1).view(np.uint8).data)
                file.write(bytes(-value.nbytes % 64))
            else:
                stored[name] = value
    return stored
