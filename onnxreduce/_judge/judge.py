"""The one judge. Every command asks it whether a model passes, and nothing else decides that."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.settings import TRT
from onnxreduce._core.side import Side
from onnxreduce._core.threads import both
from onnxreduce._core.thresholds import DEFAULT_REPEATS, TF32_BITS
from onnxreduce._core.trial import Observation, Sought, Trial, short_key
from onnxreduce._graph.case import Case
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.criterion import differences
from onnxreduce._judge.excuses import with_excuses
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.reference import Reference
from onnxreduce._judge.same_function import SameFunction
from onnxreduce._judge.signature import signature
from onnxreduce._judge.task import Task
from onnxreduce._judge.users_check import UsersCheck
from onnxreduce._judge.verdict import Evidence, Job, Verdict
from onnxreduce._run import layer_settings
from onnxreduce._run.scheduler import Scheduler
from onnxreduce._run.sides import Sides

R = TypeVar("R")


@dataclass(frozen=True)
class Judge:
    """Runs jobs on the target, and holds what they give against a reference, by a metric.

    `ask` goes through the journal, `verify` uses new processes, and `trial` is for the search.
    """

    metric: Metric
    reference: Reference
    scheduler: Scheduler
    names: Set[str]
    """The model's own, which the signature of an error leaves out."""
    check: UsersCheck | None = None
    """A check of the user's own takes the place of the target, the reference and the metric."""
    variant: str = ""
    """Tells its jobs in the journal from those of the run's own target."""
    _attempts: dict[str, Iterator[int]] = field(default_factory=dict)
    _kept: dict[str, Evidence] = field(default_factory=dict)
    _timings: dict[str, bytes] = field(default_factory=dict)

    @property
    def sides(self) -> Sides:
        return self.metric.sides

    @property
    def repeats(self) -> int:
        """The builds to spend on flakiness: 1 where a model always gives the same result."""
        may_vary = self.check is not None or self.sides.target.uses_gpu
        return self.metric.options.repeats or (DEFAULT_REPEATS if may_vary else 1)

    @property
    def compares_values(self) -> bool:
        """False if the target only builds, or is hidden behind a check of the user's."""
        return self.check is None and not self.sides.target.settings.build_only

    @property
    def reuses_engine(self) -> bool:
        """Whether repeats of a whole model only run its one engine again."""
        is_built_anew = self.metric.options.repeats is not None or self.sides.times_tactics
        return self.sides.is_tensorrt and not is_built_anew

    def tries(self, is_flaky: bool) -> int:
        """How many builds must all pass for a failure to count as gone."""
        return 2 * self.repeats if is_flaky else 1

    def ahead(self, work: Callable[[], R]) -> Callable[[], R]:
        """As `Scheduler.ahead`, unless builds side by side would change each other's tactics."""
        return work if self.sides.times_tactics else self.scheduler.ahead(work)

    def on(self, target: Side, variant: str = "", names: Set[str] = frozenset()) -> Judge:
        """The same judge with another target, and for models that have these names too."""
        metric = replace(self.metric, sides=replace(self.sides, target=target))
        variant = self.variant + (variant and f"-{short_key(variant)}")
        return replace(self, metric=metric, variant=variant, names=self.names | names)

    def renamed(self, new_names: Mapping[str, str]) -> Judge:
        """The same judge for a model whose tensors and nodes have these new names."""
        target = layer_settings.renamed(self.sides.target, new_names)
        judge = self.on(target, names={*new_names.values()})
        former_names = {new: old for old, new in new_names.items()}
        return replace(judge, metric=replace(judge.metric, former_names=former_names))

    def ask(self, jobs: Sequence[Job], tries: int = 1, sought: Sought | None = None) -> Verdict:
        """Run each job this many times, up to the first run that does not pass."""
        rounds = (self._round(jobs, attempt, sought) for attempt in range(tries))
        return self._concluded(rounds, sought, lambda verdict: not verdict.passes)

    def runs(self, jobs: Sequence[Job], tries: int, sought: Sought | None) -> Iterator[Verdict]:
        """The verdict of each of those runs by itself."""
        return (run for attempt in range(tries) for run in self._round(jobs, attempt, sought))

    def _round(self, jobs: Sequence[Job], attempt: int, sought: Sought | None) -> Iterator[Verdict]:
        for job in jobs:
            yield Verdict(job.sample, self.scheduler.result(self.trial(job), attempt), sought)

    def by_the_task(self, runs: Iterable[Verdict]) -> Iterable[Verdict]:
        """One run of each sample, as --metric sees them."""
        return self.metric.task.judged(runs) if self.metric.task else runs

    def verify(
        self,
        jobs: Sequence[Job],
        tries: int,
        sought: Sought | None = None,
        until: Callable[[Verdict], bool] = lambda verdict: not verdict.passes,
    ) -> Verdict:
        """The last word on written files: in new processes, with no journal and no deadline."""

        def runs(attempt: int) -> Iterator[Verdict]:
            for job in jobs:
                if not (attempt and _needs_an_engine_of_its_own(job)):
                    evidence = self.examine(job, attempt)
                    yield Verdict(job.sample, evidence.observation, sought, evidence)

        with self.sides.workers.fresh():
            return self._concluded(map(runs, range(tries)), sought, until)

    def failing_evidence(self, job: Job, sought: Sought | None, tries: int) -> Evidence | None:
        """The outputs and the log of a run that shows the failure, or with no `sought` any.

        A run that is kept from the model's first check saves a build.
        """
        kept = [] if job.settings else [self.kept_evidence(job.case)]
        for run in itertools.chain(kept, (self.examine(job) for _ in range(tries))):
            if run and Verdict(job.sample, run.observation, sought).failure:
                return run
        return None

    def kept_evidence(self, case: Case) -> Evidence | None:
        """That of a whole model's latest failing run, or else of its latest, if there was one."""
        return self._kept.get(case.key + self.variant)

    def evidence_of_whole(self, case: Case) -> Evidence:
        return self.kept_evidence(case) or self.examine(Job(case, is_whole=True))

    def keeps_the_function(self, changed: Case, sample: Case, bits: int = TF32_BITS) -> bool | None:
        """Whether a changed model computes what the sample does, on the baseline. None is unknown.

        It is taken for granted where the baseline cannot run the sample.
        """
        same = SameFunction(self.reference, changed, sample)
        return same.in_its_outputs(bits) or same.change_by_change()

    def trial(self, job: Job) -> Trial:
        """The job as the scheduler runs it, under the key that the journal stores it by."""
        key, settings = job.case.key + self.variant, sorted(job.settings.items())
        if job.original:
            key += f"-{job.original.key[:16]}-{short_key(repr(settings))}"
            key += "-lenient" * job.forgives_rounding
        elif settings or job.is_experiment:
            key += f"-{short_key(repr((settings, job.read and job.read.__qualname__)))}"

        def run() -> Observation:
            # Repeats that run side by side need a number each, or they would share an engine.
            numbers = itertools.count(self.scheduler.journal.count(key))
            evidence = self.examine(job, next(self._attempts.setdefault(key, numbers)))
            if job.read is None:
                return evidence.observation
            # Through JSON, so that it is the same whether it is new or comes from the journal.
            return replace(evidence.observation, reading=json.loads(json.dumps(job.read(evidence))))

        def stopping_after(stage: str) -> Trial | None:
            is_no_gain = stage == "build" and self.sides.target.settings.build_only
            is_impossible = stage == "optimize" and not self.sides.times_tactics
            if not self.sides.is_tensorrt or is_no_gain or is_impossible:
                return None
            return self.trial(Job(job.case, {"stop_after": stage}))

        return Trial(key, job.case.size, run, job.is_experiment, stopping_after)

    def examine(self, job: Job, attempt: int = 0) -> Evidence:
        """Run the job once. If memory runs out, it runs again with nothing beside it."""
        if isinstance(job.original, Derived) and not self.compares_values:
            # There is nothing new to build, and a check of the user's may hold saved values.
            return with_excuses(job, self._as_a_change(job, Evidence(Observation())), self.metric)
        workers, settings = self.sides.workers, self._build_settings(job, attempt)
        with workers.beside_others():
            evidence = self._run(job, settings)
        if evidence.observation.unresolved.startswith("memory"):
            with workers.alone():
                evidence = self._run(job, settings)
        if job.is_reviewed:
            evidence = self.reference.review(job, evidence)
        evidence = evidence if job.original is None else self._as_a_change(job, evidence)
        evidence = self._scored(job, with_excuses(job, evidence, self.metric))
        engine = settings.get("engine", "")
        return self._keep(job.case, evidence, engine) if job.is_whole else evidence

    def _task_of(self, job: Job) -> Task | None:
        task = self.metric.task
        return task if task and job.sample.model is task.model else None

    def _scored(self, job: Job, evidence: Evidence) -> Evidence:
        if not (evidence.actual and (task := self._task_of(job))):
            return evidence
        right = self.reference.right_outputs(job, evidence)
        return evidence.seeing(scores=task.scores(right, evidence.actual, evidence.criteria))

    def _build_settings(self, job: Job, attempt: int) -> dict[str, Any]:
        """The job's own, and whether TensorRT times its tactics anew or may reuse an engine."""
        settings = dict(job.settings)
        if not self.sides.is_tensorrt:
            return settings
        # With the search's timing cache, a repeat would be the same engine again.
        is_repeat = attempt > 0 and (job.is_experiment or job.original is not None)
        if job.is_whole or job.path or (is_repeat and self.sides.times_tactics):
            settings["retime"] = True
        if job.is_whole and attempt and self.sides.times_tactics:
            settings["repeat"] = attempt
        if job.is_whole or job.original:
            build = 0 if self.reuses_engine else attempt
            settings["engine"] = f"{_what_is_built(job.case)}{self.variant}-{build}-{settings}"
            if self.reuses_engine:
                # A repro has one sample, so no other may leave its traces in the original's check.
                settings["context"] = "as in an application" if job.original else job.case.key
        return settings

    def _run(self, job: Job, settings: dict[str, Any]) -> Evidence:
        if self.check:
            return self.check.examine(job.case, job.path)
        sides, side = self.sides, self.sides.target.having(**settings)
        run_target = partial(sides.run, job.case, side, path=job.path)
        if side.settings.build_only:
            target, (yardstick, baseline) = run_target(), (job.case, Run())
        elif sides.times_tactics and sides.baseline.runtime == TRT:
            # The baseline's build would change which tactics the target's picks.
            target, (yardstick, baseline) = run_target(), self.reference.baseline(job)
        else:
            target, (yardstick, baseline) = both(run_target, partial(self.reference.baseline, job))
        expected = {} if side.settings.stop_after else baseline.outputs
        if target.problem or baseline.problem:
            evidence = Evidence(self._stoppage(target, baseline), expected, target.outputs)
        else:
            evidence = self._compared(job, yardstick, expected, target.outputs)
        layers = target.details.get("layer_names", ()) if evidence.observation.failures else ()
        return replace(evidence, log=target.log, details=target.details).seeing(
            seconds=target.seconds,
            is_cut_short=bool(side.settings.stop_after),
            fused=_fused(job.case, layers) if layers else (),
            stand_in=baseline.stand_in,
            pinned=target.details.get("pinned", ()),
            refused=target.details.get("refused", ()),
        )

    def _compared(self, job: Job, yardstick: Case, expected: Tensors, actual: Tensors) -> Evidence:
        """Probes for rounding take most of a check's time, so a good score does without them."""
        if job.original and (task := self._task_of(job)):
            quick = self.metric.compare(yardstick, expected, actual, probes=False)
            if task.is_content_with(quick):
                return quick.seeing(failures=())
        return self.metric.compare(yardstick, expected, actual, probed=job.typed)

    def _stoppage(self, target: Run, baseline: Run) -> Observation:
        """What it means that a side gave no outputs."""
        for run in (target, baseline):
            if run.is_unresolved:
                return Observation(unresolved=f"{run.problem}: {run.message}")
        rejection = baseline.message if baseline.problem else ""
        message, stage = target.message, target.stage
        if not target.problem:
            return Observation(reference_error=rejection)
        if target.problem == "error":
            gist = signature(message, self.names)
            failure = Failure("error", f"{stage} error: {gist}", message, stage)
        elif target.problem == "hang":
            failure = Failure("hang", f"hang in {stage}", message, stage)
        else:
            failure = Failure("crash", f"{message} in {stage}", message, stage)
        return Observation((failure,), reference_error=rejection)

    def _keep(self, case: Case, evidence: Evidence, engine: str) -> Evidence:
        """Hold on to a whole model's outputs, which saves attribution a whole build."""
        # Only the run that built an engine returns its timings, and other samples share it.
        if timings := evidence.details.get("timings") or self._timings.get(engine):
            self._timings[engine] = evidence.details["timings"] = timings
        known = self.kept_evidence(case)
        if evidence.observation.failures or not (known and known.observation.failures):
            if not self.reference.identity:  # Any other reference looks at every sample.
                self._forget_all_but_the_first_failure()
            self._kept[case.key + self.variant] = evidence
        return evidence

    def _forget_all_but_the_first_failure(self) -> None:
        """Outputs can be large, but each further fault is attributed to the original's."""
        kept = self._kept.copy()
        first = next((key for key, each in kept.items() if each.observation.failures), None)
        for key in kept.keys() - {first}:
            self._kept.pop(key, None)

    def _as_a_change(self, job: Job, evidence: Evidence) -> Evidence:
        """A changed model also gets figures: its error, and whether it has a margin."""
        is_vouched_for = self.compares_values and not self.sides.hides_rounding
        if job.conversion and evidence.observation.passed and not is_vouched_for:
            evidence = self._as_defined(job)
        elif not self.compares_values:
            return self._if_the_function_is_kept(job, evidence)
        evidence = self.reference.review(job, evidence)
        seen, criteria = evidence.observation, evidence.criteria
        measured = differences(evidence.expected, evidence.actual, criteria).values()
        is_numeric = all(each.kind == "values" for each in seen.failures)
        error = max((each.rel_l2 for each in measured), default=None) if is_numeric else None
        is_tight = any(evidence.mismatch(name, e.with_margin()) for name, e in criteria.items())
        figures = seen.reading or {"error": error, "has_margin": not is_tight}
        if job.conversion and not seen.failures:
            # This rounding is of our own making, so it is no excuse.
            wrong = (evidence.mismatch(name, criteria[name]) for name in seen.forgiven)
            failures = tuple(replace(each, rounding=True) for each in wrong if each)
            evidence = evidence.seeing(failures=failures)
        if job.forgives_rounding:
            evidence = evidence.seeing(failures=tuple(e for e in seen.failures if not e.rounding))
        return evidence.seeing(reading=figures)

    def _as_defined(self, job: Job) -> Evidence:
        """A converted model with each result rounded, for a target that cannot show the effect."""
        yardstick, baseline = self.reference.baseline(job)
        run = self.sides.run_as_defined(job.case)
        if stopped := next((each for each in (baseline, run) if each.problem), None):
            reason = f"reference: the conversion is judged on the reference: {stopped.message}"
            return Evidence(Observation(unresolved=reason))
        return self._compared(job, yardstick, baseline.outputs, run.outputs)

    def _if_the_function_is_kept(self, job: Job, evidence: Evidence) -> Evidence:
        is_kept = not evidence.observation.passed or self.keeps_the_function(job.case, job.sample)
        if is_kept is False and isinstance(job.sample, Derived):
            message = "A change alters what the model computes."
            return Evidence(Observation((Failure("values", "wrong values", message),)))
        reason = "change: the model's function is not seen to be kept"
        return evidence if is_kept else Evidence(Observation(unresolved=reason))

    def _concluded(
        self,
        rounds: Iterable[Iterable[Verdict]],
        sought: Sought | None,
        until: Callable[[Verdict], bool],
    ) -> Verdict:
        """The verdict of the last run, with the counts and the figures of all up to it."""
        # A failure that is sought was found by the tolerance.
        runs = itertools.chain.from_iterable(rounds if sought else map(self.by_the_task, rounds))
        errors, failed, has_margin = [], 0, True
        for builds, run in enumerate(runs, 1):
            figures = run.seen.reading if isinstance(run.seen.reading, dict) else {}
            if figures.get("error") is not None:
                errors.append(figures["error"])
            failed += run.failure is not None
            has_margin = has_margin and run.passes and figures.get("has_margin", True)
            error = max(errors, default=None)
            verdict = replace(run, builds=builds, failed_builds=failed, error=error)
            verdict = replace(verdict, has_margin=has_margin)
            if until(verdict):
                break
        return verdict


def _needs_an_engine_of_its_own(job: Job) -> bool:
    """For a changed model at a size outside any profile, one build has to do."""
    sample = job.original
    return isinstance(sample, Derived) and sample.kind == "size" and not sample.profile


def _what_is_built(case: Case) -> str:
    """A key that is equal for two cases if one engine serves both, shape inputs apart."""
    parts = [(name, case.profile.get(name, e.shape)) for name, e in sorted(case.feeds.items())]
    return hashlib.sha256(case.serialized + repr(parts).encode()).hexdigest()[:32]


def _fused(case: Case, layer_names: Iterable[str]) -> list[list[str]]:
    """TensorRT names a fused layer after its nodes: `conv + relu`, `PWN(PWN(a), b)`."""
    nodes = {node.name for node in case.model.graph.node}
    words = (re.split(r"[\s(),]+", each) for each in layer_names)
    layers = dict.fromkeys(tuple(filter(nodes.__contains__, each)) for each in words)
    return [list(each) for each in layers if len(each) > 1]
