"""What every command starts with: workers, the model, its samples and the check."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import onnx

import onnxreduce
from onnxreduce._api.jobs import jobs_that_fit
from onnxreduce._api.saved_outputs import SavedOutputs
from onnxreduce._api.sizes import Sizes
from onnxreduce._api.unsuitable_settings import require_suitable_settings, require_two_sides
from onnxreduce._conversion.float_model import FloatModel
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.options import Options
from onnxreduce._core.results import Conversion, FixResult, Result
from onnxreduce._core.settings import DEFAULTS, TRT
from onnxreduce._core.words import quoted
from onnxreduce._diagnose.lab import Lab
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import load
from onnxreduce._graph.scratch import Scratch
from onnxreduce._graph.source import Source
from onnxreduce._graph.space import OnnxSpace
from onnxreduce._hosted import system
from onnxreduce._inputs.expected import load_expected
from onnxreduce._inputs.profile import profile_for
from onnxreduce._inputs.samples import Inputs, load_samples
from onnxreduce._inputs.wildcards import without_wildcards
from onnxreduce._oracle.choose import oracle_for
from onnxreduce._oracle.differential import DifferentialOracle, is_unsupported
from onnxreduce._oracle.in_place import InPlace
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.trials import Trials
from onnxreduce._oracle.workers import Workers
from onnxreduce._run.folder import RunFolder
from onnxreduce._search.cursor import JournalCursor
from onnxreduce._search.journal import Journal
from onnxreduce._search.scheduler import Scheduler

Model = str | os.PathLike[str] | onnx.ModelProto

AnyResult = TypeVar("AnyResult", Result, FixResult)
_DEFAULT_REPEATS = 4


class Session:
    """The loaded model and its samples, with the sides and the oracle that check them."""

    def __init__(
        self, model: Model, inputs: Inputs, options: Options, folder: Path, workers: Workers
    ) -> None:
        self.folder: RunFolder
        self.is_replay = False
        """Set by `verify`, for which a right output that is all NaN, or empty, is no mistake."""
        self._void: set[Case] = set()
        self.name = "model" if isinstance(model, onnx.ModelProto) else os.path.basename(str(model))
        self.sides = Sides(options, workers, Scratch(folder), min(system.cores(), 8))
        # The workers start while the model loads.
        for side in (*oracle_for(options)(options, self.sides).sides_in_use, self.sides.recorder):
            workers.warm(side)

        proto, self.weights_digest, self.exported_from = load(model, folder)
        self.options = options = without_wildcards(options, proto)
        self.oracle = oracle_for(options)(options, self.sides)
        self.trials = Trials(self.oracle, self.sides, rebuilds=options.repeats is not None)
        self.samples = load_samples(proto, inputs, options)
        self.cases = [
            Case(proto, each, profile_for(proto, each, options)) for each in self.samples.feeds
        ]
        self.nodes = self.cases[0].size.nodes
        self.notes = [*self.samples.notes, *self.oracle.admit(self.cases[0])]
        self.notes += require_two_sides(self.sides, self.cases[0])
        self.sizes: Sizes | None = None
        self.saved: SavedOutputs | None = None
        self.float_model: FloatModel | None = None
        self.conversion: Conversion | None = None
        if isinstance(self.oracle, DifferentialOracle) and not options.build_only:
            self._prepare_comparisons(self.oracle)
        self.trials.keep_evidence_of(self.cases)

    def _prepare_comparisons(self, oracle: DifferentialOracle) -> None:
        options, first = self.options, self.cases[0]
        if options.expected is not None:
            values, notes = load_expected(first.model, self.samples, options)
            self.saved = SavedOutputs(
                dict(zip(self.cases, values, strict=True)), oracle, self.sides
            )
            self.notes += notes
        if options.reference_model is not None:
            self.float_model = FloatModel(options.reference_model, oracle, self.sides)
            self.float_model.on_inputs_of(first)
        self.trials.keeps_every_sample = bool(self.saved or self.float_model)
        if self.samples.generated:
            self.sizes = Sizes(first, options, self.sides, self.float_model)
            self.cases += self.sizes.others
            self.notes += self.sizes.notes

    def about(self, case: Case, settings: Mapping[str, Any]) -> "Session":
        """For reducing a changed model, as its one sample, within `sides.targeting(settings)`."""
        other = copy.copy(self)
        known = {name: value for name, value in settings.items() if name in DEFAULTS}
        other.options = replace(self.options, **known, fix=False, convert=None, freeze=())
        other.notes, other.sizes, other.saved, other.conversion = [], None, None, None
        if settings or case not in self.cases:
            changed, rebuilds = (
                repr(sorted(settings.items())) * bool(settings),
                self.options.repeats,
            )
            other.trials = Trials(self.oracle, self.sides, rebuilds=bool(rebuilds), changed=changed)
            other.cases, other.nodes = [case], case.size.nodes
            other.trials.keep_evidence_of(other.cases)
            self.oracle.meet(case)
        return other

    def sample_label(self, case: Case) -> str:
        """Empty if it is the only one at its size."""
        number, given = self.cases.index(case) + 1, len(self.samples.feeds)
        return f"Sample {number} of {given}" if 1 < given >= number else ""

    def counts(self, case: Case, observation: Observation) -> bool:
        """Whether it is a failure. Beside a float model, rounding is judged by what it costs."""
        failures = observation.failures
        is_rounding = failures and all(each.rounding for each in failures)
        if is_rounding and self.float_model and case in self.cases:
            actual = self.trials.evidence_of_whole(case).actual
            return bool(self.float_model.comparison(case).failures(actual))
        return bool(failures)

    @cached_property
    def environment(self) -> dict[str, Any]:
        """Reading this tests the runtimes, and raises `SetupError` if one does not work."""
        target = self.oracle.describe()
        return {
            "onnxreduce": onnxreduce.__version__,
            "onnx": onnx.__version__,
            "target": target,
            "reference": self.sides.baseline_details,
            **self._targets_system("gpu" in target),
        }

    def _targets_system(self, with_gpu: bool) -> dict[str, Any]:
        if not self.sides.target.python:
            return system.describe(with_gpu=with_gpu)
        found = self.sides.workers.links.to(self.sides.target).facts["system"]
        return {**found, "driver": found["driver"] if with_gpu else None}

    @property
    def repeats(self) -> int:
        """The builds to spend on flakiness: 1 where a model always gives the same result."""
        return self.options.repeats or (_DEFAULT_REPEATS if self.oracle.may_vary else 1)

    @cached_property
    def jobs(self) -> int:
        gpus, in_use = max(1, len(self.options.gpus)), self.oracle.sides_in_use
        return self.oracle.jobs or jobs_that_fit(self.cases[0], self.sides, in_use, gpus)

    @contextmanager
    def cursor(self, journal: Path | None = None) -> Iterator[JournalCursor]:
        with Scheduler(Journal(journal), self.sides.workers.budget, self.jobs) as scheduler:
            if journal is not None and scheduler.journal.resumed and self.oracle.has_settings:
                scheduler.journal.forget_outdated(case.key for case in self.cases)
            yield JournalCursor(scheduler)

    def first_failure(
        self, cursor: JournalCursor, cases: list[Case]
    ) -> tuple[Case, Observation] | None:
        """The first case that fails. One that passes is tried again, as builds can differ."""
        self.trials.judge_anew(cases)
        for attempt in range(self.repeats):
            for case in cases:
                ahead = self.repeats - attempt if attempt and not self.trials.reuses_engine else 1
                observation = cursor.observe_again(self.trials.of(case), ahead)
                self.require_verdict(case, observation)
                if self.counts(case, observation):
                    self.trials.judge_anew([])
                    if self.sizes and cases is self.cases:
                        self.notes += self.sizes.when_failing(
                            case,
                            observation,
                            lambda each: cursor.observe(self.trials.of_whole(each)),
                        )
                    return case, observation
        if self.sizes and cases is self.cases:
            self.notes += self.sizes.when_passing()
        return None

    def require_verdict(self, case: Case, observation: Observation) -> None:
        """Raise if the check of a whole model says nothing about the target."""
        if observation.unresolved:
            cause, _, detail = observation.unresolved.partition(": ")
            advice = " Free some memory, or use smaller inputs." if cause == "memory" else ""
            if advice and self.options.workspace is not None:
                advice += f" Or raise --workspace, which is {self.options.workspace} MiB."
            raise SetupError(f"The model could not be checked: {detail}.{advice}")
        if rejection := observation.reference_error:
            on_tensorrt = observation.failures and self.options.target == TRT
            name = self.sides.baseline_details["runtime"]
            if not (on_tensorrt and (is_unsupported(rejection) or self.options.reference == TRT)):
                raise self.samples.refusal(
                    f"The reference, {name}, cannot run this model on these inputs: "
                    f"{rejection.strip()}\n"
                    "Fix the model or the inputs, or choose another --reference: tensorrt takes "
                    "plugins. --build-only and --check need none."
                )
            self.note(
                f"The reference, {name}, cannot run this model, so cuts rest on inferred shapes."
            )
        if observation.void and case in self.cases and not self.is_replay:
            self._refuse_if_all_void(case, observation.void)
        if observation.forgiven:
            self.note(
                f"The error of {quoted(observation.forgiven)} is over the default limit, but it is "
                "below 5% and rounding can explain it. --atol and --rtol set a firm limit."
            )
        if observation.failures and self.oracle.has_settings and case in self.cases:
            require_suitable_settings(self.sides, self.trials, case, observation)

    def _refuse_if_all_void(self, case: Case, reason: str) -> None:
        self._void.add(case)
        if len(self._void) == len(self.cases):
            raise self.samples.refusal(
                f"Nothing can be compared, as {reason}. Give other inputs, make an output of a "
                "tensor that has values, or use --build-only to see only whether it builds."
            )
        self.note(f"Sample {self.cases.index(case) + 1} compares nothing, as {reason}.")

    def source(self, case: Case) -> Source:
        return self.sides.source(case)

    def space(self, may_rewrite: Callable[[], bool] = lambda: True) -> OnnxSpace:
        return OnnxSpace(self.trials.of, self.options.fp16, may_rewrite)

    @property
    def in_place(self) -> InPlace | None:
        """How a wrong output is attributed, where there are values to look at."""
        oracle = self.oracle
        return (
            InPlace(self.sides, oracle, self.trials)
            if isinstance(oracle, DifferentialOracle)
            else None
        )

    def lab(
        self,
        scheduler: Scheduler,
        source: Source,
        original: Source,
        evidence: Evidence,
        failure: Failure,
        *,
        is_minimal: bool,
        flaky: bool,
    ) -> Lab:
        return Lab(
            self.sides,
            self.trials,
            scheduler,
            source,
            original,
            evidence,
            failure,
            is_minimal=is_minimal,
            samples=self.cases,
            inputs_generated=self.samples.generated,
            tries=2 * self.repeats if flaky else 1,
            repeats=self.repeats,
        )

    def publish(self, draft: Path, result: AnyResult) -> AnyResult:
        """Move the result's files into its directory. Returns it with any note on the folder."""
        self.folder.publish(draft, result.directory, self.sides.workers.budget.spent)
        return replace(result, notes=tuple(dict.fromkeys((*result.notes, *self.folder.notes))))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@contextmanager
def open_session(
    model: Model, inputs: Inputs, options: Options, folder: Path, stop: threading.Event | None
) -> Iterator[Session]:
    workers = Workers(folder, Budget(options.max_time, stop), options.gpus)
    try:
        yield Session(model, inputs, options, folder, workers)
    finally:
        workers.close()
