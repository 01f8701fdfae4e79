"""The changes to a model, and the model and settings that come of them."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from onnxreduce._core.settings import TRT
from onnxreduce._core.words import quoted
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import widen_nodes
from onnxreduce._oracle.layer_settings import fp32_pins
from onnxreduce._oracle.sides import Sides
from onnxreduce._remedies.lowering import Lowering
from onnxreduce._remedies.remedy import Draft, Remedy

_MOST_NAMED = 3


@dataclass(frozen=True)
class Change:
    """One remedy at one place."""

    remedy: Remedy
    place: str
    why: str = field(default="", compare=False)
    basis: Literal["repro", "likeness", "precaution", "headroom", "request"] = field(
        default="repro", compare=False
    )
    """With "likeness", the place only looks like the one that was seen to fail."""

    @property
    def is_firm(self) -> bool:
        """Whether it stays even if the samples pass without it."""
        return self.basis in ("precaution", "headroom", "request")


Plan = tuple[Change, ...]


class Build(NamedTuple):
    """What the target is given."""

    case: Case
    settings: dict[str, Any]

    def on(self, sample: Case) -> Case:
        return _with_values_of(self.case, sample)


class Workshop:
    """Carries out plans on one model."""

    def __init__(self, case: Case, sides: Sides, lowering: Lowering | None = None) -> None:
        """With a `lowering`, every result is converted to FP16 or BF16."""
        self._sides, self._own = sides, sides.target.settings
        self._lowering = lowering
        self._start = Draft(case, sides.scratch.folder)
        self.draft = functools.lru_cache(8)(self._draft)
        self.build = functools.lru_cache(8)(self._build)

    @property
    def converts(self) -> bool:
        return self._lowering is not None

    @property
    def has_low_precision(self) -> bool:
        return self.converts or self._start.case.has_halves or self.pins_layers

    @property
    def pins_layers(self) -> bool:
        """Whether the builder chooses precisions, and has to be told where not to."""
        return self._sides.target.runtime == TRT and (self._own.fp16 or self._own.bf16)

    def extended(self, plan: Plan, remedy: Remedy, places: Iterable[str], **about: Any) -> Plan:
        """The plan with the remedy at those places where it is new and does something."""
        wanted = [place for place in places if Change(remedy, place) not in plan]
        done = remedy.apply(self.draft(plan), wanted)[1] if wanted else []
        return (*plan, *(Change(remedy, place, **about) for place in done))

    def _draft(self, plan: Plan) -> Draft:
        if not plan:
            return self._start
        remedy = plan[-1].remedy
        last = list(itertools.takewhile(lambda each: each.remedy == remedy, reversed(plan)))
        return remedy.apply(self.draft(plan[: -len(last)]), [each.place for each in last[::-1]])[0]

    def _build(self, plan: Plan) -> Build:
        draft = self.draft(plan)
        case, settings = draft.case, dict(draft.settings)
        is_pinned = self.pins_layers and draft.in_fp32 and settings.get("fp16") is not False
        pins = fp32_pins(case, draft.in_fp32, self._own) if is_pinned else {}
        case = widen_nodes(case, draft.in_fp32)
        return Build(
            self._lowering(case, draft.in_fp32) if self._lowering else case, pins | settings
        )

    def unconverted(self, plan: Plan, sample: Case) -> Case:
        return _with_values_of(self.draft(plan).case, sample)


def groups(plan: Plan) -> Iterator[tuple[Change, list[str]]]:
    """For each remedy and reason, its first change and all of its places."""
    found: dict[tuple[Remedy, str], list[Change]] = {}
    for change in plan:
        found.setdefault((change.remedy, change.why), []).append(change)
    ordered = sorted(found.values(), key=lambda changes: changes[0].basis == "precaution")
    return ((changes[0], [each.place for each in changes]) for changes in ordered)


def description(remedy: Remedy, places: list[str]) -> str:
    action = remedy.action.replace("{}", quoted(places, _MOST_NAMED))
    return f"As a last resort: {action}" if remedy.is_last_resort else action


def _with_values_of(case: Case, sample: Case) -> Case:
    if case.model is sample.model:
        return sample
    return case if case.feeds is sample.feeds else Case(case.model, sample.feeds, sample.profile)
