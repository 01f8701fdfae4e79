"""The links of a run: one for each Python, made when it is first needed and again once lost."""

import threading
import time

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._core.side import Side
from onnxreduce._run.link import Link

_SECONDS_BEFORE_TRIES = (0, 2, 8)


class Links:
    """Safe from many threads."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._links: dict[tuple[str, ...], Link] = {}
        self._given_up: dict[tuple[str, ...], str] = {}
        self._lock = threading.Lock()

    def to(self, side: Side) -> Link:
        """Raises `SetupError` if its Python does not start, or cannot be reached any more."""
        with self._lock:
            link = self._links.get(side.python)
            if link is None:
                link = Link(side.python, side.python_flag, self._budget)
            elif link.is_lost:
                link.close()
                link = self._again(side)
            self._links[side.python] = link
        if "numpy" not in link.facts["packages"]:
            raise SetupError(f"The Python of {side.python_flag} has no NumPy. Install it there.")
        return link

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _again(self, side: Side) -> Link:
        reason = self._given_up.get(side.python)
        for seconds in () if reason else _SECONDS_BEFORE_TRIES:
            for _ in range(10 * seconds):
                self._budget.enforce()
                time.sleep(0.1)
            try:
                return Link(side.python, side.python_flag, self._budget)
            except SetupError as error:
                reason = str(error).partition("It said: ")[2] or str(error)
        self._given_up[side.python] = str(reason)
        raise SetupError(
            f"The connection to {side.python_flag} was lost, and could not be made again "
            f"({reason}). That says nothing about the model. Once it is back, the same command "
            "goes on from where it stopped."
        )
