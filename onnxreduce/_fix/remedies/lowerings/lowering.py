"""What a lowering is: a function for each operator, which writes it in simpler ones."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnx import NodeProto, helper

from onnxreduce._fix.remedies.lowerings import carriers
from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy
from onnxreduce._fix.remedies.writer import Value, Writer
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case, drop_unused_imports
from onnxreduce._graph.ops import operator_of
from onnxreduce._graph.scope import Inapplicable, Scope

MICROSOFT = "com.microsoft"
LEAST_OPSET = 11
_MISFIT = re.compile(r"unexpected keyword argument ('\w+')|positional argument|required keyword")

Form = Callable[..., Value | Sequence[Value | None] | None]
"""Takes a writer, the node's inputs, and its attributes by keyword. An input or attribute that it
does not name is one that it cannot do. It returns None for a node that needs no lowering."""


def same_use(scope: Scope, node: NodeProto) -> Hashable:
    """Equal for two nodes that a parser cannot tell apart, but by sizes and values."""
    operands = [(scope.element(n), len(scope.dims(n) or ()), n in scope.fixed) for n in node.input]
    return ops.kind_of(node), *operands, *map(bool, node.output)


def all_together(scope: Scope, node: NodeProto) -> Hashable:
    return None


@dataclass(frozen=True, eq=False)
class Lowering:
    """A remedy for operators that a target refuses."""

    remedy: Remedy
    operators: Collection[str]
    kind: Callable[[Scope, NodeProto], Hashable] = same_use
    """Where one node is refused, all of its kind are lowered."""
    opset: int = LEAST_OPSET


def lowering(name: str, action: str, forms: Mapping[str, Form], **more: Any) -> Lowering:
    """`forms` are by operator, and `action` is as a remedy's."""
    rule = partial(_written, forms, more.get("opset", LEAST_OPSET))

    def apply(draft: Draft, places: Collection[str]) -> Applied:
        draft, done = draft.rewritten_at(forms, rule, places)
        if done:
            model = carriers.without_round_trips(draft.case.model)
            drop_unused_imports(model)
            draft = replace(draft, case=Case(model, draft.case.feeds, draft.case.profile))
        return draft, done

    return Lowering(Remedy(name, action, apply), tuple(forms), **more)


def needless(w: Writer, *operands: Value | None, **attributes: Any) -> None:
    """The form for a node that goes once its readers are lowered."""


def of_microsoft(forms: Mapping[str, Form]) -> dict[str, Form]:
    return {f"{MICROSOFT}.{op}": form for op, form in forms.items()}


def _written(
    forms: Mapping[str, Form], opset: int, scope: Scope, node: NodeProto
) -> list[str] | None:
    scope.require_opset(opset)
    form, w = forms[operator_of(node)], Writer(scope, node)
    inputs = [w.tensor(name) if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {each.name: _plain(helper.get_attribute_value(each)) for each in node.attribute}
    try:
        written = form(w, *inputs, **attributes)
    except TypeError as error:
        if not (misfit := _MISFIT.search(str(error))):
            raise
        what = f"the attribute {misfit[1]}" if misfit[1] else "these inputs"
        raise Inapplicable(f"it is not written for {what}") from None
    if written is None:
        return None
    results = [written] if isinstance(written, Value) else list(written)
    results += [None] * (len(node.output) - len(results))
    names = []
    for position, (own, result) in enumerate(zip(node.output, results, strict=False)):
        if own and result is None:
            raise Inapplicable(f"it does not give output {position + 1}")
        names.append(result.name if own and result else "")
    return names


def _plain(attribute: Any) -> Any:
    return attribute.decode() if isinstance(attribute, bytes) else attribute
