"""A worker that an agent has started."""

from __future__ import annotations

import ctypes
import signal
import sys

from onnxreduce._hosted import messages
from onnxreduce._hosted.pipes import read_frame, take_standard_streams, write_frame
from onnxreduce._hosted.server import Server

_PR_SET_PDEATHSIG = 1


def main(runtime: str, log_path: str) -> None:
    requests, replies = take_standard_streams()
    if sys.platform == "linux":
        # It ends with the agent, even while native code hangs.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def send(message: object) -> None:
        write_frame(replies, "reply", payload=messages.encode(message))

    server = Server(runtime, log_path, send)
    while True:
        request = messages.decode(read_frame(requests)[2])
        send(server.answer(*request))
        del request
