"""Which tactic is wrong: put others in an editable timing cache until the failure is gone."""

import base64
from functools import partial
from typing import Any

from onnxreduce._core.minimise import minimise
from onnxreduce._core.words import listed
from onnxreduce._explain.experiments import rebuilds
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._judge.verdict import Evidence

QUESTION = Question("tactic", "Is one tactic wrong?")
_MOST_ALTERNATIVES = 3


def run(lab: Lab) -> Answer | None:
    if not (lab.sides.edits_timings and rebuilds.applies(lab)):
        return None
    builds = rebuilds.builds(lab)
    logged = {key: table for each in builds for key, table in each.seen.reading["tactics"].items()}
    tables = {key: table for key, table in logged.items() if len(table["kernels"]) > 1}
    if not tables:
        return QUESTION.answer("untested", "No build logged a choice between tactics.")
    caches = (base64.b64decode(e.seen.reading["timing_cache"]) for e in builds if e.fails)
    cache = rebuilds.cache_file(lab, next(caches, lab.evidence.details.get("timings", b"")))
    pinned, chosen = lab.observe(_chosen, timing_cache=cache, retime=True, inspect=True)
    if not (pinned.fails and (keys := [key for key in tables if key in chosen])):
        return QUESTION.answer(
            "untested", "A failing build's cache does not reproduce the failure."
        )
    others = {key: [e for e in tables[key]["kernels"] if e != chosen[key]] for key in keys}

    def other(key: str, rank: int) -> str:
        return str(others[key][min(rank, len(others[key]) - 1)])

    def cures(rank: int, swapped: list[str]) -> bool | None:
        tactics = tuple((key, int(other(key, rank), 16)) for key in swapped)
        return lab.ask(timing_cache=cache, retime=True, tactics=tactics).answer

    answers = []
    for rank in range(min(_MOST_ALTERNATIVES, max(map(len, others.values())))):
        answers.append(cures(rank, keys))
        if answers[-1]:
            guilty = minimise(keys, partial(cures, rank)).items
            swaps = [_swap(lab, e, tables[e], chosen[e], other(e, rank)) for e in guilty]
            evidence = f"A tactic is at fault: the failure is gone with {_in_words(swaps)}."
            return QUESTION.answer("confirmed", evidence, "runtime-bug", tactics=swaps)
    if None in answers:
        return QUESTION.answer("untested", "With other tactics the model fails in another way.")
    return QUESTION.answer(
        "ruled-out", "The model still fails with the next fastest tactics in every layer."
    )


def _chosen(evidence: Evidence) -> dict[str, str]:
    return dict(evidence.details.get("tactics", {}))


def _swap(lab: Lab, key: str, table: dict[str, Any], bad: str, good: str) -> dict[str, str]:
    # TensorRT adds to a node's name, and only a whole name can be hidden by --anonymize.
    names = (node.name for node in protos.all_nodes(lab.case.model))
    node = max((name for name in names if name in table["operation"]), key=len, default="")
    kernel = table["kernels"].get(bad, "")
    return {"key": key, "node": node, "kernel": kernel, "bad": bad, "good": good}


def _in_words(swaps: list[dict[str, str]]) -> str:
    clauses = []
    for each in swaps:
        kernel = f" ({each['kernel']})" if each["kernel"] else ""
        where = f" at {each['node']!r}" if each["node"] else ""
        clauses.append(f"{each['good']} in place of {each['bad']}{kernel}{where}")
    return listed(clauses)
