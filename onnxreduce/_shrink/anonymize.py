"""A result that says nothing of the user's model beyond what it lists."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto

from onnxreduce._core import renaming
from onnxreduce._core.files import CALIBRATION_CACHE, TIMING_CACHE
from onnxreduce._core.patterns import spelled_out
from onnxreduce._core.results import Result
from onnxreduce._core.words import count
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.rename import renamed
from onnxreduce._graph.rewrites import synthetic
from onnxreduce._graph.source import Source
from onnxreduce._graph.space import case_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Verdict
from onnxreduce._report import write
from onnxreduce._run.layer_settings import LAYER_SETTINGS
from onnxreduce._shrink.fault import Fault
from onnxreduce._shrink.verification import verified

_HIDDEN = "(hidden)"
_FILE_NAMES = {
    "timing_cache": TIMING_CACHE,
    "calibration_cache": CALIBRATION_CACHE,
    "reference_model": _HIDDEN,
    "expected": _HIDDEN,
    "data_loader_script": _HIDDEN,
    "metric": _HIDDEN,
}
_SHOWN_VALUES = 8
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Equal", "Less", "Greater")


def why_not_to_share(result: Result) -> str:
    """Why a run with --anonymize gets no bundle and no reports, or else an empty string."""
    withheld = "so there is no bundle.zip and no report to post. The files here hold your own data."
    if "anonymize" in result.unfinished:
        return f"Anonymising did not finish, {withheld}"
    if result.status != "reduced" and len(result.nodes) >= result.original_nodes:
        return f"The model was not reduced, {withheld}"
    if result.needs_timing_cache:
        return (
            f"The repro needs a timing cache, which reveals details of your whole model, {withheld}"
        )
    return ""


def anonymize(fault: Fault, result: Result) -> tuple[Result, Case, Judge, Verdict]:
    """Rename the repro if it still fails then. Also returns its judge, and the run that failed."""
    assert fault.verified is not None
    own, original = case_of(fault.search.best), fault.source.case.model
    case, new_names = renamed(own)
    judge = fault.session.judge.renamed(new_names)
    dims = (dim for each in original.graph.input for dim in protos.dims(each.type) or ())
    old_names = {*protos.all_names(original), *new_names, *(d for d in dims if isinstance(d, str))}
    old_names |= fault.session.judge.names  # The search may have started from a cut of the model.
    verdict, _ = verified(fault, judge, case, result.status)
    if not verdict.failure:
        write.repro(fault.draft, own, fault.source.scratch.folder)
        result = _anonymized(result, fault.source.derived(own), None, old_names)
        return result, own, fault.session.judge, fault.verified
    now = fault.describe(result.status, case)
    result = replace(
        result,
        failure=verdict.failure,
        nodes=tuple(replace(node, position=None, exported_from="") for node in now.nodes),
        profile=now.profile,
        repro_bytes=write.repro_bytes(fault.draft),
    )
    result = _anonymized(result, fault.source.derived(case), new_names, old_names)
    return result, case, judge, verdict


def _anonymized(
    result: Result, repro: Source, new_names: Mapping[str, str] | None, old_names: Set[str]
) -> Result:
    """The result without the user's names. `new_names` is None if the repro had to keep them."""
    remains = [
        "The repro's operators, their attributes and connections, and its shapes and types.",
        "The order of magnitude of each tensor whose values were replaced.",
        "The original's number of nodes, and the size of its error.",
    ]
    if new_names is None:
        remains.append("The repro's node and tensor names: the failure is lost without them.")
    if "calibration_cache" in result.options.keys() - result.needless_settings:
        remains.append("The calibrated INT8 scales of the repro's tensors.")
    if "check" in result.options:
        remains.append("The check command, and whatever it prints.")
    originals = synthetic.remaining(repro)
    for name, value in originals:
        shown = value.tolist() if value.size <= _SHOWN_VALUES else f"{value.size:,} values"
        remains.append(f"The values of {name or 'a constant'!r}, {value.dtype}: {shown}.")
    replaced = [
        "The model's file name and metadata.",
        *(["Every node's, tensor's and dimension's name."] if new_names is not None else []),
        f"The values of all {'other ' if originals else ''}weights and inputs.",
    ]
    names = dict.fromkeys(old_names, _HIDDEN)
    names |= new_names or {name: name for name in protos.all_names(repro.case.model)}
    first, evidence = result.original_failure, result.attribution_evidence
    return replace(
        result,
        model="model.onnx",
        options=_options(result.options, names),
        original_failure=first and replace(first, output=None, message=first.signature),
        other_failures=(),
        attribution_evidence=evidence
        and replace(
            evidence,
            other_sites=tuple(replace(each, nodes=()) for each in evidence.other_sites),
        ),
        diagnosis=result.diagnosis and renaming.in_diagnosis(result.diagnosis, names),
        notes=tuple(renaming.in_text(note, names) for note in result.notes),
        anonymization={
            "replaced": replaced,
            "remains": remains,
            "warning": _warning(repro, originals, new_names is None),
        },
    )


def _warning(repro: Source, originals: list[tuple[str, np.ndarray]], keeps_names: bool) -> str:
    """Say what is left of the user's data. Shapes and axes count as part of the graph."""
    nodes = list(protos.all_nodes(repro.case.model))
    operands = {name for node in nodes if node.op_type in _ARITHMETIC for name in node.input}
    operands |= repro.case.feeds.keys()
    data = [name for name, e in originals if name in operands or not synthetic.is_setting(e)]
    tables = sum(map(_holds_a_table, nodes))
    secrets = {
        f"the real values of {count(len(data), 'tensor')}": data,
        f"the lists in the attributes of {count(tables, 'node')}": tables,
        "your node and tensor names": keeps_names,
    }
    if not (kept := [what for what, is_kept in secrets.items() if is_kept]):
        return ""
    return f"bundle.zip still holds {' and '.join(kept)}. The report lists what remains."


def _holds_a_table(node: NodeProto) -> bool:
    """Operators outside ONNX's own domain keep weights and vocabularies in their attributes."""
    longest = max((len(a.floats) + len(a.ints) + len(a.strings) for a in node.attribute), default=0)
    return longest > (0 if node.domain else 2 * _SHOWN_VALUES)


def _options(options: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    cleaned = {key: _per_tensor(value, names) for key, value in options.items()}
    cleaned |= {name: each for name, each in _FILE_NAMES.items() if name in cleaned}
    # A pattern would give away a part of the names.
    for name in cleaned.keys() & LAYER_SETTINGS:
        shown = {old for old, new in names.items() if new != _HIDDEN}
        cleaned[name] = _per_tensor(spelled_out(options[name], shown), names)
    for name in cleaned.keys() & {"outputs", "freeze"}:
        cleaned[name] = list(_per_tensor(dict.fromkeys(cleaned[name]), names))
    if "ignore_padding" in cleaned:
        cleaned["ignore_padding"] = names.get(cleaned["ignore_padding"], _HIDDEN)
    return cleaned


def _per_tensor(value: Any, names: Mapping[str, str]) -> Any:
    if not isinstance(value, dict):
        return value
    return {names.get(key, key): each for key, each in value.items() if names.get(key) != _HIDDEN}
