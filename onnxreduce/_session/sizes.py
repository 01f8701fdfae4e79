"""With random inputs, a dynamic model is tried at more than one size."""

from collections.abc import Callable, Sequence

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.options import Options, Shapes
from onnxreduce._graph.case import Case
from onnxreduce._inputs.generate import other_sizes, sample_at
from onnxreduce._inputs.shapes import Dimensions
from onnxreduce._judge.float_model import FloatModel
from onnxreduce._judge.verdict import Verdict
from onnxreduce._run.sides import Sides

_MOST_INPUTS = 3
_MOST_DIMS = 6


class Sizes:
    """The first sample, and one at each other size that the reference can run."""

    def __init__(
        self, first: Case, options: Options, sides: Sides, float_model: FloatModel | None
    ) -> None:
        self._first = first
        self._dimensions = Dimensions(first.model)
        self._sizes = other_sizes(first, options)
        self.others: list[Case] = []
        self.notes: list[str] = []
        for shapes in self._sizes:
            try:
                case = sample_at(shapes, first, options)
            except InputError:
                self._leave_out(shapes, "the inputs would be too large")
                continue
            if float_model and not float_model.takes(case):
                self._leave_out(shapes, "the float model has other shapes")
            elif sides.run_baseline(case).problem:
                self._leave_out(shapes, "the reference cannot run it")
            else:
                self.others.append(case)

    def _leave_out(self, shapes: Shapes, reason: str) -> None:
        self.notes.append(f"It was not tried at {self._label(shapes)}, where {reason}.")

    def _label(self, shapes: Shapes) -> str:
        """A size in words, by those of its shapes that set it apart from the others."""
        feeds = self._first.feeds
        varied = [name for name in feeds if any(e[name] != feeds[name].shape for e in self._sizes)]
        if len(varied) > _MOST_INPUTS and (sizes := self._dimensions.by_dimension(shapes)):
            return ", ".join(f"{dim!r}={size}" for dim, size in list(sizes.items())[:_MOST_DIMS])
        shown = (f"{name!r} {list(shapes[name])}" for name in varied[:_MOST_INPUTS])
        return ", ".join(shown) + (" and others" if len(varied) > _MOST_INPUTS else "")

    def tried(self, verdict: Verdict, judged: Callable[[Case], Verdict]) -> list[str]:
        """A note on the sizes that were tried, and if the verdict is a failure, on each's own."""
        failing, failure = verdict.sample, verdict.failure
        if not self.others or (failure and failing.profile and failure.stage in BUILD_STAGES):
            return []  # That engine is the same for all.
        if failure is None:
            return [f"It was tried at {self._labels([self._first, *self.others])}."]
        words = {False: "fails", True: "passes", None: "could not be checked"}
        by_answer: dict[bool | None, list[Case]] = {answer: [] for answer in words}
        for case in (self._first if failing in self.others else failing, *self.others):
            by_answer[(verdict if case is failing else judged(case)).answer].append(case)
        sentences = (f"It {words[e]} at {self._labels(at)}." for e, at in by_answer.items() if at)
        return [" ".join(sentences)]

    def _labels(self, cases: Sequence[Case]) -> str:
        in_order = sorted(cases, key=lambda case: case.size.values)
        shapes = ({name: value.shape for name, value in each.feeds.items()} for each in in_order)
        return " and at ".join(map(self._label, shapes))
