"""What a remedy is, and the draft of a model that it works on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.observed import Observed
from onnxreduce._graph.ops import operator_of
from onnxreduce._graph.scope import Rule

WHOLE = ""
"""The one place of a remedy that changes the whole model, or a setting."""


@dataclass(frozen=True)
class Draft:
    """A model with some changes made. Precisions are only noted, and are applied last."""

    case: Case
    folder: Path
    """Where its large weights lie."""
    observed: Observed | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    in_fp32: frozenset[str] = frozenset()
    summed_in_fp32: frozenset[str] = frozenset()
    """Products whose operands and result keep the lower precision."""
    declined: Mapping[str, str] = field(default_factory=dict)
    """By node, why the latest remedy did not apply there, though it is meant for that operator."""

    def informed_editor(self) -> Editor:
        """One that also knows what runs of the model show, at the cost of those runs."""
        if self.observed is None:
            return Editor(self.case, self.folder)
        return Editor(self.case, self.folder, self.observed.typed(self.case), self.observed.values)

    def rewritten(
        self, rule: Rule, places: Collection[str], editor: Editor | None = None
    ) -> Applied:
        editor = editor or Editor(self.case, self.folder)
        changed = editor.rewrite(rule, places)
        case = editor.case() if changed else self.case
        return replace(self, case=case, declined=editor.declined), changed

    def rewritten_at(
        self, operators: Collection[str], rule: Rule, places: Collection[str]
    ) -> Applied:
        """With an informed editor, whose runs are spared if no place has one of the operators."""
        nodes = protos.all_nodes(self.case.model)
        own = {node.name for node in nodes if operator_of(node) in operators}.intersection(places)
        if not own:
            return replace(self, declined={}), []
        return self.rewritten(rule, own, self.informed_editor())


Applied = tuple[Draft, list[str]]
"""The new draft, and those of the places at which the remedy did something."""


@dataclass(frozen=True)
class Remedy:
    """One kind of change. Its places are nodes, by their names."""

    name: str
    action: str = field(compare=False)
    """An order in a sentence, with {} for the places."""
    apply: Callable[[Draft, Collection[str]], Applied] = field(compare=False)
    acts_on: Literal["node", "result", "model"] = "node"
    """One that acts on a result recurs where the same two operators meet."""
    is_last_resort: bool = False
    """The user's application has to change too."""
    costs_speed: bool = False
    """It buys accuracy by degrees, so only as much of it is kept as the tolerance asks for."""


def at_nodes(name: str, action: str, rule: Rule, **more: Any) -> Remedy:
    return Remedy(name, action, lambda draft, places: draft.rewritten(rule, places), **more)


def of_the_model(name: str, action: str, rewrite: Callable[[Case], Case | None]) -> Remedy:
    def apply(draft: Draft, places: Collection[str]) -> Applied:
        case = rewrite(draft.case)
        return (replace(draft, case=case), [WHOLE]) if case else (draft, [])

    return Remedy(name, action, apply, "model")


def setting(action: str, settings: Mapping[str, Any]) -> Remedy:
    def apply(draft: Draft, places: Collection[str]) -> Applied:
        return replace(draft, settings={**draft.settings, **settings}), [WHOLE]

    return Remedy(f"setting {dict(settings)}", action, apply, "model", is_last_resort=True)
