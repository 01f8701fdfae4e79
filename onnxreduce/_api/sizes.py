"""With random inputs, a dynamic model is tried at more than one size."""

from collections.abc import Callable, Sequence

from onnxreduce._core.observation import Observation
from onnxreduce._core.options import Options
from onnxreduce._graph.case import Case
from onnxreduce._inputs.generate import at_other_sizes
from onnxreduce._oracle.sides import Sides

_MOST_INPUTS = 3


class Sizes:
    """The first sample, and one at each other size that the reference can run."""

    def __init__(self, first: Case, options: Options, sides: Sides) -> None:
        self._first = first
        self._tried = list(at_other_sizes(first, options))
        self.others: list[Case] = []
        self.notes: list[str] = []
        for case in self._tried:
            if sides.run_or_widen(case, sides.baseline).problem:
                self.notes.append(
                    f"It was not tried at {self.label(case)}, where the reference cannot run it."
                )
            else:
                self.others.append(case)

    def label(self, case: Case) -> str:
        """The shapes that set it apart."""
        varied = [
            name
            for name, value in self._first.feeds.items()
            if any(each.feeds[name].shape != value.shape for each in self._tried)
        ]
        shown = (f"{name!r} {list(case.feeds[name].shape)}" for name in varied[:_MOST_INPUTS])
        return ", ".join(shown) + ", ..." * (len(varied) > _MOST_INPUTS)

    def when_passing(self) -> list[str]:
        sizes = self._labels([self._first, *self.others])
        return [f"It was tried at {sizes}."] * bool(self.others)

    def when_failing(
        self, failing: Case, seen: Observation, observe: Callable[[Case], Observation]
    ) -> list[str]:
        """A note on the sizes at which it fails. `observe` is asked about all but `failing`'s."""
        if not self.others or (failing.profile and seen.failures[0].stage in ("parse", "build")):
            return []  # That engine is the same for all.
        first = self._first if failing in self.others else failing
        outcomes: dict[str, list[Case]] = {"fails": [], "passes": [], "could not be checked": []}
        for case in (first, *self.others):
            found = seen if case is failing else observe(case)
            outcome = (
                "fails" if found.failures else "passes" if found.passed else "could not be checked"
            )
            outcomes[outcome].append(case)
        return [
            " ".join(f"It {what} at {self._labels(at)}." for what, at in outcomes.items() if at)
        ]

    def _labels(self, cases: Sequence[Case]) -> str:
        in_order = sorted(cases, key=lambda case: case.size.values)
        return " and at ".join(map(self.label, in_order))
