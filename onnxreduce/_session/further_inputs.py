"""The inputs that a model is tried on beside the samples, where the reference can take them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.options import Options, Shapes
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import quoted
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.randomness import Draws, random_tensors
from onnxreduce._graph.source import Uncarvable
from onnxreduce._inputs.derived import Derivation, Derived, Drawn, Kind
from onnxreduce._inputs.generate import other_sizes, sample_at
from onnxreduce._inputs.shapes import Dimensions
from onnxreduce._judge.float_model import FloatModel
from onnxreduce._judge.reference import Reference
from onnxreduce._judge.verdict import Verdict

_MOST_INPUTS = 3
_MOST_DIMS = 6

_Attempts = Iterable[Callable[[], Case]]


class FurtherInputs:
    """Every command runs the `sizes` and the `drawn`. `fix` adds those of `for_a_fix`."""

    def __init__(self, samples: Sequence[Case], options: Options, reference: Reference) -> None:
        self._first, self._options, self._reference = samples[0], options, reference
        self._known = list(samples)
        self._dimensions = Dimensions(self._first.model)
        self._derivation = Derivation(self._first, options.freeze, options.seed)
        self._varied: list[str] = []
        """The inputs whose shapes set the sizes apart."""
        self._descriptions: dict[Case, str] = {}
        self.sizes: list[Case] = []
        self.drawn: list[Case] = []
        self.by_kind: dict[Kind, Case] = {}
        """Of those with other values that `for_a_fix` has given, the latest of each kind."""
        self.left_out: dict[str, str] = {}
        """By its description, why an input was not tried."""

    def add_sizes(self, are_generated: bool) -> None:
        """The corners of a profile. Random inputs are drawn anew, and at a batch of 2 as well."""
        first, options = self._first, self._options
        sizes = other_sizes(first, options) if are_generated else self._derivation.corners()
        self._note_varied(sizes)
        for shapes in (each for each in sizes if self._is_new(each)):
            drawn = [partial(sample_at, shapes, first, options)]
            attempts = drawn if are_generated else self._at(shapes)
            self.sizes += self._first_handled(attempts, self._label(shapes))

    def add_draws(self, samples: Sequence[Case]) -> list[str]:
        """The samples without their random nodes, if those feed an output. Returns any note."""
        options, sides, first = self._options, self._reference.sides, self._first
        compared = options.outputs or protos.names(first.model.graph.output)
        if not (random := sorted(random_tensors(sides.source(first)).intersection(compared))):
            return []
        # A conversion changes the types at the cuts, and the other two judge only a whole model.
        is_cuttable = not (options.convert or options.reference_model or options.metric)
        for sample in samples if is_cuttable else ():
            with contextlib.suppress(Uncarvable):
                draws = Draws.of(sides.source(sample))
                cut = draws.fed_into(sample)
                case = Drawn(cut.model, cut.feeds, base=sample, kind="drawn", draws=draws)
                if cut.model.graph.node and not self._reference.run_sample(case).problem:
                    self._descriptions[case] = "the reference's random values"
                    self.drawn.append(case)
        if not self.drawn:
            return [f"Not compared, as random operators feed them: {quoted(random)}."]
        return [
            f"For {quoted(random)}, the model is also run with its random nodes cut out. It gets "
            "the reference's values in their place."
        ]

    def for_a_fix(self) -> Iterator[Case]:
        """Those that need no other engine come first."""
        if self._reference.run_sample(self._first).problem:
            return
        for kind, description, attempts in self._derivation.other_values():
            for case in self._first_handled(self._cases(kind, attempts), description):
                self._descriptions[case] = description
                self.by_kind[kind] = case
                yield case
        corners = ([each] for each in self._derivation.corners())
        for choices in (*corners, *self._derivation.other_sizes()):
            self._note_varied(choices)
            if new := [each for each in choices if self._is_new(each)]:
                attempts_at = (each for shapes in new for each in self._at(shapes))
                yield from self._first_handled(attempts_at, self._label(new[0]))

    def description(self, case: Case) -> str:
        return self._descriptions.get(case) or self._labels([case])

    def tried(self, verdict: Verdict, judged: Callable[[Case], Verdict]) -> list[str]:
        """Notes on the sizes that were tried, and if the verdict is a failure, on each's own."""
        notes = [
            f"The model was not tested at {at}, where {why}." for at, why in self.left_out.items()
        ]
        failing, failure = verdict.sample, verdict.failure
        if not self.sizes or (failure and failing.profile and failure.stage in BUILD_STAGES):
            return notes  # That engine is the same for all.
        if failure is None:
            return [*notes, f"The model was tested at {self._labels([self._first, *self.sizes])}."]
        words = {False: "fails", True: "passes", None: "could not be checked"}
        by_answer: dict[bool | None, list[Case]] = {answer: [] for answer in words}
        for case in (self._first if failing in self.sizes else failing, *self.sizes):
            by_answer[(verdict if case is failing else judged(case)).answer].append(case)
        sentences = (
            f"The model {words[e]} at {self._labels(at)}." for e, at in by_answer.items() if at
        )
        return [*notes, " ".join(sentences)]

    def _at(self, shapes: Shapes) -> _Attempts:
        return self._cases("size", self._derivation.at(shapes))

    def _cases(self, kind: Kind, attempts: Iterable[Callable[[], Tensors]]) -> _Attempts:
        def case(feeds: Callable[[], Tensors]) -> Case:
            first = self._first
            return Derived(first.model, feeds(), first.profile, base=first, kind=kind)

        return (partial(case, each) for each in attempts)

    def _first_handled(self, attempts: _Attempts, description: str) -> list[Case]:
        """At most one case. None if it would be an input that is tried anyway."""
        for attempt in attempts:
            try:
                case = attempt()
            except InputError:
                self.left_out[description] = "the inputs would be too large"
                continue
            if any(case.key == each.key for each in self._known):
                return []
            if objection := self._objection(case):
                self.left_out[description] = objection
                continue
            self.left_out.pop(description, None)
            self._known.append(case)
            return [case]
        return []

    def _objection(self, case: Case) -> str:
        reference = self._reference
        if isinstance(reference, FloatModel) and not reference.takes(case):
            return "the float model has other shapes"
        if (run := reference.run_sample(case)).problem:
            return "the reference cannot run it"
        lost = [name for name, value in run.outputs.items() if not all_finite(value)]
        usual = reference.run_sample(self._first).outputs if lost else {}
        is_new = any(all_finite(usual.get(name)) for name in lost)
        return "the reference gives NaN or Inf" if is_new else ""

    def _is_new(self, shapes: Shapes) -> bool:
        def has_them(case: Case) -> bool:
            return all(case.feeds[name].shape == tuple(shape) for name, shape in shapes.items())

        is_covered = (has_them(e) and e.profile == self._first.profile for e in self._known)
        return not any(is_covered)

    def _note_varied(self, sizes: Iterable[Shapes]) -> None:
        own = self._derivation.shapes
        varied = {name for each in sizes for name in own if tuple(each[name]) != own[name]}
        self._varied = [name for name in own if name in varied or name in self._varied]

    def _label(self, shapes: Shapes) -> str:
        """A size in words, by those of its shapes that set it apart from the others."""
        varied, shapes = self._varied, {**_shapes_of(self._first), **shapes}
        if len(varied) > _MOST_INPUTS and (sizes := self._dimensions.by_dimension(shapes)):
            return ", ".join(f"{dim!r}={size}" for dim, size in list(sizes.items())[:_MOST_DIMS])
        shown = (f"{name!r} {list(shapes[name])}" for name in varied[:_MOST_INPUTS])
        return ", ".join(shown) + (" and others" if len(varied) > _MOST_INPUTS else "")

    def _labels(self, cases: Sequence[Case]) -> str:
        in_order = sorted(cases, key=lambda case: case.size.values)
        return " and at ".join(self._label(_shapes_of(each)) for each in in_order)


def _shapes_of(case: Case) -> Shapes:
    return {name: getattr(value, "shape", ()) for name, value in case.feeds.items()}
