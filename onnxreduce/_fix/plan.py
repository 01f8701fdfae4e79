"""The changes to a model, and the model and settings that come of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnxreduce._core.settings import TRT
from onnxreduce._core.words import quoted
from onnxreduce._fix.remedies.converter import Converter
from onnxreduce._fix.remedies.remedy import WHOLE, Draft, Remedy
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.observed import Observed
from onnxreduce._graph.widen import widen_nodes
from onnxreduce._inputs.derived import Drawn
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job
from onnxreduce._run.layer_settings import fp32_pins

_MOST_NAMED = 3
_MOST_KEPT_DRAFTS = 8


Basis = Literal["repro", "likeness", "precaution", "headroom", "request", "refusal"]
LAST_RESORT = "As a last resort: "


@dataclass(frozen=True)
class Change:
    """One remedy at one place."""

    remedy: Remedy
    place: str
    why: str = field(default="", compare=False)
    basis: Basis = field(default="repro", compare=False)
    """With "likeness", the place only looks like the one that was seen to fail. With "refusal",
    the target refuses nodes of its kind."""
    step: int = field(default=0, compare=False)
    """Changes of one step are made together, in the model that the earlier steps give."""

    @property
    def is_firm(self) -> bool:
        """Whether it stays even if the samples pass without it."""
        return self.basis in ("precaution", "headroom", "request")

    @property
    def is_optional(self) -> bool:
        """Whether only a check can show that it is needed."""
        return self.basis in ("repro", "likeness")


Plan = tuple[Change, ...]
"""Changes in the order of making. One may need an earlier one: see `PlanBuilder.applicable`."""


class Build(NamedTuple):
    """What the target is given."""

    case: Case
    settings: dict[str, Any]


class PlanBuilder:
    """Carries out plans on one model, and makes jobs of the results for the judge."""

    def __init__(self, case: Case, judge: Judge, converter: Converter | None = None) -> None:
        """With a `converter`, every result is converted to FP16 or BF16."""
        self._converter, self._own = converter, judge.sides.target.settings
        self.converts = converter is not None
        self.pins_layers = judge.sides.target.runtime == TRT and (self._own.fp16 or self._own.bf16)
        """The builder chooses precisions, and has to be told where not to."""
        self.has_low_precision = self.converts or case.has_halves or self.pins_layers
        self.forgives_rounding = False
        self._observed = Observed(judge.sides.source(case))
        self._start = Draft(case, judge.sides.scratch.folder, self._observed)
        self._made = lru_cache(_MOST_KEPT_DRAFTS)(self._make)
        self.build = lru_cache(_MOST_KEPT_DRAFTS)(self._build)

    def extended(self, plan: Plan, remedy: Remedy, places: Iterable[str], **about: Any) -> Plan:
        """The plan with the remedy at those places where it is new and does something."""
        places = [WHOLE] if remedy.acts_on == "model" else places
        known = {each.place for each in plan if each.remedy == remedy}
        step = max((each.step for each in plan), default=0) + 1
        new = (place for place in dict.fromkeys(places) if place not in known)
        changes = (Change(remedy, place, **about, step=step) for place in new)
        return self.applicable((*plan, *changes))

    def applicable(self, plan: Plan) -> Plan:
        """The plan without the changes whose prerequisites it lacks, so that all are in its model.

        A change needs whatever made its place, such as the inlining of a function, or made its
        remedy fit there. Making the changes shows both, with nothing to declare.
        """
        made = self._made(plan)[1]
        return tuple(change for change in plan if change in made)

    def draft(self, plan: Plan) -> Draft:
        return self._made(plan)[0]

    def typed(self, plan: Plan) -> Case:
        """Its model, with all that is known of the types of its tensors."""
        return self._observed.typed(self.draft(plan).case)

    def kept_exact(self, plan: Plan) -> dict[str, list[str]]:
        """By the reason, the nodes that a conversion leaves in FP32 whatever the plan says."""
        return self._converter.kept_exact(self.draft(plan).case) if self._converter else {}

    def unconverted(self, plan: Plan, sample: Case) -> Case:
        return with_values_of(sample, self.draft(plan).case)

    def jobs(self, plan: Plan, samples: Sequence[Case], path: Path | None = None) -> list[Job]:
        """The plan's model on each sample, to be held against what the original gives for that."""
        (case, settings), plain = self.build(plan), self.build(()).case if self.converts else None
        typed = self._typed_start

        def job(sample: Case) -> Job:
            return Job(
                with_values_of(sample, case),
                settings,
                original=sample,
                conversion=plain and with_values_of(sample, plain),
                typed=typed and with_values_of(sample, typed),
                forgives_rounding=self.forgives_rounding,
                path=None if isinstance(sample, Drawn) else path,
            )

        return list(map(job, samples))

    @cached_property
    def _typed_start(self) -> Case | None:
        """For rounding probes, if inference misses some of the original's types."""
        nodes = protos.all_nodes(self._start.case.model)
        is_needed = not self.converts and any(map(ops.is_onnx_runtimes, nodes))
        return self.typed(()) if is_needed else None

    def _make(self, plan: Plan) -> tuple[Draft, set[Change]]:
        """The draft, and those of the changes that did something."""
        if not plan:
            return self._start, set()
        together = itertools.groupby(reversed(plan), lambda each: (each.step, each.remedy))
        places, remedy = [each.place for each in next(together)[1]][::-1], plan[-1].remedy
        draft, made = self._made(plan[: -len(places)])
        draft, places = remedy.apply(draft, places)
        return draft, made.union(Change(remedy, place) for place in places)

    def _build(self, plan: Plan) -> Build:
        draft = self.draft(plan)
        case, settings = draft.case, dict(draft.settings)
        is_pinned = self.pins_layers and draft.in_fp32 and settings.get("fp16") is not False
        pins = fp32_pins(case, draft.in_fp32, self._own) if is_pinned else {}
        in_its_precisions = self._converter or widen_nodes
        case = in_its_precisions(case, draft.in_fp32)
        return Build(widen_nodes(case, draft.summed_in_fp32, rounds_each=True), pins | settings)


def with_values_of(sample: Case, changed: Case) -> Case:
    """The changed model on this sample's feeds and profile."""
    if changed.model is sample.model:
        return sample
    if isinstance(sample, Drawn):
        if changed.model is sample.base.model:
            return sample
        return sample.draws.fed_into(with_values_of(sample.base, changed))
    has_them = all(changed.feeds.get(name) is value for name, value in sample.feeds.items())
    return changed if has_them else Case(changed.model, sample.feeds, sample.profile)


def groups(plan: Plan) -> Iterator[tuple[Change, list[str]]]:
    """For each remedy and reason, its first change and all of its places."""
    alike: dict[tuple[Remedy, str], list[Change]] = {}
    for change in plan:
        alike.setdefault((change.remedy, change.why), []).append(change)
    ordered = sorted(alike.values(), key=lambda changes: changes[0].basis == "precaution")
    return ((changes[0], [each.place for each in changes]) for changes in ordered)


def description(remedy: Remedy, places: list[str]) -> str:
    action = remedy.action.replace("{}", quoted(places, _MOST_NAMED))
    return LAST_RESORT + action if remedy.is_last_resort else action
